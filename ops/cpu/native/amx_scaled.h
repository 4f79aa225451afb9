// Products on AMX whose weights have scales: int8, and matrices of codes.
//
// A run's sums must leave their registers to be scaled. So the tiles take two runs at a time, while vectors scale the
// two before. Sums of integers are exact, and they are scaled as the vector code scales them, so both give the same
// bits.
#pragma once

#include "amx_blocks.h"

namespace PW_ISA::tmul {

// A scaling says how inputs meet weights, and how a run's sum joins the total.

struct Int8Scaling {
  static constexpr Dot kDot = Dot::kSigned;
  static PW_INLINE Floats add(Ints sum, Floats scale, Floats, Factors row, Floats total) {
    return multiply_add(to_floats(sum), scale * row.scale, total);
  }
};

struct LevelScaling {
  static constexpr Dot kDot = Dot::kUnsignedWeights;
  static PW_INLINE Floats add(Ints sum, Floats scale, Floats zero, Factors row, Floats total) {
    return multiply_add(WideRuns::value(sum, zero, {{}, row.scale, row.offset}), scale, total);
  }
};

struct Fp8Scaling {
  static constexpr Dot kDot = Dot::kBfloat16;
  static PW_INLINE Floats add(Ints sum, Floats scale, Floats, Factors, Floats total) {
    return multiply_add((Floats)sum, scale, total);
  }
};

// A stretch of weights is unpacked once for a block, into the first-level cache:   | header | steps | next run ...
constexpr int kHeaderVectors = sizeof(Header) / sizeof(Floats), kStretchVectors = (18 << 10) / sizeof(Floats);

constexpr int unpacked_vectors(int steps) { return kHeaderVectors + steps * kPanelVectors; }

inline Runs scaled_runs(int count, int steps, int lines) {
  return {count, steps, lines, true, kStretchVectors / unpacked_vectors(steps * lines) / 2 * 2};
}

// One run of a band, or two, whose sums are out of the registers.
struct Unscaled {
  using Sums = Ints[kBandRows][kPanelVectors];

  int runs, rows;
  const Sums* sums;
  const Header* headers[2];
  const Factors* factors[2];
  Floats* totals;

  template <class Scaling>
  PW_INLINE void scale(int begin, int end) const {
    if (runs) runs == 2 ? scale_runs<Scaling, 2>(begin, end) : scale_runs<Scaling, 1>(begin, end);
  }

  template <class Scaling, int N>
  PW_INLINE void scale_runs(int begin, int end) const {
    Floats scales[N][kPanelVectors], zeros[N][kPanelVectors];
    for_tile<N, kPanelVectors>(
        [&](int n, int v) PW_LAMBDA { scales[n][v] = headers[n]->scales[v], zeros[n][v] = headers[n]->zeros[v]; });
    _Pragma("GCC unroll 2") for (int64_t r = begin; r < end; ++r) {
      Floats* to = totals + r * kPanelVectors;
      Floats row[] = {to[0], to[1]};
      for_tile<N, kPanelVectors>([&](int n, int v) PW_LAMBDA {
        row[v] = Scaling::add(sums[n][r][v], scales[n][v], zeros[n][v], factors[n][r], row[v]);
      });
      to[0] = row[0], to[1] = row[1];
    }
  }
};

// totals += the products of all of a block's bands with an unpacked stretch.
template <class Scaling, int I>
__attribute__((noinline)) void multiply_stretch(const Runs runs, const Block block, uint8_t* staged, const Visit visit,
                                                const Floats* stretch, Ahead ahead) {
  const int run_vectors = unpacked_vectors(runs.steps * runs.lines);
  Unscaled::Sums sums[2][2];
  Unscaled earlier{};
  for (int index = 0, turn = 0; index < block.bands; ++index) {
    const Band band = block.band(index, staged, visit.first_run);
    const Grid<I, kPanelVectors> grid{band.rows - block.height};
    const uint8_t* inputs = band.staged;
    const Floats* weights = stretch;
    for (int left = visit.runs; left > 0; left -= 2, turn ^= 1) {
      Unscaled these{std::min(left, 2), band.rows, sums[turn], {}, {}, visit.totals + band.first * kPanelVectors};
      PW_UNROLL for (int n = 0; n < 2; ++n) {
        if (n < left) {
          grid.zero();
          for (int line = 0; line < (Scaling::kDot == Dot::kBfloat16 ? runs.lines : 1); ++line) {
            grid.template add<Scaling::kDot, true>(inputs + line * block.line_apart, runs.line_bytes(),
                                                   across(weights + unpacked_vectors(line * runs.steps)), kStepBytes);
          }
          these.headers[n] = reinterpret_cast<const Header*>(weights);
          these.factors[n] = reinterpret_cast<const Factors*>(inputs + block.factors_at);
          inputs += block.run_bytes, weights += run_vectors;
          ahead.fetch_share();
        }
        earlier.scale<Scaling>(n * earlier.rows / 2, (n + 1) * earlier.rows / 2);
        if (n < left) grid.store(across(sums[turn][n][0]), kStepBytes);
      }
      earlier = these;
    }
  }
  earlier.scale<Scaling>(0, earlier.rows);
}

// `Weights` stages a row, and has a `Reader` that unpacks a panel run by run.
template <class Weights>
struct ScaledProduct : Weights {
  using Weights::Weights;

  void multiply(const Block& block, uint8_t* staged, int begin, int end, int slab, Floats* totals,
                const PanelSink& finish) const {
    using Scaling = typename Weights::Scaling;
    const Runs& runs = this->runs;
    const auto multiply = block.rows > kMostRows ? multiply_stretch<Scaling, 2> : multiply_stretch<Scaling, 1>;
    std::optional<typename Weights::Reader> readers[kWidestSlab];
    Floats stretch[kStretchVectors];
    for (; begin < end; begin += slab) {
      for_visits(this->matrix, runs, block, begin, std::min(begin + slab, end), totals, [&](const Visit& visit) {
        auto& reader = readers[visit.panel - begin];
        if (visit.is_first) {
          reader = this->reader(this->matrix.panel(block.copy, visit.panel));
          std::fill_n(visit.totals, block.rows * kPanelVectors, Floats{});
        }
        Ahead ahead(visit.next, visit.next_bytes, (1 + block.bands) * visit.runs);
        for (int run = 0; run < visit.runs; ++run, ahead.fetch_share()) {
          Weights::unpack(*reader, stretch + run * unpacked_vectors(runs.steps * runs.lines));
        }
        multiply(runs, block, staged, visit, stretch, ahead);
        for (int r = 0; visit.is_last && r < block.rows; ++r)
          finish(block.first + r, visit.panel, visit.totals + r * kPanelVectors);
      });
    }
  }
};

struct Int8Weights {
  using Scaling = Int8Scaling;
  using Reader = const uint8_t*;

  explicit Int8Weights(const Matrix& matrix)
      : matrix(matrix), runs(scaled_runs(ceil_div(matrix.inputs, kGroup), kGroupSteps, 1)) {}

  size_t staging_bytes() const { return runs.count * sizeof(StagedGroup); }

  void stage(const float* row, int, const StagedRow& to, uint8_t* scratch) const {
    PW_ISA::stage(Int8{}, row, matrix.inputs, scratch, sizeof(StagedGroup));
    const StagedGroup* group = reinterpret_cast<const StagedGroup*>(scratch);
    for (int run = 0; run < runs.count; ++run, ++group) {
      std::memcpy(to.values(run), group->values, kGroup);
      to.set_factors(run, {group->scale, 0});
    }
  }

  Reader reader(const uint8_t* panel) const { return panel; }

  // Tiles multiply signed bytes, so the offset comes off here, and no sum needs a correction.
  static PW_INLINE void unpack(Reader& group, Floats* __restrict to) {
    const uint8_t* from = std::exchange(group, group + kGroupBytes);
    PW_UNROLL for (int v = 0; v < kPanelVectors; ++v) to[v] = from_bf16(load<Halves>(from + v * sizeof(Halves)));
    PW_UNROLL for (int v = 0; v < kGroupSteps * kPanelVectors; ++v) {
      const Words bytes = load<Words>(from + kScaleBytes + v * sizeof(Words));
      to[kHeaderVectors + v] = (Floats)(bytes ^ kMachine.int8_offset * 0x01010101u);
    }
  }

  const Matrix& matrix;
  const Runs runs;
};

template <Encoding E>
struct CodedWeights {
  static constexpr bool kFloats = E == Encoding::kFp8;
  using F = FastestRuns<E>;
  using Piece = typename F::Piece;
  using Scaling = std::conditional_t<kFloats, Fp8Scaling, LevelScaling>;
  using Reader = PackedReader<E, F>;

  explicit CodedWeights(const Matrix& matrix)
      : matrix(matrix),
        scheme(*matrix.scheme),
        pieces(scheme.run / kPiece),
        runs(kFloats ? scaled_runs(scheme.runs, kMostSteps, pieces) : scaled_runs(scheme.runs, scheme.run / 4, 1)) {}

  size_t staging_bytes() const { return Rows::row_bytes(scheme.inputs, false) + runs.count * pieces * sizeof(Piece); }

  void stage(const float* row, int copy, const StagedRow& to, uint8_t* scratch) const {
    const Index& order = matrix.input_order(copy);
    float* ordered = reinterpret_cast<float*>(scratch);
    for (size_t k = 0; k < order.size(); ++k) ordered[k] = row[order[k]];
    Piece* piece = reinterpret_cast<Piece*>(scratch + Rows::row_bytes(scheme.inputs, false));
    stage_runs<E>(F{}, scheme, order.empty() ? row : ordered, piece, 1);
    for (int run = 0; run < runs.count; ++run) {
      if constexpr (!kFloats) to.set_factors(run, {piece->scale, piece->offset});
      for (int p = 0; p < pieces; ++p, ++piece) {
        std::memcpy(kFloats ? to.values(run, p) : to.values(run) + p * kPiece, piece->values, sizeof piece->values);
      }
    }
  }

  Reader reader(const uint8_t* panel) const { return {scheme, panel}; }
  static PW_INLINE void unpack(Reader& reader, Floats* to) { unpack_runs(reader, 1, to); }

  const Matrix& matrix;
  const Scheme& scheme;
  const int pieces;  // in a run
  const Runs runs;
};

}  // namespace PW_ISA::tmul
