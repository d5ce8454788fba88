// Reads, shifts and weights tiles of X, and accumulates their column moments.
// Macros: Input, the element type; VECTOR_AXIS, the axis along which aligned groups of four
// elements are contiguous, or -1 if there is none.
#pragma once
#include "common.cuh"

// One thread's view of four adjacent columns. Columns past the last repeat valid ones, and the
// caller ignores their results.
struct ColumnReader {
  const Input* __restrict__ columns[4];
  const float* __restrict__ sqrt_weights;  // square roots of the row weights, or null
  long long row_stride, row_count;
  float shift[4], inverse_scale[4];

  __device__ __forceinline__ ColumnReader(
      const Input* X, long long row_stride, long long column_stride, long long row_count,
      int column_count, const double* shifts, const double* scales, const float* sqrt_weights, int first)
      : sqrt_weights(sqrt_weights), row_stride(row_stride), row_count(row_count) {
#pragma unroll
    for (int j = 0; j < 4; j++) {
      const int column =
          VECTOR_AXIS == 1 ? min(first, column_count - 4) + j : min(first + j, column_count - 1);
      columns[j] = X + column * column_stride;
      shift[j] = shifts[column], inverse_scale[j] = 1 / (float)scales[column];
    }
  }

  // Sets y = (x - shift) * sqrt_weight, which is 0 in rows of weight 0 and past the last row.
  // Adds y * sqrt_weight to `sums` and y * y to `squares`.
  template <int ROWS> __device__ __forceinline__ void read_tile(
      long long first_row, float (&y)[ROWS][4], float (&sums)[4], float (&squares)[4]) const {
    const bool is_partial = first_row + ROWS > row_count;
    if (is_partial) load_tile<true>(first_row, y);
    else load_tile<false>(first_row, y);
    float tile_sums[4] = {}, tile_squares[4] = {};
    auto accumulate_row = [&](int i, float sqrt_weight) {
#pragma unroll
      for (int j = 0; j < 4; j++) {
        y[i][j] = sqrt_weight != 0 ? (y[i][j] - shift[j]) * sqrt_weight : 0;
        tile_sums[j] += y[i][j] * sqrt_weight, tile_squares[j] += y[i][j] * y[i][j];
      }
    };
    if (sqrt_weights || is_partial) {
#pragma unroll
      for (int i = 0; i < ROWS; i++)
        accumulate_row(i, first_row + i >= row_count ? 0 : sqrt_weights ? sqrt_weights[first_row + i] : 1);
    } else {
#pragma unroll
      for (int i = 0; i < ROWS; i++) accumulate_row(i, 1);
    }
#pragma unroll
    for (int j = 0; j < 4; j++) sums[j] += tile_sums[j], squares[j] += tile_squares[j];
  }

  template <bool CLAMPS_ROWS, int ROWS>
  __device__ __forceinline__ void load_tile(long long first_row, float (&x)[ROWS][4]) const {
    using Loaded = Vector<Input, 4>;
    auto get_row = [&](int i, int span) {
      return CLAMPS_ROWS ? min(first_row + i, row_count - span) : first_row + i;
    };
#pragma unroll
    for (int i = 0; i < ROWS; i++) {
      if constexpr (VECTOR_AXIS == 1) {
        const Loaded loaded = *(const Loaded*)(columns[0] + get_row(i, 1) * row_stride);
#pragma unroll
        for (int j = 0; j < 4; j++) x[i][j] = loaded.values[j];
      } else if constexpr (VECTOR_AXIS == 0) {
        const Loaded loaded = *(const Loaded*)(columns[i % 4] + get_row(i / 4 * 4, 4));
#pragma unroll
        for (int j = 0; j < 4; j++) x[i / 4 * 4 + j][i % 4] = loaded.values[j];
      } else {
#pragma unroll
        for (int j = 0; j < 4; j++) x[i][j] = columns[j][get_row(i, 1) * row_stride];
      }
    }
  }
};
