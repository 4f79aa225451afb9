// The arithmetic of rows times the matrices of superblocks.h, as kernels for quantized.h.
//
// In bfloat16, each group of inputs is rounded to int8, at a scale that is its row's unit times a power of two, as with
// 4 bits in runs.h. An output is one chain, over the groups in order:
//
//   total += (the power × the group's levels · its inputs) × scale
//   total −= (the power × the sum of its inputs) × minimum
//
// What is in brackets is exact, so every machine may reach it in its own way. Folding the scales into the levels would
// give longer sums, but of 16-bit integers, at half the rate.
#pragma once

#include "runs.h"

namespace PW_ISA {

// With N = kLanes, lane i of the result joins all the lanes of vector i. That takes fewer shuffles than one at a time.
template <int N, class Join>
PW_INLINE Ints joined_lanes(const Ints* vectors, const Join& join) {
  if constexpr (N == 1) {
    return vectors[0];
  } else {
    const Ints first = joined_lanes<N / 2>(vectors, join), second = joined_lanes<N / 2>(vectors + N / 2, join);
    return join(every_other<0>(first, second), every_other<1>(first, second));
  }
}

// How a group of G inputs is staged, and what its sum comes to. `kStarts`: the sum does not start from zero.
// `kNarrow`: the sum is held in two halves. Each takes G / 2 terms, so centred levels must be within ±512 / G.
template <int G, bool M, bool kStarts, bool kNarrow>
struct GroupSums : Int8 {
  static constexpr int kSteps = G / 4;
  static constexpr bool kMinima = M, kHalves = kNarrow;

  struct Piece {
    int8_t values[G];
    uint32_t power;  // in both halves for a narrow sum; otherwise the bits of `kRounder` × the power
    uint32_t start;  // of a sum. It cancels the centre, and makes a wide sum a float all along
    float offset;    // −the power × the sum of the values
  };

  static PW_INLINE Ints start(const Piece& piece) {
    return kNarrow && !kStarts ? Ints{} : (Ints)broadcast(&piece.start);
  }
  static PW_INLINE Ints dot(Words x, Words levels, Ints sum) {
    return kNarrow ? dot_int8(x, levels, sum) : wide_dot_int8(x, levels, sum);
  }
  static PW_INLINE Ints first_dot(Words x, Words levels, Ints start) {
    return kNarrow && !kStarts ? first_dot_int8(x, levels, start) : dot(x, levels, start);
  }
  static PW_INLINE Floats value(Ints sum, uint32_t power) {
    return kNarrow ? to_floats(widened(sum, power)) : (Floats)sum - (Floats)(Words{} + power);
  }
};

// Forms that share these share the tiles of many rows. A table's levels are too large for a narrow sum.
template <class F>
using SumsOf = GroupSums<F::kInputs, F::kMinima, F::kCenter != 0 || !kMachine.narrow_sums,
                         kMachine.narrow_sums && F::kEncoding != Encoding::kTable>;

// Stages a row, with its groups `apart` from one another, kLanes groups at a time. Returns the unit of its totals.
template <class F, class Sums = SumsOf<F>>
float stage_groups(const float* row, int groups, typename Sums::Piece* to, int apart) {
  constexpr int kVectors = F::kInputs / kLanes;
  // As integers, infinity and NaN are the largest sizes. Two neighbours that meet a table's bytes must fit 8 bits
  // together: see `largest_size`.
  const auto sizes_of = [&](int group) PW_LAMBDA {
    Ints sizes{};
    PW_UNROLL for (int v = 0; v < kVectors; ++v) {
      const Floats x = load(row + group * F::kInputs + v * kLanes);
      sizes = larger(sizes, (Ints)magnitude(x));
      if (F::kEncoding == Encoding::kTable) sizes = larger(sizes, (Ints)magnitude(x + swapped<1>(x)));
    }
    return sizes;
  };
  Ints largest{};
  for (int group = 0; group < groups; ++group) largest = larger(largest, sizes_of(group));
  const float size = ((Floats)largest_of_every<1>(largest))[0];
  const float unit = (size + size * 0) * (1 / (127 * NibbleRuns::kLargestPower)), units = inverse_of(unit);

  Ints lanes[kLanes] = {};  // a vector for each group of a batch
  for (int first = 0; first < groups; first += kLanes, to += kLanes * apart) {
    const int count = std::min(kLanes, groups - first);
    _Pragma("GCC unroll 1") for (int g = 0; g < count; ++g) lanes[g] = sizes_of(first + g);
    const Floats sizes = (Floats)joined_lanes<kLanes>(lanes, [](Ints a, Ints b) PW_LAMBDA { return larger(a, b); });
    const Words least = (Words)larger(sizes * units * (1.f / 127), splat(1));
    const Floats above = (Floats)((least + 0x7FFFFFu) & 0xFF800000u);
    const Floats powers = above < NibbleRuns::kLargestPower ? above : splat(NibbleRuns::kLargestPower);
    const Floats inverses = units / powers;
    _Pragma("GCC unroll 1") for (int g = 0; g < count; ++g) {
      Words sums{};
      PW_UNROLL for (int v = 0; v < kVectors; ++v) {
        const Floats x = load(row + (first + g) * F::kInputs + v * kLanes);
        sums += round_to_bytes(to[g * apart].values + v * kLanes, x * inverses[g]);
      }
      lanes[g] = (Ints)(Sums::kHalves ? sums << (Words)(counting_from(0) & 2) * 8 : sums);  // as a narrow sum has them
    }
    const Ints both = joined_lanes<kLanes>(lanes, [](Ints a, Ints b) PW_LAMBDA { return a + b; });
    const Ints low = Sums::kHalves ? (Ints)((Words)both << 16) >> 16 : both, high = (both - low) >> 16;
    const Words encoded =
        Sums::kHalves ? (Words) __builtin_convertvector(powers, Ints) * 0x10001u : (Words)(powers * kRounder);
    const Words cancels[] = {(Words)(low * -F::kCenter), (Words)(high * -F::kCenter)};
    const Words starts = Sums::kHalves ? (cancels[0] & 0xFFFF) | cancels[1] << 16 : cancels[0] + encoded;
    const Floats offsets = to_floats(low + high) * -powers;
    _Pragma("GCC unroll 1") for (int g = 0; g < count; ++g) {
      to[g * apart].power = encoded[g], to[g * apart].start = starts[g], to[g * apart].offset = offsets[g];
    }
  }
  return unit;
}

// A group's scales as its sum wants them: minima make up for the centre, which the sum has cancelled.
template <class F, int P>
PW_INLINE GroupScales centered_scales(const GroupReader<F, P>& reader, int p) {
  GroupScales group = reader.scales(p);
  PW_UNROLL for (int v = 0; F::kMinima && F::kCenter && v < kPanelVectors; ++v) {
    group.minima[v] -= group.scales[v] * float(F::kCenter);
  }
  return group;
}

// A `GroupReader` for tiles that decode as they pass. It prefetches evenly, though headers come in bursts, and so
// needs a long lead in every stream.
template <class F, int P>
struct StreamingReader : GroupReader<F, P> {
  // Enough for a group's codes, its header and its share of the block scales, whatever their types.
  static constexpr int kLines = ceil_div(F::kCodeBytes + (F::kMinima ? 2 : 1) * F::kInputs * kPanel / 16, kCacheLine);

  StreamingReader(const SuperScheme& scheme, const uint8_t* panel, size_t apart)
      : GroupReader<F, P>(scheme, panel, apart),
        ahead(panel + kStreamAhead),
        apart(apart),
        share(scheme.panel_bytes() / scheme.groups) {}

  PW_INLINE void prefetch(int step) {
    PW_UNROLL for (int line = 0; line < kLines; ++line) {
      if (line * F::kSteps / kLines != step) continue;
      PW_UNROLL for (int p = 0; p < P; ++p) __builtin_prefetch(ahead + p * apart + line * kCacheLine);
    }
    if (step == F::kSteps - 1) ahead += share;
  }

  PW_INLINE GroupScales scales(int p) const { return centered_scales(*this, p); }

  const uint8_t* ahead;
  size_t apart, share;
};

// A reader of groups that `unpack_groups` has written out:   | scales | minima, if any | the steps | next group ...
template <class Sums>
struct UnpackedGroups {
  static constexpr int kPanels = 1, kHeaderVectors = (1 + Sums::kMinima) * kPanelVectors;
  static constexpr int kVectors = kHeaderVectors + Sums::kSteps * kPanelVectors;
  const Floats* group;
  Lookahead ahead;

  PW_INLINE void open_group() {}
  PW_INLINE void open_step() {}
  PW_INLINE void close_group() { group += kVectors; }
  PW_INLINE void prefetch(int step) { step ? void() : ahead.fetch_share(); }
  PW_INLINE Words levels(int step, int v) const { return (Words)group[kHeaderVectors + step * kPanelVectors + v]; }

  PW_INLINE GroupScales scales(int) const {
    GroupScales copy{};
    PW_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      copy.scales[v] = group[v];
      if (Sums::kMinima) copy.minima[v] = group[kPanelVectors + v];
    }
    return copy;
  }
};

template <class F>
__attribute__((noinline)) void unpack_groups(GroupReader<F> reader, int groups, Floats* __restrict to) {
  for (; groups > 0; --groups, reader.close_group()) {
    reader.open_group();
    const GroupScales group = centered_scales(reader, 0);
    PW_UNROLL for (int v = 0; v < kPanelVectors; ++v)* to++ = group.scales[v];
    PW_UNROLL for (int v = 0; F::kMinima && v < kPanelVectors; ++v)* to++ = group.minima[v];
    for_tile<F::kSteps, kPanelVectors>([&](int step, int v) PW_LAMBDA { *to++ = (Floats)reader.levels(step, v); });
  }
}

// Adds a group's products to the sums. With four lanes, a vector holds a row's inputs for four steps, and a vector of
// columns takes those at one go, so that no word of codes is read twice.
template <class Sums, int R, int V, class Reader>
PW_INLINE void add_steps(Ints (&sums)[R][V], const typename Sums::Piece* inputs, Reader& reader) {
  if constexpr (kLanes == 4) {
    PW_UNROLL for (int first = 0; first < Sums::kSteps; first += 4) {
      Words x[R];
      PW_UNROLL for (int r = 0; r < R; ++r) x[r] = load<Words>(inputs[r].values + 4 * first);
      PW_UNROLL for (int lane = 0; lane < 4; ++lane) reader.prefetch(first + lane);
      for_tile<V, 4>([&](int v, int lane) PW_LAMBDA {
        const Words levels = reader.levels(first + lane, v);
        PW_UNROLL for (int r = 0; r < R; ++r) {
          Ints sum = dot_int8_by_lane(x[r], lane, levels, sums[r][v]);
          pin(sum);
          sums[r][v] = sum;
        }
      });
    }
  } else {
    const auto run_step = [&](auto arithmetic, int step) PW_LAMBDA {
      reader.prefetch(step), reader.open_step();
      tile_products<decltype(arithmetic)>(
          sums, [&](int r) PW_LAMBDA { return Words{} + load<uint32_t>(inputs[r].values + 4 * step); },
          [&](int v) PW_LAMBDA { return reader.levels(step, v); });
    };
    run_step(Starting<Sums>{}, 0);
    PW_UNROLL for (int step = 1; step < Sums::kSteps; ++step) run_step(Sums{}, step);
  }
}

// totals[r × the reader's vectors + v] += the products of some groups.
template <class Sums, int R, class Reader>
__attribute__((noinline)) void multiply_groups(const Reader& start, const typename Sums::Piece* inputs, int groups,
                                               Floats* __restrict totals) {
  constexpr int V = Reader::kPanels * kPanelVectors;
  constexpr bool kHolds = R * V <= kMachine.paired_sums;
  Floats held[R * V];
  PW_UNROLL for (int i = 0; kHolds && i < R * V; ++i) held[i] = totals[i];
  for (Reader reader = start; groups > 0; --groups, inputs += R, reader.close_group()) {
    reader.open_group();
    Ints sums[R][V];
    for_tile<R, V>([&](int r, int v) PW_LAMBDA { sums[r][v] = Sums::start(inputs[r]); });
    add_steps<Sums>(sums, inputs, reader);
    Floats* to = kHolds ? held : afresh(totals);
    PW_UNROLL for (int p = 0; p < Reader::kPanels; ++p) {
      const GroupScales group = reader.scales(p);
      PW_UNROLL for (int r = 0; r < R; ++r) {
        const uint32_t power = inputs[r].power;
        const Words offset = (Words)splat(inputs[r].offset);
        PW_UNROLL for (int v = 0, at = p * kPanelVectors; v < kPanelVectors; ++v, ++at) {
          Floats total = dot_float32((Words)Sums::value(sums[r][at], power), (Words)group.scales[v], to[r * V + at]);
          if (Sums::kMinima) total = dot_float32(offset, (Words)group.minima[v], total);
          pin(total);
          to[r * V + at] = total;
        }
      }
    }
  }
  PW_UNROLL for (int i = 0; kHolds && i < R * V; ++i) totals[i] = held[i];
}

template <class F>
class RoundedGroupKernel final : public CodesKernel {
  using Sums = SumsOf<F>;
  using Piece = typename Sums::Piece;
  static constexpr int kDecodingRows = kIntegerTileRows;

  // With that lead, two streams are the fastest on Zen 5, and Arm has registers for no more. AVX2 is mostly run where
  // four are better. Neither of two tiles has so few rows that it takes several panels.
  static constexpr int panels_for(int rows) {
    return rows == 1 && kLanes == 8 ? kStreams : 2 * rows < kIntegerTileRows && rows <= 3 ? 2 : 1;
  }

 public:
  explicit RoundedGroupKernel(const SuperScheme& scheme) : scheme_(scheme) {
    runs = scheme.groups, run_pieces = 1, piece_bytes = sizeof(Piece), run_vectors = UnpackedGroups<Sums>::kVectors;
    tile_rows = kIntegerTileRows, decoding_rows = kDecodingRows, decoding_tiles = 2;
  }

  int panels_at_once(int rows) const override { return panels_for(rows); }

  float stage(const float* row, uint8_t* to, int apart) const override {
    return stage_groups<F>(row, runs, reinterpret_cast<Piece*>(to), apart);
  }

  void decode(int rows, const uint8_t* panel, size_t apart, const uint8_t* inputs, Floats* totals) const override {
    with_constant<kDecodingRows>(rows, [&](auto r) {
      const StreamingReader<F, panels_for(r)> reader(scheme_, panel, apart);
      multiply_groups<Sums, r>(reader, reinterpret_cast<const Piece*>(inputs), runs, totals);
    });
  }

  void unpack(const uint8_t* panel, int first, int count, Floats* to) const override {
    GroupReader<F> reader(scheme_, panel);
    reader.skip(first);
    unpack_groups(reader, count, to);
  }

  void multiply(int rows, const Floats* stretch, int count, Lookahead ahead, const uint8_t* inputs,
                Floats* totals) const override {
    with_constant<kIntegerTileRows>(rows, [&](auto r) {
      multiply_groups<Sums, r>(UnpackedGroups<Sums>{stretch, ahead}, reinterpret_cast<const Piece*>(inputs), count,
                               totals);
    });
  }

 private:
  const SuperScheme& scheme_;
};

// In float32, a piece of 32 inputs is a run of its own, and its weights are written out whole.
class FloatGroupKernel final : public CodesKernel {
  using Runs = FloatRuns<Float32>;
  using Unpacked = UnpackedReader<Runs>;

 public:
  explicit FloatGroupKernel(const SuperScheme& scheme) : scheme_(scheme) {
    runs = scheme.inputs / kPiece, run_pieces = 1, piece_bytes = sizeof(Runs::Piece);
    run_vectors = Unpacked::kHeaderVectors + Unpacked::kPieceVectors;
    tile_rows = kTileRows, decoding_rows = decoding_tiles = 0;
  }

  int panels_at_once(int) const override { return 1; }
  void decode(int, const uint8_t*, size_t, const uint8_t*, Floats*) const override {}

  float stage(const float* row, uint8_t* to, int apart) const override {
    for (int run = 0; run < runs; ++run)
      std::memcpy(to + int64_t{run} * apart * piece_bytes, row + run * kPiece, piece_bytes);
    return 1;
  }

  void unpack(const uint8_t* panel, int first, int count, Floats* to) const override {
    with_form(scheme_, [&](auto form) {
      GroupReader<decltype(form)> reader(scheme_, panel);
      reader.skip(first * kPiece / form.kInputs);
      for (int run = 0; run < count; ++run, to += run_vectors) {
        std::fill_n(to, Unpacked::kHeaderVectors, splat(1));  // the run's scales
        unpack_weights(reader, kPiece / form.kInputs, to + Unpacked::kHeaderVectors);
      }
    });
  }

  void multiply(int rows, const Floats* stretch, int count, Lookahead ahead, const uint8_t* inputs,
                Floats* totals) const override {
    with_constant<kTileRows>(rows, [&](auto r) {
      multiply_runs<Runs, r>(Unpacked{stretch, ahead}, reinterpret_cast<const Runs::Piece*>(inputs), count, kPiece,
                             totals);
    });
  }

 private:
  const SuperScheme& scheme_;
};

}  // namespace PW_ISA
