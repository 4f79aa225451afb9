// Rows times matrices of codes. An output is one chain, over the runs in order:
//
//   total += (the run's levels · its inputs − zero × the sum of its inputs) × scale
//
// A few rows decode the weights as they pass. More rows decode a stretch of a panel once, into the first-level cache,
// and every tile reads that. The chain is the same. The rows of a tile are staged together, as one stream:
//
//   | row 0, piece 0 | row 1, piece 0 | ... | row 0, piece 1 | ...
#pragma once

#include <functional>

#include "packing.h"

namespace PW_ISA {

// The three arithmetics. Each says how a piece of a row is staged, how a run's sum starts, and what it comes to.

struct FloatRuns : Float32 {
  struct Piece {
    float values[kPiece];
  };
  static PW_INLINE Sum first_dot(Words x, Words levels) { return (Floats)x * (Floats)levels; }
  static PW_INLINE Floats value(Sum sum, Floats, const Piece&) { return sum; }
};

// Inputs are rounded to int8, with a scale for each run. Levels of 4 bits leave room for narrow sums.
struct NarrowRuns : Int8 {
  struct Piece {
    int8_t values[kPiece];
    float scale, offset;  // in a run's first piece: the offset is −scale × the sum of the run's values
  };
  static PW_INLINE Sum first_dot(Words x, Words levels) { return first_dot_int8(x, levels); }
  static PW_INLINE Floats value(Sum sum, Floats zero, const Piece& piece) {
    return multiply_add(zero, splat(piece.offset), int8_total(sum) * piece.scale);
  }
};

struct WideRuns : NarrowRuns {
  static PW_INLINE Sum dot(Words x, Words levels, Sum sum) { return wide_dot_int8(x, levels, sum); }
  static PW_INLINE Sum first_dot(Words x, Words levels) { return dot(x, levels, Sum{}); }
  static PW_INLINE Floats value(Sum sum, Floats zero, const Piece& piece) {
    return multiply_add(zero, splat(piece.offset), to_floats(sum) * piece.scale);
  }
};

template <Encoding E>
using RoundedRuns =
    std::conditional_t<E == Encoding::kFp8, FloatRuns,
                       std::conditional_t<E == Encoding::kInt8 && kMachine.narrow_sums, WideRuns, NarrowRuns>>;

// The least scale at which a run of inputs fits int8 and overflows no sum. It is finite only if the whole run is.
//
// A narrow sum takes half of a run's products. With 4-bit levels it is enough to bound the sum of those inputs' sizes,
// which few runs come near. With 8 bits only two neighbours meet in 16 bits, and they must together fit 8.
template <int N>
PW_INLINE float run_scale(const Floats (&x)[N], Encoding encoding) {
  const bool by_pairs = kMachine.narrow_sums && encoding == Encoding::kInt8;
  Ints most{};  // as integers, infinity and NaN are the largest
  Floats sizes{};
  PW_UNROLL for (const Floats& each : x) {
    most = larger((Ints)magnitude(each), most), sizes += magnitude(each);
    if (by_pairs) most = larger((Ints)magnitude(each + swapped<1>(each)), most);
  }
  const float scale = ((Floats)largest_of_every<1>(most))[0] * (1.f / 127);
  if (!kMachine.narrow_sums || by_pairs) return scale;
  constexpr int kRounding = kLongestRun / 4 + 1;
  const float share = encoding == Encoding::kInt4 ? 1.f / (32767 / 15 - kRounding) : 1.f / (32767 / 24 - kRounding);
  sizes = sum_every<4>(sizes + swapped<1>(sizes));
  return std::max(scale, larger(sizes, swapped<2>(sizes))[0] * share);
}

// A row's pieces lie `apart` from one another.
inline void stage_runs(const Scheme& scheme, const float* row, FloatRuns::Piece* to, int apart) {
  for (int k = 0; k < scheme.runs * scheme.run; k += kLanes) {
    store(to[k / kPiece * apart].values + k % kPiece, load_before(row, k, scheme.inputs));
  }
}

// In two passes, like `stage` for int8.
inline void stage_runs(const Scheme& scheme, const float* row, NarrowRuns::Piece* to, int apart) {
  with_constant<kLongestRun / kPiece>(scheme.run / kPiece, [&](auto pieces) {
    constexpr int kVectors = pieces * kPiece / kLanes;
    const auto for_runs = [&, inputs = scheme.inputs](const auto& body) PW_LAMBDA {
      for (int first = 0; first < inputs; first += pieces * kPiece) {
        Floats x[kVectors];
        PW_UNROLL for (int v = 0; v < kVectors; ++v) x[v] = load_before(row, first + v * kLanes, inputs);
        body(x, to + first / kPiece * apart);
      }
    };
    for_runs([&](const auto& x, NarrowRuns::Piece* run) PW_LAMBDA { run->scale = run_scale(x, scheme.encoding); });
    for_runs([&](const auto& x, NarrowRuns::Piece* run) PW_LAMBDA {
      const float inverse = run->scale > 0 ? 1 / run->scale : 0;
      Words sums{};
      PW_UNROLL for (int v = 0; v < kVectors; ++v) {
        sums += (Words)round_to_bytes(run[v * kLanes / kPiece * apart].values + v * kLanes % kPiece, x[v] * inverse);
      }
      run->offset = -run->scale * int32_t(sum_every<1>(sums)[0]);
    });
  });
}

template <class F>
struct Starting : F {
  static PW_INLINE typename F::Sum dot(Words x, Words levels, typename F::Sum) { return F::first_dot(x, levels); }
};

// The steps of one piece. The first piece of a run starts the sums.
template <class F, bool kStarts, int R, int V, class Reader>
PW_INLINE void run_piece(typename F::Sum (&sums)[R][V], const typename F::Piece* inputs, Reader& reader) {
  const auto run_step = [&](auto arithmetic, int step) PW_LAMBDA {
    tile_products<decltype(arithmetic)>(
        sums, [&](int r) PW_LAMBDA { return Words{} + load<uint32_t>(inputs[r].values + step * F::kPack); },
        [&](int v) PW_LAMBDA { return reader.levels(step, v); });
  };
  if constexpr (kStarts) run_step(Starting<F>{}, 0);
  if constexpr (F::kPack == 1) {
    _Pragma("GCC unroll 2") for (int step = kStarts; step < kPiece; ++step) run_step(F{}, step);
  } else {
    PW_UNROLL for (int step = kStarts; step < kPiece / F::kPack; ++step) run_step(F{}, step);
  }
  reader.close_piece();
}

// What a tile fetches from memory while it computes: `bytes` more for each run, in each of its panels.
struct Ahead {
  const uint8_t* from;
  int bytes;
  size_t panel_bytes = 0;
};

// totals[r × P × kPanelVectors + v] += the products of some runs.
template <class F, int R, int P, class Reader>
__attribute__((noinline)) void multiply_runs(const Reader& start, const typename F::Piece* inputs, int runs, int run,
                                             Ahead ahead, Floats* __restrict totals) {
  constexpr int V = P * kPanelVectors;
  for (Reader reader = start; runs > 0; --runs, ahead.from += ahead.bytes) {
    for (int line = 0; line < ahead.bytes; line += kCacheLine) {
      PW_UNROLL for (int p = 0; p < P; ++p) __builtin_prefetch(ahead.from + line + p * ahead.panel_bytes);
    }
    typename F::Sum sums[R][V] = {};
    const typename F::Piece* first = inputs;
    reader.open_run();
    run_piece<F, true>(sums, inputs, reader), inputs += R;
    if (run > kPiece) run_piece<F, false>(sums, inputs, reader), inputs += R;
    Floats* to = afresh(totals);
    PW_UNROLL for (int v = 0; v < V; ++v) {
      const Floats scale = reader.scale(v), zero = reader.zero(v);
      PW_UNROLL for (int r = 0; r < R; ++r) {
        to[r * V + v] = multiply_add(F::value(sums[r][v], zero, first[r]), scale, to[r * V + v]);
      }
    }
  }
}

// Each product has callbacks of its own. Behind these types, they do not multiply the code.
using RowSource = std::function<const float*(int row)>;
using PanelSink = std::function<void(int row, int panel, const Floats* sums)>;

constexpr int kMostBlockRows = 96;
constexpr int kMostDecodingRows = 4;     // beyond that, it pays to unpack the weights first,
constexpr int kStretchBytes = 12 << 10;  // this much at a time

constexpr int panels_decoded_at_once(int rows) { return rows == 1 ? 4 : rows == 2 ? 2 : 1; }

// Consecutive rows that go through one of a matrix's copies.
struct RowBlock {
  int copy, first, rows;

  int tiles() const { return ceil_div(rows, kTileRows); }
  int start_of(int tile) const { return cut(rows, tiles(), tile); }
};

template <Encoding E, class F, int R>
void multiply_decoding(const Matrix& matrix, RowBlock block, const typename F::Piece* staged, int begin, int end,
                       const PanelSink& finish) {
  constexpr int P = panels_decoded_at_once(R);
  const Scheme& scheme = *matrix.scheme;
  const int run_bytes = ceil_div(matrix.panel_bytes, scheme.runs);
  for (int panel = begin, panels; panel < end; panel += panels) {
    panels = end - panel >= P ? P : 1;
    const size_t apart = panels > 1 ? matrix.panel_bytes : 0;  // a panel that is left over stands in every place
    const uint8_t* weights = matrix.panel(block.copy, panel);
    Floats totals[R * P * kPanelVectors] = {};
    multiply_runs<F, R, P>(PackedReader<E, F>{scheme, weights, apart}, staged, scheme.runs, scheme.run,
                           {weights + kStreamAhead / P, run_bytes, apart}, totals);
    for (int r = 0; r < R; ++r) {
      for (int p = 0; p < panels; ++p) finish(block.first + r, panel + p, totals + (r * P + p) * kPanelVectors);
    }
  }
}

template <Encoding E, class F>
void multiply_unpacking(const Matrix& matrix, RowBlock block, const typename F::Piece* staged, int begin, int end,
                        const PanelSink& finish) {
  using Reader = UnpackedReader<F>;
  const Scheme& scheme = *matrix.scheme;
  const int64_t pieces = scheme.run / kPiece;
  const int tiles = block.tiles(), share = ceil_div(matrix.panel_bytes, scheme.runs * tiles);
  Floats stretch[kStretchBytes / sizeof(Floats)], totals[kMostBlockRows * kPanelVectors];
  const int most = std::size(stretch) / (Reader::kHeaderVectors + pieces * Reader::kPieceVectors);
  for (int panel = begin; panel < end; ++panel) {
    PackedReader<E, F> packed{scheme, matrix.panel(block.copy, panel)};
    std::fill_n(totals, block.rows * kPanelVectors, Floats{});
    for (int done = 0; done < scheme.runs; done += most) {
      const int runs = std::min(most, scheme.runs - done);
      const uint8_t* next = packed.codes + most * tiles * share;
      unpack_runs(packed, runs, stretch);
      for (int tile = 0; tile < tiles; ++tile) {
        const int first = block.start_of(tile), rows = block.start_of(tile + 1) - first;
        const auto* inputs = staged + pieces * (first * scheme.runs + done * rows);
        with_constant<kTileRows>(rows, [&](auto r) {
          multiply_runs<F, r, 1>(Reader{stretch}, inputs, runs, scheme.run, {next + tile * runs * share, share},
                                 totals + first * kPanelVectors);
        });
      }
    }
    for (int r = 0; r < block.rows; ++r) finish(block.first + r, panel, totals + r * kPanelVectors);
  }
}

// Stages every row, in its matrix's order of inputs. A block starts at its first row × the pieces of a row.
template <class Piece>
const Piece* stage_blocks(Pool& pool, const Matrix& matrix, const std::vector<RowBlock>& blocks,
                          const RowSource& input) {
  const Scheme& scheme = *matrix.scheme;
  const int64_t rows = blocks.back().first + blocks.back().rows, pieces = scheme.runs * scheme.run / kPiece;
  Piece* staged = reinterpret_cast<Piece*>(pool.common(rows * pieces * sizeof(Piece)));
  pool.reserve(Rows::row_bytes(scheme.inputs, false));
  pool.for_ranges(rows, kTileRows, [&](int begin, int end, Worker& worker) {
    const RowBlock* block = blocks.data();
    for (int row = begin; row < end; ++row) {
      while (row >= block->first + block->rows) ++block;
      int tile = 0;
      while (row >= block->first + block->start_of(tile + 1)) ++tile;
      const int first = block->first + block->start_of(tile), last = block->first + block->start_of(tile + 1);
      const Index& order = matrix.input_order(block->copy);
      const float* x = input(row);
      float* ordered = reinterpret_cast<float*>(worker.scratch());
      for (size_t k = 0; k < order.size(); ++k) ordered[k] = x[order[k]];
      stage_runs(scheme, order.empty() ? x : ordered, staged + first * pieces + row - first, last - first);
    }
  });
  return staged;
}

template <Encoding E, class F>
void multiply_blocks(Pool& pool, const Matrix& matrix, const std::vector<RowBlock>& blocks, const RowSource& input,
                     const PanelSink& finish) {
  const auto* staged = stage_blocks<typename F::Piece>(pool, matrix, blocks, input);
  const int64_t panels = matrix.panels, pieces = matrix.scheme->runs * matrix.scheme->run / kPiece;
  pool.for_ranges(
      blocks.size() * panels, panels_decoded_at_once(blocks.back().rows), [&](int64_t at, int64_t end, Worker&) {
        for (int64_t index = at / panels; index * panels < end; ++index) {
          const RowBlock block = blocks[index];
          const int from = std::max<int64_t>(at - index * panels, 0), to = std::min(end - index * panels, panels);
          const auto* inputs = staged + block.first * pieces;
          if constexpr (std::is_same_v<F, RoundedRuns<E>>) {
            if (block.rows <= kMostDecodingRows) {
              with_constant<kMostDecodingRows>(
                  block.rows, [&](auto r) { multiply_decoding<E, F, r>(matrix, block, inputs, from, to, finish); });
              continue;
            }
          }
          multiply_unpacking<E, F>(matrix, block, inputs, from, to, finish);
        }
      });
}

// `multiply` for a matrix with a scheme.
inline void multiply_codes(Pool& pool, const Matrix& matrix, const int* starts, const RowSource& input,
                           const PanelSink& finish) {
  std::vector<RowBlock> blocks;
  for (int copy = 0; copy < matrix.copies; ++copy) {
    const int rows = starts[copy + 1] - starts[copy], parts = ceil_div(rows, kMostBlockRows);
    for (int part = 0; part < parts; ++part) {
      const int first = cut(rows, parts, part);
      blocks.push_back({copy, starts[copy] + first, cut(rows, parts, part + 1) - first});
    }
  }
  if (blocks.empty()) return;
  with_encoding(matrix.scheme->encoding, [&](auto encoding) {
    constexpr Encoding E = encoding();
    if (matrix.format == Format::kFloat32) return multiply_blocks<E, FloatRuns>(pool, matrix, blocks, input, finish);
    multiply_blocks<E, RoundedRuns<E>>(pool, matrix, blocks, input, finish);
  });
}

}  // namespace PW_ISA
