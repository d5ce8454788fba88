// Element types, warp reductions and scalar helpers.
#pragma once
#include "intrinsics.cuh"

constexpr unsigned ALL_LANES = 0xffffffffu;

struct Float16 {
  unsigned short bits;
  __device__ operator float() const { return unpack_half2(bits).x; }
  __device__ void operator=(float value) { bits = pack_half2(value, 0); }
};

struct BFloat16 {
  unsigned short bits;
  __device__ operator float() const { return __int_as_float((unsigned)bits << 16); }
  __device__ void operator=(float value) { bits = round_to_bfloat16(value); }
};

// Is loaded and stored by one instruction.
template <typename T, int COUNT> struct alignas(COUNT * sizeof(T)) Vector { T values[COUNT]; };

__device__ __forceinline__ double sum_warp(double value) {
#pragma unroll
  for (int offset = 16; offset; offset /= 2) value += __shfl_xor_sync(ALL_LANES, value, offset);
  return value;
}

__device__ __forceinline__ double max_warp(double value) {
#pragma unroll
  for (int offset = 16; offset; offset /= 2)
    value = fmax(value, __shfl_xor_sync(ALL_LANES, value, offset));
  return value;
}

__device__ __forceinline__ double get_nan() { return __longlong_as_double(0x7ff8000000000000ll); }

// Returns 1 unless `value` is positive, finite and normal.
__device__ __forceinline__ double floor_to_power_of_two(double value) {
  const int exponent = __double2hiint(value) >> 20;
  return exponent > 0 && exponent < 0x7ff ? __hiloint2double(exponent << 20, 0) : 1.0;
}
