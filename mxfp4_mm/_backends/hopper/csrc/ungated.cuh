// Eight values of g and of u, from a row of a layer's first product. INTERLEAVED is as in `Gate`.
#pragma once
#include "gates.cuh"
#include "sm90.cuh"

struct Ungated {
  Words units[2];

  // Where those lie in a row of 2 k values, for one unit of the k that they give.
  DEVICE static u32 place_of(u32 i, u32 unit, u32 k) {
    return INTERLEAVED ? 2 * unit + i : i * (k / 8) + unit;
  }
  DEVICE static Ungated read(const Words* row, u32 unit, u32 k) {
    return {row[place_of(0, unit, k)], row[place_of(1, unit, k)]};
  }
  DEVICE void write(Words* row, u32 unit, u32 k) const {
    UNROLLED (u32 i = 0; i < 2; ++i) row[place_of(i, unit, k)] = units[i];
  }

  DEVICE float g(u32 i) const { return value(i, 0); }
  DEVICE float u(u32 i) const { return value(i, 1); }

  // Zeros give zeros, with every function.
  DEVICE Words activated(const Gate& gate) const {
    Words out;
    UNROLLED (u32 i = 0; i < 8; i += 2)
      out.word[i / 2] = to_bf16(gate(g(i), u(i)), gate(g(i + 1), u(i + 1)));
    return out;
  }

  DEVICE static Ungated of(const float (&g)[8], const float (&u)[8]) {
    Ungated out;
    UNROLLED (u32 i = 0; i < 8; ++i) {
      const float* two = (i < 4 ? g : u) + i % 4 * 2;
      out.units[i / 4].word[i % 4] = INTERLEAVED ? to_bf16(g[i], u[i]) : to_bf16(two[0], two[1]);
    }
    return out;
  }

 private:
  DEVICE float value(u32 i, u32 is_u) const {
    return INTERLEAVED ? half_of(units[i / 4].word[i % 4], is_u)
                       : half_of(units[is_u].word[i / 2], i % 2);
  }
};
