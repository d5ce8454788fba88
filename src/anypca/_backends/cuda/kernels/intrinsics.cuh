// All inline PTX, so that the kernels need no CUDA header. The emulator replaces this file.
#pragma once

template <typename T> __device__ __forceinline__ T* get_dynamic_shared() {
  extern __shared__ __align__(128) uint4 dynamic_shared[];
  return (T*)dynamic_shared;
}

__device__ __forceinline__ unsigned to_shared_address(const void* pointer) {
  return (unsigned)__cvta_generic_to_shared(pointer);
}

// Conversions

__device__ __forceinline__ unsigned pack_half2(float low, float high) {
  unsigned pair;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
#else
  asm("{.reg .f16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h};}"
      : "=r"(pair) : "f"(low), "f"(high));
#endif
  return pair;
}

__device__ __forceinline__ float2 unpack_half2(unsigned pair) {
  float2 values;
  asm("{.reg .f16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h;}"
      : "=f"(values.x), "=f"(values.y) : "r"(pair));
  return values;
}

__device__ __forceinline__ unsigned short round_to_bfloat16(float value) {
  unsigned short bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

// Global memory

__device__ __forceinline__ void copy_async(uint4* target, const uint4* source) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
               ::"r"(to_shared_address(target)), "l"(source) : "memory");
}

__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;"); }

template <int PENDING> __device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Communication between blocks

// Marks an iteration of a polling loop, where the emulator schedules another block.
__device__ __forceinline__ void yield_to_other_blocks() {}

__device__ __forceinline__ void store_relaxed(longlong2* target, longlong2 value) {
  asm volatile("st.relaxed.gpu.global.v2.b64 [%0], {%1, %2};"
               ::"l"(target), "l"(value.x), "l"(value.y) : "memory");
}

__device__ __forceinline__ longlong2 load_relaxed(const longlong2* source) {
  longlong2 value;
  asm volatile("ld.relaxed.gpu.global.v2.b64 {%0, %1}, [%2];"
               : "=l"(value.x), "=l"(value.y) : "l"(source) : "memory");
  return value;
}

__device__ __forceinline__ int load_acquire(const int* counter) {
  int value;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
  return value;
}

__device__ __forceinline__ void increment_release(int* counter) {
  asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(counter) : "memory");
}

__device__ __forceinline__ void increment_relaxed(int* counter) {
  asm volatile("red.relaxed.gpu.global.add.s32 [%0], 1;" ::"l"(counter) : "memory");
}

// Tensor cores. Lane 4 g + t holds part of rows g and g + 8 of `a` (16 x 16) and of `sum`
// (16 x 8), and part of column g of b (16 x 8).
__device__ __forceinline__ void multiply_warp(
    float (&sum)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// The remainder of this file requires sm_90a.

using Barrier = unsigned long long;

__device__ __forceinline__ void initialize_barrier(Barrier* barrier, int arrival_count) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1; fence.proxy.async.shared::cta;"
               ::"r"(to_shared_address(barrier)), "r"(arrival_count) : "memory");
}

__device__ __forceinline__ void arrive_at_barrier(Barrier* barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];"
               ::"r"(to_shared_address(barrier)) : "memory");
}

__device__ __forceinline__ void arrive_expecting_bytes(Barrier* barrier, int byte_count) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
               ::"r"(to_shared_address(barrier)), "r"(byte_count) : "memory");
}

__device__ __forceinline__ void wait_for_barrier(Barrier* barrier, int parity) {
  asm volatile("{.reg .pred done; RETRY: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
               "@!done bra RETRY;}" ::"r"(to_shared_address(barrier)), "r"(parity) : "memory");
}

// Orders ordinary accesses to global memory before subsequent bulk copies.
__device__ __forceinline__ void fence_bulk_copies() {
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

__device__ __forceinline__ void copy_bulk(
    uint4* target, const uint4* source, int byte_count, Barrier* barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(to_shared_address(target)), "l"(source), "r"(byte_count),
               "r"(to_shared_address(barrier)) : "memory");
}

__device__ __forceinline__ void add_to_global(float4* target, float4 value) {
  asm volatile("red.relaxed.gpu.global.add.v4.f32 [%0], {%1, %2, %3, %4};"
               ::"l"(target), "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w) : "memory");
}

#define REGISTERS_4(i) "+f"(sum[i]), "+f"(sum[i + 1]), "+f"(sum[i + 2]), "+f"(sum[i + 3])
#define REGISTERS_16(i) REGISTERS_4(i), REGISTERS_4(i + 4), REGISTERS_4(i + 8), REGISTERS_4(i + 12)
#define REGISTERS_64(i) REGISTERS_16(i), REGISTERS_16(i + 16), REGISTERS_16(i + 32), REGISTERS_16(i + 48)
#define OPERANDS_10(tens) \
  "%" #tens "0, %" #tens "1, %" #tens "2, %" #tens "3, %" #tens "4, %" #tens "5, %" #tens "6, %" \
  #tens "7, %" #tens "8, %" #tens "9, "

// Four warps start sum = a @ b.T + (accumulates ? sum : 0), where the shared-memory descriptors
// `a` and `b` refer to 64 x 16 and 256 x 16 matrices.
__device__ __forceinline__ void multiply_warpgroup(
    float (&sum)[128], unsigned long long a, unsigned long long b, int accumulates) {
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %130, 0; wgmma.mma_async.sync.aligned.m64n256k16.f32.f16.f16 {"
      OPERANDS_10() OPERANDS_10(1) OPERANDS_10(2) OPERANDS_10(3) OPERANDS_10(4) OPERANDS_10(5)
      OPERANDS_10(6) OPERANDS_10(7) OPERANDS_10(8) OPERANDS_10(9) OPERANDS_10(10) OPERANDS_10(11)
      "%120, %121, %122, %123, %124, %125, %126, %127}, %128, %129, p, 1, 1, 0, 0;}"
      : REGISTERS_64(0), REGISTERS_64(64) : "l"(a), "l"(b), "r"(accumulates));
}

__device__ __forceinline__ void begin_warpgroup_products() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void commit_warpgroup_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int PENDING>
__device__ __forceinline__ void wait_for_warpgroup_products(float (&sum)[128]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
  // Keeps the compiler from moving a read of `sum` before the wait.
  if constexpr (PENDING == 0) asm volatile("" : REGISTERS_64(0), REGISTERS_64(64) :: "memory");
}
