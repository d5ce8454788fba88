// Householder reduction of a symmetric float64 matrix that is held in registers and shared memory.
//
// Each block holds ROWS rows. In step j the blocks exchange one pair per row, (A x)_i and
// A[i, j + 1], from which each derives the reflector redundantly. A step therefore needs one
// grid-wide exchange and no grid barrier. All blocks must be resident at once.
//
// Macros: THREADS per block; ROWS per block, a power of two up to 32; COLUMNS per thread, of which
// SHARED_COLUMNS are in shared memory. The matrix size is at most THREADS * COLUMNS.
#include "common.cuh"

constexpr int WARPS = THREADS / 32;
constexpr long long UNWRITTEN = -1;  // a NaN bit pattern, with which the caller fills `exchange`

struct Shared {
  double row_sums[WARPS][ROWS], norm_sums[WARPS], dot_sums[WARPS];
  double next_column[ROWS], row_p[ROWS], row_u[ROWS], pivot_x, pivot_p;
  double matrix[SHARED_COLUMNS * ROWS * THREADS + 1];
};

// Sums ROWS values over the warp. Lane l returns the sum for row l / (32 / ROWS).
template <int COUNT = ROWS / 2, int OFFSET = 16>
__device__ __forceinline__ double sum_rows_warp(double (&values)[ROWS], int lane) {
  const bool is_upper = lane & OFFSET;
#pragma unroll
  for (int r = 0; r < COUNT; r++) {
    const double sent = is_upper ? values[r] : values[r + COUNT];
    values[r] = (is_upper ? values[r + COUNT] : values[r]) + __shfl_xor_sync(ALL_LANES, sent, OFFSET);
  }
  if constexpr (COUNT == 0) values[0] += __shfl_xor_sync(ALL_LANES, values[0], OFFSET);
  if constexpr (OFFSET > 1) return sum_rows_warp<COUNT / 2, OFFSET / 2>(values, lane);
  else return values[0];
}

// A pairwise sum, whose latency is logarithmic in COUNT.
template <int COUNT, int STRIDE = 1> __device__ __forceinline__ double sum_array(const double* values) {
  if constexpr (COUNT == 1) return values[0];
  else return sum_array<COUNT / 2, STRIDE>(values) + sum_array<COUNT / 2, STRIDE>(values + COUNT / 2 * STRIDE);
}

// Never returns UNWRITTEN.
__device__ __forceinline__ long long encode_value(double value) {
  return __double_as_longlong(value == value ? value : get_nan());
}

// matrix / scale = Q T Q^T, where Q = H_0 H_1 ... and H_j = I - u u^T / divisors[i], with u row i
// of `reflectors` and i = size - 1 - j. A timeout makes T NaN. The caller zeroes `reflectors`.
extern "C" __global__ void __launch_bounds__(THREADS, 1) tridiagonalize(
    const double* __restrict__ matrix, int size, longlong2* exchange, int max_polls,
    double* diagonal, double* off_diagonal, double* scale, double* reflectors, double* divisors) {
  Shared& shared = *get_dynamic_shared<Shared>();
  const int thread = threadIdx.x, lane = thread % 32, warp = thread / 32;
  const int first_row = blockIdx.x * ROWS;
  const bool writes_output = blockIdx.x == gridDim.x - 1;

  double max_diagonal = 0;
  for (int i = thread; i < size; i += THREADS) max_diagonal = fmax(max_diagonal, fabs(matrix[i * size + i]));
  max_diagonal = max_warp(max_diagonal);
  if (lane == 0) shared.dot_sums[warp] = max_diagonal;
  if (thread < ROWS) shared.row_p[thread] = shared.row_u[thread] = 0;
  __syncthreads();
  for (int w = 0; w < WARPS; w++) max_diagonal = fmax(max_diagonal, shared.dot_sums[w]);
  const double inverse_scale = 1 / floor_to_power_of_two(max_diagonal);
  if (writes_output && thread == 0) {
    *scale = floor_to_power_of_two(max_diagonal), diagonal[0] = matrix[0] * inverse_scale;
    off_diagonal[size - 1] = 0, divisors[0] = 1;
  }

  double registers[ROWS][COLUMNS - SHARED_COLUMNS], x[COLUMNS];
  auto a = [&](int r, int c) -> double& {
    return c < SHARED_COLUMNS ? shared.matrix[(c * ROWS + r) * THREADS + thread] : registers[r][c - SHARED_COLUMNS];
  };
#pragma unroll
  for (int c = 0; c < COLUMNS; c++) {
    const int column = c * THREADS + thread;
    x[c] = column > 0 && column < size ? matrix[column] * inverse_scale : 0;
#pragma unroll
    for (int r = 0; r < ROWS; r++)
      a(r, c) = first_row + r < size && column < size ? matrix[(first_row + r) * size + column] * inverse_scale : 0;
  }

  int polls_left = max_polls;
  const int step_count = min(size, first_row + ROWS) - 1;
  for (int j = 0; j < step_count; j++) {
    double sums[ROWS] = {}, norm = 0;
#pragma unroll
    for (int c = 0; c < COLUMNS; c++) {
      if ((c + 1) * THREADS <= j + 1) continue;
      norm += x[c] * x[c];
#pragma unroll
      for (int r = 0; r < ROWS; r++) sums[r] += a(r, c) * x[c];
      if (c * THREADS + thread == j + 1) {
        shared.pivot_x = x[c];
#pragma unroll
        for (int r = 0; r < ROWS; r++) shared.next_column[r] = a(r, c);
      }
    }
    const double row_sum = sum_rows_warp(sums, lane);
    norm = sum_warp(norm);
    if (lane % (32 / ROWS) == 0) shared.row_sums[warp][lane / (32 / ROWS)] = row_sum;
    if (lane == 0) shared.norm_sums[warp] = norm;
    __syncthreads();

    longlong2* slots = exchange + (long long)j * size;
    if (thread < ROWS && first_row + thread < size)
      store_relaxed(slots + first_row + thread,
                    {encode_value(sum_array<WARPS, ROWS>(&shared.row_sums[0][thread])),
                     encode_value(shared.next_column[thread])});
    norm = sum_array<WARPS>(shared.norm_sums);
    const bool reflects = !(norm < 1e-200);
    const double alpha = shared.pivot_x, beta = reflects ? -copysign(sqrt(norm), alpha) : 0;
    const double divisor = reflects ? norm - alpha * beta : 1, gamma = reflects ? __drcp_rn(divisor) : 0;

    longlong2 received[COLUMNS];
#pragma unroll
    for (int c = 0; c < COLUMNS; c++) {
      const int column = c * THREADS + thread;
      received[c].x = received[c].y = column > j && column < size ? UNWRITTEN : 0;
    }
    for (; polls_left; polls_left--, yield_to_other_blocks()) {
      bool is_pending = false;
#pragma unroll
      for (int c = 0; c < COLUMNS; c++)
        if (received[c].x == UNWRITTEN || received[c].y == UNWRITTEN)
          received[c] = load_relaxed(slots + c * THREADS + thread);
#pragma unroll
      for (int c = 0; c < COLUMNS; c++)
        is_pending |= received[c].x == UNWRITTEN || received[c].y == UNWRITTEN;
      if (!is_pending) break;
    }

    double p[COLUMNS], u[COLUMNS], dot = 0;
#pragma unroll
    for (int c = 0; c < COLUMNS; c++) {
      const int column = c * THREADS + thread;
      u[c] = column == j + 1 ? alpha - beta : x[c];
      x[c] = __longlong_as_double(received[c].y);
      p[c] = gamma * (__longlong_as_double(received[c].x) - beta * x[c]);
      dot += p[c] * u[c];
      if (column == j + 1) shared.pivot_p = p[c];
      if (unsigned(column - first_row) < ROWS)
        shared.row_p[column - first_row] = p[c], shared.row_u[column - first_row] = u[c];
    }
    dot = sum_warp(dot);
    if (lane == 0) shared.dot_sums[warp] = dot;
    __syncthreads();

    const double correction = 0.5 * gamma * sum_array<WARPS>(shared.dot_sums);
    const double pivot_u = alpha - beta, pivot_w = shared.pivot_p - correction * pivot_u;
    double (&w)[COLUMNS] = p;
#pragma unroll
    for (int c = 0; c < COLUMNS; c++) w[c] -= correction * u[c];
#pragma unroll
    for (int r = 0; r < ROWS; r++) {
      const double row_u = shared.row_u[r], row_w = shared.row_p[r] - correction * row_u;
#pragma unroll
      for (int c = 0; c < COLUMNS; c++)
        if (c >= SHARED_COLUMNS || (c + 1) * THREADS > j + 1)
          a(r, c) = fma(-row_u, w[c], fma(-row_w, u[c], a(r, c)));
    }
#pragma unroll
    for (int c = 0; c < COLUMNS; c++) {
      const int column = c * THREADS + thread;
      x[c] = fma(-pivot_u, w[c], fma(-pivot_w, u[c], x[c]));
      if (writes_output && column > j && column < size) {
        reflectors[(size - 1 - j) * size + column] = reflects ? u[c] : 0;
        if (column == j + 1) diagonal[column] = x[c], off_diagonal[j] = beta, divisors[size - 1 - j] = divisor;
      }
      if (column == j + 1) x[c] = 0;
    }
  }
}
