// The unweighted case of `estimate_shift` in _backends/base.py. One warp processes each column.
// Macros: Input, the element type.
#include "common.cuh"

extern "C" __global__ void estimate_shift(
    const Input* __restrict__ sample, long long row_stride, long long column_stride,
    int row_count, int column_count, double* shifts, double* scales) {
  const int lane = threadIdx.x % 32, column = blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32;
  if (column >= column_count) return;
  sample += column * column_stride;
  const double origin = (float)sample[0];
  double sum = 0, squares = 0;
#pragma unroll 8
  for (int row = lane; row < row_count; row += 32) {
    const double offset = (float)sample[row * row_stride] - origin;
    sum += offset, squares += offset * offset;
  }
  const double mean = sum_warp(sum) / row_count;
  const double deviation = sqrt(sum_warp(squares) / row_count - mean * mean);
  const double scale = floor_to_power_of_two(deviation), center = origin + mean;
  if (lane) return;
  scales[column] = scale;
  shifts[column] = (float)(deviation > 0 ? rint(center / scale * 4) * scale / 4 : center);
}
