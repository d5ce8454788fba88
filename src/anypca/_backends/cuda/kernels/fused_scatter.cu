// Quantization and the upper block triangle of the product in one kernel, for sm_90a.
//
// X is read once. Quantizer warps write float16 stages of 64 rows to a ring buffer that is small
// enough to stay in the L2 cache. Each product block holds one 128 x 256 tile of the product in
// registers. The tiles of a triangle form a group, and group g takes stages g, g + group_count...
//
// A product block has eight multiplier warps, one loader warp and three quantizer warps. All warps
// of the remaining blocks are quantizers. All blocks must be resident at once.
//
// Macros: those of rows.cuh, and TASK_ROWS, which a quantizer converts between two signals.
#include "rows.cuh"

constexpr int WARPS = 12, MULTIPLIER_WARPS = 8, QUANTIZER_WARPS = WARPS - MULTIPLIER_WARPS - 1;
constexpr int STAGE_ROWS = 64, PANEL_COLUMNS = 128, TILE_ROWS = 16, PIPELINE_DEPTH = 4;
constexpr int TASKS_PER_STAGE = STAGE_ROWS / TASK_ROWS;

// A stage of one panel, in the unswizzled layout that wgmma reads. Each uint4 holds eight rows of
// one column. Columns are permuted within the panel, so that a warp stores whole cache lines.
struct Panel { uint4 vectors[PANEL_COLUMNS / 8][STAGE_ROWS / 8][8]; };

__device__ __forceinline__ int get_column(int position) {
  return position / PANEL_COLUMNS * PANEL_COLUMNS + position % 32 * 4 + position % PANEL_COLUMNS / 32;
}

// Cumulative counts for one slot of the ring buffer, each in its own cache line.
struct SlotCounters { int written, padding[31], loaded, more_padding[31]; };

struct Pipeline {
  Panel panels[PIPELINE_DEPTH][3];  // the tile's two column panels, and its row panel
  Barrier full[PIPELINE_DEPTH], empty[PIPELINE_DEPTH];
};

struct Tile {
  int row_panel, column_panel;  // it spans `column_panel` and the next
  __device__ explicit Tile(int index) : row_panel(index), column_panel(0) {
    while (row_panel >= column_panel + 2) column_panel += 2, row_panel -= column_panel;
  }
  __device__ bool is_on_diagonal() const { return row_panel >= column_panel; }
};

struct Schedule {
  Panel* ring;  // (slots, panels)
  SlotCounters* counters;
  const float* gains;  // (slabs of a group, groups)
  int* timeout_count;
  int slot_count, panel_count, tile_count, group_count, stage_count, slab_stages, polls_left;

  __device__ float get_gain(int stage) const {
    return gains[stage / (group_count * slab_stages) * group_count + stage % group_count];
  }

  // After a timeout this thread no longer waits, and the result is discarded.
  __device__ void wait_until(const int* counter, int expected) {
    while (polls_left && load_acquire(counter) < expected) {
      yield_to_other_blocks();
      if (--polls_left == 0) increment_relaxed(timeout_count);
    }
  }
};

__device__ __forceinline__ void quantize_stages(
    Schedule schedule, const ColumnReader& reader, int panel, int first_task, int task_step,
    double* moments) {
  const int lane = threadIdx.x % 32;
  double total_sums[4] = {}, total_squares[4] = {};
#pragma unroll 1
  for (int task = first_task; task < schedule.stage_count * TASKS_PER_STAGE; task += task_step) {
    const int stage = task / TASKS_PER_STAGE, slot = stage % schedule.slot_count;
    const float gain = schedule.get_gain(stage);
    Panel& target = schedule.ring[slot * schedule.panel_count + panel];
    if (lane == 0)
      schedule.wait_until(&schedule.counters[slot].loaded, stage / schedule.slot_count * schedule.tile_count);
    __syncwarp();

    float sums[4] = {}, squares[4] = {};
#pragma unroll 1
    for (int offset = 0; offset < TASK_ROWS; offset += TILE_ROWS) {
      float y[TILE_ROWS][4];
      reader.read_tile((long long)task * TASK_ROWS + offset, y, sums, squares);
      const int row = task % TASKS_PER_STAGE * TASK_ROWS + offset;
#pragma unroll
      for (int j = 0; j < 4; j++) {
        const float factor = reader.inverse_scale[j] * gain;
        auto pack_rows = [&](int i) { return pack_half2(y[i][j] * factor, y[i + 1][j] * factor); };
#pragma unroll
        for (int i = 0; i < TILE_ROWS; i += 8)
          target.vectors[4 * j + lane / 8][(row + i) / 8][lane % 8] = {
              pack_rows(i), pack_rows(i + 2), pack_rows(i + 4), pack_rows(i + 6)};
      }
    }
    __syncwarp();
    if (lane == 0) increment_release(&schedule.counters[slot].written);
#pragma unroll
    for (int j = 0; j < 4; j++) total_sums[j] += sums[j], total_squares[j] += squares[j];
  }
  const int width = schedule.panel_count * PANEL_COLUMNS;
  moments += 2ll * first_task * width + panel * PANEL_COLUMNS + 4 * lane;
#pragma unroll
  for (int j = 0; j < 4; j++) moments[j] = total_sums[j], moments[width + j] = total_squares[j];
}

__device__ __forceinline__ void load_stages(Schedule schedule, Pipeline& pipeline, Tile tile, int group) {
  const int lane = threadIdx.x % 32;
  const int tasks_per_slot = TASKS_PER_STAGE * schedule.panel_count;
  int ready_count = 0;
  for (int step = 0, stage = group; stage < schedule.stage_count; step++, stage += schedule.group_count) {
    // A poll takes most of a stage's time, so the lanes poll several consecutive stages at once.
    while (!ready_count && schedule.polls_left) {
      const int polled = stage + lane * schedule.group_count;
      const bool is_ready = lane < 8 && load_acquire(&schedule.counters[polled % schedule.slot_count].written) >=
                                            (polled / schedule.slot_count + 1) * tasks_per_slot;
      ready_count = __ffs(~__ballot_sync(ALL_LANES, is_ready)) - 1;
      __syncwarp();
      if (ready_count) fence_bulk_copies();
      else if (yield_to_other_blocks(); --schedule.polls_left == 0) increment_relaxed(schedule.timeout_count);
    }
    ready_count--;
    if (lane == 0) {
      const int buffer = step % PIPELINE_DEPTH;
      const Panel* source = schedule.ring + stage % schedule.slot_count * schedule.panel_count;
      Panel* target = pipeline.panels[buffer];
      Barrier* full = &pipeline.full[buffer];
      wait_for_barrier(&pipeline.empty[buffer], (step / PIPELINE_DEPTH + 1) % 2);
      arrive_expecting_bytes(full, (tile.is_on_diagonal() ? 2 : 3) * sizeof(Panel));
      copy_bulk((uint4*)target, (const uint4*)(source + tile.column_panel), 2 * sizeof(Panel), full);
      if (!tile.is_on_diagonal())
        copy_bulk((uint4*)(target + 2), (const uint4*)(source + tile.row_panel), sizeof(Panel), full);
    }
    __syncwarp();
  }
}

// The descriptor of 16 rows from `vectors` on: 128 bytes to the next 8 rows, 1024 to the next 8 columns.
__device__ __forceinline__ unsigned long long describe_operand(const uint4* vectors) {
  return to_shared_address(vectors) / 16 % (1 << 14) | 128ull / 16 << 16 | 1024ull / 16 << 32;
}

// Tensor cores truncate their sums, so each slab's product is added to `products` outside them.
__device__ __forceinline__ void multiply_stages(
    const Schedule& schedule, Pipeline& pipeline, Tile tile, int group, float4* products) {
  const int row_buffer = tile.is_on_diagonal() ? tile.row_panel - tile.column_panel : 2;
  const int step_count = (schedule.stage_count - group + schedule.group_count - 1) / schedule.group_count;
  auto release_buffer = [&](int step) {
    if (threadIdx.x % 32 == 0) arrive_at_barrier(&pipeline.empty[step % PIPELINE_DEPTH]);
  };
  float sum[128] = {};
  int slot = group % schedule.slot_count;
  for (int first = 0; first < step_count; first += schedule.slab_stages) {
    const int last = min(first + schedule.slab_stages, step_count) - 1;
    const float gain = schedule.get_gain(first * schedule.group_count + group);
#pragma unroll 1
    for (int step = first; step <= last; step++) {
      const Panel* panels = pipeline.panels[step % PIPELINE_DEPTH];
      wait_for_barrier(&pipeline.full[step % PIPELINE_DEPTH], step / PIPELINE_DEPTH % 2);
      const auto rows = describe_operand(panels[row_buffer].vectors[threadIdx.x / 128 * 8][0]);
      const auto columns = describe_operand(panels[0].vectors[0][0]);
      begin_warpgroup_products();
#pragma unroll
      for (int i = 0; i < STAGE_ROWS / 16; i++)
        multiply_warpgroup(sum, rows + 16 * i, columns + 16 * i, i > 0 || step > first);
      commit_warpgroup_products();
      if (threadIdx.x == 0) increment_relaxed(&schedule.counters[slot].loaded);
      slot += schedule.group_count;
      if (slot >= schedule.slot_count) slot -= schedule.slot_count;
      wait_for_warpgroup_products<1>(sum);
      if (step > first) release_buffer(step - 1);
    }
    wait_for_warpgroup_products<0>(sum);
    release_buffer(last);
    const float weight = __frcp_rn(gain * gain);
#pragma unroll
    for (int i = 0; i < 32; i++)
      add_to_global(products + 32 * MULTIPLIER_WARPS * i + threadIdx.x,
                    {sum[4 * i] * weight, sum[4 * i + 1] * weight, sum[4 * i + 2] * weight, sum[4 * i + 3] * weight});
  }
}

constexpr int TILE_VECTORS = 32 * 32 * MULTIPLIER_WARPS;

// `counters`, `timeout_count` and `products` (groups, tiles, TILE_VECTORS) must be zeroed.
// `moments` is (quantizers per panel, 2, padded width): sums and squares, as in rows.cuh.
extern "C" __global__ void __launch_bounds__(32 * WARPS, 1) accumulate_scatter(
    const Input* X, long long row_stride, long long column_stride, long long row_count,
    int column_count, const double* shifts, const double* scales, const float* sqrt_weights,
    const float* gains, int slab_stages, int panel_count, int group_count, int quantizers_per_panel,
    Panel* ring, int slot_count, SlotCounters* counters, int max_polls, int* timeout_count,
    float4* products, double* moments) {
  Pipeline& pipeline = *get_dynamic_shared<Pipeline>();
  const int tile_count = panel_count / 2 * (panel_count / 2 + 1), product_blocks = group_count * tile_count;
  const int stage_count = (row_count + STAGE_ROWS - 1) / STAGE_ROWS;
  const Schedule schedule = {ring, counters, gains, timeout_count, slot_count, panel_count,
                             tile_count, group_count, stage_count, slab_stages, max_polls};
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0), block = blockIdx.x;
  if (threadIdx.x < PIPELINE_DEPTH) {
    initialize_barrier(&pipeline.full[threadIdx.x], 1);
    initialize_barrier(&pipeline.empty[threadIdx.x], MULTIPLIER_WARPS);
  }
  __syncthreads();

  if (block < product_blocks && warp < MULTIPLIER_WARPS) {
    multiply_stages(schedule, pipeline, Tile(block % tile_count), block / tile_count, products + block * TILE_VECTORS);
  } else if (block < product_blocks && warp == MULTIPLIER_WARPS) {
    load_stages(schedule, pipeline, Tile(block % tile_count), block / tile_count);
  } else {
    const int quantizer = block < product_blocks
        ? block * QUANTIZER_WARPS + warp - MULTIPLIER_WARPS - 1
        : product_blocks * QUANTIZER_WARPS + (block - product_blocks) * WARPS + warp;
    const int panel = quantizer % panel_count, index = quantizer / panel_count;
    if (index >= quantizers_per_panel) return;
    const ColumnReader reader(X, row_stride, column_stride, row_count, column_count, shifts, scales,
                              sqrt_weights, panel * PANEL_COLUMNS + threadIdx.x % 32 * 4);
    quantize_stages(schedule, reader, panel, index, quantizers_per_panel, moments);
  }
}

// Adds the groups' tiles in float64, and writes both triangles of `scatter`: NaN after a timeout.
extern "C" __global__ void assemble_scatter(
    const Vector<float, 4>* __restrict__ products, int group_count, int tile_count,
    const int* timeout_count, int column_count, double* __restrict__ scatter) {
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  const int thread = index % (32 * MULTIPLIER_WARPS), vector = index % TILE_VECTORS / (32 * MULTIPLIER_WARPS);
  const Tile tile(index / TILE_VECTORS);
  double total[4] = {};
  for (int group = 0; group < group_count; group++) {
    const Vector<float, 4> part = products[group * tile_count * TILE_VECTORS + index];
#pragma unroll
    for (int i = 0; i < 4; i++) total[i] += part.values[i];
  }
#pragma unroll
  for (int i = 0; i < 4; i++) {
    const int row_position = tile.row_panel * PANEL_COLUMNS + thread / 32 * 16 + i / 2 * 8 + thread % 32 / 4;
    const int column_position = tile.column_panel * PANEL_COLUMNS + 8 * vector + thread % 4 * 2 + i % 2;
    const int row = get_column(row_position), column = get_column(column_position);
    if (row_position <= column_position && max(row, column) < column_count)
      scatter[row * column_count + column] = scatter[column * column_count + row] =
          *timeout_count ? get_nan() : total[i];
  }
}
