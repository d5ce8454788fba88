// A libcuda whose kernels are shared libraries for the host, with a coroutine for each CUDA thread.
//
// It checks indexing, barriers, fragment layouts and launch limits. It does not model time or
// memory ordering.
#include <dlfcn.h>

#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "tensor_cores.h"

// Scheduler

constexpr int STACK_BYTES = (16 << 10) + 192;  // not a power of two, which would alias in the cache

struct Rendezvous { int live_count; std::vector<int> waiting; };

static std::vector<Thread> threads;
static std::vector<void*> stack_pointers;
static std::vector<Rendezvous> warps, blocks;
static std::deque<int> ready;
static void* launcher_stack;
static int current_index, live_count;
static void (*kernel)(void**);
static void** kernel_arguments;
Thread* current_thread;

extern "C" void switch_stack(void** saved, void* restored);
asm(".text; .hidden switch_stack; .globl switch_stack; switch_stack:"
    "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15;"
    "mov %rsp, (%rdi); mov %rsi, %rsp;"
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret");

// Saves the running stack, and resumes the next ready thread, or the launcher if there is none.
static void run_next(void** saved) {
  if (ready.empty()) return switch_stack(saved, launcher_stack);
  current_thread = &threads[current_index = ready.front()];
  ready.pop_front();
  if (saved != &stack_pointers[current_index]) switch_stack(saved, stack_pointers[current_index]);
}

static void release_waiting(Rendezvous& rendezvous) {
  for (int index : rendezvous.waiting) ready.push_front(index);
  rendezvous.waiting.clear();
}

static void wait_at(Rendezvous& rendezvous, void (*action)(Thread*)) {
  if (int(rendezvous.waiting.size()) + 1 < rendezvous.live_count) {
    rendezvous.waiting.push_back(current_index);
    return run_next(&stack_pointers[current_index]);
  }
  if (action) action(current_thread->warp);
  release_waiting(rendezvous);
}

static Rendezvous& get_block() { return blocks[current_index / current_thread->block_size.x]; }
extern "C" void synchronize_block() { wait_at(get_block(), nullptr); }
extern "C" void synchronize_warp(void (*action)(Thread*)) { wait_at(warps[current_index / 32], action); }

extern "C" void yield_thread() {
  ready.push_back(current_index);
  run_next(&stack_pointers[current_index]);
}

static void run_thread() {
  kernel(kernel_arguments);
  live_count--;
  for (Rendezvous* rendezvous : {&warps[current_index / 32], &get_block()})
    if (--rendezvous->live_count == int(rendezvous->waiting.size())) release_waiting(*rendezvous);
  run_next(&stack_pointers[current_index]);
}

// Runs blocks concurrently. Returns false after a deadlock, or a write past their shared memory.
static bool run_blocks(int first_block, int block_count, int grid_size, int block_size, int shared_bytes) {
  static std::unique_ptr<char[]> stacks;
  const int thread_count = live_count = block_count * block_size;
  if (int(threads.size()) < thread_count) {
    stacks.reset(new char[size_t(thread_count) * STACK_BYTES]);
    threads.resize(thread_count), stack_pointers.resize(thread_count);
  }
  // The fill value is NaN in every floating-point type.
  const int guarded_bytes = (shared_bytes + 15) / 16 * 16 + 256;
  std::vector<char> shared(size_t(block_count) * guarded_bytes, -1);
  warps.assign(thread_count / 32, {32}), blocks.assign(block_count, {block_size});
  for (int i = 0; i < thread_count; i++) {
    Thread& thread = threads[i];
    thread.thread_index = {i % block_size}, thread.block_index = {first_block + i / block_size};
    thread.block_size = {block_size}, thread.grid_size = {grid_size};
    thread.shared = &shared[size_t(i / block_size) * guarded_bytes], thread.warp = &threads[i - i % 32];
    thread.parity = thread.copy_count = thread.product_count = 0;
    void** top = (void**)&stacks[size_t(i + 1) * STACK_BYTES];
    top[-2] = (void*)run_thread, stack_pointers[i] = top - 8;  // after six saved registers
    ready.push_back(i);
  }
  run_next(&launcher_stack);
  for (int block = 0; block < block_count; block++)
    for (int i = shared_bytes; i < guarded_bytes; i++)
      if (shared[size_t(block) * guarded_bytes + i] != -1) return false;
  return live_count == 0;
}

// Driver API

enum Status { SUCCESS = 0, INVALID_VALUE = 1, INVALID_DEVICE = 101, INVALID_IMAGE = 200, INVALID_CONTEXT = 201,
              NOT_FOUND = 500, LAUNCH_FAILED = 719, COOPERATIVE_LAUNCH_TOO_LARGE = 720 };

struct Module { void* library; long context; };
struct Function { void (*run)(void**); long context; int max_shared_bytes; };

// Tests read and write these. A small GPU has few threads to emulate.
extern "C" {
int compute_capability = 90, multiprocessor_count = 12, max_shared_bytes = 227 << 10;
long last_device, last_stream;
}

// A context is its device's index plus 1.
static thread_local std::vector<long> contexts;
static long get_context() { return contexts.empty() ? 0 : contexts.back(); }

static int initialize(unsigned) { return SUCCESS; }
static int get_device(int* device, int index) { return *device = index, index < 2 ? SUCCESS : INVALID_DEVICE; }
static int retain_context(long* context, int device) { return *context = device + 1, SUCCESS; }
static int push_context(long context) { return contexts.push_back(context), SUCCESS; }
static int pop_context(long* context) { return *context = get_context(), contexts.pop_back(), SUCCESS; }

static int get_attribute(int* value, int attribute, int) {
  const std::map<int, int> values = {{16, multiprocessor_count}, {75, compute_capability / 10},
                                     {76, compute_capability % 10}, {97, max_shared_bytes}};
  return values.contains(attribute) ? *value = values.at(attribute), SUCCESS : INVALID_VALUE;
}

// The image is the path of a shared library.
static int load_module(Module** module, const char* image) {
  if (!get_context()) return INVALID_CONTEXT;
  *module = new Module{dlopen(image, RTLD_NOW), get_context()};
  return (*module)->library ? SUCCESS : INVALID_IMAGE;
}

static int get_function(Function** function, Module* module, const char* name) {
  void* symbol = dlsym(module->library, ("run_" + std::string(name)).c_str());
  *function = new Function{(void (*)(void**))symbol, module->context, 48 << 10};
  return symbol ? SUCCESS : NOT_FOUND;
}

// The kernels have no static shared memory, which is the only attribute that is known.
static int get_function_attribute(int* value, int attribute, Function*) {
  return *value = 0, attribute == 1 ? SUCCESS : INVALID_VALUE;
}

static int set_attribute(Function* function, int attribute, int value) {
  if (attribute != 8 || value > max_shared_bytes) return INVALID_VALUE;
  return function->max_shared_bytes = value, SUCCESS;
}

template <bool COOPERATIVE>
static int launch(Function* function, int grid_size, int grid_y, int grid_z, int block_size, int block_y,
                  int block_z, int shared_bytes, long stream, void** arguments) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  if (function->context != get_context()) return INVALID_CONTEXT;
  if (grid_size < 1 || grid_y * grid_z * block_y * block_z != 1 || block_size % 32 || block_size > 1024 ||
      shared_bytes > function->max_shared_bytes) return INVALID_VALUE;
  if (COOPERATIVE && grid_size > multiprocessor_count) return COOPERATIVE_LAUNCH_TOO_LARGE;
  kernel = function->run, kernel_arguments = arguments, last_device = get_context() - 1, last_stream = stream;
  const int step = COOPERATIVE ? grid_size : 1;
  for (int first = 0; first < grid_size; first += step)
    if (!run_blocks(first, step, grid_size, block_size, shared_bytes)) return LAUNCH_FAILED;
  return SUCCESS;
}

// cuda-bindings resolves every other function through this one.
extern "C" int cuGetProcAddress_v2(const char* name, void** address, int, unsigned long, int*) {
  static const std::map<std::string, void*> functions = {
      {"cuInit", (void*)initialize},
      {"cuDeviceGet", (void*)get_device},
      {"cuDeviceGetAttribute", (void*)get_attribute},
      {"cuDevicePrimaryCtxRetain", (void*)retain_context},
      {"cuCtxPushCurrent", (void*)push_context},
      {"cuCtxPopCurrent", (void*)pop_context},
      {"cuModuleLoadData", (void*)load_module},
      {"cuModuleGetFunction", (void*)get_function},
      {"cuFuncGetAttribute", (void*)get_function_attribute},
      {"cuFuncSetAttribute", (void*)set_attribute},
      {"cuLaunchKernel", (void*)launch<false>},
      {"cuLaunchCooperativeKernel", (void*)launch<true>},
  };
  *address = functions.contains(name) ? functions.at(name) : nullptr;
  return SUCCESS;
}
