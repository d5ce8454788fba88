// scores = (x - shift) @ matrix + bias on tensor cores, with the accuracy of float32.
//
// Each operand is the sum of a high and a low float16, and three of their four products are added.
// Powers of two keep both parts in range: one per column, one per component, and one per chunk of
// 32 values in a row. Tensor cores truncate their sums, so chunks are added outside them.
//
// Macros: Input and Output, the element types; VECTOR_AXIS, as in rows.cuh; TILES of 8 components
// per block; THREADS per block, which is also its number of rows; TILE_BATCH, the number of tiles
// whose products may overlap.
#include "common.cuh"

constexpr int CHUNK = 32, STAGES = 3;
// The largest operand of a product is in [2^TOP_EXPONENT, 2^(TOP_EXPONENT + 1)).
constexpr int TOP_EXPONENT = 14;
// Relative to the largest score. The operands have this range beyond float32's precision.
constexpr double MIN_SCORE_SCALE = 0x1p-15;

// The operands for one group of components and one chunk of columns. The order of a product's
// inner index is arbitrary, so lane 4 g + t takes columns 4 t to 4 t + 3 of each half of a chunk.
struct Operands {
  uint4 fragments[TILES][2][32];  // (high, high, low, low), by half of the chunk and by lane
  Vector<float, 4> shift[CHUNK / 4], factor[CHUNK / 4];
};

// One warp per component: the root mean square of the terms of its score, in a typical row.
extern "C" __global__ void measure_scores(
    const double* __restrict__ matrix, long long column_stride, long long component_stride,
    int column_count, const double* __restrict__ variances, double* magnitudes) {
  double sum = 0;
#pragma unroll 8
  for (int column = threadIdx.x; column < column_count; column += 32) {
    const double value = matrix[column * column_stride + blockIdx.x * component_stride];
    sum += variances[column] * value * value;
  }
  sum = sum_warp(sum);
  if (threadIdx.x == 0) magnitudes[blockIdx.x] = sqrt(sum);
}

// One warp per column, including the padding. Writes `operands` (groups, chunks), and for each
// component the gain that undoes its scaling.
extern "C" __global__ void pack_operands(
    const double* __restrict__ matrix, long long column_stride, long long component_stride,
    int column_count, int component_count, const double* __restrict__ shifts,
    const double* __restrict__ magnitudes, Operands* operands, float* gains) {
  const int lane = threadIdx.x, column = blockIdx.x, chunk_count = gridDim.x / CHUNK;
  const int group_size = 8 * TILES, offset = column % CHUNK;
  double max_magnitude = 0;
  for (int c = lane; c < component_count; c += 32) max_magnitude = fmax(max_magnitude, magnitudes[c]);
  const double min_scale = max_warp(max_magnitude) * MIN_SCORE_SCALE;
  auto get_scale = [&](int c) { return floor_to_power_of_two(fmax(magnitudes[c], min_scale)); };
  auto load_scaled = [&](int c) {
    if (column >= column_count || c >= component_count) return 0.0;
    return matrix[column * column_stride + c * component_stride] / get_scale(c);
  };

  // A value is scaled by its largest contribution to any score. An outlier in a column of little
  // weight therefore does not determine the scale of its chunk.
  double influence = 0;
  for (int c = lane; c < component_count; c += 32) influence = fmax(influence, fabs(load_scaled(c)));
  influence = max_warp(influence);
  const double factor = floor_to_power_of_two(influence);

  for (int c = lane; c < (component_count + group_size - 1) / group_size * group_size; c += 32) {
    Operands& target = operands[c / group_size * chunk_count + column / CHUNK];
    Float16* parts = (Float16*)&target.fragments[c % group_size / 8][offset / 16][c % 8 * 4 + offset % 16 / 4];
    const float value = load_scaled(c) / factor * (1 << TOP_EXPONENT);
    parts[offset % 4] = value;
    parts[offset % 4 + 4] = value - parts[offset % 4];
    if (c % group_size == 0) {
      target.shift[offset / 4].values[offset % 4] = column < column_count ? shifts[column] : 0;
      target.factor[offset / 4].values[offset % 4] = influence > 0 ? factor : 0;
    }
    if (column == 0 && c < component_count) gains[c] = get_scale(c) / (1 << TOP_EXPONENT);
  }
}

// Splits this lane's eight values of one row, and returns the scale that their product needs.
__device__ __forceinline__ float split_row(
    const Vector<Input, 4> (&x)[2], const Operands& operands, int t,
    unsigned (&high)[2][2], unsigned (&low)[2][2]) {
  float y[8], largest = 0;
#pragma unroll
  for (int half = 0; half < 2; half++) {
    const Vector<float, 4> shift = operands.shift[4 * half + t], factor = operands.factor[4 * half + t];
#pragma unroll
    for (int j = 0; j < 4; j++) {
      y[4 * half + j] = ((float)x[half].values[j] - shift.values[j]) * factor.values[j];
      largest = fmaxf(largest, fabsf(y[4 * half + j]));
    }
  }
  largest = fmaxf(largest, __shfl_xor_sync(ALL_LANES, largest, 1));
  largest = fmaxf(largest, __shfl_xor_sync(ALL_LANES, largest, 2));
  const int exponent = max((__float_as_int(largest) >> 23) - TOP_EXPONENT, 1);
  const float scale = __int_as_float((254 - exponent) << 23);
#pragma unroll
  for (int i = 0; i < 4; i++) {
    const float first = y[2 * i] * scale, second = y[2 * i + 1] * scale;
    const float2 rounded = unpack_half2(high[i / 2][i % 2] = pack_half2(first, second));
    low[i / 2][i % 2] = pack_half2(first - rounded.x, second - rounded.y);
  }
  return __int_as_float(exponent << 23);
}

// Each warp keeps the scores of 32 rows in registers. The first `stored_count` scores of each row
// are stored. `squares` (row blocks, components) receives the sums of squares of all scores, and
// is not finite where a stored score is not.
extern "C" __global__ void __launch_bounds__(THREADS, 256 / THREADS) project(
    const Input* X, long long row_stride, long long column_stride,
    long long row_count, int column_count, const Operands* __restrict__ operands,
    const float* gains, const double* biases, int component_count,
    int stored_count, Output* scores, double* squares) {
  Operands* stages = get_dynamic_shared<Operands>();
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, g = lane / 4, t = lane % 4;
  // Blocks that read the same rows are adjacent, so that only the first misses the L2 cache.
  const int group_count = (component_count + 8 * TILES - 1) / (8 * TILES);
  const int group = blockIdx.x % group_count, row_block = blockIdx.x / group_count;
  const int chunk_count = (column_count + CHUNK - 1) / CHUNK;
  const long long block_row = (long long)row_block * THREADS;
  const int last_row = min((long long)THREADS, row_count - block_row) - 1;
  X += block_row * row_stride, operands += group * chunk_count;

  auto load_operands = [&](int chunk) {
    constexpr int COUNT = sizeof(Operands) / sizeof(uint4);
#pragma unroll
    for (int i = 0; i < COUNT; i += THREADS)
      if (chunk < chunk_count && i + threadIdx.x < COUNT)
        copy_async((uint4*)(stages + chunk % STAGES) + i + threadIdx.x,
                   (const uint4*)(operands + chunk) + i + threadIdx.x);
    commit_copies();
  };
  // Indices are clamped. A column past the last has a factor of 0, and such a row is not stored.
  Vector<Input, 4> x[4][2];  // rows g, g + 8, g + 16 and g + 24 of the warp
  auto load_rows = [&](int chunk) {
#pragma unroll
    for (int i = 0; i < 8; i++) {
      const Input* row = X + min(32 * warp + i / 2 * 8 + g, last_row) * row_stride;
      const int column = CHUNK * chunk + i % 2 * 16 + 4 * t;
      if constexpr (VECTOR_AXIS == 1) {
        x[i / 2][i % 2] = *(const Vector<Input, 4>*)(row + min(column, column_count - 4));
      } else {
#pragma unroll
        for (int j = 0; j < 4; j++)
          x[i / 2][i % 2].values[j] = row[min(column + j, column_count - 1) * column_stride];
      }
    }
  };

  float sums[TILES][2][4] = {};
  for (int chunk = 0; chunk < STAGES - 1; chunk++) load_operands(chunk);
  load_rows(0);
  wait_for_copies<0>();
  __syncthreads();
#pragma unroll 1
  for (int chunk = 0; chunk < chunk_count; chunk++) {
    const Operands& stage = stages[chunk % STAGES];

    unsigned high[2][2][4], low[2][2][4];  // by 16 rows, and by half of the chunk
    float row_scale[4];
#pragma unroll
    for (int r = 0; r < 4; r++) {
      unsigned row_high[2][2], row_low[2][2];
      row_scale[r] = split_row(x[r], stage, t, row_high, row_low);
#pragma unroll
      for (int i = 0; i < 4; i++) {
        high[r / 2][i / 2][i % 2 * 2 + r % 2] = row_high[i / 2][i % 2];
        low[r / 2][i / 2][i % 2 * 2 + r % 2] = row_low[i / 2][i % 2];
      }
    }
    // The compiler cannot move these loads past the barrier, so they overlap the products.
    load_rows(chunk + 1);
    wait_for_copies<0>();  // for the next chunk
    __syncthreads();
    load_operands(chunk + STAGES - 1);

#pragma unroll
    for (int tile = 0; tile < TILES; tile++) {
      // The branch also keeps the compiler from starting more products than fit the registers.
      if (tile % TILE_BATCH == 0 && (group * TILES + tile) * 8 >= component_count) break;
      const uint4 b[2] = {stage.fragments[tile][0][lane], stage.fragments[tile][1][lane]};
      float product[2][4] = {};
#pragma unroll
      for (int i = 0; i < 4; i++) {  // the small terms first, since they then lose no bits
        multiply_warp(product[i % 2], low[i % 2][i / 2], b[i / 2].x, b[i / 2].y);
        multiply_warp(product[i % 2], high[i % 2][i / 2], b[i / 2].z, b[i / 2].w);
      }
#pragma unroll
      for (int i = 0; i < 4; i++)
        multiply_warp(product[i % 2], high[i % 2][i / 2], b[i / 2].x, b[i / 2].y);
#pragma unroll
      for (int i = 0; i < 8; i++) sums[tile][i / 4][i % 4] += product[i / 4][i % 4] * row_scale[i / 2];
    }
  }

  __syncthreads();
  float* warp_squares = get_dynamic_shared<float>();  // (warps, 8 * TILES)
  scores += block_row * stored_count;
#pragma unroll
  for (int tile = 0; tile < TILES; tile++) {
    const int component = (group * TILES + tile) * 8 + 2 * t;
    float gain[2], bias[2], square[2] = {};
#pragma unroll
    for (int j = 0; j < 2; j++) {
      const int index = min(component + j, component_count - 1);
      gain[j] = gains[index], bias[j] = biases[index];
    }
#pragma unroll
    for (int r = 0; r < 4; r++) {
      const int row = 32 * warp + 8 * r + g;
      if (row > last_row) continue;
      Vector<Output, 2> pair;
#pragma unroll
      for (int j = 0; j < 2; j++) {
        const float score = sums[tile][r / 2][r % 2 * 2 + j] * gain[j] + bias[j];
        pair.values[j] = score;
        square[j] += score * score;
        if (sizeof(Output) < 4 && component + j < stored_count) square[j] += 0 * (float)pair.values[j];
      }
      Output* target = scores + (long long)row * stored_count + component;
      if (stored_count % 2 == 0) {
        if (component < stored_count) *(Vector<Output, 2>*)target = pair;
      } else {
        if (component < stored_count) target[0] = pair.values[0];
        if (component + 1 < stored_count) target[1] = pair.values[1];
      }
    }
#pragma unroll
    for (int j = 0; j < 2; j++) {
#pragma unroll
      for (int offset = 4; offset < 32; offset *= 2)
        square[j] += __shfl_xor_sync(ALL_LANES, square[j], offset);
      if (g == 0) warp_squares[(warp * TILES + tile) * 8 + 2 * t + j] = square[j];
    }
  }
  __syncthreads();
  for (int i = threadIdx.x; i < min(8 * TILES, component_count - group * 8 * TILES); i += THREADS) {
    double total = 0;
    for (int w = 0; w < THREADS / 32; w++) total += warp_squares[w * 8 * TILES + i];
    squares[(long long)row_block * component_count + group * 8 * TILES + i] = total;
  }
}
