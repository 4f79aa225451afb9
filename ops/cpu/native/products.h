// Rows times packed matrices. Threads share out (block of rows, panel) pairs, so no sum is ever split.
#pragma once

#include "packing.h"

namespace PW_ISA {

constexpr int kPanelVectors = kMachine.panel_vectors;
constexpr int kStagedBytes = 320 << 10;  // a block of staged rows should stay in the second-level cache,
constexpr int kFewestBlockRows = 36;     // but must be worth fetching the weights for
constexpr int kStreamAhead = 4096;       // bytes in flight, over all panels, for a product that is bound by memory

// Few rows take several panels at once: more independent sums, and more streams from memory.
template <class F>
constexpr int panels_at_once(int rows) {
  return 4 * rows <= kTileRows<F> ? 4 : 2 * rows <= kTileRows<F> ? 2 : 1;
}

struct TileOperands {
  const uint8_t* inputs;  // staged rows
  size_t stride;
  const uint8_t* panels;
  size_t panel_bytes;
  const uint8_t* ahead;  // what to prefetch, for the first panel,
  int advance;           // and how far that moves for each line of weights read
};

// Runs `steps` steps of R rows by P panels, and moves the operands past them.
template <class F, int R, int P>
PW_INLINE void run_steps(typename F::Sum (&sums)[R][P * kPanelVectors], TileOperands& at, int64_t steps) {
  _Pragma("GCC unroll 4") for (int64_t step = 0; step < steps; ++step) {
    PW_UNROLL for (int line = 0; line < kStepBytes; line += kCacheLine) {
      PW_UNROLL for (int p = 0; p < P; ++p) __builtin_prefetch(at.ahead + p * at.panel_bytes);
      at.ahead += at.advance;
    }
    tile_step<F>(
        sums, [&](int r) PW_LAMBDA { return at.inputs + r * at.stride; },
        [&](int v)
            PW_LAMBDA { return at.panels + v / kPanelVectors * at.panel_bytes + v % kPanelVectors * sizeof(Words); });
    at.inputs += 4 * F::kParts;
    at.panels += kStepBytes;
  }
}

// out[r × P × kPanelVectors + v] = the whole products.
template <class F, int R, int P>
__attribute__((noinline)) void multiply_tile(const TileOperands& operands, Floats* __restrict out) {
  constexpr int V = P * kPanelVectors;
  TileOperands at = operands;
  typename F::Sum sums[R][V];
  if constexpr (std::is_same_v<F, Int8>) {
    std::fill_n(out, R * V, Floats{});
    for (size_t groups = at.panel_bytes / kGroupBytes; groups > 0; --groups) {
      const auto group = [inputs = at.inputs, &at](int r)
                             PW_LAMBDA { return reinterpret_cast<const StagedGroup*>(inputs + r * at.stride); };
      const uint8_t* scales = at.panels;
      for_tile<R, V>([&](int r, int v) PW_LAMBDA { sums[r][v] = Ints{} + group(r)->correction; });
      at.panels += kScaleBytes;
      at.ahead += at.advance * kScaleBytes / std::min(kStepBytes, kCacheLine);
      run_steps<F, R, P>(sums, at, kGroupSteps);
      at.inputs += sizeof(StagedGroup) - kGroup;
      Floats* totals = afresh(out);
      PW_UNROLL for (int v = 0; v < V; ++v) {
        const uint8_t* from = scales + v / kPanelVectors * at.panel_bytes + v % kPanelVectors * sizeof(Halves);
        const Floats scale = from_bf16(load<Halves>(from));
        PW_UNROLL for (int r = 0; r < R; ++r) {
          totals[r * V + v] = multiply_add(to_floats(sums[r][v]), scale * group(r)->scale, totals[r * V + v]);
        }
      }
    }
  } else {
    for_tile<R, V>([&](int r, int v) PW_LAMBDA { sums[r][v] = Floats{}; });
    run_steps<F, R, P>(sums, at, at.panel_bytes / kStepBytes);
    for_tile<R, V>([&](int r, int v) PW_LAMBDA { out[r * V + v] = sums[r][v]; });
  }
}

// Consecutive rows that go through one of a matrix's copies.
struct Block {
  int copy, first, rows;
};

// Multiplies a block's staged rows by panels [begin, end), and hands each row of each panel to `finish`.
template <class F, class Finish>
void multiply_block(const Matrix& matrix, Block block, const uint8_t* staged, int begin, int end,
                    const Finish& finish) {
  const int tiles = ceil_div(block.rows, kTileRows<F>), line = std::min(kStepBytes, kCacheLine);
  const size_t stride = staged_stride<F>(matrix.inputs), bytes = matrix.panel_bytes;
  Floats out[F::kSums];
  for (int panel = begin; panel < end;) {
    const int wide = panels_at_once<F>(block.rows), panels = end - panel >= wide ? wide : 1;
    const uint8_t* weights = matrix.panel(block.copy, panel);
    for (int tile = 0; tile < tiles; ++tile) {
      const int first = cut(block.rows, tiles, tile), rows = cut(block.rows, tiles, tile + 1) - first;
      // With several tiles, each fetches its share of the next panel, so that memory works while they compute.
      const uint8_t* ahead = weights + (tiles == 1 ? kStreamAhead / panels : bytes + bytes * tile / tiles);
      const TileOperands operands{staged + first * stride, stride, weights, bytes, ahead, ceil_div(line, tiles)};
      with_constant<kTileRows<F>>(rows, [&](auto r) {
        panels == 1 ? multiply_tile<F, r, 1>(operands, out) : multiply_tile<F, r, panels_at_once<F>(r)>(operands, out);
      });
      for (int r = 0; r < rows; ++r) {
        for (int p = 0; p < panels; ++p)
          finish(block.first + first + r, panel + p, out + (r * panels + p) * kPanelVectors);
      }
    }
    panel += panels;
  }
}

// Rows starts[c] to starts[c + 1] go through copy c. `input(row)` says where a row is: staging also unzips it.
template <class Input, class Finish>
void multiply(Pool& pool, const Matrix& matrix, const int* starts, const Input& input, const Finish& finish) {
  with_format(matrix.format, [&](auto format) {
    using F = decltype(format);
    const size_t stride = staged_stride<F>(matrix.inputs);
    const int most = round_up(std::clamp<int>(kStagedBytes / stride, kFewestBlockRows, 120), kTileRows<F>);
    std::vector<Block> blocks;
    for (int copy = 0; copy < matrix.copies; ++copy) {
      const int rows = starts[copy + 1] - starts[copy], parts = ceil_div(rows, most);
      for (int part = 0; part < parts; ++part) {
        const int first = cut(rows, parts, part);
        blocks.push_back({copy, starts[copy] + first, cut(rows, parts, part + 1) - first});
      }
    }
    if (blocks.empty()) return;
    pool.reserve(most * stride);
    const int64_t panels = matrix.panels;
    pool.for_ranges(
        blocks.size() * panels, panels_at_once<F>(blocks.back().rows), [&](int64_t at, int64_t end, Worker& worker) {
          while (at < end) {
            const int64_t index = at / panels, stop = std::min(end, (index + 1) * panels);
            const Block block = blocks[index];
            if (worker.holds != index) {  // each thread stages its own copy, which saves waiting for the others
              for (int r = 0; r < block.rows; ++r)
                stage(format, input(block.first + r), matrix.inputs, worker.scratch() + r * stride);
              worker.holds = index;
            }
            multiply_block<F>(matrix, block, worker.scratch(), at - index * panels, stop - index * panels, finish);
            at = stop;
          }
        });
  });
}

struct Epilogue {
  std::optional<Rows> bias;
  float scale;
  bool relu, accumulate;
};

inline void linear(Pool& pool, const Rows& x, const Matrix& matrix, const Epilogue& epilogue, const Rows& out) {
  require(!matrix.gated && matrix.copies == 1, "linear needs one plain matrix");
  const int starts[] = {0, x.live()};
  x.expect(x.live(), matrix.inputs), out.expect(x.live(), matrix.outputs);
  if (epilogue.bias) epilogue.bias->expect(1, matrix.outputs);
  const float* bias = epilogue.bias ? (*epilogue.bias)[0] : nullptr;
  multiply(
      pool, matrix, starts, [&](int row) { return x[row]; },
      [&](int row, int panel, const Floats* sums) {
        PW_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
          const int column = panel * kPanel + v * kLanes;
          Floats y = bias ? sums[v] + load(bias + column) : sums[v];
          if (epilogue.relu) y = y < 0 ? Floats{} : y;
          y *= epilogue.scale;
          store(out[row] + column, epilogue.accumulate ? load(out[row] + column) + y : y);
        }
      });
}

// The `finish` of a gated matrix.
struct Gate {
  Activation activation;
  const Rows& out;

  PW_INLINE void operator()(int row, int panel, const Floats* sums) const {
    constexpr int kHalf = kPanelVectors / 2;
    PW_UNROLL for (int v = 0; v < kHalf; ++v) {
      store(out[row] + (panel * kHalf + v) * kLanes, activate(activation, sums[v]) * sums[kHalf + v]);
    }
  }
};

inline void gated(Pool& pool, const Rows& x, const Matrix& matrix, Activation activation, const Rows& out) {
  require(matrix.gated && matrix.copies == 1, "gated needs one gated matrix");
  const int starts[] = {0, x.live()};
  x.expect(x.live(), matrix.inputs), out.expect(x.live(), matrix.outputs);
  multiply(pool, matrix, starts, [&](int row) { return x[row]; }, Gate{activation, out});
}

}  // namespace PW_ISA
