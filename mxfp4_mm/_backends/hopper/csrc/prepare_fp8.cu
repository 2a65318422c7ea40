// The launch before the FP8 main loop: it writes A to scratch as FP8, and finds every row's factor.
#include "fp8.cuh"
#include "prepare.cuh"

DEVICE u32 scale_byte(u32 largest) { return scales_of(largest) >> FRACTION_BITS & 0xFF; }

// A block of threads narrows one row of A.
DEVICE void narrow_row(const Problem& p, const Prologue& prologue, u32 row, Words* scratch,
                       Factors factors) {
  __shared__ u32 tops[WARP];
  const u32 jobs = ceil_div(p.k, K_TILE) * K_TILE_JOBS, lane = threadIdx.x % WARP;
  auto read = [&](u32 start) { return prologue(read_job(p, row, start + threadIdx.x)); };
  const Block first = read(0);  // all that there is, unless k is very long
  auto job_at = [&](u32 start) { return start ? read(start) : first; };

  u32 largest = 0;
  for (u32 start = 0; start < jobs; start += blockDim.x)
    for (const Words& eight : job_at(start).item) largest = larger(largest, largest_of(eight));
  u32 top = __reduce_max_sync(~0u, scale_byte(larger(largest, largest >> 16)));
  if (lane == 0) tops[threadIdx.x / WARP] = top;
  __syncthreads();
  top = max(__reduce_max_sync(~0u, lane < blockDim.x / WARP ? tops[lane] : 0), LOWEST_TOP);

  // These two move the exponents to 1 ... 30, where a bf16 has the bits of an E5M2 value.
  const u32 to_one = power_of_two(127 - min(top, HIGHEST_TOP));
  constexpr u32 TO_FIELD = power_of_two(6 + int(TOP_POWER) + 15 - 127);
  bool lost = false;
  for (u32 start = 0; start < jobs; start += blockDim.x) {
    const Block values = job_at(start), pairs = operand_of(values);
    for (const u32 two : largest_of_blocks(values).item)
      UNROLLED (u32 shift = 0; shift < 32; shift += 16)
        lost |= (two >> shift & MAGNITUDE) && scale_byte(two >> shift) + SPAN < top;
    Array<Words, 2> operand;  // of each block, the quarter's first four values, then its last four
    UNROLLED (u32 block = 0; block < 4; ++block) {
      u32 bytes[4];
      UNROLLED (u32 i = 0; i < 4; ++i) {
        const u32 pair = times(times(pairs[i].word[block], to_one), TO_FIELD);
        bytes[i] = (pair << 3 & both(MAGNITUDE)) | (pair & ~both(MAGNITUDE));  // the odd two
      }
      const u32 x = __byte_perm(bytes[0], bytes[1], 0x7351);
      const u32 y = __byte_perm(bytes[2], bytes[3], 0x7351);
      operand[0].word[block] = __byte_perm(x, y, 0x5410);
      operand[1].word[block] = __byte_perm(x, y, 0x7632);
    }
    const u32 job = start + threadIdx.x;
    if (job < jobs) write_job(scratch + u64(row) * jobs * 2, job, operand);
  }
  lost = __syncthreads_or(lost);
  if (threadIdx.x == 0) factors.of_a[row] = factor_of_row(top, lost);
}

// A block of threads finds the factors of the two fragments of B that share scale tiles.
DEVICE void survey_weights(const Problem& p, u32 pair, Factors factors) {
  constexpr u32 SCALE_TILE_WORDS = SCALE_TILE_BYTES / 4;
  __shared__ u32 tops[2][FRAG_N], lost[2][FRAG_N];
  const u32 words = ceil_div(p.k, 2 * K_TILE) * SCALE_TILE_WORDS, row = threadIdx.x % FRAG_N;
  const u32 frags = least(p.n / FRAG_N - 2 * pair, 2);
  const u32* scale_tiles = (const u32*)p.scales + u64(pair) * words;
  auto for_each_scale = [&](auto visit) {
    constexpr u32 AT_ONCE = 8;  // loads in flight
    for (u32 first = threadIdx.x; first < words; first += AT_ONCE * blockDim.x) {
      u32 batch[AT_ONCE];
      UNROLLED (u32 j = 0; j < AT_ONCE; ++j)
        batch[j] = __ldg(scale_tiles + least(first + j * blockDim.x, words - 1));
      UNROLLED (u32 j = 0; j < AT_ONCE; ++j)
        UNROLLED (u32 k_tile = 0; k_tile < 2; ++k_tile) {
          const u32 at = first + j * blockDim.x;
          const u32 block =
              (at / SCALE_TILE_WORDS * 2 + k_tile) * 4 + at % SCALE_TILE_WORDS / FRAG_N;
          if (block * BLOCK >= p.k) continue;
          UNROLLED (u32 frag = 0; frag < 2; ++frag)
            visit(frag, block, batch[j] >> 8 * (k_tile * SCALE_K_STRIDE + frag) & 0xFF);
        }
    }
  };
  const u32 own_frag = threadIdx.x / FRAG_N;
  if (own_frag < 2) tops[own_frag][row] = LOWEST_TOP, lost[own_frag][row] = false;
  __syncthreads();
  u32 top[2] = {}, lowest[2] = {NAN_SCALE, NAN_SCALE};
  for_each_scale([&](u32 frag, u32, u32 scale) {
    top[frag] = max(top[frag], scale), lowest[frag] = min(lowest[frag], scale);
  });
  UNROLLED (u32 frag = 0; frag < 2; ++frag) atomicMax(&tops[frag][row], top[frag]);
  __syncthreads();
  if (lowest[0] + SPAN < tops[0][row] || lowest[1] + SPAN < tops[1][row])
    for_each_scale([&](u32 frag, u32 block, u32 scale) {  // a block of zeros may have any scale
      if (scale + SPAN >= tops[frag][row] || frag >= frags) return;
      const Words codes = ((const Words*)p.b)[(u64(2 * pair + frag) * (p.k / BLOCK) + block) *
                                              FRAG_N + row];
      if ((codes.word[0] | codes.word[1] | codes.word[2] | codes.word[3]) & 0x77777777)
        atomicOr(&lost[frag][row], true);
    });
  __syncthreads();
  if (own_frag < frags)
    factors.of_b[2 * pair * FRAG_N + threadIdx.x] =
        factor_of_row(tops[own_frag][row], lost[own_frag][row]);
}

constexpr u32 MOST_THREADS = 1024;

__global__ __launch_bounds__(MOST_THREADS) void prepare_fp8(Problem p, Prologue prologue,
                                                            Words* scratch, Factors factors) {
  let_next_kernel_start(), await_previous_kernel();
  const u32 pairs = ceil_div(p.n, 2 * FRAG_N);
  if (blockIdx.x < pairs) survey_weights(p, blockIdx.x, factors);
  else narrow_row(p, prologue, blockIdx.x - pairs, scratch, factors);
}
