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

// Runs one step for R rows by P panels, and moves the operands' weights past it. With `kShared`, several tiles read the
// panel. They are bound by arithmetic, and fetch weights that are not needed soon: into the second-level cache only.
template <class F, int R, int P, bool kShared>
PW_INLINE void run_step(typename F::Sum (&sums)[R][P * kPanelVectors], TileOperands& at, const uint8_t* inputs) {
  PW_UNROLL for (int line = 0; line < kStepBytes; line += kCacheLine) {
    PW_UNROLL for (int p = 0; p < P; ++p) __builtin_prefetch(at.ahead + p * at.panel_bytes, 0, kShared ? 2 : 3);
    at.ahead = afresh(at.ahead + at.advance);
  }
  tile_step<F>(
      sums, [&](int r) PW_LAMBDA { return inputs + r * kStagedGroupBytes<F>; },
      [&](int v)
          PW_LAMBDA { return at.panels + v / kPanelVectors * at.panel_bytes + v % kPanelVectors * sizeof(Words); });
  at.panels += kStepBytes;
}

// Among many rows, a tile's next group of inputs is far away, and too short for the processor to see coming.
template <int kBytes>
PW_INLINE void prefetch_inputs(const uint8_t* from) {
  PW_UNROLL for (int line = 0; line < kBytes; line += kCacheLine) __builtin_prefetch(from + line);
}

// Floats are one chain from end to end.
template <class F, int R, int P, bool kShared>
__attribute__((noinline)) void multiply_floats(const TileOperands& operands, Floats* __restrict out) {
  TileOperands at = operands;
  constexpr int V = P * kPanelVectors, kSteps = kGroup / F::kPack, kShare = R * kStagedGroupBytes<F> / kSteps;
  Floats sums[R][V];
  for_tile<R, V>([&](int r, int v) PW_LAMBDA { sums[r][v] = Floats{}; });
  for (int steps = at.panel_bytes / kStepBytes; steps > 0; steps -= kSteps, at.inputs += at.stride) {
    const uint8_t *next = at.inputs + at.stride, *end = at.inputs + 4 * F::kParts * std::min(steps, kSteps);
    _Pragma("GCC unroll 2") for (const uint8_t* inputs = at.inputs; inputs != end; inputs += 4 * F::kParts) {
      if (kShared) prefetch_inputs<kShare>(next), next += kShare;
      run_step<F, R, P, kShared>(sums, at, inputs);
    }
  }
  for_tile<R, V>([&](int r, int v) PW_LAMBDA { out[r * V + v] = sums[r][v]; });
}

// int8's sums are scaled and added to the totals after each group.
template <int R, int P, bool kShared>
__attribute__((noinline)) void multiply_int8(const TileOperands& operands, Floats* __restrict out) {
  TileOperands at = operands;
  constexpr int V = P * kPanelVectors;
  constexpr bool kPaired = R * V <= kMachine.paired_sums;
  Floats held[R * V];
  for_tile<R, V>([&](int r, int v) PW_LAMBDA { (kPaired ? held : out)[r * V + v] = Floats{}; });
  for (size_t groups = at.panel_bytes / kGroupBytes; groups > 0; --groups) {
    const StagedGroup* group = reinterpret_cast<const StagedGroup*>(at.inputs);
    const uint8_t* scales = at.panels;
    Ints sums[R][V];
    for_tile<R, V>([&](int r, int v) PW_LAMBDA { sums[r][v] = (Ints)broadcast(&group[r].correction); });
    at.panels += kScaleBytes;
    at.ahead += at.advance * kScaleBytes / std::min(kStepBytes, kCacheLine);
    if constexpr (kShared) {
      prefetch_inputs<R * sizeof(StagedGroup) + kCacheLine>(at.inputs + at.stride);
      PW_UNROLL for (int k = 0; k < kGroup; k += Int8::kPack) run_step<Int8, R, P, kShared>(sums, at, at.inputs + k);
    } else {  // a loop reads memory faster
      _Pragma("GCC unroll 2") for (int k = 0; k < kGroup; k += Int8::kPack)
          run_step<Int8, R, P, kShared>(sums, at, at.inputs + k);
    }
    at.inputs += at.stride;
    Floats* totals = kPaired ? held : afresh(out);
    PW_UNROLL for (int p = 0; p < P; ++p, scales += at.panel_bytes) {
      Floats of_columns[kPanelVectors];
      PW_UNROLL for (int v = 0; v < kPanelVectors; ++v) of_columns[v] =
          from_bf16(load<Halves>(scales + 2 * v * kLanes));
      PW_UNROLL for (int r = 0; r < R; ++r) {
        const Floats of_row = (Floats)broadcast(&group[r].scale);
        PW_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
          const int column = p * kPanelVectors + v;
          Floats total = multiply_add(int8_total(sums[r][column]), of_columns[v] * of_row, totals[r * V + column]);
          pin(total);
          totals[r * V + column] = total;
        }
      }
    }
  }
  if (kPaired) for_tile<R, V>([&](int r, int v) PW_LAMBDA { out[r * V + v] = held[r * V + v]; });
}

// out[r × P × kPanelVectors + v] = the whole products.
template <class F, int R, int P>
PW_INLINE void multiply_tile(const TileOperands& operands, Floats* out) {
  constexpr bool kMayShare = P == 1 && 2 * R >= tile_rows<F>(2 * kTileRows);
  const bool shared = kMayShare && operands.advance < std::min(kStepBytes, kCacheLine);
  if constexpr (std::is_same_v<F, Int8>) {
    (shared ? multiply_int8<R, P, kMayShare> : multiply_int8<R, P, false>)(operands, out);
  } else {
    (shared ? multiply_floats<F, R, P, kMayShare> : multiply_floats<F, R, P, false>)(operands, out);
  }
}

}  // namespace PW_ISA
