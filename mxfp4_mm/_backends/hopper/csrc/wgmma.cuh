// The warpgroup's matrix instruction, for each number of fragments of A. The weights `b` are in
// registers, and `a` describes the activations in shared memory. The predecoded kernel swaps them.
#pragma once
#include "barrier.cuh"

typedef u64 Descriptor;

// An address as a descriptor has it.
DEVICE u32 units_of(u32 address) { return address / 16 % (1 << 14); }

// Rows of 128 bytes, whose 16-byte units are swizzled by row, from a multiple of 1,024 bytes. An
// operand may start some units after that.
DEVICE Descriptor describe_rows(u32 units) { return 1ull << 62 | 64ull << 32 | units; }

// Unswizzled cores of 8 x 8 values, with the bytes from one to the next along k and along the rows.
DEVICE Descriptor describe_cores(u32 units, u32 k_pitch, u32 row_pitch) {
  return u64(row_pitch / 16) << 32 | (k_pitch / 16 << 16) + units;
}

DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
// Waits until at most RUNNING of the committed batches are unfinished.
template <u32 RUNNING> DEVICE void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(RUNNING) : "memory");
}

// The compiler moves no work on these registers across this point.
template <u32 COUNT> DEVICE void pin(Array<Words, COUNT>& operands) {
  UNROLLED (u32 i = 0; i < COUNT * 4; ++i) asm volatile("" : "+r"(operands[i / 4].word[i % 4]));
}
template <u32 FRAGS_M> DEVICE void pin(Sums (&sums)[FRAGS_M]) {
  UNROLLED (u32 i = 0; i < FRAGS_M * 4; ++i) asm volatile("" : "+f"(sums[i / 4].item[i % 4]));
}

#define FRAG_AT(i) "+f"(sums[i].item[0]), "+f"(sums[i].item[1]), \
                   "+f"(sums[i].item[2]), "+f"(sums[i].item[3])
#define SUMS_16 FRAG_AT(0), FRAG_AT(1)
#define SUMS_32 SUMS_16, FRAG_AT(2), FRAG_AT(3)
#define SUMS_48 SUMS_32, FRAG_AT(4), FRAG_AT(5)
#define SUMS_64 SUMS_48, FRAG_AT(6), FRAG_AT(7)
#define SUMS_80 SUMS_64, FRAG_AT(8), FRAG_AT(9)
#define SUMS_96 SUMS_80, FRAG_AT(10), FRAG_AT(11)
#define SUMS_112 SUMS_96, FRAG_AT(12), FRAG_AT(13)
#define SUMS_128 SUMS_112, FRAG_AT(14), FRAG_AT(15)
#define SUMS_144 SUMS_128, FRAG_AT(16), FRAG_AT(17)
#define SUMS_160 SUMS_144, FRAG_AT(18), FRAG_AT(19)
#define SUMS_176 SUMS_160, FRAG_AT(20), FRAG_AT(21)
#define SUMS_192 SUMS_176, FRAG_AT(22), FRAG_AT(23)
#define SUMS_224 SUMS_192, FRAG_AT(24), FRAG_AT(25), FRAG_AT(26), FRAG_AT(27)
#define SUMS_256 SUMS_224, FRAG_AT(28), FRAG_AT(29), FRAG_AT(30), FRAG_AT(31)
#define TEXT_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define TEXT_32 TEXT_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define TEXT_48 TEXT_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define TEXT_64 TEXT_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define TEXT_80 TEXT_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define TEXT_96 TEXT_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define TEXT_112 TEXT_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define TEXT_128 TEXT_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define TEXT_144 TEXT_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define TEXT_160 TEXT_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define TEXT_176 TEXT_160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define TEXT_192 TEXT_176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define TEXT_224 TEXT_192 ", %96, %97, %98, %99, %100, %101, %102, %103" \
                          ", %104, %105, %106, %107, %108, %109, %110, %111"
#define TEXT_256 TEXT_224 ", %112, %113, %114, %115, %116, %117, %118, %119" \
                          ", %120, %121, %122, %123, %124, %125, %126, %127"
#define INPUTS "r"(b.word[0]), "r"(b.word[1]), "r"(b.word[2]), "r"(b.word[3]), "l"(a)

// `wgmma` takes 16 values of k in bf16, and if TRANSPOSED, A's rows are adjacent in memory.
// `wgmma_fp8` takes 32 in E5M2, and starts the sums anew unless `add`. The last two arguments
// number the operands that follow the sums.
#define WGMMA(rows, b_and_a, flag)                                                             \
  template <bool TRANSPOSED = false>                                                           \
  DEVICE void wgmma(Sums (&sums)[rows / FRAG_M], const Words& b, Descriptor a) {               \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #rows "k16.f32.bf16.bf16"                 \
                 " {" TEXT_##rows "}, " b_and_a ", 1, 1, 1, " flag ";"                         \
                 : SUMS_##rows : INPUTS, "n"(int(TRANSPOSED)));                                \
  }                                                                                            \
  DEVICE void wgmma_fp8(Sums (&sums)[rows / FRAG_M], const Words& b, Descriptor a, u32 add) {  \
    asm volatile("{ .reg .pred add; setp.ne.u32 add, " flag ", 0;"                             \
                 " wgmma.mma_async.sync.aligned.m64n" #rows "k32.f32.e5m2.e5m2"                \
                 " {" TEXT_##rows "}, " b_and_a ", add, 1, 1; }"                               \
                 : SUMS_##rows : INPUTS, "r"(add));                                            \
  }
WGMMA(16, "{%8, %9, %10, %11}, %12", "%13")
WGMMA(32, "{%16, %17, %18, %19}, %20", "%21")
WGMMA(48, "{%24, %25, %26, %27}, %28", "%29")
WGMMA(64, "{%32, %33, %34, %35}, %36", "%37")
WGMMA(80, "{%40, %41, %42, %43}, %44", "%45")
WGMMA(96, "{%48, %49, %50, %51}, %52", "%53")
WGMMA(112, "{%56, %57, %58, %59}, %60", "%61")
WGMMA(128, "{%64, %65, %66, %67}, %68", "%69")
WGMMA(144, "{%72, %73, %74, %75}, %76", "%77")
WGMMA(160, "{%80, %81, %82, %83}, %84", "%85")
WGMMA(176, "{%88, %89, %90, %91}, %92", "%93")
WGMMA(192, "{%96, %97, %98, %99}, %100", "%101")
WGMMA(224, "{%112, %113, %114, %115}, %116", "%117")
WGMMA(256, "{%128, %129, %130, %131}, %132", "%133")
