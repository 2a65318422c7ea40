#!POPCORN leaderboard amd-mxfp4-mm
#!POPCORN gpu MI355X
"""C = bf16(mxfp4(A) @ B.T), with A quantised on the fly, on AMD gfx950 and NVIDIA Hopper.

Numeric contract
    A block is 32 consecutive values of a row. Its scale byte e means 2^(e - 127), and is the
    exponent of the block's largest magnitude, rounded up from 1.75, less 2, and at least 1.
    A code is value / scale rounded to the nearest of 0, .5, 1, 1.5, 2, 3, 4, 6, ties to even.
    A block with a NaN, an Inf or a magnitude from 1.75 * 2^127 up makes its row of C NaN.
    Sums are fp32, added in a fixed order and rounded once.

Layouts (a tile is 16 rows of B, a step is 128 values of k)
    B_shuffle   [tile][block][row of the tile][16 bytes], the even value in the low nibble
    B_scale_sh  [tile / 2][step / 2][block of the step][row of the tile][step % 2][tile % 2]
                Its padding holds anything, NaN included, and must never reach a sum.

The C++ kernels launch on the default queue, so call from there.
"""

import ctypes
import fcntl
import functools
import hashlib
import math
import os
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.utils import cpp_extension
from triton.language import constexpr, tensor

__all__ = ["best_plan", "candidates", "custom_kernel", "run"]

# ---- Triton kernels ----


@triton.jit
def _max_of_halves(x: tensor, y: tensor) -> tensor:
    return tl.inline_asm_elementwise("v_pk_max_u16 $0, $1, $2", "=v,v,v", [x, y], tl.int32, True, 1)


@triton.jit
def _scale_byte(largest: tensor) -> tensor:
    """The scale byte of a block whose largest magnitude has these bf16 bits."""
    return tl.where(largest >= 0x7F60, 255, tl.maximum((largest + 0x20) >> 7, 3) - 2)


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


@triton.jit
def _multiply_gfx950(pairs: tensor, codes: tensor, scales: tensor, sums: tensor) -> tensor:
    """Quantise pairs [rows, blocks, 16] with the hardware convert, and multiply as FP4."""
    halves = tl.reduce(pairs & 0x7FFF7FFF, 2, _max_of_halves)
    a_scales = _scale_byte(tl.maximum(halves & 0xFFFF, halves >> 16))
    even, odd = pairs.reshape(pairs.shape[0], pairs.shape[1], 4, 2, 2).split()
    first, third = even.split()
    second, fourth = odd.split()
    operands = [first, second, third, fourth, (a_scales << 23)[:, :, None]]
    word = tl.inline_asm_elementwise(
        _CONVERT_TWO_WORDS, "=&v,=&v" + ",v" * 10, operands, tl.int32, True, 2
    )
    a_codes = tl.join(tl.join(word, word >> 16), tl.join(word >> 8, word >> 24)).to(tl.uint8)
    a_codes = a_codes.reshape(pairs.shape[0], codes.shape[1])
    return tl.dot_scaled(a_codes, a_scales.to(tl.uint8), "e2m1", codes.T, scales, "e2m1", sums)


# Four bytes ($4) become their four low codes ($0, $1) and four high codes ($2, $3), as bf16 values
# times 2^-126. One multiply copies a code to both the sign's place and the exponent's.
_DECODE_FOUR_BYTES = constexpr(
    "\n".join(
        f"prmt.b32 ${out}, $4, 0, {pair}; and.b32 ${out}, ${out}, {0x000F000F << shift};"
        f"mul.lo.u32 ${out}, ${out}, {0x1040 >> shift}; and.b32 ${out}, ${out}, 0x81C081C0;"
        for out, (shift, pair) in enumerate([(0, 0x4140), (0, 0x4342), (4, 0x4140), (4, 0x4342)])
    )
)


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
def _multiply_sm90(pairs: tensor, codes: tensor, scales: tensor, sums: tensor) -> tensor:
    """The same through bf16. Weights are a quarter of their value, so none overflows."""
    a_shape: constexpr = (pairs.shape[0], codes.shape[1])
    a_scales = _scale_byte(tl.max(tl.maximum(pairs & 0x7FFF, (pairs >> 16) & 0x7FFF), 2))
    a_even = _round_to_fp4(pairs << 16, a_scales[:, :, None]).reshape(a_shape)
    a_odd = _round_to_fp4(pairs & -0x10000, a_scales[:, :, None]).reshape(a_shape)

    bits = (scales.to(tl.int16) << 7) | tl.where((scales == 0) | (scales == 255), 0x40, 0)
    factor = bits.to(tl.int16).to(tl.bfloat16, bitcast=True)[:, :, None]
    factor = factor.broadcast_to(scales.shape[0], scales.shape[1], 16).reshape(codes.shape)
    b_even, b_odd = tl.inline_asm_elementwise(
        _DECODE_FOUR_BYTES, "=&r,=&r,=&r,=&r,r", [codes], (tl.bfloat16, tl.bfloat16), True, 4
    )
    quarter = tl.full((), 2.0**124, tl.bfloat16)
    sums = tl.dot(a_even, (b_even * quarter * factor).T, sums)
    return tl.dot(a_odd, (b_odd * quarter * factor).T, sums)


@triton.jit
def _tile_sums(
    a: tensor, b: tensor, b_scales: tensor, a_pitch: tensor, m: tensor, row0: tensor,
    column0: tensor, k0: tensor,
    N: constexpr, K: constexpr, ROWS: constexpr, COLUMNS: constexpr, DEPTH: constexpr,
    TURNS: constexpr, GFX950: constexpr,
) -> tensor:  # fmt: skip
    """One tile's fp32 sums over TURNS * DEPTH values of k from k0. A comes as int32 pairs."""
    SCALE_PITCH: constexpr = (K + 255) // 256 * 256
    RAGGED: constexpr = K % (TURNS * DEPTH) != 0
    a += row0.to(tl.int64) * a_pitch + k0 // 2
    b += column0.to(tl.int64) * (K // 2) + k0 * 8
    b_scales += column0.to(tl.int64) * (SCALE_PITCH // 32) + k0

    # Rows and tiles past the edge repeat the last one, which needs no mask; none is stored.
    rows = tl.minimum(tl.arange(0, ROWS), m - 1 - row0)
    tiles = tl.arange(0, COLUMNS // 16)
    if N % COLUMNS != 0:
        tiles = tl.minimum(tiles, (N - column0) // 16 - 1)
    a_columns = tl.arange(0, DEPTH // 2)[None, :]
    b_columns = tl.arange(0, DEPTH * 8)[None, :]
    scale_columns = tl.arange(0, DEPTH)[None, :]
    a_offsets = rows[:, None] * a_pitch + a_columns
    b_offsets = tiles[:, None] * (K * 8) + b_columns
    scale_offsets = tl.arange(0, COLUMNS // 32)[:, None] * SCALE_PITCH + scale_columns

    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    # A split's single turn must look like a loop, or each load waits for the one before.
    for turn in range(TURNS if TURNS > 1 else min(1, (K - k0 + DEPTH - 1) // DEPTH)):
        if RAGGED:
            left = K - k0 - turn * DEPTH  # a multiple of 64, which A's mask spells out
            pairs = tl.load(a + a_offsets, a_columns < left // 64 * 32, 0)
            codes = tl.load(b + b_offsets, b_columns < left * 8, 0, cache_modifier=".cg")
            scales = tl.load(b_scales + scale_offsets, scale_columns < left + (SCALE_PITCH - K), 0)
        else:
            pairs = tl.load(a + a_offsets)
            codes = tl.load(b + b_offsets, cache_modifier=".cg")
            scales = tl.load(b_scales + scale_offsets, cache_modifier=".cg")
        pairs = pairs.reshape(ROWS, DEPTH // 32, 16)
        codes = codes.reshape(COLUMNS // 16, DEPTH // 32, 16, 16).permute(0, 2, 1, 3)
        codes = codes.reshape(COLUMNS, DEPTH // 2)
        scales = scales.reshape(COLUMNS // 32, DEPTH // 256, 4, 16, 2, 2).permute(0, 5, 3, 1, 4, 2)
        scales = scales.reshape(COLUMNS, DEPTH // 32)
        if K % 256 != 0:
            scales = tl.where(tl.arange(0, DEPTH // 32)[None, :] * 32 < left, scales, 0)
        if GFX950:
            sums = _multiply_gfx950(pairs, codes, scales, sums)
        else:
            sums = _multiply_sm90(pairs, codes, scales, sums)
        a += DEPTH // 2
        b += DEPTH * 8
        b_scales += DEPTH
    return sums if GFX950 else sums * 4


@triton.jit
def _store_tile(
    c: tensor, sums: tensor, m: tensor, row0: tensor, column0: tensor, N: constexpr
) -> None:
    rows = tl.arange(0, sums.shape[0])[:, None]
    columns = tl.arange(0, sums.shape[1])[None, :]
    inside = rows < m - row0
    if N % sums.shape[1] != 0:
        inside &= columns < N - column0
    c += row0.to(tl.int64) * N + column0
    tl.store(c + (rows * N + columns), sums.to(c.dtype.element_ty), inside, cache_modifier=".wt")


@triton.jit(do_not_specialize=["m"])
def _fused_kernel(
    a: tensor, b: tensor, b_scales: tensor, c: tensor, a_pitch: tensor, m: tensor,
    N: constexpr, K: constexpr, ROWS: constexpr, COLUMNS: constexpr, DEPTH: constexpr,
    GFX950: constexpr, GROUP: constexpr, DIES: constexpr,
) -> None:  # fmt: skip
    """A program computes a tile of C over all of k."""
    ACROSS: constexpr = (N + COLUMNS - 1) // COLUMNS
    tile = tl.program_id(0).to(tl.uint32)
    if DIES > 1:  # program i runs on die i % DIES: give each die consecutive tiles
        die, count = tile % DIES, tl.num_programs(0).to(tl.uint32)
        tile = die * (count // DIES) + tl.minimum(die, count % DIES) + tile // DIES
    down, across = tile // ACROSS, tile % ACROSS
    if GROUP > 1:  # walk down GROUP tiles before moving across, so that neighbours share B
        top, within = down // GROUP * GROUP, tile % (GROUP * ACROSS)
        height = tl.minimum(tl.cdiv(m, ROWS).to(tl.uint32) - top, GROUP)
        down, across = top + within % height, within // height
    row0, column0 = down.to(tl.int32) * ROWS, across.to(tl.int32) * COLUMNS
    TURNS: constexpr = (K + DEPTH - 1) // DEPTH
    sums = _tile_sums(
        a, b, b_scales, a_pitch, m, row0, column0, 0, N, K, ROWS, COLUMNS, DEPTH, TURNS, GFX950
    )
    _store_tile(c, sums, m, row0, column0, N)


@triton.jit(do_not_specialize=["m"])
def _split_k_kernel(
    a: tensor, b: tensor, b_scales: tensor, partial: tensor, a_pitch: tensor, m: tensor,
    N: constexpr, K: constexpr, ROWS: constexpr, COLUMNS: constexpr, DEPTH: constexpr,
    GFX950: constexpr, TURNS: constexpr,
) -> None:  # fmt: skip
    """A program computes a tile over one range of k, into partial[split]."""
    ACROSS: constexpr = (N + COLUMNS - 1) // COLUMNS
    tile, split = tl.program_id(0), tl.program_id(1)
    row0, column0, k0 = tile // ACROSS * ROWS, tile % ACROSS * COLUMNS, split * (TURNS * DEPTH)
    sums = _tile_sums(
        a, b, b_scales, a_pitch, m, row0, column0, k0, N, K, ROWS, COLUMNS, DEPTH, TURNS, GFX950
    )
    _store_tile(partial + split.to(tl.int64) * m * N, sums, m, row0, column0, N)


@triton.jit
def _merge_kernel(
    partial: tensor, c: tensor, size: tensor, SPLITS: constexpr, WIDTH: constexpr
) -> None:
    """Add the splits in order. Unrolled, so that all the loads are in flight at once."""
    first = tl.program_id(0).to(tl.int64) * WIDTH
    offsets = tl.arange(0, WIDTH)
    inside = offsets < tl.minimum(size - first, WIDTH).to(tl.int32)
    partial += first
    sums = tl.load(partial + offsets, inside)
    for _ in tl.static_range(1, SPLITS):
        partial += size
        sums += tl.load(partial + offsets, inside)
    tl.store(c + first + offsets, sums.to(tl.bfloat16), inside, cache_modifier=".wt")


# ---- C++ kernels: common types, a thin layer for each chip, then the kernels on top ----

# A program that embeds this file may define LAUNCH_QUEUE here; the entry uses the default queue.
_CPP_PRELUDE = ""

_CPP_TYPES = r"""
#ifndef LAUNCH_QUEUE
#define LAUNCH_QUEUE 0
#endif
#define DEVICE __device__ __forceinline__
#define UNROLLED _Pragma("unroll") for

typedef unsigned u32;
struct alignas(16) Words { u32 word[4]; };   // 8 bf16 values, or a block of 32 codes
struct alignas(16) Sums { float item[4]; };  // a lane's share of a fragment: one band by one tile

DEVICE void operator+=(Sums& sums, const Sums more) {
  UNROLLED (u32 i = 0; i < 4; ++i) sums.item[i] += more.item[i];
}

template <class T, u32 N> struct Array {
  T item[N];
  DEVICE T& operator[](u32 i) { return item[i]; }
  DEVICE const T& operator[](u32 i) const { return item[i]; }
};
typedef Array<Words, 4> Block;  // 32 bf16 values

struct Problem {
  const char *a, *b, *scales;
  char* c;
  u32 a_pitch, m, n, k, split_steps;  // the pitch is in bytes
};

constexpr u32 NOWHERE = 0x80000000;  // an offset past the end of every Window
__host__ DEVICE constexpr u32 ceil_div(u32 x, u32 y) { return (x + y - 1) / y; }
__host__ DEVICE constexpr u32 least(u32 x, u32 y) { return x < y ? x : y; }
"""

_CPP_GFX950_LAYER = r"""
template <class T, int N> using Vector = T __attribute__((ext_vector_type(N)));

// A band is the rows of A in one matrix instruction. A lane holds one block of one row of A, and
// the same block of LANE_COLUMNS rows of B.
constexpr u32 WAVE = 64, BAND = 16, LANE_COLUMNS = 1;
DEVICE u32 lane_row(u32 lane) { return lane % 16; }
DEVICE u32 lane_block(u32 lane) { return lane / 16; }

DEVICE u32 thread_index() { return __builtin_amdgcn_workitem_id_x(); }
DEVICE u32 wave_index() { return __builtin_amdgcn_readfirstlane(thread_index()) / WAVE; }
DEVICE u32 group_across() { return __builtin_amdgcn_workgroup_id_x(); }
DEVICE u32 group_down() { return __builtin_amdgcn_workgroup_id_y(); }
DEVICE u32 low_byte(u32 x) { return x; }  // the matrix instruction reads no more of a scale
DEVICE void keep_order() { __builtin_amdgcn_sched_barrier(0); }
DEVICE void sync_wave() {
  __builtin_amdgcn_fence(__ATOMIC_ACQ_REL, "wavefront");
  __builtin_amdgcn_wave_barrier();
}

// A range of memory that reads as zero past its end: here, the hardware's own check.
struct Window {
  __amdgpu_buffer_rsrc_t range;
  DEVICE Window(const char* base, u32 bytes)
      : range(__builtin_amdgcn_make_buffer_rsrc((void*)base, 0, bytes, 0x20000)) {}
  template <class T> DEVICE void read(T& got, u32 at) const {
    if constexpr (sizeof(T) == 4)
      *(u32*)&got = __builtin_amdgcn_raw_buffer_load_b32(range, at, 0, 0);
    else
      UNROLLED (u32 i = 0; i < sizeof(T) / 16; ++i)
        ((Words*)&got)[i] = __builtin_bit_cast(
            Words, __builtin_amdgcn_raw_buffer_load_b128(range, at + i * 16, 0, 0));
  }
};

struct Operand { Words codes; u32 scale; };
typedef Operand Activations, Weights;

DEVICE Activations quantise(const Block& block) {
  Activations out;
  Vector<unsigned short, 2> halves = 0;
  UNROLLED (int i = 0; i < 16; ++i) {
    u32 magnitudes = block[i / 4].word[i % 4] & 0x7FFF7FFF;
    halves = __builtin_elementwise_max(halves, __builtin_bit_cast(decltype(halves), magnitudes));
    out.codes.word[i % 4] = magnitudes;  // the converts overwrite it; a dead value costs no move
  }
  u32 exponent = ((halves.x > halves.y ? halves.x : halves.y) + 0x20u) >> 7;
  u32 scale = (exponent > 3 ? exponent : 3) - 2;
  // Each convert writes one byte. Going round the words spares the wait between two such writes.
#define CONVERT(byte)                                                        \
  UNROLLED (int i = 0; i < 4; ++i)                                           \
    out.codes.word[i] = __builtin_amdgcn_cvt_scalef32_pk_fp4_bf16(           \
        out.codes.word[i], __builtin_bit_cast(Vector<__bf16, 2>, block[i].word[byte]), \
        __builtin_bit_cast(float, scale << 23), byte)
  CONVERT(0); CONVERT(1); CONVERT(2); CONVERT(3);
  out.scale = exponent >= 255 ? 255 : scale;
  return out;
}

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

// B is the first operand, so a lane holds four adjacent columns of one row.
DEVICE void store(char* corner, u32 pitch, u32 row0, u32 rows, u32 lane, const Sums& sums) {
  typedef Vector<__bf16, 4> Four;
  if (const u32 row = row0 + lane_row(lane); row < rows)
    *(Four*)(corner + (row * pitch + lane_block(lane) * 8)) =
        __builtin_convertvector(__builtin_bit_cast(Vector<float, 4>, sums), Four);
}

template <class Kernel>
const char* enqueue(Kernel kernel, dim3 grid, u32 threads, Problem p) {
  hipLaunchKernelGGL(kernel, grid, dim3(threads), 0, LAUNCH_QUEUE, p);
  hipError_t error = hipGetLastError();
  return error == hipSuccess ? nullptr : hipGetErrorString(error);
}
"""

_CPP_SM90_LAYER = r"""
constexpr u32 WAVE = 32, BAND = 8, LANE_COLUMNS = 2;
DEVICE u32 lane_row(u32 lane) { return lane / 4; }
DEVICE u32 lane_block(u32 lane) { return lane % 4; }

DEVICE u32 thread_index() { return threadIdx.x; }
DEVICE u32 wave_index() { return __shfl_sync(~0u, threadIdx.x / WAVE, 0); }
DEVICE u32 group_across() { return blockIdx.x; }
DEVICE u32 group_down() { return blockIdx.y; }
DEVICE u32 low_byte(u32 x) { return x & 0xFF; }
DEVICE void keep_order() { asm volatile("" ::: "memory"); }
DEVICE void sync_wave() { __syncwarp(); }

// Predicated by hand, or the compiler works each address out again under its condition.
#define IF_BELOW(x, y, instruction) \
  "{ .reg .pred below; setp.lt.u32 below, %" #x ", %" #y "; @below " instruction "; }"

struct Window {
  const char* base;
  u32 bytes;
  template <class T> DEVICE void read(T& got, u32 at) const {
    got = {};
    u32* word = (u32*)&got;
    if constexpr (sizeof(T) == 8)
      asm volatile(IF_BELOW(3, 4, "ld.global.v2.u32 {%0, %1}, [%2]")
                   : "+r"(word[0]), "+r"(word[1]) : "l"(base + at), "r"(at), "r"(bytes));
    UNROLLED (u32 i = 0; i < sizeof(T) / 16; ++i, word += 4)
      asm volatile(IF_BELOW(5, 6, "ld.global.v4.u32 {%0, %1, %2, %3}, [%4]")
                   : "+r"(word[0]), "+r"(word[1]), "+r"(word[2]), "+r"(word[3])
                   : "l"(base + at + i * 16), "r"(at), "r"(bytes));
  }
};

// Arithmetic on two bf16 values at once. The sign of a larger or smaller is the xor of both signs.
#define PAIRWISE(name, instruction)                                 \
  DEVICE u32 name(u32 x, u32 y) {                                   \
    asm(instruction ".bf16x2 %0, %0, %1;" : "+r"(x) : "r"(y));      \
    return x;                                                       \
  }
PAIRWISE(times, "mul.rn")
PAIRWISE(minus, "sub.rn")
PAIRWISE(larger, "max.NaN.xorsign.abs")
PAIRWISE(smaller, "min.xorsign.abs")
DEVICE constexpr u32 both(u32 half) { return half * 0x10001; }
DEVICE constexpr u32 power_of_two(int exponent) { return both((127 + exponent) << 7); }

// Operands are bf16: activations at 1/64 of their value and weights at 1/4, which is exact for
// every scale and overflows for none.
constexpr float RESTORE = 64 * 4;

DEVICE u32 largest_of(const Words& x) {
  return larger(larger(x.word[0], x.word[1]), larger(x.word[2], x.word[3]));
}

// The scales of two blocks from their largest magnitudes. Scale byte 255 comes out as Inf.
DEVICE u32 scales_of(u32 largest) {
  u32 power = (smaller(largest, both(0x7F60)) + both(0x20)) & both(0x7F80);
  return larger(times(power, power_of_two(-2)), power_of_two(-126));
}

// Values i and i + 4 of eight, the order in which codes decode, rounded to the FP4 grid. Added to
// its own power of two, x / 64 keeps just the bits that FP4 has. Nothing reaches 7, so no clamp.
DEVICE u32 rounded_pair(const Words& eight, int i, u32 scale) {
  u32 x = __byte_perm(eight.word[i / 2], eight.word[i / 2 + 2], i % 2 ? 0x7632 : 0x5410);
  u32 pivot = larger(x & both(0xFF80), scale);
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(x) : "r"(power_of_two(-6)), "r"(pivot));
  return minus(x, pivot);
}

// A lane's two blocks of weights as eight operands: [h][w] has, of word w, codes i and i + 4 for
// i = 2 h and 2 h + 1. In bf16's lowest exponent bits a code reads as its value * 2^-126.
typedef Array<Block, 2> Weights;
DEVICE Weights decode(const Array<Words, 2>& codes, const Array<u32, 2>& scales, bool live = true) {
  Weights out;
  UNROLLED (u32 i = 0; i < 16; ++i) {
    const u32 half = i / 8, w = i / 2 % 4, column = i % 2, word = codes[column].word[w];
    const u32 factor = least(scales[column], 130) * both(1 << 7) + (live ? both(124 << 7) : 0);
    u32 apart;  // the signs, moved away from their magnitudes
    asm("lop3.b32 %0, %1, %2, 0x01DC01DC, 0xE4;"
        : "=r"(apart) : "r"(half ? word >> 6 : word << 2), "r"(half ? word : word << 8));
    out[half][w].word[column] = times(apart << 4 & both(0x81C0), factor);
    out[half][w].word[column + 2] = times(apart & both(0x81C0), factor);
  }
  if (__any_sync(~0u, max(scales[0], scales[1]) > 130))  // rare: one bf16 factor reaches no further
    UNROLLED (u32 i = 0; i < 32; ++i) {
      const u32 scale = scales[i % 2], rest = scale == 255 ? ~0u : both((max(scale, 130) - 3) << 7);
      u32& pair = out[i / 16][i / 4 % 4].word[i % 4];
      pair = times(pair, rest);
    }
  return out;
}

struct Activations { u32 pair[16]; };

DEVICE Activations quantise(const Block& block) {
  u32 halves = larger(larger(largest_of(block[0]), largest_of(block[1])),
                      larger(largest_of(block[2]), largest_of(block[3])));
  u32 scale = scales_of(larger(halves, __byte_perm(halves, 0, 0x1032)));
  Activations out;
  UNROLLED (int i = 0; i < 16; ++i) out.pair[i] = rounded_pair(block[i / 4], i % 4, scale);
  return out;
}

// Any order of k serves if both operands share it, so no value moves between lanes.
DEVICE void multiply(Sums& sums, const Weights& b, const Activations& a) {
  UNROLLED (int i = 0; i < 8; ++i) {
    const u32* pair = b[i % 2][i / 2].word;
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums.item[0]), "+f"(sums.item[1]), "+f"(sums.item[2]), "+f"(sums.item[3])
        : "r"(pair[0]), "r"(pair[1]), "r"(pair[2]), "r"(pair[3]),
          "r"(a.pair[2 * i]), "r"(a.pair[2 * i + 1]));
  }
}

// A lane holds two adjacent columns of two rows.
DEVICE void store(char* corner, u32 pitch, u32 row0, u32 rows, u32 lane, const Sums& sums) {
  UNROLLED (int i = 0; i < 2; ++i) {
    u32 row = row0 + 2 * lane_block(lane) + i, pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;"
        : "=r"(pair) : "f"(sums.item[i + 2] * RESTORE), "f"(sums.item[i] * RESTORE));
    asm volatile(IF_BELOW(2, 3, "st.global.u32 [%0], %1")
                 ::"l"(corner + lane_row(lane) * 4 + size_t(row) * pitch), "r"(pair), "r"(row),
                   "r"(rows));
  }
}

template <class Kernel>
const char* enqueue(Kernel kernel, dim3 grid, u32 threads, Problem p, u32 shared = 0) {
  cudaLaunchAttribute shape = {cudaLaunchAttributeClusterDimension};
  shape.val.clusterDim = {1, 1, grid.z};
  cudaLaunchConfig_t launch = {grid, dim3(threads), shared, LAUNCH_QUEUE, &shape, grid.z > 1};
  if (shared > 48 << 10)
    cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, 160 << 10);
  cudaLaunchKernelEx(&launch, kernel, p);
  cudaError_t error = cudaGetLastError();
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}
"""

_CPP_SPLIT_K = r"""
// Where a lane's codes start within a step of a tile.
DEVICE u32 weights_offset(u32 lane) {
  return (lane_block(lane) * 16 + lane_row(lane) * LANE_COLUMNS) * 16;
}

// A workgroup's share of the problem: ROWS rows of A and C, and TILES tiles of B.
template <u32 ROWS, u32 TILES>
struct Share {
  const Problem p;
  const u32 row0 = group_down() * ROWS, tile0 = group_across() * TILES;
  const u32 rows = least(p.m - row0, ROWS), tiles = least(p.n / 16 - tile0, TILES);
  const u32 tile_pitch = p.k * 8, scale_pitch = ceil_div(p.k, 256) * 256;
  const Window a{p.a + size_t(row0) * p.a_pitch, (rows - 1) * p.a_pitch + p.k * 2};
  const Window b{p.b + size_t(tile0) * tile_pitch, tiles * tile_pitch};
  const Window scales{p.scales + size_t(tile0 / 2) * scale_pitch,
                      (tile0 % 2 + tiles + 1) / 2 * scale_pitch};

  // Where a lane's first scale word lies, and the bit at which its byte starts.
  DEVICE u32 scale_offset(u32 tile, u32 step, u32 lane) const {
    return (tile0 % 2 + tile) / 2 * scale_pitch + step / 2 * 256 + weights_offset(lane) / 4;
  }
  DEVICE u32 scale_shift(u32 tile, u32 step) const {
    return step % 2 * 16 + (tile0 + tile) % 2 * 8;
  }

  DEVICE void write(u32 band, u32 tile, u32 lane, const Sums& sums) const {
    char* corner = p.c + (size_t(row0) * p.n + tile0 * 16) * 2;
    store(corner + tile * 32, p.n * 2, band * BAND, tile < tiles ? rows : 0, lane, sums);
  }
};

// Turns a band's step from memory order, 16 lanes to a row, into one block a lane. The xor keeps
// both the writes and the reads off each other's LDS banks.
DEVICE void gather_blocks(Block& values, Words (&stage)[BAND][16], u32 lane) {
  auto place = [&](u32 row, u32 piece) -> Words& { return stage[row][piece ^ (row + 4) % 16]; };
  UNROLLED (u32 i = 0; i < 4; ++i) place(i * BAND / 4 + lane / 16, lane % 16) = values[i];
  sync_wave();
  UNROLLED (u32 i = 0; i < 4; ++i) values[i] = place(lane_row(lane), lane_block(lane) * 4 + i);
  sync_wave();
}

// The waves of a workgroup divide k between them, STEPS steps at a time. If k is exactly ONE_TURN
// each, the compiler drops the loop, the masks and most of the address arithmetic.
template <u32 ROWS, u32 COLUMNS, u32 WAVES, u32 STEPS, bool ONE_TURN>
__global__ __launch_bounds__(WAVES * WAVE, ONE_TURN && WAVE == 64 ? 2 : 1) void split_k(Problem p) {
  if (ONE_TURN) p.k = WAVES * STEPS * 128;
  constexpr u32 BANDS = ROWS / BAND, TILES = COLUMNS / 16, FRAGMENTS = BANDS * TILES;
  constexpr bool COALESCED = STEPS > 1;  // over a short k the trip through LDS does not pay
  __shared__ Words stage[COALESCED ? WAVES : 1][BAND][16];
  __shared__ Sums partial[WAVES][FRAGMENTS][WAVE];
  const u32 lane = thread_index() % WAVE, wave = wave_index();
  __builtin_assume(wave < WAVES);
  const Share<ROWS, TILES> share{p};
  const u32 a_row = COALESCED ? lane / 16 : lane_row(lane);
  const u32 a_byte = COALESCED ? lane % 16 * 16 : lane_block(lane) * 64;

  Sums sums[BANDS][TILES] = {};
  u32 turn = wave;
  do {
    // 1. Issue every load. Past k, A reads as zero, which cancels whatever codes lie there.
    Block values[STEPS][BANDS];
    Array<Words, LANE_COLUMNS> codes[STEPS][TILES];
    Array<u32, LANE_COLUMNS> scales[STEPS][TILES];
    UNROLLED (u32 s = 0; s < STEPS; ++s) {
      const u32 step = turn * STEPS + s, byte = step * 256 + a_byte;
      const u32 a_at = ONE_TURN || byte < p.k * 2 ? a_row * p.a_pitch + byte : NOWHERE;
      UNROLLED (u32 band = 0; band < BANDS; ++band) {
        const u32 at = a_at + band * BAND * p.a_pitch;
        if (!COALESCED) share.a.read(values[s][band], at);
        else UNROLLED (u32 i = 0; i < 4; ++i)
          share.a.read(values[s][band][i], at + i * BAND / 4 * p.a_pitch);
      }
      UNROLLED (u32 tile = 0; tile < TILES; ++tile) {
        const u32 at = tile * share.tile_pitch + turn * STEPS * 1024 + weights_offset(lane);
        share.b.read(codes[s][tile], at + s * 1024);
        share.scales.read(scales[s][tile], share.scale_offset(tile, step, lane));
      }
      keep_order();
    }
    // 2. Quantise each block of A once, and use it for every tile.
    UNROLLED (u32 s = 0; s < STEPS; ++s) {
      const u32 step = turn * STEPS + s;
      Activations a[BANDS];
      UNROLLED (u32 band = 0; band < BANDS; ++band) {
        if (COALESCED) gather_blocks(values[s][band], stage[wave], lane);
        a[band] = quantise(values[s][band]);
      }
      const bool padding = !ONE_TURN && step * 128 + lane_block(lane) * 32 >= p.k;  // may be NaN
      UNROLLED (u32 tile = 0; tile < TILES; ++tile) {
        for (u32& scale : scales[s][tile].item)
          scale = padding ? 0 : low_byte(scale >> share.scale_shift(tile, step));
        const Weights b = decode(codes[s][tile], scales[s][tile]);
        UNROLLED (u32 band = 0; band < BANDS; ++band) multiply(sums[band][tile], b, a[band]);
      }
    }
    turn += WAVES;
  } while (!ONE_TURN && turn * STEPS * 128 < p.k);

  // 3. Add the waves' sums in order, a fragment to a wave.
  UNROLLED (u32 f = 0; f < FRAGMENTS; ++f) partial[wave][f][lane] = sums[f / TILES][f % TILES];
  __syncthreads();
  UNROLLED (u32 first = 0; first < FRAGMENTS; first += WAVES) {
    const u32 f = first + wave;
    if (f >= FRAGMENTS) break;
    Sums total = partial[0][f][lane];
    UNROLLED (u32 other = 1; other < WAVES; ++other) total += partial[other][f][lane];
    share.write(f / TILES, f % TILES, lane, total);
  }
}

template <u32 ROWS, u32 COLUMNS, u32 WAVES, u32 STEPS>
const char* launch_split_k(Problem p, u32) {
  dim3 grid(ceil_div(p.n, COLUMNS), ceil_div(p.m, ROWS));
  auto kernel = p.k == WAVES * STEPS * 128 ? split_k<ROWS, COLUMNS, WAVES, STEPS, true>
                                           : split_k<ROWS, COLUMNS, WAVES, STEPS, false>;
  return enqueue(kernel, grid, WAVES * WAVE, p);
}
"""

# Hopper has to decode B and round A in software, so from a few dozen rows up it needs a kernel that
# does each once for a large tile, and keeps wgmma busy meanwhile.
_CPP_WARPGROUP = r"""
DEVICE u32 address_of(const void* shared) { return __cvta_generic_to_shared(shared); }

struct alignas(8) Barrier {
  unsigned long long state;
  DEVICE void expect(u32 arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address_of(this)), "r"(arrivals));
  }
  DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address_of(this)) : "memory");
  }
  DEVICE void arrive_expecting(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;"
                 ::"r"(address_of(this)), "r"(bytes));
  }
  // Writes sums to `to` in another block of the cluster, counting the bytes at its barrier.
  DEVICE void send(u32 block, Sums& to, const Sums& sums) {
    asm volatile("{ .reg .u32 to, count; mapa.shared::cluster.u32 to, %0, %2;"
                 " mapa.shared::cluster.u32 count, %1, %2;"
                 " st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
                 " [to], {%3, %4, %5, %6}, [count]; }"
                 ::"r"(address_of(&to)), "r"(address_of(this)), "r"(block),
                   "f"(sums.item[0]), "f"(sums.item[1]), "f"(sums.item[2]), "f"(sums.item[3]));
  }
  DEVICE void wait(u32 round) {
    asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1;"
                 " @!done bra again; }" ::"r"(address_of(this)), "r"(round % 2) : "memory");
  }
};

// Rounds a band's step, of which a lane holds a quarter of each block, into wgmma's operand: two
// halves of [row][8 pieces], swizzled by row. A piece is the same pair of all four blocks.
template <u32 ROWS>
DEVICE void share_rounded(const Block& values, Words (&operand)[2][ROWS][8], u32 row,
                          u32 quarter) {
  u32 scales[4];
  UNROLLED (int block = 0; block < 4; block += 2) {
    const u32 x = largest_of(values[block]), y = largest_of(values[block + 1]);
    u32 largest = larger(__byte_perm(x, y, 0x5410), __byte_perm(x, y, 0x7632));
    largest = larger(largest, __shfl_xor_sync(~0u, largest, 1));
    largest = larger(largest, __shfl_xor_sync(~0u, largest, 2));
    scales[block] = __byte_perm(scales_of(largest), 0, 0x1010);
    scales[block + 1] = __byte_perm(scales_of(largest), 0, 0x3232);
  }
  UNROLLED (int i = 0; i < 4; ++i) {
    Words piece;
    UNROLLED (int block = 0; block < 4; ++block)
      piece.word[block] = rounded_pair(values[block], i, scales[block]);
    operand[i / 2][row][(quarter * 2 + i % 2) ^ row % 8] = piece;
  }
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// One warp a tile decodes B and multiplies. ROUNDERS more round A for all of them, into a ring of
// STAGES steps. The blocks of a cluster divide k between them.
template <u32 ROWS, u32 COLUMNS>
struct Warpgroup {
  static constexpr u32 BANDS = ROWS / BAND, TILES = COLUMNS / 16, ROUNDERS = BANDS > 4 ? BANDS : 4;
  static constexpr u32 WARPS = TILES + ROUNDERS, STAGES = 4;
  struct Memory {
    Words operand[STAGES][2][ROWS][8];
    Barrier filled[STAGES], drained[STAGES], delivered[TILES];
    Sums inbox[1][BANDS][WAVE];  // as many as the launch makes room for
  };

  const Problem p;
  Memory& memory;
  const Share<ROWS, TILES> share{p};
  const u32 lane = threadIdx.x % WAVE, warp = wave_index(), split = blockIdx.z, splits = gridDim.z;
  const u32 step0 = split * p.split_steps, length = least(p.k - step0 * 128, p.split_steps * 128);
  const u32 steps = ceil_div(length, 128);

  // Called once a warp's first loads are on their way.
  DEVICE void set_up_barriers() {
    if (lane == 0 && warp < TILES) {
      if (warp < STAGES) memory.filled[warp].expect(BANDS), memory.drained[warp].expect(TILES);
      memory.delivered[warp].expect(1);
      asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    asm volatile("barrier.sync 0;" ::: "memory");
    if (splits > 1)
      asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
  }

  // A rounder keeps to one band, takes every STRIDE-th step, and loads two of them ahead.
  DEVICE void round_activations() {
    constexpr u32 STRIDE = ROUNDERS / BANDS;
    const u32 row = (warp - TILES) % BANDS * BAND + lane_row(lane), first = (warp - TILES) / BANDS;
    const Words* next = (const Words*)(share.a.base + least(row, share.rows - 1) * p.a_pitch) +
                        ((step0 + first) * 16 + lane_block(lane));
    Block values[2];
    auto load = [&](u32 slot, u32 step) {
      const Words* second = step * 128 + 64 < length ? next + 8 : next;  // past k, weights are zero
      if (step < steps) values[slot] = {next[0], next[4], second[0], second[4]};
      next += STRIDE * 16;
    };
    load(0, first), load(1, first + STRIDE), set_up_barriers();
    for (u32 step = first;;)
      UNROLLED (u32 slot = 0; slot < 2; ++slot, step += STRIDE) {
        if (step >= steps) return;
        if (step >= STAGES) memory.drained[step % STAGES].wait(step / STAGES - 1);
        share_rounded(values[slot], memory.operand[step % STAGES], row, lane_block(lane));
        __syncwarp();
        if (lane == 0) memory.filled[step % STAGES].arrive();
        load(slot, step + 2 * STRIDE);
      }
  }

  DEVICE void multiply_step(Sums (&sums)[BANDS], Weights& weights, u32 step) {
    constexpr unsigned long long SWIZZLED_ROWS = 1ull << 62 | 64ull << 32 | 1 << 16;
    const u32 stage = step % STAGES;
    const auto a = SWIZZLED_ROWS + address_of(&memory) / 16 % (1 << 14) + stage * ROWS * 16;
    UNROLLED (u32 i = 0; i < 32; ++i)  // decoding must end before the fence
      asm volatile("" : "+r"(weights[i / 16][i / 4 % 4].word[i % 4]));
    memory.filled[stage].wait(step / STAGES);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    UNROLLED (u32 i = 0; i < 8; ++i)
      wgmma(sums, weights[i / 4][i % 4].word, a + (i / 4 * ROWS * 8 + i % 4 * 2));
    asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
    UNROLLED (u32 i = 0; i < BANDS * 4; ++i)  // and the sums are not to be read before the wait
      asm volatile("" : "+f"(sums[i / 4].item[i % 4]));
    if (lane == 0) memory.drained[stage].arrive();
  }

  DEVICE void multiply_tile() {
    // 1. Keep two steps of the tile on their way to registers.
    const u32 tile = least(warp, share.tiles - 1);
    const u32 own_steps = (length / 32 + 3 - lane_block(lane)) / 4;  // with this lane's block in k
    const u32 start = tile * share.tile_pitch + step0 * 1024 + weights_offset(lane);
    const char* next = share.b.base + start;
    const char* next_scales = share.scales.base + share.scale_offset(tile, step0, lane);
    Array<Words, 2> codes[2] = {};
    uint2 words[2] = {};
    auto load = [&](u32 slot, u32 step) {
      if (step < own_steps)
        words[slot] = *(const uint2*)next_scales, codes[slot] = *(const Array<Words, 2>*)next;
      next += 1024, next_scales += (step0 + step) % 2 * 256;
    };
    load(0, 0), load(1, 1), set_up_barriers();

    // 2. While they come, find the block of the cluster that will own the tile's sums.
    const u32 owner = warp % splits;
    auto* inbox = memory.inbox + warp / splits * (splits - 1);
    Barrier& delivered = memory.delivered[warp];
    if (splits > 1 && split == owner && lane == 0)
      delivered.arrive_expecting((splits - 1) * sizeof(*inbox));

    // 3. Decode and multiply.
    Sums sums[BANDS] = {};
    for (u32 first = 0; first < steps; first += 2)
      UNROLLED (u32 slot = 0; slot < 2; ++slot) {
        const u32 step = first + slot;
        if (slot > 0 && step >= steps) break;
        const bool live = step < own_steps;
        const u32 pick = 0x4440 + (live ? share.scale_shift(warp, step0 + step) / 8 : 4);
        const uint2 word = words[slot];
        Weights weights =
            decode(codes[slot], {__byte_perm(word.x, 0, pick), __byte_perm(word.y, 0, pick)}, live);
        load(slot, step + 2);
        multiply_step(sums, weights, step);
      }

    // 4. Send the sums to their owner; or add the others' to them, in order, and store.
    if (split != owner) {
      UNROLLED (u32 band = 0; band < BANDS; ++band)
        delivered.send(owner, inbox[split - (split > owner)][band][lane], sums[band]);
      return;
    }
    if (splits > 1) delivered.wait(0);
    _Pragma("unroll 1") for (u32 other = 0; other < splits - 1; ++other)
      UNROLLED (u32 band = 0; band < BANDS; ++band) sums[band] += inbox[other][band][lane];
    UNROLLED (u32 band = 0; band < BANDS; ++band) share.write(band, warp, lane, sums[band]);
  }
};

template <class Kernel>
__global__ __launch_bounds__(Kernel::WARPS * WAVE, 1) void warpgroup(Problem p) {
  extern __shared__ __align__(1024) char memory[];
  Kernel kernel{p, *(typename Kernel::Memory*)memory};
  if (kernel.warp < Kernel::TILES) kernel.multiply_tile();
  else kernel.round_activations();
}

template <u32 ROWS, u32 COLUMNS>
const char* launch_warpgroup(Problem p, u32 splits) {
  typedef Warpgroup<ROWS, COLUMNS> Kernel;
  p.split_steps = ceil_div(p.k, 128 * splits);
  splits = ceil_div(p.k, 128 * p.split_steps);  // none may be empty
  const u32 inboxes = ceil_div(Kernel::TILES, splits) * (splits - 1);
  const u32 shared = sizeof(typename Kernel::Memory) + inboxes * ROWS * 64;
  dim3 grid(ceil_div(p.n, COLUMNS), ceil_div(p.m, ROWS), splits);
  return enqueue(warpgroup<Kernel>, grid, Kernel::WARPS * WAVE, p, shared);
}
"""

_CPP_ENTRY = r"""
// Returns null, or the text of the error.
extern "C" const char* launch(u32 kernel, const char* a, const char* b, const char* scales, char* c,
                              u32 a_pitch, size_t m, u32 n, u32 k, u32 splits) {
  constexpr size_t MOST_ROWS = 1 << 18;  // a grid is at most 65,535 workgroups high
  for (size_t row = 0; row < m; row += MOST_ROWS) {
    const u32 rows = m - row < MOST_ROWS ? m - row : MOST_ROWS;
    const Problem p = {a + row * a_pitch, b, scales, c + row * n * 2, a_pitch, rows, n, k};
    if (const char* error = LAUNCHERS[kernel](p, splits)) return error;
  }
  return nullptr;
}
"""


def _cpp_wgmma(rows: int) -> str:
    """The wgmma instruction for this many rows of A. It names each of its sums."""
    count = rows // 2
    slots = [f"%{i}" for i in range(count + 5)]
    sums = ", ".join(f'"+f"(sums[{i // 4}].item[{i % 4}])' for i in range(count))
    return f"""
DEVICE void wgmma(Sums (&sums)[{rows // 8}], const u32 (&b)[4], unsigned long long a) {{
  asm volatile("wgmma.mma_async.sync.aligned.m64n{rows}k16.f32.bf16.bf16"
               " {{{", ".join(slots[:count])}}}, {{{", ".join(slots[count:-1])}}}, {slots[-1]},"
               " 1, 1, 1, 0;" : {sums} : "r"(b[0]), "r"(b[1]), "r"(b[2]), "r"(b[3]), "l"(a));
}}"""


def _cpp_source(arch: str) -> str:
    kernels = _CPP_KERNELS[arch]
    if arch == "gfx950":
        parts = [_CPP_GFX950_LAYER, _CPP_SPLIT_K]
    else:
        heights = sorted({tile.rows for tile in _WARPGROUP_TILES})
        parts = [_CPP_SM90_LAYER, _CPP_SPLIT_K, *map(_cpp_wgmma, heights), _CPP_WARPGROUP]
    launchers = ", ".join(kernel._launcher for kernel in kernels)
    table = f"\nstatic const char* (*LAUNCHERS[])(Problem, u32) = {{{launchers}}};"
    return "".join([_CPP_HEADERS[arch], _CPP_PRELUDE, _CPP_TYPES, *parts, table, _CPP_ENTRY])


# ---- Building and loading the C++ kernels ----

_CPP_HEADERS = {"gfx950": "#include <hip/hip_runtime.h>\n", "sm90": "#include <cuda_runtime.h>\n"}
_CPP_FLAGS = {
    "gfx950": ["-O3", "--offload-arch=gfx950"],
    "sm90": ["-O3", "-gencode=arch=compute_90a,code=sm_90a"],
}


@contextmanager
def _environment(name: str, value: str) -> Iterator[None]:
    before = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before


@functools.cache
def _extension(arch: str) -> ctypes.CDLL:
    source = _cpp_source(arch)
    digest = hashlib.sha256(f"{source} {torch.__version__} {sys.prefix}".encode()).hexdigest()
    name = f"mxfp4_mm_{arch}_{digest[:16]}"
    root = os.environ.get("TORCH_EXTENSIONS_DIR") or cpp_extension.get_default_build_root()
    folder = Path(root, name)
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "builder", "w") as builder:
        # This lock dies with its process. Torch's does not, so one found under ours is stale.
        fcntl.flock(builder, fcntl.LOCK_EX)
        (folder / "lock").unlink(missing_ok=True)
        with _environment("PYTORCH_ROCM_ARCH", "gfx950"):  # or torch builds for every AMD chip
            path = cpp_extension.load_inline(
                name=name,
                cpp_sources="",
                cuda_sources=source,
                extra_cuda_cflags=_CPP_FLAGS[arch],
                build_directory=str(folder),
                no_implicit_headers=True,
                is_python_module=False,
            )
    library = ctypes.CDLL(path)
    u32, pointer = ctypes.c_uint32, ctypes.c_void_p
    library.launch.argtypes = [u32, *[pointer] * 4, u32, ctypes.c_size_t, u32, u32, u32]
    library.launch.restype = ctypes.c_char_p
    return library


@functools.cache
def _cpp_builds(arch: str) -> bool:
    try:
        _extension(arch)
    except Exception as error:
        warnings.warn(f"the C++ kernels did not build; using Triton's: {error}", stacklevel=2)
        return False
    return True


# ---- Plans: a kernel and its tile, rows x columns of C ----


def _ceil_div(x: int, y: int) -> int:
    return -(-x // y)


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}" + "s" * (count != 1)


@dataclass(frozen=True)
class _Plan:
    rows: int
    columns: int

    def _launch(self, arch: str, a: Tensor, b: Tensor, scales: Tensor, c: Tensor) -> None:
        raise NotImplementedError

    def _tiles(self, m: int, n: int) -> int:
        return _ceil_div(m, self.rows) * _ceil_div(n, self.columns)


@dataclass(frozen=True)
class _TritonPlan(_Plan):
    depth: int
    warps: int = 4

    def _start(self, kernel: Any, splits: int, arch: str, *tensors: Tensor, **more: int) -> None:
        a, b, scales, c = tensors
        (m, k), n, pairs = a.shape, len(b), a.view(torch.int32)
        if arch == "gfx950":
            more["matrix_instr_nonkdim"] = 16
        kernel[self._tiles(m, n), splits](
            pairs, b.view(torch.uint8), scales.view(torch.uint8), c, pairs.stride(0), m,
            n, k, self.rows, self.columns, self.depth, arch == "gfx950",
            num_warps=self.warps, num_stages=2, enable_fp_fusion=False, **more,
        )  # fmt: skip

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns}x{self.depth}, {self.warps} warps"


@dataclass(frozen=True)
class _Fused(_TritonPlan):
    group: int = 1
    dies: int = 1

    def _launch(self, arch: str, a: Tensor, b: Tensor, scales: Tensor, c: Tensor) -> None:
        self._start(_fused_kernel, 1, arch, a, b, scales, c, GROUP=self.group, DIES=self.dies)

    def __str__(self) -> str:
        order = f", groups of {self.group}" * (self.group > 1) + ", by die" * (self.dies > 1)
        return f"Triton fused {super().__str__()}{order}"


@dataclass(frozen=True)
class _TritonSplitK(_TritonPlan):
    splits: int = 1

    def _launch(self, arch: str, a: Tensor, b: Tensor, scales: Tensor, c: Tensor) -> None:
        turns = _ceil_div(a.shape[1], self.depth * self.splits)
        splits = _ceil_div(a.shape[1], self.depth * turns)
        partial = c.new_empty((splits, *c.shape), dtype=torch.float32)
        self._start(_split_k_kernel, splits, arch, a, b, scales, partial, TURNS=turns)
        width = 256
        _merge_kernel[(_ceil_div(c.numel(), width),)](
            partial, c, c.numel(), splits, width, num_warps=1, enable_fp_fusion=False
        )

    def __str__(self) -> str:
        return f"Triton split-K {super().__str__()}, {_counted(self.splits, 'split')}"


@dataclass(frozen=True)
class _CppPlan(_Plan):
    @property
    def _launcher(self) -> str:
        raise NotImplementedError

    def _launch(self, arch: str, a: Tensor, b: Tensor, scales: Tensor, c: Tensor) -> None:
        pointers = a.data_ptr(), b.data_ptr(), scales.data_ptr(), c.data_ptr()
        sizes = a.stride(0) * 2, *c.shape, a.shape[1], getattr(self, "splits", 1)
        index = _cpp_index(arch, self)
        if error := _extension(arch).launch(index, *pointers, *sizes):
            raise RuntimeError(f"{self} failed to launch: {error.decode()}")


@dataclass(frozen=True)
class _CppSplitK(_CppPlan):
    waves: int
    steps: int

    @property
    def _launcher(self) -> str:
        return f"launch_split_k<{self.rows}, {self.columns}, {self.waves}, {self.steps}>"

    def __str__(self) -> str:
        steps = _counted(self.steps, "step")
        return f"C++ split-K {self.rows}x{self.columns}, {self.waves} waves x {steps}"


@dataclass(frozen=True)
class _CppWarpgroup(_CppPlan):
    splits: int = 1

    @property
    def _launcher(self) -> str:
        return f"launch_warpgroup<{self.rows}, {self.columns}>"

    def __str__(self) -> str:
        return f"C++ warpgroup {self.rows}x{self.columns}, {_counted(self.splits, 'split')}"


# The C++ kernels that are built for each chip.
_SPLIT_K_TILES = {
    "gfx950": [
        _CppSplitK(16, 32, waves=4, steps=1),
        _CppSplitK(16, 16, waves=4, steps=1),
        _CppSplitK(16, 16, waves=7, steps=8),
        _CppSplitK(16, 16, waves=14, steps=4),
        _CppSplitK(16, 32, waves=8, steps=2),
        _CppSplitK(16, 112, waves=4, steps=4),
        _CppSplitK(16, 112, waves=8, steps=2),
        _CppSplitK(16, 192, waves=4, steps=3),
        _CppSplitK(32, 96, waves=4, steps=3),
    ],
    "sm90": [
        _CppSplitK(16, 32, waves=4, steps=1),
        _CppSplitK(8, 16, waves=4, steps=1),
        _CppSplitK(8, 16, waves=8, steps=2),
    ],
}
_WARPGROUP_TILES = [
    *(_CppWarpgroup(rows, columns) for rows in (16, 32) for columns in (64, 128, 192)),
    *(_CppWarpgroup(64, columns) for columns in (128, 192)),
]
_CPP_KERNELS: dict[str, list[_CppPlan]] = {
    "gfx950": [*_SPLIT_K_TILES["gfx950"]],
    "sm90": [*_SPLIT_K_TILES["sm90"], *_WARPGROUP_TILES],
}


@functools.cache
def _cpp_index(arch: str, plan: _CppPlan) -> int:
    launchers = [kernel._launcher for kernel in _CPP_KERNELS[arch]]
    if plan._launcher not in launchers:
        raise ValueError(f"plan ({plan}) is for another chip than {arch}")
    return launchers.index(plan._launcher)


# ---- Dispatch: the plans worth timing for a shape ----

_COMPUTE_UNITS = {"gfx950": 256, "sm90": 132}
_SUPPORTED = "AMD gfx950 (MI350X, MI355X) and NVIDIA sm90 (H100, H200)"
_YARDSTICK = _Fused(16, 128, 256)  # the tuner holds every plan to this one's result


def _row_bucket(m: int) -> int:
    """Shapes share their plans, and their winner, up to the next power of two."""
    return 1 << max(m - 1, 0).bit_length()


def _split_to_fill(plan: _TritonSplitK, m: int, n: int, k: int, units: int) -> _TritonSplitK:
    """With as many splits as fill the compute units without exceeding them."""
    splits = min(_ceil_div(k, plan.depth), units // plan._tiles(m, n))
    return replace(plan, splits=max(splits, 1))


def _gfx950_plans(m: int, n: int, k: int, units: int) -> list[_Plan]:
    """The Triton tiles are those that have done well on the chip in other entries."""
    # Deep tiles have the registers for one turn over k, but not for a loop.
    tiles = [t for t in _SPLIT_K_TILES["gfx950"] if t.steps <= 2 or t.waves * t.steps * 128 == k]
    short, long = [t for t in tiles if t.steps == 1], [t for t in tiles if t.steps > 1]
    if m <= 32 and k < 1024:
        return [*short, _Fused(4, 128, 256), _Fused(8, 128, 256), _Fused(16, 32, 256), _YARDSTICK]
    if m <= 16:
        splits = [_TritonSplitK(16, 128, 512), _TritonSplitK(16, 64, 512)]
        return [*(_split_to_fill(plan, m, n, k, units) for plan in splits), *long, _YARDSTICK]
    narrow, wide = [_YARDSTICK, _Fused(16, 128, 512)], [_Fused(16, 256, 512, warps=8)]
    fused = narrow + wide if _YARDSTICK._tiles(m, n) <= units else wide + narrow
    fused += [replace(fused[0], group=4, dies=8), _Fused(64 if m > 256 else 32, 128, 256)]
    return [*fused, *(long if k >= 1024 else [short[0], *long])]


def _sm90_plans(m: int, n: int, k: int, units: int) -> list[_Plan]:
    steps = _ceil_div(k, 128)

    def cost(plan: _CppWarpgroup) -> float:
        """A rough time, only to choose which few to measure. Large clusters leave units idle."""
        usable = units * (1 if plan.splits <= 2 else 0.88)
        rounds = math.ceil(plan._tiles(m, n) * plan.splits / usable)
        step = 80 + plan.columns + 2.5 * plan.rows
        exchange = plan.rows * plan.columns / 30 * (1 - 1 / plan.splits)
        return rounds * (_ceil_div(steps, plan.splits) * step + exchange + 500)

    splits = {_ceil_div(steps, _ceil_div(steps, count)) for count in range(1, 9)}
    wide = [replace(tile, splits=count) for tile in _WARPGROUP_TILES for count in sorted(splits)]
    plans: list[_Plan] = [*sorted(wide, key=cost)[:7], _YARDSTICK]
    large, small, deep = _SPLIT_K_TILES["sm90"]
    if m <= 32 and k < 1024:
        return [large, small, *plans]
    if m <= 16:
        split_k = _split_to_fill(_TritonSplitK(16, 128, 256), m, n, k, units)
        return [*plans, deep, split_k]
    return [*plans, large]


def candidates(
    arch: str, m: int, n: int, k: int, *, compute_units: int | None = None
) -> tuple[_Plan, ...]:
    """The plans worth timing for this shape on "gfx950" or "sm90", the default first."""
    if arch not in _COMPUTE_UNITS:
        raise ValueError(f"arch is {arch!r}, but must be 'gfx950' or 'sm90'")
    _check_sizes(m, n, k)
    plans = _gfx950_plans if arch == "gfx950" else _sm90_plans
    return tuple(plans(_row_bucket(m), n, k, compute_units or _COMPUTE_UNITS[arch]))


# ---- The chip and the tuner ----


@dataclass(frozen=True, eq=False)
class _Chip:
    arch: str
    compute_units: int
    winners: dict[tuple[int, int, int], _Plan]


def _driver() -> Any:
    try:
        return triton.runtime.driver.active
    except RuntimeError as error:
        raise RuntimeError(f"no GPU was found; the kernels run on {_SUPPORTED}") from error


@functools.cache
def _chip(driver: Any, device: torch.device) -> _Chip:
    if device.type != (kind := driver.get_active_torch_device().type):
        raise ValueError(f"A is on {device}, but must be on a {kind} device")
    with torch.accelerator.device_index(device.index):
        target = driver.get_current_target()
        properties = driver.utils.get_device_properties(driver.get_current_device())
    arch = f"sm{target.arch}" if target.backend == "cuda" else target.arch
    if arch not in _COMPUTE_UNITS:
        raise RuntimeError(f"this GPU is {arch}; the kernels run on {_SUPPORTED}")
    return _Chip(arch, properties["multiprocessor_count"], {})


def _bucket(a: Tensor, b: Tensor) -> tuple[int, int, int]:
    return _row_bucket(a.shape[0]), b.shape[0], a.shape[1]


def _remembered_plan(a: Tensor, b: Tensor) -> _Plan | None:
    return _chip(_driver(), a.device).winners.get(_bucket(a, b))


def _usable_plans(a: Tensor, b: Tensor) -> list[_Plan]:
    chip = _chip(_driver(), a.device)
    plans = candidates(chip.arch, len(a), len(b), a.shape[1], compute_units=chip.compute_units)
    return [plan for plan in plans if isinstance(plan, _TritonPlan) or _cpp_builds(chip.arch)]


def _trial_inputs(m: int, n: int, k: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Random inputs whose sums are exact in any order, so that right plans agree to the bit."""
    generator = torch.Generator(device).manual_seed(0)
    common: dict[str, Any] = {"device": device, "generator": generator}
    return (
        torch.randn((m, k), dtype=torch.bfloat16, **common),
        torch.randint(0, 256, (n, k // 2), dtype=torch.uint8, **common),
        torch.randint(125, 128, _scale_shape(n, k), dtype=torch.uint8, **common),
    )


class _ColdStart:
    """Fills the caches as the evaluator does, where the benchmarker resets gradients before a run.

    The benchmarker's own flush ends before the host has queued a launch, so it would time the host.
    """

    def __iter__(self) -> Iterator[Tensor]:
        torch.randn(1 << 27, device="cuda", generator=torch.Generator("cuda"))
        return iter(())


def _tune(plans: list[_Plan], inputs: tuple[Tensor, Tensor, Tensor]) -> _Plan:
    """The fastest plan, with cold caches, that runs and gives the yardstick's result."""
    benchmark = _driver().get_benchmarker()
    options = {"quantiles": (0.5, 0.2, 0.8), "warmup": 1, "rep": 6, "grad_to_none": _ColdStart()}
    times = {}
    for plan in plans:
        with _dropping_on_error(plan):
            times[plan] = benchmark(functools.partial(run, plan, *inputs), **options)[0]
    expected = functools.cache(lambda: run(_YARDSTICK, *inputs))
    for plan in sorted(times, key=times.__getitem__):
        with _dropping_on_error(plan):
            if plan != _YARDSTICK and not torch.equal(run(plan, *inputs), expected()):
                raise RuntimeError(f"its result differs from that of {_YARDSTICK}")
            return plan
    return _YARDSTICK


@contextmanager
def _dropping_on_error(plan: _Plan) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise  # no fault of the plan's, so it must not decide the choice for good
    except Exception as error:
        warnings.warn(f"dropped the plan {plan}: {error}", stacklevel=2)


_TUNING = threading.Lock()


def _winner(a: Tensor, b: Tensor) -> _Plan:
    if plan := _remembered_plan(a, b):
        return plan
    with _TUNING, torch.accelerator.device_index(a.device.index):
        winners, shape = _chip(_driver(), a.device).winners, _bucket(a, b)
        if shape not in winners:
            inputs = _trial_inputs(max(len(a), 1), *shape[1:], a.device)
            winners[shape] = _tune(_usable_plans(a, b), inputs)
        return winners[shape]


# ---- Entry points ----

_CODE_TYPES = (torch.float4_e2m1fn_x2, torch.uint8)
_SCALE_TYPES = (torch.float8_e8m0fnu, torch.uint8)
_LONGEST = 1 << 23  # n, k and A's pitch, so that offsets within one tile fit 31 bits


def _scale_shape(n: int, k: int) -> tuple[int, int]:
    return _ceil_div(n, 256) * 256, _ceil_div(k, 256) * 8


def _check_sizes(m: int, n: int, k: int) -> None:
    if not 0 <= m < 2**31:
        raise ValueError(f"A has m = {m}, but m must be at least 0 and below 2^31")
    if k % 64 or not 0 < k < _LONGEST:
        raise ValueError(f"A has k = {k}, but k must be a multiple of 64, above 0 and below 2^23")
    if n % 16 or not 0 < n < _LONGEST:
        raise ValueError(
            f"B_shuffle has n = {n}, but n must be a multiple of 16, above 0 and below 2^23"
        )


def _check_tensor(name: str, x: Tensor, dtypes: tuple[torch.dtype, ...], a: Tensor) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} is a {type(x).__name__}, but must be a tensor")
    if x.dtype not in dtypes:
        raise TypeError(f"{name} is {x.dtype}, but must be {' or '.join(map(str, dtypes))}")
    if x.dim() != 2:
        raise ValueError(f"{name} has shape {list(x.shape)}, but must have 2 dimensions")
    if x.device != a.device:
        raise ValueError(f"{name} is on {x.device}, but must be on {a.device}, as A is")


def _check_shape(name: str, x: Tensor, shape: tuple[int, int], n: int, k: int) -> None:
    if x.shape != shape:
        raise ValueError(
            f"{name} has shape {list(x.shape)}, but must have {list(shape)}"
            f" for n = {n} and A's k = {k}"
        )


def _check(a: Tensor, b: Tensor, scales: Tensor, out: Tensor | None = None) -> None:
    _check_tensor("A", a, (torch.bfloat16,), a)
    _check_tensor("B_shuffle", b, _CODE_TYPES, a)
    _check_tensor("B_scale_sh", scales, _SCALE_TYPES, a)
    (m, k), n = a.shape, b.shape[0]
    _check_sizes(m, n, k)
    _check_shape("B_shuffle", b, (n, k // 2), n, k)
    _check_shape("B_scale_sh", scales, _scale_shape(n, k), n, k)
    if out is not None:
        _check_tensor("out", out, (torch.bfloat16,), a)
        _check_shape("out", out, (m, n), n, k)


def _is_dense(x: Tensor) -> bool:
    return x.is_contiguous() and x.data_ptr() % 16 == 0


def _dense(x: Tensor) -> Tensor:
    if _is_dense(x):
        return x
    return x.view(torch.uint8).clone(memory_format=torch.contiguous_format)


def _launch(plan: _Plan, a: Tensor, b: Tensor, scales: Tensor, out: Tensor | None = None) -> Tensor:
    device, m = a.device, a.shape[0]
    arch = _chip(_driver(), device).arch
    pitch, stride = a.stride()
    if stride != 1 or pitch % 8 or pitch >= _LONGEST or a.data_ptr() % 16:  # loads take 16 bytes
        a = a.clone(memory_format=torch.contiguous_format)
    c = out if out is not None and _is_dense(out) else a.new_empty((m, b.shape[0]))
    if m:
        with torch.accelerator.device_index(device.index):
            plan._launch(arch, a, _dense(b), _dense(scales), c)
    return c if out is None or c is out else out.copy_(c)


def run(
    plan: _Plan, a: Tensor, b_shuffle: Tensor, b_scale_sh: Tensor, *, out: Tensor | None = None
) -> Tensor:
    """C by one plan from `candidates`. `out`, if given, must not overlap an input."""
    if not isinstance(plan, _Plan):
        raise TypeError(f"plan is a {type(plan).__name__}, but must be one of candidates(...)")
    _check(a, b_shuffle, b_scale_sh, out)
    return _launch(plan, a, b_shuffle, b_scale_sh, out)


def best_plan(a: Tensor, b_shuffle: Tensor, b_scale_sh: Tensor) -> _Plan:
    """The plan that `custom_kernel` uses for these inputs. A shape's first call times them all."""
    _check(a, b_shuffle, b_scale_sh)
    return _winner(a, b_shuffle)


def custom_kernel(data: tuple[Tensor, Tensor, Tensor, Tensor, Tensor]) -> Tensor:
    """C [m, n] from (A, B, B_q, B_shuffle, B_scale_sh). B and B_q are not read."""
    a, _, _, b_shuffle, b_scale_sh = data
    return _launch(best_plan(a, b_shuffle, b_scale_sh), a, b_shuffle, b_scale_sh)


if __name__ == "__main__":  # the runner does this first, which leaves the build in the cache
    _cpp_builds(_chip(_driver(), _driver().get_active_torch_device()).arch)
