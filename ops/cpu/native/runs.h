// The arithmetic of rows times matrices of codes. An output is one chain, over the runs in order:
//
//   total += (the run's levels · its inputs − zero × the sum of its inputs) × scale
//
// Where inputs are rounded to int8, what is in brackets is exact, so every machine may reach it in its own way.
// Rows are staged in pieces of 32 inputs.
#pragma once

#include "codes_kernel.h"

namespace PW_ISA {

// Each of these structs says how a piece of a row is staged, how a run's sum starts, and what that sum comes to.

template <class F>
struct FloatRuns : F {
  struct Piece {
    typename F::Staged values[kPiece];
  };
  static PW_INLINE Floats start(const Piece&) { return Floats{}; }
  static PW_INLINE Floats first_dot(Words x, Words levels, Floats start) { return F::dot(x, levels, start); }
  static PW_INLINE Floats value(Floats sum, Floats, const Piece&) { return sum; }
};

// fp8 meets inputs rounded to bfloat16, term by term. `dot_bf16` adds the later of a pair first, so pairs are swapped.
struct RoundedFloats : Float32 {
  static PW_INLINE void stage(float* to, Floats x) { WidenedBf16::stage(to, x); }
  static PW_INLINE Floats dot(Words x, Words levels, Floats sum) { return dot_widened(x, levels, sum); }
};

struct SwappedPairs : PairedBf16 {
  static PW_INLINE void stage(uint16_t* to, Floats x) { put(to, swapped<1>(x)); }
};

// Integers and fp4 meet inputs rounded to int8, with a scale for each run. A run's factors are in its first piece.

struct ByteRuns : Int8 {
  struct Piece {
    int8_t values[kPiece];
    float scale, offset;  // the offset is −the sum of the run's values
  };
  static PW_INLINE Ints start(const Piece&) { return Ints{}; }
  static PW_INLINE Ints dot(Words x, Words levels, Ints sum) { return wide_dot_int8(x, levels, sum); }
  static PW_INLINE Ints first_dot(Words x, Words levels, Ints start) { return dot(x, levels, start); }
  static PW_INLINE Floats value(Ints sum, Floats zero, const Piece& piece) {
    return multiply_add(zero, splat(piece.offset), to_floats(sum)) * piece.scale;
  }
};

// With 4 bits, a run's scale is its row's unit times a power of two, which costs no multiplication. A narrow sum takes
// the power as it is widened. A wide sum starts from the bits of `kRounder` × the power, so that it is a float all
// along, from which that is subtracted at the end. A run's value is exact, however it is reached.
struct NibbleRuns : Int8 {
  struct Piece {
    int8_t values[kPiece];
    uint32_t power;      // in the form that `scaled` wants
    uint32_t corrected;  // where a sum of `CenteredRuns` starts
    float offset;        // −the power × the sum of the run's values
  };
  static constexpr float kLargestPower = 1 << 14;

  static uint32_t encoded(float power) {
    const float rounder = kRounder * power;
    return kMachine.narrow_sums ? uint32_t(power) * 0x10001u : load<uint32_t>(&rounder);
  }
  static PW_INLINE Floats scaled(Ints sum, const Piece& piece) {
    return kMachine.narrow_sums ? to_floats(widened(sum, piece.power)) : (Floats)sum - load<float>(&piece.power);
  }
  static PW_INLINE Ints start(const Piece& piece) {
    return kMachine.narrow_sums ? Ints{} : (Ints)broadcast(&piece.power);
  }
  static PW_INLINE Ints first_dot(Words x, Words levels, Ints start) { return first_dot_int8(x, levels, start); }
  static PW_INLINE Floats value(Ints sum, Floats zero, const Piece& piece) {
    return multiply_add(zero, splat(piece.offset), scaled(sum, piece));
  }
};

// The same, for levels that were moved so that every column's zero is `kCenter`. A sum's start then cancels the zero.
struct CenteredRuns : NibbleRuns {
  static PW_INLINE Ints start(const Piece& piece) { return (Ints)broadcast(&piece.corrected); }
  static PW_INLINE Ints first_dot(Words x, Words levels, Ints start) { return dot(x, levels, start); }
  static PW_INLINE Floats value(Ints sum, Floats, const Piece& piece) { return scaled(sum, piece); }
};

// The one that is used at bfloat16 precision.
template <Encoding E>
using FastestRuns = std::conditional_t<E == Encoding::kFp8,
                                       FloatRuns<std::conditional_t<kMachine.dots_bf16, SwappedPairs, RoundedFloats>>,
                                       std::conditional_t<bits_of(E) == 4, NibbleRuns, ByteRuns>>;

// The least scale at which a run of inputs fits int8 and overflows no sum on any machine. NaN unless the run is finite.
//
// A narrow sum takes half of a run's products. With 4-bit levels it is enough to bound the sum of those inputs' sizes,
// which few runs come near. With 8 bits only two neighbours meet in 16 bits.
template <Encoding E, int N>
PW_INLINE float run_scale(const Floats (&x)[N]) {
  constexpr int kLargestLevel = E == Encoding::kInt4 ? 15 : 24, kTerms = N * kLanes / 2;
  const float scale = largest_size<bits_of(E) == 8, N>(x) * (1.f / 127);
  if (bits_of(E) == 8 || kTerms * 127 * kLargestLevel < 1 << 15) return scale;
  constexpr int kRoom = (1 << 15) / kLargestLevel - kTerms / 2 - 1;  // rounding may add a half to each term
  LaneSums sizes;
  PW_UNROLL for (int v = 0; v < N; ++v) sizes.of(v * kLanes) += magnitude(x[v]);
  const Floats halves = sum_by_half(sizes);
  return std::max(scale, std::max(halves[0], halves[2]) * (1.f / kRoom));
}

// Stages a row, with its pieces `apart` from one another. Returns the unit in which its totals will be.
template <Encoding E, class F>
float stage_runs(FloatRuns<F>, const Scheme& scheme, const float* row, typename FloatRuns<F>::Piece* to, int apart) {
  for (int k = 0; k < scheme.runs * scheme.run; k += kLanes) {
    F::stage(to[k / kPiece * apart].values + k % kPiece, load_before(row, k, scheme.inputs));
  }
  return 1;
}

// The least power of two that is at least x, and at least 1.
PW_INLINE float power_above(float x) {
  const float least = x > 1 ? x : 1;
  const uint32_t bits = (load<uint32_t>(&least) + 0x7FFFFFu) & 0xFF800000u;
  return load<float>(&bits);
}

// Each run is a long chain of dependent instructions. In two passes, the processor can overlap several.
template <Encoding E, int kRun, class Piece>
float stage_rounded(const float* row, int inputs, Piece* to, int apart) {
  const auto for_runs = [&](const auto& body) PW_LAMBDA {
    for (int first = 0; first < inputs; first += kRun) {
      Floats x[kRun / kLanes];
      PW_UNROLL for (int v = 0; v < kRun / kLanes; ++v) x[v] = load_before(row, first + v * kLanes, inputs);
      body(x, to + first / kPiece * apart);
    }
  };
  uint32_t largest = 0;  // the bits of a scale, so that a NaN wins
  for_runs([&](const auto& x, Piece* run) PW_LAMBDA {
    run->offset = run_scale<E>(x);  // until the second pass
    largest = std::max(largest, load<uint32_t>(&run->offset));
  });
  const float unit = bits_of(E) == 4 ? load<float>(&largest) / NibbleRuns::kLargestPower : 1, units = inverse_of(unit);
  for_runs([&](const auto& x, Piece* run) PW_LAMBDA {
    const float scale =
        bits_of(E) == 4 ? std::min(power_above(run->offset * units), NibbleRuns::kLargestPower) : run->offset;
    const float inverse = inverse_of(scale * unit);
    Words sums{};
    PW_UNROLL for (int v = 0; v < kRun / kLanes; ++v) {
      sums += round_to_bytes(run[v * kLanes / kPiece * apart].values + v * kLanes % kPiece, x[v] * inverse);
    }
    const Words halves = sum_by_half(sums);
    run->offset = -(bits_of(E) == 4 ? scale : 1) * int32_t(halves[0] + halves[2]);
    if constexpr (bits_of(E) == 4) {
      run->power = NibbleRuns::encoded(scale);
      run->corrected = correction_for(sums, kCenter<E>) + (kMachine.narrow_sums ? 0 : run->power);
    } else {
      run->scale = scale;
    }
  });
  return unit;
}

template <Encoding E, class Piece>
float stage_runs(Int8, const Scheme& scheme, const float* row, Piece* to, int apart) {
  return scheme.run == kPiece ? stage_rounded<E, kPiece>(row, scheme.inputs, to, apart)
                              : stage_rounded<E, kLongestRun>(row, scheme.inputs, to, apart);
}

template <class F>
struct Starting : F {
  static PW_INLINE typename F::Sum dot(Words x, Words levels, typename F::Sum start) {
    return F::first_dot(x, levels, start);
  }
};

// The steps of one piece. The first piece of a run starts the sums.
template <class F, bool kStarts, int R, int V, class Reader>
PW_INLINE void run_piece(typename F::Sum (&sums)[R][V], const typename F::Piece* inputs, Reader& reader) {
  const auto run_step = [&](auto arithmetic, int step) PW_LAMBDA {
    reader.open_step();
    tile_products<decltype(arithmetic)>(
        sums, [&](int r) PW_LAMBDA { return Words{} + load<uint32_t>(inputs[r].values + step * F::kPack); },
        [&](int v) PW_LAMBDA { return reader.levels(step, v); });
  };
  constexpr int kSteps = kPiece / F::kPack;
  if constexpr (F::kPack < 4) {
    reader.prefetch(0, 1);
    if constexpr (kStarts) run_step(Starting<F>{}, 0);
    _Pragma("GCC unroll 2") for (int step = kStarts; step < kSteps; ++step) run_step(F{}, step);
  } else {
    if constexpr (kStarts) reader.prefetch(0, kSteps), run_step(Starting<F>{}, 0);
    PW_UNROLL for (int step = kStarts; step < kSteps; ++step) reader.prefetch(step, kSteps), run_step(F{}, step);
  }
  reader.close_piece();
}

// totals[r × the reader's vectors + v] += the products of some runs.
template <class F, int R, class Reader>
__attribute__((noinline)) void multiply_runs(const Reader& start, const typename F::Piece* inputs, int runs, int run,
                                             Floats* __restrict totals) {
  constexpr int V = Reader::kPanels * kPanelVectors;
  constexpr bool kHolds = F::kPack == 4 && R * V <= kMachine.paired_sums;
  Floats held[R * V];
  PW_UNROLL for (int i = 0; kHolds && i < R * V; ++i) held[i] = totals[i];
  for (Reader reader = start; runs > 0; --runs) {
    typename F::Sum sums[R][V];
    for_tile<R, V>([&](int r, int v) PW_LAMBDA { sums[r][v] = F::start(inputs[r]); });
    const typename F::Piece* first = inputs;
    reader.open_run();
    run_piece<F, true>(sums, inputs, reader), inputs += R;
    if (run > kPiece) run_piece<F, false>(sums, inputs, reader), inputs += R;
    Floats* to = kHolds ? held : afresh(totals);
    PW_UNROLL for (int p = 0; p < Reader::kPanels; ++p) {
      const Header header = reader.header(p);
      PW_UNROLL for (int r = 0; r < R; ++r) {
        Floats* row = to + r * V + p * kPanelVectors;
        Floats values[kPanelVectors];
        PW_UNROLL for (int v = 0; v < kPanelVectors; ++v) values[v] =
            F::value(sums[r][p * kPanelVectors + v], header.zeros[v], first[r]);
        PW_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
          row[v] = kHolds ? dot_float32((Words)values[v], (Words)header.scales[v], row[v])
                          : multiply_add(values[v], header.scales[v], row[v]);
        }
      }
    }
  }
  PW_UNROLL for (int i = 0; kHolds && i < R * V; ++i) totals[i] = held[i];
}

template <Encoding E, class F>
class PlainKernel final : public CodesKernel {
  using Piece = typename F::Piece;
  using Unpacked = UnpackedReader<F>;
  static constexpr bool kCenters = std::is_same_v<F, NibbleRuns>, kDecodes = std::is_same_v<F, FastestRuns<E>>;
  static constexpr int kRows = F::kPack == 4 ? kIntegerTileRows : kTileRows;
  static constexpr int kDecodingRows = std::max(6, kMachine.paired_sums / kPanelVectors);

  // fp8 is bound by its decoding, and not by memory.
  static constexpr int panels_for(int rows) { return rows == 1 && E != Encoding::kFp8 ? kStreams : rows <= 2 ? 2 : 1; }

 public:
  explicit PlainKernel(const Scheme& scheme) : scheme_(scheme) {
    runs = scheme.runs, run_pieces = scheme.run / kPiece, piece_bytes = sizeof(Piece);
    run_vectors = Unpacked::kHeaderVectors + run_pieces * Unpacked::kPieceVectors;
    tile_rows = kRows, decoding_rows = kDecodingRows;
    decoding_tiles = !kDecodes ? 0 : E == Encoding::kFp8 ? 1 : 2;  // only fp8 is too slow to decode twice
  }

  int panels_at_once(int rows) const override { return panels_for(rows); }

  float stage(const float* row, uint8_t* to, int apart) const override {
    return stage_runs<E>(F{}, scheme_, row, reinterpret_cast<Piece*>(to), apart);
  }

  void decode(int rows, const uint8_t* panel, size_t apart, const uint8_t* inputs, Floats* totals) const override {
    if constexpr (kDecodes) {
      with_constant<kDecodingRows>(rows, [&](auto r) {
        const PackedReader<E, F, panels_for(r)> reader(scheme_, panel, apart);
        multiply_runs<F, r>(reader, reinterpret_cast<const Piece*>(inputs), runs, scheme_.run, totals);
      });
    }
  }

  void unpack(const uint8_t* panel, int first, int count, Floats* to) const override {
    PackedReader<E, F> reader(scheme_, panel);
    reader.skip(first);
    unpack_runs<kCenters>(reader, count, to);
  }

  void multiply(int rows, const Floats* stretch, int count, Lookahead ahead, const uint8_t* inputs,
                Floats* totals) const override {
    using Sums = std::conditional_t<kCenters, CenteredRuns, F>;
    with_constant<kRows>(rows, [&](auto r) {
      multiply_runs<Sums, r>(Unpacked{stretch, ahead}, reinterpret_cast<const Piece*>(inputs), count, scheme_.run,
                             totals);
    });
  }

 private:
  const Scheme& scheme_;
};

}  // namespace PW_ISA
