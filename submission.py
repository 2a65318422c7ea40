#!POPCORN leaderboard amd-mxfp4-mm
#!POPCORN gpu MI355X
"""C = bf16(mxfp4(A) @ B.T) on the AMD MI355X (gfx950), with A quantised on the fly.

Numeric contract
    A block is 32 consecutive values of a row. Its scale byte e means 2^(e - 127), and is the
    exponent of the block's largest magnitude, rounded up from 1.75, less 2, and at least 1.
    A code is value / scale rounded to the nearest of 0, .5, 1, 1.5, 2, 3, 4, 6, ties to even.
    A block with a NaN, an Inf or a magnitude from 1.75 * 2^127 up makes its row of C NaN.
    Sums are fp32, added in a fixed order and rounded once.

Map
    1. The HIP kernel: sizes and types, the gfx950 instructions, then split-K on top of those
    2. The Triton kernels: fused, split-K with a second launch, and both in Gluon for gfx950
    3. Plans. A plan is a kernel with its sizes; `candidates` lists those worth timing for a shape
    4. The tuner, which times the plans and proves the winner right
    5. Argument checks and entry points

How the HIP kernel divides the work. A workgroup has a tile of C: 16 or 32 rows by up to 128.

                              one stage, of 512 values of k, then the next ...
    A, its rows             | wave 0 | wave 1 | wave 2 | wave 3 |     each block quantised once
                                |        |        |        |
                              FP4 operands in LDS, and a barrier
                                |        |        |        |
    B, 32 columns a wave    | wave 4 | wave 5 | wave 6 | wave 7 |     straight to registers
    C                         each wave keeps and stores its sums

If that leaves the chip short of work, k is also split across workgroups. Each leaves its sums in
memory, and the one that started last adds them all in order.

The HIP kernel launches on the default queue, so call from there. On an NVIDIA Hopper GPU (sm90)
the Triton kernels run too, and so does `mxfp4_mm.gemm` if that can be imported.
"""

import ctypes
import fcntl
import functools
import hashlib
import itertools
import math
import os
import re
import sys
import sysconfig
import threading
import time
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.utils import cpp_extension
from triton import cdiv
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.amd import AMDMFMALayout, cdna4
from triton.language import constexpr, tensor

__all__ = ["best_plan", "candidates", "custom_kernel", "run"]

# ---- 1. The HIP kernel ----

# `make entry` pastes this string from mxfp4_mm/_backends, so change it there.
_HIP_KERNEL = r"""
// MXFP4's sizes and layouts, and the types that every kernel uses.

typedef unsigned u32;
typedef unsigned long long u64;
#define DEVICE __device__ __forceinline__
#define UNROLLED _Pragma("unroll") for

// A block is the values of a row that share a scale. A fragment is what one matrix instruction
// takes or gives: of B, it is FRAG_N rows.
constexpr u32 BLOCK = 32, K_TILE = 128, FRAG_N = 16;

// B_shuffle is [fragment][block][row of the fragment][16 bytes], the even value in the low nibble.
constexpr u32 BF16_BYTES = 2, A_K_TILE_BYTES = K_TILE * BF16_BYTES;
constexpr u32 B_K_TILE_BYTES = FRAG_N * K_TILE / 2;

// B_scale_sh is made of scale tiles, each for a pair of fragments by two k-tiles:
// [pair][k-tile / 2][block of the k-tile][row of the fragment][k-tile % 2][fragment % 2].
// Its padding holds anything, NaN included, and must never reach a sum.
constexpr u32 SCALE_TILE_BYTES = 256, SCALE_ROW_STRIDE = 4, SCALE_K_STRIDE = 2;

// The scale rule, on the bits of a bf16. ROUND_UP carries into the exponent from 1.75 up.
constexpr u32 MAGNITUDE = 0x7FFF, FRACTION_BITS = 7, ROUND_UP = 0x20;
constexpr u32 FP4_EXPONENT = 2, NAN_SCALE = 255;  // the largest code's exponent; a scale byte

struct alignas(16) Words { u32 word[4]; };   // 8 bf16 values, or a block of 32 codes
struct alignas(16) Sums { float item[4]; };  // a lane's share of a fragment of C

DEVICE void operator+=(Sums& sums, const Sums more) {
  UNROLLED (u32 i = 0; i < 4; ++i) sums.item[i] += more.item[i];
}

template <class T, u32 N> struct Array {
  T item[N];
  DEVICE T& operator[](u32 i) { return item[i]; }
  DEVICE const T& operator[](u32 i) const { return item[i]; }
};
typedef Array<Words, 4> Block;  // 32 bf16 values
typedef Array<Words, 2> HalfBlock;

struct Problem {
  const char *a, *b, *scales;
  char* c;
  u32 a_pitch, m, n, k;  // the pitch is in bytes
};

DEVICE constexpr u32 ceil_div(u32 x, u32 y) { return (x + y - 1) / y; }
DEVICE constexpr u32 least(u32 x, u32 y) { return x < y ? x : y; }
DEVICE constexpr u32 both(u32 half) { return half * 0x10001; }

// The chip's instructions, as the kernels use them.

template <class T, int N> using Vector = T __attribute__((ext_vector_type(N)));

// A fragment of A has FRAG_M rows. A lane holds one block of one of them, and the same block of
// LANE_COLUMNS rows of B.
constexpr u32 WAVE = 64, FRAG_M = 16, LANE_COLUMNS = 1;
DEVICE u32 lane_row(u32 lane) { return lane % FRAG_N; }
DEVICE u32 lane_block(u32 lane) { return lane / FRAG_N; }

DEVICE u32 thread_index() { return __builtin_amdgcn_workitem_id_x(); }
DEVICE u32 wave_index() { return __builtin_amdgcn_readfirstlane(thread_index()) / WAVE; }
DEVICE u32 group_x() { return __builtin_amdgcn_workgroup_id_x(); }
DEVICE u32 group_y() { return __builtin_amdgcn_workgroup_id_y(); }
DEVICE u32 group_z() { return __builtin_amdgcn_workgroup_id_z(); }
DEVICE void keep_order() { __builtin_amdgcn_sched_barrier(0); }
// Or else an argument is loaded only where it is needed, and the wave waits for it there.
template <class T> DEVICE void fetch_now(T argument) { asm volatile("" ::"s"(argument)); }
DEVICE void sync_group() { __syncthreads(); }
DEVICE void sync_wave() {
  __builtin_amdgcn_fence(__ATOMIC_ACQ_REL, "wavefront");
  __builtin_amdgcn_wave_barrier();
}

// Cache policies. ONCE is the nt bit, and COHERENT the sc1 bit, which goes past the die's L2.
enum : u32 { CACHED = 0, ONCE = 2, COHERENT = 16 };

// A range of memory that reads as zero past its end, and drops what is written there.
constexpr u32 OUT_OF_RANGE = 0x80000000;
struct Buffer {
  static constexpr u32 RAW_DWORDS = 0x20000;  // the format field of the descriptor
  __amdgpu_buffer_rsrc_t range;
  DEVICE Buffer(const char* base, u32 bytes)
      : range(__builtin_amdgcn_make_buffer_rsrc((void*)base, 0, bytes, RAW_DWORDS)) {}
  template <u32 POLICY = CACHED, class T> DEVICE void read(T& got, u32 at) const {
    if constexpr (sizeof(T) == 4)
      got = __builtin_bit_cast(T, __builtin_amdgcn_raw_buffer_load_b32(range, at, 0, POLICY));
    else
      got = __builtin_bit_cast(T, __builtin_amdgcn_raw_buffer_load_b128(range, at, 0, POLICY));
  }
  // The scalar offset must stay 0, or ROCm 7.1 leaves out a wait state.
  template <u32 POLICY, class T> DEVICE void write(u32 at, const T& value) const {
    const auto words = __builtin_bit_cast(Vector<u32, 4>, value);
    __builtin_amdgcn_raw_buffer_store_b128(words, range, at, 0, POLICY);
  }
};

// What a counter held before this wave added one. The wave waits for it only in `of_first_lane`.
DEVICE u32 count_in(u32* counter, u32 lane) {
  return lane == 0 ? __builtin_amdgcn_atomic_inc32(counter, ~0u, __ATOMIC_RELAXED, "agent") : 0;
}
DEVICE u32 of_first_lane(u32 value) { return __builtin_amdgcn_readfirstlane(value); }
DEVICE bool in_any_lane(bool value) { return __builtin_amdgcn_ballot_w64(value); }

// B is the first operand, so a lane holds four adjacent columns of one row.
typedef Vector<__bf16, 4> Four;
DEVICE Four rounded(const Sums& sums) {
  return __builtin_convertvector(__builtin_bit_cast(Vector<float, 4>, sums), Four);
}

// Stores a pair of fragments, by way of LDS so that four adjacent lanes write one row. The buffer
// drops rows past the last: under a branch, LLVM 20 would move the matrix instructions there too,
// and run them on half-made operands.
typedef Array<Words, 5> StagedRow;  // with padding
template <u32 POLICY> DEVICE void store(const Buffer& c, u32 pitch, u32 row0, u32 column_byte,
                                        const Sums (&pair)[2], StagedRow* staging, u32 lane) {
  UNROLLED (u32 half = 0; half < 2; ++half) {
    const Four four = rounded(pair[half]);
    __builtin_memcpy((Four*)&staging[lane_row(lane)] + 4 * half + lane_block(lane), &four, 8);
  }
  sync_wave();
  const u32 byte = column_byte + lane % 4 * 16;
  const u32 at = byte < pitch ? (row0 + lane / 4) * pitch + byte : OUT_OF_RANGE;
  c.write<POLICY>(at, staging[lane / 4][lane % 4]);
}

// W4A4: A is quantised, and the matrix unit multiplies FP4 by FP4.

struct Operand { Words codes; u32 scale; };  // the matrix instruction reads the scale's low byte
typedef Operand Activations, Weights;

// A fragment's k-tile in LDS. The xor keeps both the writes and the reads off each other's banks.
struct SharedActivations {
  Words codes[WAVE];
  u32 scales[WAVE];
  static DEVICE u32 place(u32 row, u32 block) { return block * FRAG_M + (row ^ 2 * block); }

  // Two adjacent lanes quantise a block, half each.
  DEVICE void put(u32 row, u32 half_block, const HalfBlock& values) {
    Vector<unsigned short, 2> halves = 0;
    Vector<u32, 2> out;
    UNROLLED (u32 i = 0; i < 8; ++i) {
      const u32 sizes = values[i / 4].word[i % 4] & both(MAGNITUDE);
      halves = __builtin_elementwise_max(halves, __builtin_bit_cast(decltype(halves), sizes));
      out[i % 2] = sizes;  // the converts overwrite it; a dead value costs no move
    }
    constexpr int SWAP_NEIGHBOURS = 0xB1;
    const u32 own = halves.x > halves.y ? halves.x : halves.y;
    const u32 other = __builtin_amdgcn_update_dpp(0, own, SWAP_NEIGHBOURS, 15, 15, true);
    put(row, half_block, values, __builtin_elementwise_max(own, other), out);
  }

  DEVICE void put(u32 row, u32 half_block, HalfBlock values, u32 largest, Vector<u32, 2> out) {
    const u32 exponent = (largest + ROUND_UP) >> FRACTION_BITS;
    const u32 scale = __builtin_elementwise_max(exponent, FP4_EXPONENT + 1) - FP4_EXPONENT;
    // Each convert writes one byte. Taking the words in turn spares a wait between two such writes.
#define CONVERT(byte) \
  UNROLLED (int i = 0; i < 2; ++i) \
    out[i] = __builtin_amdgcn_cvt_scalef32_pk_fp4_bf16( \
        out[i], __builtin_bit_cast(Vector<__bf16, 2>, values[i].word[byte]), \
        __builtin_bit_cast(float, scale << 23), byte)
    CONVERT(0); CONVERT(1); CONVERT(2); CONVERT(3);
    __builtin_memcpy((u64*)&codes[place(row, half_block / 2)] + half_block % 2, &out, 8);
    scales[4 * row + half_block / 2] = exponent >= NAN_SCALE ? NAN_SCALE : scale;
  }

  DEVICE Operand get(u32 lane) const {
    const u32 row = lane_row(lane), block = lane_block(lane);
    return {codes[place(row, block)], scales[4 * row + block]};
  }
};

DEVICE Weights decode(const Array<Words, 1>& codes, const Array<u32, 1>& scales) {
  return {codes[0], scales[0]};
}

DEVICE Vector<int, 8> widen(const Words& codes) {  // FP4 leaves the operand's upper half unused
  auto low = __builtin_bit_cast(Vector<int, 4>, codes);
  return __builtin_shufflevector(low, low, 0, 1, 2, 3, -1, -1, -1, -1);
}

DEVICE void multiply(Sums& sums, const Weights& b, const Activations& a) {
  constexpr int FP4 = 4;
  sums = __builtin_bit_cast(Sums, __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(
      widen(b.codes), widen(a.codes), __builtin_bit_cast(Vector<float, 4>, sums),
      FP4, FP4, 0, b.scale, 0, a.scale));
}

// The split-K kernel, on whichever chip and operands were included before it.

constexpr u32 DIES = 8;    // workgroup i usually runs on die i % 8, and each die has its own L2
constexpr u32 PHASES = 4;  // the places in k at which workgroups start
constexpr u32 QUANTISERS = 4, MOST_PAIRS = 4, MOST_SPLITS = 8;
constexpr u32 COUNTER_WORDS = 32;  // a cache line, as counters that share one slow each other down
constexpr u32 SLOT_WORDS = 4128;   // a counter, and a pair's sums from every split
constexpr u32 PASS_ROWS = WAVE / 8;  // a wave quantises a k-tile of so many rows at a time

// Which of a k-tile's blocks and a fragment's rows is a lane's first, in the order of both layouts.
DEVICE u32 cell_of(u32 lane) { return lane_block(lane) * FRAG_N + lane_row(lane) * LANE_COLUMNS; }
DEVICE u32 weights_offset(u32 lane) { return cell_of(lane) * (BLOCK / 2); }

// A workgroup computes a tile of ROWS rows by `pairs` pairs of fragments, over `split_k_tiles`.
struct Partition {
  u32 pairs, split_k_tiles, splits;
  u32* slots;     // one for each pair of each tile; all zeros between launches
  char* scratch;  // for a reduction that wants more; nothing in it outlives the launch
};

// A reduction brings the splits' sums together, and says whether this wave now has their total.
struct Unsplit {
  static constexpr bool SPLITS = false;
  DEVICE Unsplit(const Partition& d, u64 slot, u32 lane) {}
  template <class T> DEVICE bool total(T& sums) const { return true; }
};

// Each split takes a ticket as it starts, and leaves its sums in the slot as it ends. The last
// ticket polls until it has all, which is safe as every other split has started, and then clears
// the slot. A word of zero has not been written yet, so no store has to be ordered after another.
struct Polled {
  static constexpr bool SPLITS = true;
  const Partition& d;
  const u64 slot;
  const u32 lane;
  u32* const counter = d.slots + slot * SLOT_WORDS;
  const u32 ticket = count_in(counter, lane);

  DEVICE bool total(Sums (&sums)[1][2]) const {
    constexpr u32 FRAG_BYTES = WAVE * sizeof(Sums), MINUS_ZERO = 0x80000000;
    static_assert(COUNTER_WORDS + MOST_SPLITS * 2 * FRAG_BYTES / 4 <= SLOT_WORDS);
    const Buffer partial{(char*)(counter + COUNTER_WORDS), d.splits * 2 * FRAG_BYTES};
    auto at = [&](u32 fragment) { return fragment * FRAG_BYTES + lane * 16; };
    UNROLLED (u32 half = 0; half < 2; ++half) {
      Words words = __builtin_bit_cast(Words, sums[0][half]);
      for (u32& word : words.word) word = word ? word : MINUS_ZERO;
      partial.write<COHERENT>(at(2 * group_z() + half), words);
      sums[0][half] = {};
    }
    if (of_first_lane(ticket) != d.splits - 1) return false;
    if (lane == 0) *counter = 0;
    Words parts[2 * MOST_SPLITS];  // those past the last read as zero
    for (bool missing = true; missing; missing = in_any_lane(missing)) {
      asm volatile("" ::: "memory");
      UNROLLED (u32 i = 0; i < 2 * MOST_SPLITS; ++i) partial.read<COHERENT>(parts[i], at(i));
      keep_order();
      missing = false;
      UNROLLED (u32 split = 0; split < MOST_SPLITS; ++split) {
        u32 lowest = ~0u;
        UNROLLED (u32 i = 8 * split; i < 8 * split + 8; ++i)
          lowest = least(lowest, parts[i / 4].word[i % 4]);
        missing |= (split < d.splits) & (lowest == 0);
      }
    }
    UNROLLED (u32 i = 0; i < 2 * MOST_SPLITS; ++i) {
      partial.write<ONCE>(at(i), Words{});
      sums[0][i % 2] += __builtin_bit_cast(Sums, parts[i]);
      keep_order();
    }
    return true;
  }
};

// The workgroup goes through k in stages of K_TILES k-tiles. Its first waves quantise A, into LDS.
// Each further wave multiplies all of that by a pair of fragments of B, which share their scale
// words. The quantisers are a stage ahead, so one kind has loads in flight as the other computes.
template <u32 ROWS, u32 K_TILES, u32 B_POLICY, u32 C_POLICY, class Reduction,
          u32 PAIRS = MOST_PAIRS>
struct SplitK {
  static constexpr u32 FRAGS_M = ROWS / FRAG_M, MOST_THREADS = (QUANTISERS + PAIRS) * WAVE;
  struct Memory {
    SharedActivations quantised[2][K_TILES][FRAGS_M];
    StagedRow c_staging[PAIRS][ROWS];
  };

  const Problem p;
  const Partition d;
  Memory& memory;
  const u32 lane = thread_index() % WAVE, wave = wave_index();

  // The scheduler: the grid's axes are the tiles across C, the tiles down it, and the splits of k.
  const u32 row0 = group_y() * ROWS, rows = least(p.m - row0, ROWS);
  const u32 k_tile0 = Reduction::SPLITS ? group_z() * d.split_k_tiles : 0;
  const u32 length =
      Reduction::SPLITS ? least(p.k - k_tile0 * K_TILE, d.split_k_tiles * K_TILE) : p.k;
  // Workgroups that share A or B on a die start at different stages. So each fetches a part from
  // memory at once, and finds the rest in L2, where a load completes much sooner.
  const u32 stages = ceil_div(length, K_TILES * K_TILE);
  const u32 first_stage = (group_x() / DIES + group_y()) % PHASES * stages / PHASES;
  DEVICE u32 after(u32 stage) const { return stage + 1 < stages ? stage + 1 : 0; }

  template <class... Epilogues> DEVICE void run(Epilogues... epilogues) const {
    // As the likely way, their code comes first, so A is asked for before B fills the queue.
    if (__builtin_expect(wave < QUANTISERS, true)) return prologue();
    const u32 pair = group_x() * d.pairs + wave - QUANTISERS, column = 2 * pair * FRAG_N;
    if (column >= p.n) return;  // a barrier does not wait for a wave that has ended
    const Reduction reduction{d, u64(group_y()) * ceil_div(p.n, 2 * FRAG_N) + pair, lane};
    Sums sums[FRAGS_M][2] = {};
    main_loop(sums, pair, epilogues...);
    if (!reduction.total(sums)) return;
    const u32 pitch = p.n * BF16_BYTES;
    const Buffer c{p.c + u64(row0) * pitch, rows * pitch};
    for (auto& fragments : sums) (epilogues(fragments, column, p.n, lane), ...);
    UNROLLED (u32 i = 0; i < FRAGS_M; ++i)
      store<C_POLICY>(c, pitch, i * FRAG_M, column * BF16_BYTES, sums[i],
                      memory.c_staging[wave - QUANTISERS] + i * FRAG_M, lane);
  }

  // A lane takes half a block, so four lanes share a cache line. Past k, A reads as zero.
  DEVICE void prologue() const {
    const Buffer a{p.a + u64(row0) * p.a_pitch + k_tile0 * A_K_TILE_BYTES,
                   (rows - 1) * p.a_pitch + length * BF16_BYTES};
    constexpr u32 OWN = K_TILES / QUANTISERS, PASSES = ROWS / PASS_ROWS;
    u32 stage = first_stage, left = stages;
    HalfBlock values[OWN][PASSES];
    auto load = [&] {
      UNROLLED (u32 t = 0; t < OWN; ++t) {
        const u32 byte = (stage * K_TILES + wave * OWN + t) * A_K_TILE_BYTES + lane % 8 * 32;
        const u32 at = byte < length * BF16_BYTES ? lane / 8 * p.a_pitch + byte : OUT_OF_RANGE;
        UNROLLED (u32 i = 0; i < 2 * PASSES; ++i)
          a.read(values[t][i / 2][i % 2], at + i / 2 * PASS_ROWS * p.a_pitch + i % 2 * 16);
      }
      keep_order();
    };
    load();
    do {
      auto* own = memory.quantised[--left % 2] + wave * OWN;
      UNROLLED (u32 t = 0; t < OWN; ++t)
        UNROLLED (u32 i = 0; i < PASSES; ++i)
          own[t][i / 2].put(i % 2 * PASS_ROWS + lane / 8, lane % 8, values[t][i]);
      if (left) stage = after(stage), load();
      sync_group();
    } while (left);
  }

  // B goes straight to registers: it is stored in the operand's order. Past n it reads as zero.
  template <class... More>
  DEVICE void main_loop(Sums (&sums)[FRAGS_M][2], u32 pair, More... epilogues) const {
    const char* first = p.b + u64(pair) * (p.k * FRAG_N) + k_tile0 * B_K_TILE_BYTES;
    const u32 bytes = length * (FRAG_N / 2), both_inside = (2 * pair + 1) * FRAG_N < p.n;
    const Buffer b[2] = {{first, bytes}, {first + p.k * (FRAG_N / 2), both_inside ? bytes : 0}};
    const u64 scale_tile0 = u64(pair) * ceil_div(p.k, 2 * K_TILE) + k_tile0 / 2;
    const Buffer scale_tiles{p.scales + scale_tile0 * SCALE_TILE_BYTES,
                             ceil_div(length, 2 * K_TILE) * SCALE_TILE_BYTES};
    u32 stage = first_stage, left = stages;
    do {
      Array<Words, LANE_COLUMNS> codes[K_TILES][2];
      Array<u32, LANE_COLUMNS> words[K_TILES / 2];
      UNROLLED (u32 i = 0; i < K_TILES / 2; ++i) {
        const u32 at = (stage * (K_TILES / 2) + i) * SCALE_TILE_BYTES;
        scale_tiles.read(words[i], at + cell_of(lane) * SCALE_ROW_STRIDE);
      }
      UNROLLED (u32 i = 0; i < K_TILES * 2; ++i) {
        const u32 at = (stage * K_TILES + i / 2) * B_K_TILE_BYTES + weights_offset(lane);
        b[i % 2].read<B_POLICY>(codes[i / 2][i % 2], at);
        keep_order();
      }
      fetch_now(p.c), (epilogues.prefetch(), ...);
      if (Reduction::SPLITS) fetch_now(d.scratch), fetch_now(d.splits);
      sync_group();
      --left;
      Activations a[K_TILES][FRAGS_M];
      UNROLLED (u32 t = 0; t < K_TILES; ++t)
        UNROLLED (u32 i = 0; i < FRAGS_M; ++i) a[t][i] = memory.quantised[left % 2][t][i].get(lane);
      keep_order();  // one wait for LDS, and not one for each k-tile
      UNROLLED (u32 t = 0; t < K_TILES; ++t) {
        const int rest = length - (stage * K_TILES + t) * K_TILE;
        const bool padding = int(lane_block(lane) * BLOCK) >= rest;
        UNROLLED (u32 half = 0; half < 2; ++half) {
          auto scales = words[t / 2];
          for (u32& scale : scales.item)
            scale = (padding ? 0 : scale) >> 8 * (t % 2 * SCALE_K_STRIDE + half);
          const Weights weights = decode(codes[t][half], scales);
          UNROLLED (u32 i = 0; i < FRAGS_M; ++i) multiply(sums[i][half], weights, a[t][i]);
        }
      }
      stage = after(stage);
    } while (left);
  }
};

// The arguments are scalars, and not structs, so that the first 14 words can be preloaded: they
// are all that the first loads need. Any past `c` are epilogues, which may change the sums.
template <class Kernel, class... More>
__global__ __launch_bounds__(Kernel::MOST_THREADS) void split_k(
    const char* a, const char* b, const char* scales, u32* slots, u32 a_pitch, u32 m, u32 n,
    u32 k, u32 pairs, u32 split_k_tiles, u32 splits, char* scratch, char* c, More... more) {
  __shared__ typename Kernel::Memory memory;
  if (group_x() * pairs * 2 * FRAG_N >= n) return;
  const Partition partition{pairs, split_k_tiles, splits, slots, scratch};
  Kernel{{a, b, scales, c, a_pitch, m, n, k}, partition, memory}.run(more...);
}
"""

# A tile's rows, a stage's k-tiles, B's cache policy and the reduction. Earlier ones win ties.
_HIP_KERNELS = [*itertools.product([16], [4, 8], ["ONCE", "CACHED"], ["Unsplit", "Polled"])]
_HIP_KERNELS += [(32, 4, "CACHED", "Unsplit")]
_HIP_NAMES = ["(void*)split_k<SplitK<{}, {}, {}, ONCE, {}>>".format(*it) for it in _HIP_KERNELS]
_HIP_FLAGS = ["-O3", "--offload-arch=gfx950", "-mllvm", "-amdgpu-kernarg-preload-count=14"]
_HIP_SOURCE = f"""#include <hip/hip_runtime.h>
{_HIP_KERNEL}
extern "C" const char* launch(u32 kernel, u32 x, u32 y, u32 z, u32 pairs, u64* values) {{
  void* const kernels[] = {{{", ".join(_HIP_NAMES)}}};
  void* arguments[13];
  for (void*& argument : arguments) argument = values++;
  const dim3 grid(x, y, z), threads((QUANTISERS + pairs) * WAVE);
  const hipError_t error = hipLaunchKernel(kernels[kernel], grid, threads, arguments, 0, 0);
  return error == hipSuccess ? nullptr : hipGetErrorString(error);
}}
"""


def _sizes(*names: str) -> Iterator[int]:
    """Constants of the C++, which Python and Triton share."""
    return (int(re.findall(rf"\b{name} = (\w+)", _HIP_KERNEL)[0], 0) for name in names)


_BLOCK, _K_TILE, _FRAG_N, _DIES, _PHASES = _sizes("BLOCK", "K_TILE", "FRAG_N", "DIES", "PHASES")
_MOST_PAIRS, _MOST_SPLITS, _SLOT_WORDS = _sizes("MOST_PAIRS", "MOST_SPLITS", "SLOT_WORDS")
_PAIR_N, _SCALE_TILE_K = 2 * _FRAG_N, 2 * _K_TILE  # what a scale tile covers
_K_UNIT = 64  # k is a multiple of this, so the last k-tile may be half empty

# ---- 2. The Triton kernels ----

BLOCK, FRAG_N, K_UNIT, DIES = map(constexpr, (_BLOCK, _FRAG_N, _K_UNIT, _DIES))
PAIR_N, SCALE_TILE_K = constexpr(_PAIR_N), constexpr(_SCALE_TILE_K)
MAGNITUDE, FRACTION_BITS = map(constexpr, _sizes("MAGNITUDE", "FRACTION_BITS"))
ROUND_UP, FP4_EXPONENT, NAN_SCALE = map(constexpr, _sizes("ROUND_UP", "FP4_EXPONENT", "NAN_SCALE"))
BOTH_MAGNITUDES = constexpr(MAGNITUDE.value * 0x10001)

# The innermost axes of each shuffled layout, and what puts all its axes in the order of B.
CODE_AXES, CODE_ORDER = constexpr((_FRAG_N, _BLOCK // 2)), constexpr((0, 2, 1, 3))
SCALE_AXES, SCALE_ORDER = constexpr((4, _FRAG_N, 2, 2)), constexpr((0, 5, 3, 1, 4, 2))


@triton.jit
def _scale_byte(largest: tensor) -> tensor:
    """The scale byte of a block whose largest magnitude has these bf16 bits."""
    exponent = (largest + ROUND_UP) >> FRACTION_BITS
    scale = tl.maximum(exponent, FP4_EXPONENT + 1) - FP4_EXPONENT
    return tl.where(largest >= (NAN_SCALE << FRACTION_BITS) - ROUND_UP, NAN_SCALE, scale)


# Two sets of four pairs ($2..$9, interleaved) and their scales ($10, $11) become two words of
# codes. Taking the words in turn gives the wait state that two byte writes to one register need.
_CONVERT_TWO_WORDS = constexpr(
    "\n".join(
        f"v_cvt_scalef32_pk_fp4_bf16 ${word}, ${2 + 2 * byte + word}, ${10 + word}"
        f" op_sel:[0,0,{byte % 2},{byte // 2}]"
        for byte in range(4)
        for word in range(2)
    )
)

_MAX_OF_HALVES = constexpr("v_pk_max_u16 $0, $1, $2")


@triton.jit
def _quantise(pairs: tensor) -> tuple[tensor, tensor]:
    """The codes and scale bytes of rows of bf16 pairs, by gfx950's convert."""
    ROWS: constexpr = pairs.shape[0]
    even, odd = pairs.reshape(ROWS, pairs.shape[1] // 16, 4, 2, 2).split()
    quarters = even.split() + odd.split()
    halves = quarters[0] & BOTH_MAGNITUDES
    # LLVM misses hazards in inline assembly, so each result replaces a value that LLVM has made.
    for i in tl.static_range(1, 4):
        two = [halves, quarters[i] & BOTH_MAGNITUDES]
        halves = tl.inline_asm_elementwise(_MAX_OF_HALVES, "=v,0,v", two, tl.int32, True, 1)
    scales = _scale_byte(tl.max(tl.maximum(halves & 0xFFFF, halves >> 16), 2, keep_dims=True))
    operands = [quarters[0], quarters[2], quarters[1], quarters[3], scales << 23, halves]
    registers: constexpr = "=&v,=&v" + ",v" * 10 + ",0,1"
    word = tl.inline_asm_elementwise(_CONVERT_TWO_WORDS, registers, operands, tl.int32, True, 2)
    codes = tl.join(tl.join(word, word >> 16), tl.join(word >> 8, word >> 24)).to(tl.uint8)
    return codes.reshape(pairs.shape), scales.to(tl.uint8).reshape(ROWS, scales.shape[1])


@triton.jit
def _round_to_fp4(bits: tensor, scale_bytes: tensor) -> tensor:
    """The fp32 values with these bits, rounded to their block's FP4 grid, as bf16."""
    scale = (scale_bytes << 23).to(tl.float32, bitcast=True)
    inverse = ((254 - scale_bytes) << 23).to(tl.float32, bitcast=True)
    value = bits.to(tl.float32, bitcast=True) * inverse
    power = tl.maximum(value.to(tl.int32, bitcast=True) & 0x7F800000, 0x3F800000)
    pivot = power.to(tl.float32, bitcast=True) * (1.5 * 2**22)  # its last bit is the grid's step
    return (((value + pivot) - pivot) * scale).to(tl.bfloat16)


@triton.jit
def _multiply_in_bf16(pairs: tensor, codes: tensor, scales: tensor, sums: tensor) -> tensor:
    """For a chip with no FP4 unit. Weights are a quarter of their value, so none overflows."""
    blocks = pairs.reshape(pairs.shape[0], scales.shape[1], BLOCK // 2)
    a_scales = _scale_byte(tl.max(tl.maximum(blocks & MAGNITUDE, (blocks >> 16) & MAGNITUDE), 2))
    half = tl.where((scales == 0) | (scales == NAN_SCALE), 1 << FRACTION_BITS - 1, 0)
    bits = (scales.to(tl.int16) << FRACTION_BITS) | half  # which makes 2^-127 and NaN of those two
    factor = bits.to(tl.int16).to(tl.bfloat16, bitcast=True)[:, :, None]
    factor = factor.broadcast_to(scales.shape[0], scales.shape[1], BLOCK // 2).reshape(codes.shape)
    for ODD in tl.static_range(2):
        a = _round_to_fp4(blocks >> 16 * ODD << 16, a_scales[:, :, None]).reshape(pairs.shape)
        code = codes.to(tl.uint16) >> 4 * ODD & 15
        tiny = (code * 0x1040 & 0x81C0).to(tl.bfloat16, bitcast=True)  # the value times 2^-126
        sums = tl.dot(a, (tiny * tl.full((), 2.0**124, tl.bfloat16) * factor).T, sums)
    return sums


@triton.jit(do_not_specialize=["m"])
def _fused_kernel(
    a: tensor, b: tensor, b_scales: tensor, c: tensor, m: tensor, k: tensor,
    N: constexpr, K: constexpr, ROWS: constexpr, COLUMNS: constexpr, DEPTH: constexpr,
    STAGES: constexpr, POLICY: constexpr, GFX950: constexpr,
) -> None:  # fmt: skip
    """A program computes a tile of C over STAGES * DEPTH of the k values left. A is int32 pairs."""
    row0, column0 = tl.program_id(1) * ROWS, tl.program_id(0) * COLUMNS
    PADDED_K: constexpr = (K + SCALE_TILE_K - 1) // SCALE_TILE_K * SCALE_TILE_K
    FRAG_BYTES: constexpr = FRAG_N // 2  # of B_shuffle, for each value of k; of the scales, one
    a += row0.to(tl.int64) * (K // 2)
    b += column0.to(tl.int64) * (K // 2)
    b_scales += column0.to(tl.int64) * (PADDED_K // BLOCK)

    # Rows and fragments past the edge repeat the last one, which needs no mask; none is stored.
    rows = tl.minimum(tl.arange(0, ROWS), m - 1 - row0)
    fragments = tl.arange(0, COLUMNS // FRAG_N)
    if N % COLUMNS != 0:
        fragments = tl.minimum(fragments, (N - column0) // FRAG_N - 1)
    a_columns = tl.arange(0, DEPTH // 2)[None, :]
    b_columns = tl.arange(0, DEPTH * FRAG_BYTES)[None, :]
    scale_columns = tl.arange(0, DEPTH)[None, :]
    a_offsets = rows[:, None] * (K // 2) + a_columns
    b_offsets = fragments[:, None] * (K * FRAG_BYTES) + b_columns
    scale_offsets = tl.arange(0, COLUMNS // PAIR_N)[:, None] * PADDED_K + scale_columns

    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    # A split's single stage must look like a loop, or each load waits for the one before.
    for stage in range(STAGES if STAGES > 1 else min(1, k)):
        left = k - stage * DEPTH if K % (STAGES * DEPTH) else DEPTH  # a constant costs no mask
        pairs = tl.load(a + a_offsets, a_columns < left // K_UNIT * (K_UNIT // 2), 0)
        codes = tl.load(b + b_offsets, b_columns < left * FRAG_BYTES, 0, cache_modifier=POLICY)
        inside = scale_columns < left + (PADDED_K - K)
        scales = tl.load(b_scales + scale_offsets, inside, 0, cache_modifier=POLICY)
        codes = codes.reshape((COLUMNS // FRAG_N, DEPTH // BLOCK) + CODE_AXES)
        codes = codes.permute(CODE_ORDER.value).reshape(COLUMNS, DEPTH // 2)
        scales = scales.reshape((COLUMNS // PAIR_N, DEPTH // SCALE_TILE_K) + SCALE_AXES)
        scales = scales.permute(SCALE_ORDER.value).reshape(COLUMNS, DEPTH // BLOCK)
        if K != PADDED_K:
            scales = tl.where(tl.arange(0, DEPTH // BLOCK)[None, :] * BLOCK < left, scales, 0)
        if GFX950:
            a_codes, a_scales = _quantise(pairs)
            sums = tl.dot_scaled(a_codes, a_scales, "e2m1", codes.T, scales, "e2m1", sums)
        else:
            sums = _multiply_in_bf16(pairs, codes, scales, sums)
        a, b, b_scales = a + DEPTH // 2, b + DEPTH * FRAG_BYTES, b_scales + DEPTH

    row, column = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    inside = (row < m - row0) & (column < N - column0)
    c += row0.to(tl.int64) * N + column0
    sums = (sums if GFX950 else sums * 4).to(c.dtype.element_ty)
    tl.store(c + (row * N + column), sums, inside, cache_modifier=".wt")


@triton.jit(do_not_specialize=["m"])
def _split_k_kernel(
    a: tensor, b: tensor, b_scales: tensor, partial: tensor, m: tensor, k: tensor,
    N: constexpr, K: constexpr, ROWS: constexpr, COLUMNS: constexpr, DEPTH: constexpr,
    STAGES: constexpr, POLICY: constexpr, GFX950: constexpr,
) -> None:  # fmt: skip
    """A program computes a tile over one range of k, into partial[split]."""
    c, k0 = partial + tl.program_id(2).to(tl.int64) * m * N, tl.program_id(2) * (STAGES * DEPTH)
    a, b, b_scales = a + k0 // 2, b + k0 * (FRAG_N // 2), b_scales + k0
    _fused_kernel(a, b, b_scales, c, m, K - k0, N, K, ROWS, COLUMNS, DEPTH, STAGES, POLICY, GFX950)


@triton.jit
def _merge_kernel(parts: tensor, c: tensor, size: tensor, SPLITS: constexpr) -> None:
    """Adds the splits in order. Unrolled, so that all the loads are in flight at once."""
    first, offsets = tl.program_id(0).to(tl.int64) * 256, tl.arange(0, 256)
    inside = offsets < tl.minimum(size - first, 256).to(tl.int32)
    parts += first
    sums = tl.load(parts + offsets, inside)
    for _ in tl.static_range(1, SPLITS):
        parts += size
        sums += tl.load(parts + offsets, inside)
    tl.store(c + first + offsets, sums.to(tl.bfloat16), inside, cache_modifier=".wt")


@gluon.jit
def _indices(ROWS: constexpr, COLUMNS: constexpr, LAYOUT: constexpr) -> tuple[tensor, tensor]:
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    return rows[:, None], gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def _load(operand: tl.tuple, k: tensor, K: constexpr, SPAN: constexpr, POLICY: constexpr) -> tensor:
    """An operand's stage from k on. What lies past K reads as zero."""
    start, items_per_unit, offsets, units = operand
    mask = units < (K - k) // K_UNIT if K % SPAN else None
    return cdna4.buffer_load(start + k // K_UNIT * items_per_unit, offsets, mask, cache=POLICY)


@gluon.jit(do_not_specialize=["m"])
def _gluon_kernel(
    a: tensor, b: tensor, b_scales: tensor, c: tensor, m: tensor, k: tensor,
    N: constexpr, K: constexpr, ROWS: constexpr, COLUMNS: constexpr, DEPTH: constexpr,
    STAGES: constexpr, POLICY: constexpr, GFX950: constexpr,
) -> None:  # fmt: skip
    """Either of those kernels, with the HIP kernel's layouts and its order of loads."""
    WAVES: constexpr = gl.num_warps()
    SPAN: constexpr = STAGES * DEPTH
    FRAGS: constexpr = COLUMNS // FRAG_N // WAVES
    SUMS: constexpr = AMDMFMALayout(4, [16, 16, 128], True, [1, WAVES], tiles_per_warp=[1, FRAGS])
    A: constexpr = gl.DotOperandLayout(0, SUMS, 16)
    B: constexpr = gl.DotOperandLayout(1, SUMS, 16)
    A_SCALES: constexpr = cdna4.get_mfma_scale_layout(A, [ROWS, DEPTH // BLOCK])
    B_SCALES: constexpr = cdna4.get_mfma_scale_layout(B, [COLUMNS, DEPTH // BLOCK])
    HALF_BLOCKS: constexpr = gl.BlockedLayout([1, 8], [2, 32], [WAVES, 1], [1, 0])
    SWIZZLED: constexpr = gl.SwizzledSharedLayout(16, 1, 16, [1, 0])
    PLAIN: constexpr = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
    a_codes = gl.allocate_shared_memory(gl.uint8, [ROWS, DEPTH // 2], SWIZZLED)
    a_scales = gl.allocate_shared_memory(gl.uint8, [ROWS, DEPTH // BLOCK], PLAIN)

    # B and its scale words go straight to the lanes that multiply them.
    row0, column0 = gl.program_id(1) * ROWS, gl.program_id(0) * COLUMNS
    row, pair = _indices(ROWS, DEPTH // 2, HALF_BLOCKS)
    offsets = gl.minimum(row, m - 1 - row0) * (K // 2) + pair
    of_a = a + row0.to(gl.int64) * (K // 2), K_UNIT // 2, offsets, pair // (K_UNIT // 2)
    byte, column = _indices(DEPTH // 2, COLUMNS, B)
    column = gl.minimum(column, N - 1 - column0) if N % COLUMNS else column
    offsets = column // 16 * (8 * K) + byte // 16 * 256 + column % 16 * 16 + byte % 16
    of_b = b + column0.to(gl.int64) * (K // 2), 8 * K_UNIT, offsets, byte // (K_UNIT // 2)
    column, block = _indices(COLUMNS, DEPTH // BLOCK, B_SCALES)
    PAIR_WORDS: constexpr = (K + SCALE_TILE_K - 1) // SCALE_TILE_K * 64
    offsets = column // PAIR_N * PAIR_WORDS + block // 8 * 64 + block % 4 * 16 + column % 16
    words = b_scales.to(gl.pointer_type(gl.int32)) + column0.to(gl.int64) * (PAIR_WORDS // PAIR_N)
    of_scales, shift = (words, 16, offsets, block // 2), block // 4 % 2 * 16 + column // 16 % 2 * 8

    # Each operand is loaded again as soon as its registers are free.
    k0 = gl.program_id(2) * SPAN
    k = k0 + (gl.program_id(0) // DIES + gl.program_id(1)) % STAGES * DEPTH
    pairs, scales = _load(of_a, k, K, SPAN, ""), _load(of_scales, k, K, SPAN, "")
    codes, sums = _load(of_b, k, K, SPAN, POLICY), gl.zeros((ROWS, COLUMNS), gl.float32, SUMS)
    for LAST in gl.static_range(2):  # the last stage has its own code, which loads nothing
        for _ in range(1 if LAST else STAGES - 1):
            k = gl.where(k + DEPTH < k0 + SPAN, k + DEPTH, k0)
            quantised = _quantise(pairs)
            pairs = pairs if LAST else _load(of_a, k, K, SPAN, "")
            a_codes.store(quantised[0])
            a_scales.store(quantised[1])
            left, right = a_scales.load(A_SCALES), (scales >> shift).to(gl.uint8)
            sums = cdna4.mfma_scaled(a_codes.load(A), left, "e2m1", codes, right, "e2m1", sums)
            if not LAST:
                scales, codes = _load(of_scales, k, K, SPAN, ""), _load(of_b, k, K, SPAN, POLICY)

    # A buffer store needs no branch, under which LLVM would run the last matrix instructions too.
    row, column = _indices(ROWS, COLUMNS, SUMS)
    inside = (row < m - row0) & (column < N - column0)
    c += (gl.program_id(2).to(gl.int64) * m + row0) * N + column0
    cdna4.buffer_store(sums.to(c.dtype.element_ty), c, row * N + column, inside, ".cs")


# ---- 3. Plans ----

_COMPUTE_UNITS = {"gfx950": 256, "sm90": 132}


class _Chip(NamedTuple):
    driver: Any
    device: torch.device
    arch: str
    compute_units: int


@functools.cache
def _hip_launcher() -> Any:
    """Builds the HIP kernels, or finds them in torch's cache."""
    recipe = repr((_HIP_SOURCE, _HIP_FLAGS, torch.__version__, sys.prefix))
    name = f"mxfp4_mm_{hashlib.sha256(recipe.encode()).hexdigest()[:16]}"
    root = os.environ.get("TORCH_EXTENSIONS_DIR") or cpp_extension.get_default_build_root()
    (folder := Path(root, name)).mkdir(parents=True, exist_ok=True)
    programs = os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])  # for ninja
    environment = mock.patch.dict(os.environ, PATH=programs, PYTORCH_ROCM_ARCH="gfx950")
    with open(folder / "builder", "w") as builder, environment:
        # This lock dies with its process. Torch's does not, so one found under ours is stale.
        fcntl.flock(builder, fcntl.LOCK_EX)
        (folder / "lock").unlink(missing_ok=True)
        path = cpp_extension.load_inline(
            name=name, cpp_sources="", cuda_sources=_HIP_SOURCE, extra_cuda_cflags=_HIP_FLAGS,
            build_directory=str(folder), no_implicit_headers=True, is_python_module=False,
        )  # fmt: skip
    launch = ctypes.CDLL(path).launch
    launch.restype = ctypes.c_char_p
    return launch


@functools.cache
def _slots(chip: _Chip, count: int) -> Tensor:
    """Zeros, which every launch leaves as it found them. They are never freed, so never reused."""
    slots = torch.zeros(count * _SLOT_WORDS, dtype=torch.int32, device=chip.device)
    torch.cuda.synchronize()  # on another queue, the fill could wipe sums that a poll waits for
    return slots


@dataclass(frozen=True)
class _HipSplitK:
    rows: int
    k_tiles: int
    b_policy: str
    pairs: int
    splits: int = 1

    def tiles(self, m: int, n: int) -> tuple[int, int]:
        """Across and down. Idle workgroups pad a row, so that those which share B share a die."""
        unit = _DIES if m > self.rows else 1
        return cdiv(n, self.pairs * _PAIR_N * unit) * unit, cdiv(m, self.rows)

    def launch(self, chip: _Chip, a: Tensor, b: Tensor, scales: Tensor, c: Tensor) -> None:
        (m, n), k = c.shape, a.shape[1]
        split_k = cdiv(k, _SCALE_TILE_K * self.splits) * _SCALE_TILE_K
        splits, count = cdiv(k, split_k), cdiv(m, self.rows) * cdiv(n, _PAIR_N)
        slots = _slots(chip, _bucket(count)).data_ptr() if splits > 1 else 0
        sizes = k * a.itemsize, m, n, k, self.pairs, split_k // _K_TILE, splits
        values = a.data_ptr(), b.data_ptr(), scales.data_ptr(), slots, *sizes, 0, c.data_ptr()
        kernel = self.rows, self.k_tiles, self.b_policy, "Polled" if splits > 1 else "Unsplit"
        launch = _HIP_KERNELS.index(kernel), *self.tiles(m, n), splits, self.pairs
        if error := _hip_launcher()(*launch, (ctypes.c_uint64 * len(values))(*values)):
            raise RuntimeError(f"{self} failed to launch: {error.decode()}")

    def __str__(self) -> str:
        text = f"C++ split-K {self.rows}x{self.pairs * _PAIR_N}x{self.k_tiles * _K_TILE}"
        text += ", B read once" * (self.b_policy == "ONCE")
        return text + f", {self.splits} splits" * (self.splits > 1)


@dataclass(frozen=True)
class _TritonPlan:
    rows: int
    columns: int
    depth: int
    warps: int = 4
    splits: int = 1
    gluon: bool = False

    def filling(self, m: int, n: int, k: int, units: int) -> "_TritonPlan":
        """With as many splits as fill the compute units without exceeding them."""
        tiles = cdiv(m, self.rows) * cdiv(n, self.columns)
        return replace(self, splits=max(min(cdiv(k, self.depth), units // tiles), 1))

    def launch(self, chip: _Chip, a: Tensor, b: Tensor, scales: Tensor, c: Tensor) -> None:
        (m, k), n, gfx950 = a.shape, len(b), chip.arch == "gfx950"
        stages = cdiv(k, self.depth * self.splits)
        splits = cdiv(k, self.depth * stages)
        sums = c if splits == 1 else c.new_empty((splits, m, n), dtype=torch.float32)
        kernel = _gluon_kernel if self.gluon else _fused_kernel if splits == 1 else _split_k_kernel
        b_policy = "" if gfx950 and m > self.rows else ".cg"  # cached, if other programs want it
        kernel[cdiv(n, self.columns), cdiv(m, self.rows), splits](
            a.flatten().view(torch.int32), b, scales, sums, m, k,
            n, k, self.rows, self.columns, self.depth, stages, b_policy, gfx950,
            num_warps=self.warps, num_stages=2, enable_fp_fusion=False,
            **{"matrix_instr_nonkdim": _FRAG_N, "waves_per_eu": 2} if gfx950 else {},
        )  # fmt: skip
        if splits > 1:
            _merge_kernel[(cdiv(m * n, 256),)](sums, c, m * n, splits, num_warps=1)

    def __str__(self) -> str:
        text = f"{self.rows}x{self.columns}x{self.depth}, {self.warps} warps"
        text = f"fused {text}" if self.splits == 1 else f"split-K {text}, {self.splits} splits"
        return f"Triton {text}" + ", in Gluon" * self.gluon


@dataclass(frozen=True)
class _Library:
    """On Hopper, the CUDA kernels of the package that this entry belongs to."""

    gemm: Any

    def launch(self, chip: _Chip, a: Tensor, b: Tensor, scales: Tensor, c: Tensor) -> None:
        self.gemm(a, b, scales, out=c)

    def __str__(self) -> str:
        return "mxfp4_mm.gemm"


_Plan = _HipSplitK | _TritonPlan | _Library
_PLAIN = _TritonPlan(16, 128, 256)  # suits any shape on either chip
_SHORT_K = 1024  # below this, a launch is over in one trip to memory


def _hip_cost(plan: _HipSplitK, m: int, n: int, k: int, units: int) -> float:
    """Rough microseconds, fitted to the project's timing model. They only rank the plans."""
    stages = cdiv(k, plan.splits * plan.k_tiles * _K_TILE)
    from_memory = cdiv(stages, min(_PHASES, cdiv(m, plan.rows)))  # the others find B in L2
    rounds = cdiv(math.prod(plan.tiles(m, n)) * plan.splits, units)
    work = rounds * stages * plan.k_tiles * (0.004 * plan.rows + 0.003 * plan.pairs)
    return work + 0.28 * from_memory + 0.08 * stages + 1.4 * (plan.splits > 1)


def _hip_plans(m: int, n: int, k: int, units: int) -> list[_HipSplitK]:
    """Each kernel at its best sizes, the likely fastest first, less those that cannot win."""
    cost, ranked = functools.partial(_hip_cost, m=m, n=n, k=k, units=units), []
    for rows, k_tiles, b_policy, reduction in _HIP_KERNELS:
        if b_policy == "CACHED" or m <= rows:  # or else other workgroups would fetch B again
            pairs = range(1, 1 + (_MOST_PAIRS if k_tiles == 4 else 2))  # more fill the queue
            splits = [1] if reduction == "Unsplit" else range(2, 1 + _MOST_SPLITS)
            plans = (_HipSplitK(rows, k_tiles, b_policy, p, s) for p in pairs for s in splits)
            ranked.append(min(plans, key=cost))
    # The next wider tile leaves CUs idle but takes fewer bytes from L2, and only a chip can choose.
    wider = [replace(it, pairs=_MOST_PAIRS) for it in ranked if it.pairs == _MOST_PAIRS - 1]
    ranked = sorted(ranked + wider, key=cost)
    return [plan for plan in ranked[:5] if cost(plan) < 1.25 * cost(ranked[0])]


def _triton_plans(m: int, n: int, k: int, units: int) -> list[_TritonPlan]:
    """For gfx950. Those outside Gluon did well on the chip in other entries: they are insurance."""
    plan, in_gluon = _TritonPlan, functools.partial(_TritonPlan, depth=512, gluon=True)
    if m <= 32 and k < _SHORT_K:
        return [in_gluon(16, 32, warps=2), plan(8, 128, 256), plan(16, 32, 256)]
    if m <= 16:
        return [it.filling(m, n, k, units) for it in (in_gluon(16, 128), plan(16, 128, 512))]
    if m <= 256:
        return [in_gluon(16, 128), in_gluon(32, 128, warps=8), _PLAIN, plan(16, 256, 512, 8)]
    return [in_gluon(32, 128), plan(64, 128, 256)]


def _bucket(size: int) -> int:
    """The next power of two. Shapes whose m has the same one share their plans and their winner."""
    return 1 << max(size - 1, 0).bit_length()


def candidates(
    arch: str, m: int, n: int, k: int, *, compute_units: int | None = None
) -> tuple[_Plan, ...]:
    """The plans worth timing for this shape on "gfx950" or "sm90", the default first."""
    if arch not in _COMPUTE_UNITS:
        raise ValueError(f"arch is {arch!r}, but must be 'gfx950' or 'sm90'")
    _check_sizes(m, n, k)
    shape = _bucket(m), n, k, compute_units or _COMPUTE_UNITS[arch]
    if arch == "gfx950":
        return *_hip_plans(*shape), *_triton_plans(*shape)
    in_triton = _PLAIN.filling(*shape) if m <= 16 and k >= _SHORT_K else _PLAIN
    try:
        from mxfp4_mm import gemm
    except ImportError:
        return (in_triton,)
    return _Library(gemm), in_triton


def _dense(x: Tensor) -> Tensor:
    is_dense = x.is_contiguous() and x.data_ptr() % 16 == 0  # a load takes 16 bytes
    return x if is_dense else x.clone(memory_format=torch.contiguous_format)


def _launch(
    chip: _Chip, plan: _Plan, a: Tensor, b: Tensor, scales: Tensor, out: Tensor | None = None
) -> Tensor:
    """Runs a plan on tensors of any strides."""
    a, b, scales = map(_dense, (a, b.view(torch.uint8), scales.view(torch.uint8)))
    c = a.new_empty((len(a), len(b))) if out is None else _dense(out)
    with torch.accelerator.device_index(chip.device.index), torch.no_grad():
        for row in range(0, len(a), rows := 1 << 17):  # a grid is at most 65,535 workgroups high
            plan.launch(chip, a[row : row + rows], b, scales, c[row : row + rows])
    return c if out is None or c is out else out.copy_(c)


# ---- 4. The tuner ----

_PROOF_SECONDS = 0.05  # some hundreds of calls
_FILL_VALUES = 1 << 27  # as fp32, twice the largest cache
_tuning = threading.Lock()  # a build changes the environment, and a timer needs quiet
_winners: dict[tuple[_Chip, int, int, int], _Plan] = {}


def _factors(scale_bytes: Tensor) -> Tensor:
    return (scale_bytes.int() << 23).view(torch.float32)  # a GPU's pow may not be exact


def _unshuffled(x: Tensor, rows: int, axes: constexpr, order: constexpr) -> Tensor:
    return x.view(len(x) // rows, -1, *axes.value).permute(order.value)


def _trial_inputs(
    m: int, n: int, k: int, device: torch.device, spread: int = 0
) -> tuple[Tensor, Tensor, Tensor]:
    """Random inputs whose sums are exact in any order, so that a right plan gives known bits.

    Each row of B and each block of k moves its scales by up to `spread`. A undoes the blocks' part.
    """
    common: dict[str, Any] = {"device": device, "generator": torch.Generator(device).manual_seed(0)}
    rows, blocks = _scale_shape(n, k)
    by_row = torch.randint(-spread, spread + 1, (rows, 1), **common)
    by_block = torch.randint(-spread, spread + 1, (blocks,), **common)
    a = torch.randn((m, k), **common) * _factors(127 - by_block).repeat_interleave(_BLOCK)[:k]
    scales = torch.randint(126, 129, (rows, blocks), dtype=torch.uint8, **common)
    plain = _unshuffled(scales, _PAIR_N, SCALE_AXES, SCALE_ORDER)
    plain[:] = plain + (by_row + by_block).view_as(plain)
    return a.bfloat16(), torch.randint(256, (n, k // 2), dtype=torch.uint8, **common), scales


def _plain_product(a: Tensor, b: Tensor, scales: Tensor) -> Tensor:
    """The contract in plain torch, for finite trial inputs. It owes nothing to any kernel."""
    (m, k), n = a.shape, len(b)
    blocks = a.view(m, -1, _BLOCK)
    largest = blocks.abs().amax(2, keepdim=True).view(torch.int16).int()
    scale = _factors(((largest + ROUND_UP.value) >> FRACTION_BITS.value) - FP4_EXPONENT.value)
    x = blocks / scale
    gap = torch.where(x.abs() < 2, 0.5, torch.where(x.abs() < 4, 1.0, 2.0))
    activations = ((x / gap).round() * gap).clamp(-6, 6) * scale

    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=a.device)
    pairs = torch.cartesian_prod(*[torch.cat([values, -values])] * 2).flip(1)  # by byte
    weights = pairs[_unshuffled(b, _FRAG_N, CODE_AXES, CODE_ORDER).int()].reshape(n, -1, _BLOCK)
    exponents = _unshuffled(scales, _PAIR_N, SCALE_AXES, SCALE_ORDER).reshape(scales.shape)
    weights *= _factors(exponents[:n, : k // _BLOCK, None])
    return (activations.flatten(1).double() @ weights.flatten(1).double().T).bfloat16()


@dataclass
class _ColdStart:
    """Fills the caches as the evaluator does, where the benchmarker resets gradients before a run.

    The benchmarker's own flush ends before the host has queued a launch, so it would time the host.
    """

    device: torch.device

    def __iter__(self) -> Iterator[Tensor]:
        torch.randn(_FILL_VALUES, device=self.device, generator=torch.Generator(self.device))
        return iter(())


def _tune(chip: _Chip, plans: Iterable[_Plan], m: int, n: int, k: int) -> _Plan:
    """The fastest plan, with cold caches, that runs and is right for small and large scales."""
    benchmark, fill = chip.driver.get_benchmarker(), _ColdStart(chip.device)
    options = {"quantiles": (0.5, 0.2, 0.8), "warmup": 1, "rep": 6, "grad_to_none": fill}
    a, b, scales = _trial_inputs(m, n, k, chip.device, spread=62)
    expected, winner, least = _plain_product(a, b, scales), None, math.inf
    for plan in plans:
        try:
            median = benchmark(functools.partial(_launch, chip, plan, a, b, scales), **options)[0]
            if median >= least:
                continue
            until, calls = time.monotonic() + _PROOF_SECONDS, 0
            while (calls := calls + 1) <= 2 or time.monotonic() < until:
                a, expected = -a, -expected  # or else sums left by an earlier call would be right
                if not _launch(chip, plan, a, b, scales, expected * torch.nan).equal(expected):
                    raise RuntimeError("its result differs from plain torch's")
            winner, least = plan, median
            if isinstance(plan, _Library):  # whose time is spoilt while its threads compile
                break
        except torch.OutOfMemoryError:
            raise  # no fault of the plan's, so it must not decide the choice for good
        except Exception as error:
            warnings.warn(f"dropped the plan {plan}: {error}", stacklevel=2)
    if winner is None:
        raise RuntimeError(f"no plan gives the right result for {m} x {n} x {k}")
    return winner


@functools.cache
def _hip_builds(driver: Any) -> bool:
    """A failed build is tried once for each driver, as it takes long."""
    try:
        return bool(_hip_launcher())
    except Exception as error:
        warnings.warn(f"using slower plans, as the HIP kernel did not build: {error}", stacklevel=2)
        return False


# ---- 5. Argument checks and entry points ----

_SUPPORTED = "AMD gfx950 (MI350X, MI355X) and NVIDIA sm90 (H100, H200)"


@functools.cache
def _chip_of(driver: Any, device: torch.device) -> _Chip:
    if device.type != (kind := driver.get_active_torch_device().type):
        raise ValueError(f"A is on {device}, but must be on a {kind} device")
    with torch.accelerator.device_index(device.index):
        target = driver.get_current_target()
        properties = driver.utils.get_device_properties(driver.get_current_device())
    arch = f"sm{target.arch}" if target.backend == "cuda" else target.arch
    if arch not in _COMPUTE_UNITS:
        raise RuntimeError(f"this GPU is {arch}; the kernels run on {_SUPPORTED}")
    return _Chip(driver, device, arch, properties["multiprocessor_count"])


def _chip(device: torch.device) -> _Chip:
    try:
        driver = triton.runtime.driver.active
    except RuntimeError as error:
        raise RuntimeError(f"no GPU was found; the kernels run on {_SUPPORTED}") from error
    return _chip_of(driver, device)


def _scale_shape(n: int, k: int) -> tuple[int, int]:
    return cdiv(n, 256) * 256, cdiv(k, _SCALE_TILE_K) * _SCALE_TILE_K // _BLOCK


def _check_sizes(m: int, n: int, k: int) -> None:
    """Within these limits, the offsets in one workgroup's share fit 31 bits."""
    if not 0 <= m < 2**31:
        raise ValueError(f"A has m = {m}, but m must be at least 0 and below 2^31")
    for owner, name, size, unit in (("A", "k", k, _K_UNIT), ("B_shuffle", "n", n, _FRAG_N)):
        if size % unit or not 0 < size < 2**23:
            rule = f"a multiple of {unit}, above 0 and below 2^23"
            raise ValueError(f"{owner} has {name} = {size}, but {name} must be {rule}")


def _check(a: Tensor, b: Tensor, scales: Tensor, out: Tensor | None = None) -> tuple[int, int, int]:
    named = {"A": a, "B_shuffle": b, "B_scale_sh": scales} | ({} if out is None else {"out": out})
    packed = (torch.float4_e2m1fn_x2, torch.uint8), (torch.float8_e8m0fnu, torch.uint8)
    types = (torch.bfloat16,), *packed, (torch.bfloat16,)
    for (name, x), dtypes in zip(named.items(), types, strict=False):
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} is a {type(x).__name__}, but must be a tensor")
        if x.dtype not in dtypes:
            raise TypeError(f"{name} is {x.dtype}, but must be {' or '.join(map(str, dtypes))}")
        if x.dim() != 2:
            raise ValueError(f"{name} has shape {list(x.shape)}, but must have 2 dimensions")
        if x.device != a.device:
            raise ValueError(f"{name} is on {x.device}, but must be on {a.device}, as A is")
    (m, k), n = a.shape, len(b)
    _check_sizes(m, n, k)
    shapes = (m, k), (n, k // 2), _scale_shape(n, k), (m, n)
    for (name, x), shape in zip(named.items(), shapes, strict=False):
        if x.shape != shape:
            wanted = f"{list(shape)} for n = {n} and A's k = {k}"
            raise ValueError(f"{name} has shape {list(x.shape)}, but must have {wanted}")
    return m, n, k


def run(
    plan: _Plan, a: Tensor, b_shuffle: Tensor, b_scale_sh: Tensor, *, out: Tensor | None = None
) -> Tensor:
    """C by one plan from `candidates`. `out`, if given, must not overlap an input."""
    if not isinstance(plan, _Plan):
        raise TypeError(f"plan is a {type(plan).__name__}, but must be one of candidates(...)")
    _check(a, b_shuffle, b_scale_sh, out)
    chip = _chip(a.device)
    if chip.arch != "gfx950" and (isinstance(plan, _HipSplitK) or getattr(plan, "gluon", False)):
        raise ValueError(f"plan ({plan}) is for another chip than {chip.arch}")
    return _launch(chip, plan, a, b_shuffle, b_scale_sh, out)


def best_plan(a: Tensor, b_shuffle: Tensor, b_scale_sh: Tensor) -> _Plan:
    """The plan that `custom_kernel` uses for these inputs. A shape's first call times them all."""
    (m, n, k), chip = _check(a, b_shuffle, b_scale_sh), _chip(a.device)
    if (key := (chip, _bucket(m), n, k)) not in _winners:
        with _tuning, torch.accelerator.device_index(a.device.index):
            plans = candidates(chip.arch, m, n, k, compute_units=chip.compute_units)
            usable = [p for p in plans if not isinstance(p, _HipSplitK) or _hip_builds(chip.driver)]
            _winners[key] = _winners.get(key) or _tune(chip, usable, m or 1, n, k)
    return _winners[key]


def custom_kernel(data: tuple[Tensor, Tensor, Tensor, Tensor, Tensor]) -> Tensor:
    """C [m, n] from (A, B, B_q, B_shuffle, B_scale_sh). B and B_q are not read."""
    a, _, _, b_shuffle, b_scale_sh = data
    plan = best_plan(a, b_shuffle, b_scale_sh)
    return _launch(_chip(a.device), plan, a, b_shuffle, b_scale_sh)


if __name__ == "__main__":  # the runner does this first, which leaves the build in the cache
    if triton.runtime.driver.active.get_current_target().backend == "hip":
        _hip_builds(triton.runtime.driver.active)
