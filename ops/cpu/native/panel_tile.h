// A few staged rows times a few whole panels: the loop in which a plain product spends its time.
#pragma once

#include "packing.h"

namespace PW_ISA {

// Few rows take several panels at once: more independent sums, and more streams from memory.
constexpr int panels_at_once(int rows) { return 4 * rows <= kTileRows ? 4 : 2 * rows <= kTileRows ? 2 : 1; }

// The most rows in a tile. Many rows are bound by arithmetic, and then it pays to keep int8's totals in registers.
template <class F>
constexpr int tile_rows(int rows) {
  const bool paired = std::is_same_v<F, Int8> && kMachine.paired_sums && rows > kTileRows;
  return paired ? kMachine.paired_sums / kPanelVectors : kTileRows;
}

struct TileOperands {
  const uint8_t* inputs;  // the first group of the first staged row
  size_t stride;          // to its next group
  const uint8_t* panels;
  size_t panel_bytes;
  const uint8_t* ahead;  // what to prefetch, for the first panel,
  int advance;           // and how far that moves for each line of weights read
};

// Runs the steps of one group for R rows by P panels, and moves the operands past them.
template <class F, int R, int P>
PW_INLINE void run_group(typename F::Sum (&sums)[R][P * kPanelVectors], TileOperands& at, int steps) {
  const uint8_t* inputs = at.inputs;
  _Pragma("GCC unroll 2") for (const uint8_t* end = inputs + 4 * F::kParts * steps; inputs != end;) {
    PW_UNROLL for (int line = 0; line < kStepBytes; line += kCacheLine) {
      PW_UNROLL for (int p = 0; p < P; ++p) __builtin_prefetch(at.ahead + p * at.panel_bytes);
      at.ahead += at.advance;
    }
    tile_step<F>(
        sums, [&](int r) PW_LAMBDA { return inputs + r * kStagedGroupBytes<F>; },
        [&](int v)
            PW_LAMBDA { return at.panels + v / kPanelVectors * at.panel_bytes + v % kPanelVectors * sizeof(Words); });
    inputs += 4 * F::kParts;
    at.panels += kStepBytes;
  }
  at.inputs += at.stride;
}

// out[r × P × kPanelVectors + v] = the whole products.
template <class F, int R, int P>
__attribute__((noinline)) void multiply_tile(const TileOperands& operands, Floats* __restrict out) {
  constexpr int V = P * kPanelVectors, kSteps = kGroup / F::kPack;
  TileOperands at = operands;
  typename F::Sum sums[R][V];
  if constexpr (std::is_same_v<F, Int8>) {
    constexpr bool kPaired = R * V <= kMachine.paired_sums;
    Floats held[R * V];
    for_tile<R, V>([&](int r, int v) PW_LAMBDA { (kPaired ? held : out)[r * V + v] = Floats{}; });
    for (size_t groups = at.panel_bytes / kGroupBytes; groups > 0; --groups) {
      const StagedGroup* group = reinterpret_cast<const StagedGroup*>(at.inputs);
      const uint8_t* scales = at.panels;
      for_tile<R, V>([&](int r, int v)
                         PW_LAMBDA { sums[r][v] = Ints{} + (kPaired ? group : afresh(group))[r].correction; });
      at.panels += kScaleBytes;
      at.ahead += at.advance * kScaleBytes / std::min(kStepBytes, kCacheLine);
      run_group<F, R, P>(sums, at, kSteps);
      Floats* totals = kPaired ? held : afresh(out);
      PW_UNROLL for (int v = 0; v < V; ++v) {
        const uint8_t* from = scales + v / kPanelVectors * at.panel_bytes + v % kPanelVectors * sizeof(Halves);
        const Floats scale = from_bf16(load<Halves>(from));
        PW_UNROLL for (int r = 0; r < R; ++r) {
          totals[r * V + v] = multiply_add(int8_total(sums[r][v]), scale * group[r].scale, totals[r * V + v]);
        }
      }
    }
    if (kPaired) for_tile<R, V>([&](int r, int v) PW_LAMBDA { out[r * V + v] = held[r * V + v]; });
  } else {
    for_tile<R, V>([&](int r, int v) PW_LAMBDA { sums[r][v] = Floats{}; });
    for (int steps = at.panel_bytes / kStepBytes; steps > 0; steps -= kSteps) {
      run_group<F, R, P>(sums, at, std::min(steps, kSteps));
    }
    for_tile<R, V>([&](int r, int v) PW_LAMBDA { out[r * V + v] = sums[r][v]; });
  }
}

}  // namespace PW_ISA
