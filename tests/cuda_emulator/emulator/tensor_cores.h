// The register and shared-memory layouts of mma and wgmma, as the PTX manual gives them.
#include "adder.h"
#include "scheduler.h"

extern "C" void execute_warp_product(Thread* lanes) {
  float left[16][16], right[16][8], sums[16][8];
  auto get_sum = [&](int lane, int i) -> float& { return sums[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2]; };
  for (int lane = 0; lane < 32; lane++) {
    const int g = lane / 4, t = lane % 4;
    const auto *a = (const _Float16*)lanes[lane].operands[1], *b = (const _Float16*)lanes[lane].operands[2];
    for (int i = 0; i < 8; i++) left[i / 4 * 8 + 2 * t + i % 2][g + i / 2 % 2 * 8] = a[i];
    for (int i = 0; i < 4; i++) right[i / 2 * 8 + 2 * t + i % 2][g] = b[i];
    for (int i = 0; i < 4; i++) get_sum(lane, i) = ((float*)lanes[lane].operands[0])[i];
  }
  accumulate_product(*left, *right, 16, 16, 8, *sums);
  for (int lane = 0; lane < 32; lane++)
    for (int i = 0; i < 4; i++) ((float*)lanes[lane].operands[0])[i] = get_sum(lane, i);
}

// Reads rows from `first` on of an unswizzled K-major operand, transposed.
template <int COUNT>
static void read_operand(const char* shared, unsigned long long descriptor, int first, float (&target)[16][COUNT]) {
  auto get_field = [&](int bit) { return (descriptor >> bit & 0x3fff) * 16; };
  for (int row = 0; row < COUNT; row++)
    for (int half = 0; half < 2; half++) {
      const char* source = shared + get_field(0) + half * get_field(16) + (first + row) / 8 * get_field(32) + row % 8 * 16;
      for (int k = 0; k < 8; k++) target[8 * half + k][row] = ((const _Float16*)source)[k];
    }
}

// Completes this warp's 16 rows of the products that are being waited for.
extern "C" void execute_warpgroup_products(Thread* lanes) {
  static float left[16][16], right[16][256], sums[16][256];
  auto for_each_sum = [&](auto action) {
    for (int lane = 0; lane < 32; lane++)
      for (int i = 0; i < 128; i++)
        action(((float*)lanes[lane].operands[0])[i], sums[lane / 4 + i / 2 % 2 * 8][i / 4 * 8 + lane % 4 * 2 + i % 2]);
  };
  for_each_sum([](float& in_register, float& sum) { sum = in_register; });
  int count = 0;
  for (; count < lanes->product_count && lanes->products[count].group < *(const int*)lanes->operands[1]; count++) {
    const Product& product = lanes->products[count];
    if (!product.accumulates) __builtin_memset(sums, 0, sizeof sums);
    read_operand(lanes->shared, product.a, lanes->thread_index.x % 128 / 32 * 16, left);
    read_operand(lanes->shared, product.b, 0, right);
    accumulate_product(*left, *right, 16, 16, 256, *sums);
  }
  for_each_sum([](float& in_register, float& sum) { in_register = sum; });
  for (Thread* thread = lanes; thread < lanes + 32; thread++) {
    thread->product_count -= count;
    for (int i = 0; i < thread->product_count; i++) thread->products[i] = thread->products[i + count];
  }
}
