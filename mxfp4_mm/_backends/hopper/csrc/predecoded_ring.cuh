// The predecoded kernel's ring of STAGES k-tiles, as one warp goes round it. Every tile of C starts
// in the first stage.
#pragma once
#include "predecoding.cuh"
#include "schedulers.cuh"

// Its parts are filled and drained one by one: A, and each half of B.
struct alignas(1024) Stage {
  Line a[ROWS][2];
  DecodedHalf b[2][FRAGS_N];
};
enum Part { OF_A, OF_B, PARTS = OF_B + 2 };

struct Ring {
  struct Barriers { Barrier filled, drained; };
  Stage (&stages)[STAGES];
  Barriers (&barriers)[STAGES][PARTS];
  const u32 k_tiles;  // of a tile
  u32 parities = 0;  // a bit for each stage

  // `visit` gets a k-tile and its stage. A lap is unrolled so that every address is a constant,
  // which saves a fifth of the instructions.
  template <class Visit> DEVICE void for_each_k_tile(Visit visit) {
    _Pragma("unroll 1") for (u32 first = 0;; first += STAGES)
      UNROLLED (u32 stage = 0; stage < STAGES; ++stage) {
        visit(first + stage, stage), parities ^= 1 << stage;
        if (first + stage + 1 == k_tiles) return;
      }
  }

  DEVICE void set_up(u32 readers, u32 lane) const {
    if (lane >= STAGES * PARTS) return;
    Barriers& own = barriers[lane / PARTS][lane % PARTS];
    own.filled.expect(1), own.drained.expect(readers), publish_barriers();
  }

  // For the warps that copy.
  DEVICE Barrier& await_room(u32 stage, u32 part, u32 bytes) const {
    Barriers& own = barriers[stage][part];
    own.drained.wait(parity_of(stage) ^ 1), own.filled.arrive_expecting(bytes);
    return own.filled;
  }
  DEVICE void await_last_copy(u32 stage, u32 part) const {
    barriers[stage][part].filled.wait(parity_of(stage) ^ 1);
  }

  // For the warps that multiply.
  DEVICE void await_filled(u32 stage, u32 part) const {
    barriers[stage][part].filled.wait(parity_of(stage));
  }
  DEVICE void release(u32 stage, u32 part, u32 lane, bool is_held = true) const {
    __syncwarp();
    if (lane == 0 && is_held) barriers[stage][part].drained.arrive();
  }

 private:
  DEVICE u32 parity_of(u32 stage) const { return parities >> stage & 1; }
};
