// How the warpgroup kernel ends if just two blocks divide k. Each owns half of every warp's sums,
// and sending the other half takes longer than a k-tile. So in the last k-tiles a warp first
// finishes the half that leaves, and then sends it between the products of the half that stays.
//
// A half is one of the warp's two fragments of B, or else half of the rows. Half 0 stays.
#pragma once
#include "fragment_stream.cuh"
#include "wgmma.cuh"

constexpr u32 PUT_OFF = 2;  // k-tiles; a tall tile's ring and a stream hold no more

template <u32 OWN_FRAGS, u32 FRAGS_M, class Ring> struct Pair {
  static constexpr u32 HALF = OWN_FRAGS * FRAGS_M / 2;
  static constexpr bool SHARES_WEIGHTS = OWN_FRAGS == 1;  // between the halves
  typedef Sums Inbox[HALF][WARP];
  typedef FragmentStream<OWN_FRAGS> Stream;
  typedef typename Stream::Fragment Fragment;

  Ring& ring;
  const Stream& stream;
  const Inbox& inbox;  // the warp has this and its barrier at the same place in both blocks
  Barrier& delivered;
  const u32 k_tile0, lane;
  Sums halves[2][HALF];
  Weights weights[PUT_OFF];

  DEVICE static void set_up(Barrier& delivered) {
    delivered.expect(1), delivered.arrive_expecting(sizeof(Inbox));
  }

  // `sums` lack the PUT_OFF k-tiles from `k_tile0` on. `make_store` gives the function that stores.
  template <class MakeStore>
  DEVICE void finish(const Sums (&sums)[OWN_FRAGS][FRAGS_M], MakeStore make_store) {
    UNROLLED (u32 f = 0; f < 2 * HALF; ++f)
      halves[f / HALF][f % HALF] = apart(sums[f / FRAGS_M][f % FRAGS_M]);
    multiply_leaving(), multiply_staying();
    const auto store = make_store();
    await_products<0>(), pin(halves[0]), delivered.wait_for_cluster();
    UNROLLED (u32 f = 0; f < HALF; ++f) halves[0][f] += inbox[f][lane];
    UNROLLED (u32 f = 0; f < HALF; ++f) store(f, halves[0][f]);
  }

 private:
  // ptxas cannot give one wgmma a part of another's registers, so those must be real copies.
  DEVICE static Sums apart(const Sums& sums) {
    Sums copy = sums;
    UNROLLED (u32 i = 0; i < 4 * SHARES_WEIGHTS; ++i)
      asm volatile("add.rn.f32 %0, %1, 0f00000000;" : "=f"(copy.item[i]) : "f"(sums.item[i]));
    return copy;
  }

  DEVICE void multiply_leaving() {
    constexpr u32 BELOW = SHARES_WEIGHTS * HALF * Ring::FRAGMENT_BYTES / sizeof(Words);
    const u32 start = ring.start() + BELOW;
    UNROLLED (u32 i = 0; i < PUT_OFF; ++i) {
      if (i == 0) stream.template await<1>();
      else stream.template await<0>();
      if (i && !SHARES_WEIGHTS) await_products<0>();  // two sets of weights would not fit
      decode_into(i, take(i, OWN_FRAGS - 1));
      ring.barriers_of(k_tile0 + i, 0).filled.wait(ring.parity_of(k_tile0 + i)), begin_products();
      UNROLLED (u32 operand = 0; operand < 8; ++operand) multiply(1, start, i, operand);
      commit_products();
    }
  }

  // Sums leave at about 16 bytes a cycle, and the block's loads from shared memory queue behind
  // them. So they are sent evenly, and the codes are read beforehand.
  DEVICE void multiply_staying() {
    const u32 start = ring.start();  // anew, or ptxas keeps all descriptors in vector registers
    const u32 other = blockIdx.z ^ 1, barrier = address_in(other, &delivered);
    const u32 to = address_in(other, inbox) + lane * sizeof(Sums);
    auto send_after = [&](u32 products) {
      UNROLLED (u32 f = products ? sent_after(products - 1) : 0; f < sent_after(products); ++f)
        send<1>(to + f * sizeof(inbox[0]), barrier, halves[1] + f);
    };
    const Fragment fragments[] = {take(0, 0), take(1, 0)};
    await_products<0>(), pin(halves[1]);
    // That is never 0, but without a branch ptxas would decode before it sends anything.
    if (SHARES_WEIGHTS || barrier) send_after(0);
    UNROLLED (u32 i = 0; i < PUT_OFF; ++i) {
      if (i && !SHARES_WEIGHTS) await_products<0>();
      if (!SHARES_WEIGHTS) decode_into(i, fragments[i]);
      if (!i || !SHARES_WEIGHTS) begin_products();
      UNROLLED (u32 operand = 0; operand < 8; ++operand) {
        multiply(0, start, i, operand);
        if (operand == 7 && (i || !SHARES_WEIGHTS)) commit_products();
        send_after(8 * i + operand + 1);
      }
    }
  }

  // How many of the sums have left, once so many of the staying half's products have begun.
  DEVICE static constexpr u32 sent_after(u32 products) {
    constexpr u32 AT_ONCE = ceil_div(HALF, 6);
    return least(AT_ONCE + ceil_div(products * (HALF - AT_ONCE), 8 * PUT_OFF - 1), HALF);
  }

  DEVICE Fragment take(u32 i, u32 frag) const { return stream.take((k_tile0 + i) % 2, frag); }
  DEVICE void decode_into(u32 i, const Fragment& own) {
    weights[i] = decode(own.codes, own.scales), pin(weights[i]);
  }
  DEVICE void multiply(u32 half, u32 start, u32 i, u32 operand) {
    wgmma<true>(halves[half], weights[i][operand], Ring::operand(start, k_tile0 + i, 0, operand));
  }
};
