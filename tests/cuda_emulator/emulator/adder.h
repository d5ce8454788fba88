// Float16 products, added as Hopper's tensor cores are reported to add them.
//
// Products are exact. Each step aligns 16 of them and the running sum to the largest exponent among
// them, truncates each, adds them, and truncates the sum to float32.

constexpr int STEP_ROWS = 16, LANES = 8;
typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4)));
typedef int Ints __attribute__((vector_size(4 * LANES)));

static inline Ints get_magnitude_bits(Floats x) { return (Ints)x & 0x7fffffff; }
static inline Ints truncate_to_int(Floats x) { return __builtin_convertvector(x, Ints); }

// float32's 24 bits, and two more while they are added. Tests lower it.
extern "C" { int kept_bits = 26; }

// Adds left.T @ right to out. `rows` is a multiple of STEP_ROWS, and `width` of LANES.
extern "C" void accumulate_product(const float* left, const float* right, long rows, long height, long width,
                                   float* out) {
    for (long row = 0; row < rows; row += STEP_ROWS, left += STEP_ROWS * height, right += STEP_ROWS * width)
        for (long i = 0; i < height; ++i)
            for (long j = 0; j < width; j += LANES) {
                Floats& total = *(Floats*)(out + i * width + j);
                Floats terms[STEP_ROWS], rounded_sum = total;
                Ints largest = get_magnitude_bits(total);
                for (int r = 0; r < STEP_ROWS; ++r) {
                    terms[r] = left[r * height + i] * *(const Floats*)(right + r * width + j);
                    largest = get_magnitude_bits(terms[r]) > largest ? get_magnitude_bits(terms[r]) : largest;
                    rounded_sum += terms[r];
                }
                Ints exponent = (largest >> 23) + 1 - kept_bits;
                exponent = exponent > 1 ? exponent : 1;
                const Floats unit = (Floats)(exponent << 23), inverse_unit = (Floats)(254 - exponent << 23);
                Ints units = truncate_to_int(total * inverse_unit);
                for (int r = 0; r < STEP_ROWS; ++r) units += truncate_to_int(terms[r] * inverse_unit);

                Floats sum = __builtin_convertvector(units, Floats);  // to nearest, so step back
                const Ints is_rounded_away = units > 0 ? truncate_to_int(sum) > units : truncate_to_int(sum) < units;
                sum = (Floats)((Ints)sum + is_rounded_away);
                total = largest < 0x7f800000 ? sum * unit : rounded_sum;  // infinity and NaN propagate
            }
}
