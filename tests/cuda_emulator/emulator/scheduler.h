// The interface between an emulated kernel and the scheduler in driver.cpp.
#pragma once

struct Index { int x; };
struct Copy { void* target; const void* source; int group; };
struct Product { unsigned long long a, b; int accumulates, group; };

// The state of one CUDA thread, which runs as a coroutine.
struct Thread {
  Index thread_index, block_index, block_size, grid_size;
  char* shared;
  Thread* warp;  // lane 0
  // Exchanges alternate between two slots, so that each needs only one warp barrier.
  unsigned long long slots[2];
  int parity;
  const void* operands[3];  // of the current tensor-core instruction
  // Asynchronous operations complete only when they are waited for.
  Copy copies[64];
  Product products[16];
  int copy_count, copy_group, product_count, product_group;
};

extern "C" {
extern Thread* current_thread;
void synchronize_block();
// The last lane to arrive calls `action`, if it is not null, before any lane continues.
void synchronize_warp(void (*action)(Thread* lanes));
void yield_thread();
void execute_warp_product(Thread* lanes);
void execute_warpgroup_products(Thread* lanes);
}
