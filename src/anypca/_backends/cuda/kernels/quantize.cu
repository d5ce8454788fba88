// Writes float16 (x - shift) * sqrt_weight / scale * gain, row-major and zero-padded to whole slabs,
// and the column moments of each strip of rows. Each slab has its own gain.
// Macros: those of rows.cuh, THREADS per block, and STRIP_ROWS per thread.
#include "rows.cuh"

constexpr int TILE_ROWS = 8;

extern "C" __global__ void __launch_bounds__(THREADS, VECTOR_AXIS < 0 ? 1 : 2) quantize(
    const Input* X, long long row_stride, long long column_stride, long long row_count,
    int column_count, const double* shifts, const double* scales, const float* sqrt_weights,
    const float* __restrict__ gains, int slab_rows, int strip_count, int padded_width,
    uint2* __restrict__ quantized,  // null if only the moments are required
    Vector<float, 4>* __restrict__ moments) {  // (strips, 2, padded_width): sums and squares
  const int vector_count = padded_width / 4;
  const long long index = (long long)blockIdx.x * THREADS + threadIdx.x;
  const long long strip = index / vector_count, first_row = strip * STRIP_ROWS;
  const int vector = index % vector_count;
  if (strip >= strip_count) return;
  const ColumnReader reader(
      X, row_stride, column_stride, row_count, column_count, shifts, scales, sqrt_weights, 4 * vector);
  float factor[4];
#pragma unroll
  for (int j = 0; j < 4; j++) factor[j] = reader.inverse_scale[j] * gains[first_row / slab_rows];

  Vector<float, 4> sums = {}, squares = {};
#pragma unroll 1
  for (long long row = first_row; row < first_row + STRIP_ROWS; row += TILE_ROWS) {
    float y[TILE_ROWS][4];
    reader.read_tile(row, y, sums.values, squares.values);
    if (!quantized) continue;
#pragma unroll
    for (int i = 0; i < TILE_ROWS; i++)
      quantized[(row + i) * vector_count + vector] = {
          pack_half2(y[i][0] * factor[0], y[i][1] * factor[1]),
          pack_half2(y[i][2] * factor[2], y[i][3] * factor[3])};
  }
  moments[2 * strip * vector_count + vector] = sums;
  moments[(2 * strip + 1) * vector_count + vector] = squares;
}
