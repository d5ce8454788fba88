// CUDA's built-in functions, and a host implementation of the kernels' intrinsics.cuh.
#pragma once
#include "scheduler.h"

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define threadIdx (current_thread->thread_index)
#define blockIdx (current_thread->block_index)
#define blockDim (current_thread->block_size)
#define gridDim (current_thread->grid_size)

struct float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };
struct alignas(16) double2 { double x, y; };
struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(16) longlong2 { long long x, y; };

extern "C" {
double fabs(double), sqrt(double), rint(double), copysign(double, double), fmax(double, double);
double fma(double, double, double);
float fabsf(float);
}
inline float fmaxf(float a, float b) { return a > b || b != b ? a : b; }
template <typename T> T min(T a, T b) { return a < b ? a : b; }
template <typename T> T max(T a, T b) { return a < b ? b : a; }
inline double rsqrt(double value) { return 1 / sqrt(value); }
inline double __drcp_rn(double value) { return 1 / value; }
inline float __frcp_rn(float value) { return 1 / value; }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline unsigned __funnelshift_l(unsigned low, unsigned high, int count) { return high << count | low >> (32 - count); }
inline int __float_as_int(float value) { return __builtin_bit_cast(int, value); }
inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
inline long long __double_as_longlong(double value) { return __builtin_bit_cast(long long, value); }
inline double __longlong_as_double(long long bits) { return __builtin_bit_cast(double, bits); }
inline int __double2hiint(double value) { return __double_as_longlong(value) >> 32; }
inline double __hiloint2double(int high, int low) { return __longlong_as_double((long long)high << 32 | unsigned(low)); }

inline void __syncthreads() { synchronize_block(); }
inline void __syncwarp() { synchronize_warp(nullptr); }

// Publishes a value to the warp, and returns the index of the slot that holds it.
template <typename T> int publish_value(T value) {
  const int parity = current_thread->parity ^= 1;
  __builtin_memcpy(&current_thread->slots[parity], &value, sizeof value);
  __syncwarp();
  return parity;
}

template <typename T> T __shfl_sync(unsigned, T value, int lane) {
  const int parity = publish_value(value);
  __builtin_memcpy(&value, &current_thread->warp[lane % 32].slots[parity], sizeof value);
  return value;
}

template <typename T> T __shfl_xor_sync(unsigned mask, T value, int offset) {
  return __shfl_sync(mask, value, threadIdx.x ^ offset);
}

inline unsigned __ballot_sync(unsigned, bool vote) {
  const int parity = publish_value<unsigned long long>(vote);
  unsigned bits = 0;
  for (int lane = 0; lane < 32; lane++) bits |= current_thread->warp[lane].slots[parity] << lane;
  return bits;
}

template <typename T> T* get_dynamic_shared() { return (T*)current_thread->shared; }
inline unsigned to_shared_address(const void* pointer) { return (char*)pointer - current_thread->shared; }

inline unsigned pack_half2(float low, float high) {
  const _Float16 pair[2] = {_Float16(low), _Float16(high)};
  return __builtin_bit_cast(unsigned, pair);
}

inline float2 unpack_half2(unsigned bits) {
  _Float16 pair[2];
  __builtin_memcpy(pair, &bits, sizeof bits);
  return {pair[0], pair[1]};
}

inline unsigned short round_to_bfloat16(float value) {
  const unsigned bits = __float_as_int(value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline void copy_async(uint4* target, const uint4* source) {
  current_thread->copies[current_thread->copy_count++] = {target, source, current_thread->copy_group};
}

inline void commit_copies() { current_thread->copy_group++; }

template <int PENDING> void wait_for_copies() {
  Thread& thread = *current_thread;
  int remaining = 0;
  for (int i = 0; i < thread.copy_count; i++) {
    const Copy copy = thread.copies[i];
    if (copy.group < thread.copy_group - PENDING) *(uint4*)copy.target = *(const uint4*)copy.source;
    else thread.copies[remaining++] = copy;
  }
  thread.copy_count = remaining;
}

inline void yield_to_other_blocks() { yield_thread(); }
inline void store_relaxed(longlong2* target, longlong2 value) { *target = value; }
inline longlong2 load_relaxed(const longlong2* source) { return *source; }
inline int load_acquire(const int* counter) { return *counter; }
inline void increment_release(int* counter) { ++*counter; }
inline void increment_relaxed(int* counter) { ++*counter; }

inline void multiply_warp(float (&sum)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  const unsigned b[2] = {b0, b1};
  const void** operands = current_thread->operands;
  operands[0] = sum, operands[1] = a, operands[2] = b;
  synchronize_warp(execute_warp_product);
}

struct Barrier { int pending_bytes; unsigned char arrival_count, pending_arrivals, parity; };

inline void update_barrier(Barrier* barrier, int arrivals, int byte_count) {
  barrier->pending_arrivals -= arrivals, barrier->pending_bytes += byte_count;
  if (!barrier->pending_arrivals && !barrier->pending_bytes)
    barrier->pending_arrivals = barrier->arrival_count, barrier->parity ^= 1;
}

inline void initialize_barrier(Barrier* barrier, unsigned char count) { *barrier = {0, count, count, 0}; }
inline void arrive_at_barrier(Barrier* barrier) { update_barrier(barrier, 1, 0); }
inline void arrive_expecting_bytes(Barrier* barrier, int byte_count) { update_barrier(barrier, 1, byte_count); }
inline void wait_for_barrier(Barrier* barrier, int parity) { while (barrier->parity == parity) yield_thread(); }
inline void fence_bulk_copies() {}

inline void copy_bulk(uint4* target, const uint4* source, int byte_count, Barrier* barrier) {
  __builtin_memcpy(target, source, byte_count);
  update_barrier(barrier, 0, -byte_count);
}

inline void add_to_global(float4* target, float4 value) {
  *target = {target->x + value.x, target->y + value.y, target->z + value.z, target->w + value.w};
}

inline void multiply_warpgroup(float (&)[128], unsigned long long a, unsigned long long b, int accumulates) {
  current_thread->products[current_thread->product_count++] = {a, b, accumulates, current_thread->product_group};
}

inline void begin_warpgroup_products() {}
inline void commit_warpgroup_products() { current_thread->product_group++; }

template <int PENDING> void wait_for_warpgroup_products(float (&sum)[128]) {
  const int first_pending_group = current_thread->product_group - PENDING;
  current_thread->operands[0] = sum, current_thread->operands[1] = &first_pending_group;
  synchronize_warp(execute_warpgroup_products);
}

// Calls a kernel with the driver's array of pointers to its arguments.
template <typename... Parameters> struct KernelCall {
  template <int... INDICES> static void run(void (*kernel)(Parameters...), void** arguments) {
    if constexpr (sizeof...(INDICES) < sizeof...(Parameters))
      run<INDICES..., sizeof...(INDICES)>(kernel, arguments);
    else
      kernel(*(Parameters*)arguments[INDICES]...);
  }
};

template <typename... Parameters> void call_kernel(void (*kernel)(Parameters...), void** arguments) {
  KernelCall<Parameters...>::run(kernel, arguments);
}

template <typename... Parameters> constexpr int count_parameters(void (*)(Parameters...)) {
  return sizeof...(Parameters);
}

#define EXPORT_KERNEL(name) \
  extern "C" void run_##name(void** arguments) { call_kernel(name, arguments); } \
  extern "C" const int parameter_count_##name = count_parameters(name);
