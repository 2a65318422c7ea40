// The dense matrix product, where a GEMM spends most of the emulator's time. See dense.py.

using u32 = unsigned;
using Words = u32 __attribute__((ext_vector_type(8)));
using Ints = int __attribute__((ext_vector_type(8)));
using Floats = float __attribute__((ext_vector_type(8)));
using Doubles = double __attribute__((ext_vector_type(8)));

constexpr int LANES = 64, MAX_ITEMS = 32, SCALE_BLOCK = 32;

struct Registers {
  u32* first;
  long register_step, wave_step;

  u32* at(int index, long wave) const { return first + index * register_step + wave * wave_step; }
};

struct Format {
  long width, mantissa_bits, bias;  // an integer has no mantissa
  long largest, infinity;           // as codes
};

struct Factor {
  Registers codes;
  Format format;
  long halves;
  Registers scales;
};

struct Product {
  long waves, size, items, is_integer;
  Factor a, b;
  Registers addend, result, saturates;
  const double* scale_values;
};

namespace {

// The values of eight codes, each in the lowest WIDTH bits of its word.
template <int WIDTH>
Floats decode(const Format format, Words codes) {
  const Words top = codes << (32 - WIDTH);
  if (WIDTH == 8 && !format.mantissa_bits) return __builtin_convertvector(Ints(top) >> 24, Floats);
  if (WIDTH >= 16 && format.bias == 127) return Floats(top);
  const Ints size = Ints(codes & ((1u << (WIDTH - 1)) - 1));
  const int rebias = (127 - format.bias) << 23;
  const Floats normal = Floats((size << int(23 - format.mantissa_bits)) + rebias);
  // A denormal's exponent counts as 1, and it has no leading one.
  const Floats denormal = normal + normal - __builtin_bit_cast(float, rebias + (1 << 23));
  Ints bits = __builtin_elementwise_min(Ints(normal), Ints(denormal));
  if (WIDTH >= 8) {
    const Ints special = size == int(format.infinity) ? Ints(0x7F800000) : Ints(0x7FC00000);
    bits = size > int(format.largest) ? special : bits;
  }
  return Floats(Words(bits) | (top & 0x80000000));
}

// Lane L holds row L % SIZE, and its group of SIZE lanes says which stretch of k.
template <int SIZE, int WIDTH>
void unpack(const Product& job, const Factor factor, long wave, double (*matrix)[SIZE]) {
  constexpr int GROUPS = LANES / SIZE, SPAN = WIDTH == 6 ? 3 : 1, IN_SPAN = 32 * SPAN / WIDTH;
  const int halves = factor.halves, stretch = job.items / halves;
  for (int half = 0; half < halves; ++half)
    for (int lane = 0; lane < LANES; lane += 8) {
      const int k = (half * GROUPS + lane / SIZE) * stretch, row = lane % SIZE;
      Doubles scales = 1;
      if (factor.scales.first) {
        const u32* bytes = factor.scales.at(0, wave) + k / SCALE_BLOCK * SIZE + row;
        for (int i = 0; i < 8; ++i) scales[i] = job.scale_values[bytes[i]];
      }
      for (int item = 0; item < stretch; item += IN_SPAN) {
        const int first = (half * stretch + item) * WIDTH / 32;
        Words words[SPAN + 1] = {};
        for (int i = 0; i < SPAN; ++i)
          __builtin_memcpy(&words[i], factor.codes.at(first + i, wave) + lane, sizeof(Words));
#pragma unroll
        for (int i = 0; i < IN_SPAN; ++i) {
          const int word = i * WIDTH / 32, bit = i * WIDTH % 32;
          Words codes = words[word] >> bit;
          if (bit + WIDTH > 32) codes |= words[word + 1] << (32 - bit);
          const Floats values = decode<WIDTH>(factor.format, codes);
          *(Doubles*)&matrix[k + item + i][row] = __builtin_convertvector(values, Doubles) * scales;
        }
      }
    }
}

template <int SIZE>
void unpack(const Product& job, const Factor& factor, long wave, double (*matrix)[SIZE]) {
  switch (factor.format.width) {
    case 4: return unpack<SIZE, 4>(job, factor, wave, matrix);
    case 6: return unpack<SIZE, 6>(job, factor, wave, matrix);
    case 8: return unpack<SIZE, 8>(job, factor, wave, matrix);
    case 16: return unpack<SIZE, 16>(job, factor, wave, matrix);
    default: return unpack<SIZE, 32>(job, factor, wave, matrix);
  }
}

// The rows of a tile of sums, which stays in the host's registers.
#ifdef __AVX512F__
constexpr int TILE = 8;
#else
constexpr int TILE = 4;
#endif

template <int SIZE>
void add_product(int depth, double (*a)[SIZE], double (*b)[SIZE], double (*sums)[SIZE]) {
  for (int row = 0; row < SIZE; row += TILE)
    for (int column = 0; column < SIZE; column += 8) {
      Doubles tile[TILE] = {};
      for (int k = 0; k < depth; ++k)
        for (int i = 0; i < TILE; ++i) tile[i] += a[k][row + i] * *(Doubles*)&b[k][column];
      for (int i = 0; i < TILE; ++i) *(Doubles*)&sums[row + i][column] += tile[i];
    }
}

template <int SIZE, class Number>
void multiply(const Product& job, double lowest, double highest) {
  constexpr int GROUPS = LANES / SIZE;
  alignas(64) double a[GROUPS * MAX_ITEMS][SIZE], b[GROUPS * MAX_ITEMS][SIZE], sums[SIZE][SIZE];
  // A lane holds one column, in runs of four rows; the groups take turns at the runs.
  auto row_in = [](const Registers& registers, long wave, int row) {
    const int run = row / 4;
    return (Number*)registers.at(run / GROUPS * 4 + row % 4, wave) + run % GROUPS * SIZE;
  };
  for (long wave = 0; wave < job.waves; ++wave) {
    for (int row = 0; row < SIZE; ++row) {
      const Number* addend = row_in(job.addend, wave, row);
      for (int column = 0; column < SIZE; ++column) sums[row][column] = addend[column];
    }
    unpack<SIZE>(job, job.a, wave, a);
    unpack<SIZE>(job, job.b, wave, b);
    add_product<SIZE>(GROUPS * job.items, a, b, sums);
    if (*job.saturates.at(0, wave))
      for (auto& row : sums)
        for (double& sum : row)
          if (__builtin_isfinite(sum)) sum = sum < lowest ? lowest : sum > highest ? highest : sum;
    for (int row = 0; row < SIZE; ++row) {
      Number* result = row_in(job.result, wave, row);
      for (int column = 0; column < SIZE; ++column) {
        const double sum = sums[row][column];
        result[column] = __is_same(Number, int) ? Number(long(sum)) : Number(sum);
      }
    }
  }
}

template <int SIZE>
void multiply(const Product& job) {
  if (job.is_integer) return multiply<SIZE, int>(job, -__INT_MAX__ - 1, __INT_MAX__);
  multiply<SIZE, float>(job, -__FLT_MAX__, __FLT_MAX__);
}

}  // namespace

extern "C" void dense_product(const Product* job) {
  job->size == 16 ? multiply<16>(*job) : multiply<32>(*job);
}
