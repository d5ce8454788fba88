// Eigenpairs of the symmetric tridiagonal matrix T from tridiagonalize.cu, in descending order.
#include "common.cuh"

// Each round divides the interval into 33 parts, and 33^11 exceeds 2^55.
constexpr int BISECTION_ROUNDS = 11;

// One warp per eigenvalue: multisection on division-free Sturm counts. Writes the eigenvalues of
// `scale` times T, which are NaN if T is not finite.
extern "C" __global__ void compute_eigenvalues(
    const double* __restrict__ diagonal, const double* __restrict__ off_diagonal,
    const double* scale, int size, double* eigenvalues) {
  const int lane = threadIdx.x % 32, index = (blockIdx.x * blockDim.x + threadIdx.x) / 32;
  double radius = 0, zero_if_finite = 0;
#pragma unroll 8
  for (int i = lane; i < size; i += 32) {
    const double row_sum = fabs(diagonal[i]) + fabs(off_diagonal[i]) + (i ? fabs(off_diagonal[i - 1]) : 0);
    radius = fmax(radius, row_sum), zero_if_finite += 0 * row_sum;
  }
  radius = max_warp(radius), zero_if_finite = sum_warp(zero_if_finite);
  const double unit = floor_to_power_of_two(radius), inverse_unit = 1 / unit;

  // (diagonal, squared off-diagonal) of T / unit, padded with eigenvalues above every shift.
  double2* entries = get_dynamic_shared<double2>();
  const int padded_size = (size + 7) / 8 * 8;
  for (int i = threadIdx.x; i < padded_size; i += blockDim.x) {
    const double coupling = i > 0 && i < size ? off_diagonal[i - 1] * inverse_unit : 0;
    entries[i] = {i < size ? diagonal[i] * inverse_unit : 4.0, fmax(coupling * coupling, 1e-40)};
  }
  __syncthreads();
  if (index >= size) return;

  double lower = -1.001 * radius * inverse_unit, step = -2 * lower;
  for (int round = 0; round < BISECTION_ROUNDS; round++) {
    step /= 33;
    const double shift = lower + (lane + 1) * step;
    double previous = 0, current = 1;
    int count_below = 0;
#pragma unroll 2
    for (int first = 0; first < padded_size; first += 8) {
      unsigned signs = unsigned(__double2hiint(current)) >> 31;
#pragma unroll
      for (int i = 0; i < 8; i++) {
        const double2 entry = entries[first + i];
        const double next = fma(entry.x - shift, current, -entry.y * previous);
        signs = __funnelshift_l(__double2hiint(next), signs, 1);
        previous = current, current = next;
      }
      count_below += __popc((signs ^ (signs >> 1)) & 255);
      const int exponent = max(__double2hiint(current) & 0x7ff00000, __double2hiint(previous) & 0x7ff00000);
      const double rescale = __hiloint2double(0x7fe00000 - exponent, 0);
      previous *= rescale, current *= rescale;
    }
    lower += step * __popc(__ballot_sync(ALL_LANES, count_below < size - index));
  }
  if (lane == 0) eigenvalues[index] = (lower + step / 2 + zero_if_finite) * unit * *scale;
}

// One warp per eigenvector: two steps of inverse iteration from a pseudo-random vector, with
// partial pivoting. Vectors of equal eigenvalues are independent, but not orthogonal.
extern "C" __global__ void compute_eigenvectors(
    const double* __restrict__ diagonal, const double* __restrict__ off_diagonal,
    const double* scale, int size, const double* eigenvalues, double* eigenvectors) {
  double* workspace = get_dynamic_shared<double>();  // 5 * (size + 1) doubles, then `size` bytes
  double* __restrict__ inverse_pivots = workspace;
  double* __restrict__ upper = workspace + (size + 1);
  double* __restrict__ second_upper = workspace + 2 * (size + 1);
  double* __restrict__ multipliers = workspace + 3 * (size + 1);
  double* __restrict__ z = workspace + 4 * (size + 1);
  bool* __restrict__ swapped = (bool*)(workspace + 5 * (size + 1));
  const int lane = threadIdx.x, index = blockIdx.x;
  const double largest = fmax(fabs(eigenvalues[0] / *scale), 1e-30), min_pivot = 1e-17 * largest;
  // The offset places the shift outside any cluster of eigenvalues that differ only by rounding.
  const double shift = eigenvalues[index] / *scale + 1e-14 * largest;
  for (int i = lane; i <= size; i += 32) {
    unsigned hash = (index * 4099u + i + 1) * 2654435761u;
    hash = (hash ^ hash >> 15) * 2246822519u, hash = (hash ^ hash >> 13) * 3266489917u;
    z[i] = i < size ? int(hash ^ hash >> 16) * 0x1p-31 : 0;
    inverse_pivots[i] = i < size ? diagonal[i] - shift : 0;
    upper[i] = i < size ? off_diagonal[i] : 0;
  }
  __syncwarp();
  if (lane == 0) {
    double pivot = inverse_pivots[0], right = upper[0], below = right;
#pragma unroll 4
    for (int i = 0; i < size; i++) {
      const double next_diagonal = inverse_pivots[i + 1], next_right = upper[i + 1];
      const bool swaps = fabs(below) > fabs(pivot);
      const double chosen = swaps ? below : pivot, chosen_right = swaps ? next_diagonal : right;
      const double inverse = __drcp_rn(fabs(chosen) < min_pivot ? copysign(min_pivot, chosen) : chosen);
      const double multiplier = (swaps ? pivot : below) * inverse;
      inverse_pivots[i] = inverse, multipliers[i] = multiplier, swapped[i] = swaps;
      upper[i] = chosen_right * inverse, second_upper[i] = swaps ? next_right * inverse : 0;
      pivot = (swaps ? right : next_diagonal) - multiplier * chosen_right;
      right = swaps ? -multiplier * next_right : next_right;
      below = next_right;
    }
  }
  for (int iteration = 0; iteration < 2; iteration++) {
    __syncwarp();
    if (lane == 0) {
      double current = z[0];
#pragma unroll 8
      for (int i = 0; i < size; i++) {
        const double next = z[i + 1], chosen = swapped[i] ? next : current;
        z[i] = chosen * inverse_pivots[i];
        current = (swapped[i] ? current : next) - multipliers[i] * chosen;
      }
      double first = 0, second = 0;
#pragma unroll 8
      for (int i = size - 1; i >= 0; i--) {
        const double value = z[i] - second_upper[i] * second - upper[i] * first;
        z[i] = value, second = first, first = value;
      }
    }
    __syncwarp();
    double norm = 0;
    for (int i = lane; i < size; i += 32) norm += z[i] * z[i];
    norm = rsqrt(sum_warp(norm));
    for (int i = lane; i < size; i += 32) eigenvectors[index * size + i] = z[i] *= norm;
  }
}
