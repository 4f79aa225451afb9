// Rows times quantized matrices. A tile or two decode the weights as they pass. More rows decode a stretch of a panel
// once, into the first-level cache, and every tile reads that. Both go through the same chain.
#pragma once

#include <functional>

#include "blocks.h"
#include "superblock_runs.h"

namespace PW_ISA {

// Each product has callbacks of its own. These types erase them, so the kernels are compiled only once.
using RowSource = std::function<const float*(int row)>;
using PanelSink = std::function<void(int row, int panel, const Floats* sums)>;

constexpr int kMostBlockRows = 96;
constexpr int kStretchBytes = (kLanes == 16 ? 20 : 12) << 10;  // of unpacked weights

// Consecutive rows that go through one of a matrix's copies.
struct RowBlock {
  int copy, first, rows;
  int tile_rows;  // at most

  int tiles() const { return ceil_div(rows, tile_rows); }
  int start_of(int tile) const { return cut(rows, tiles(), tile); }
};

// A block's staged rows, and where its totals go.
struct BlockProduct {
  const CodesKernel& kernel;
  const Matrix& matrix;
  RowBlock block;
  const uint8_t* staged;
  const float* units;  // of all rows
  const PanelSink& sink;

  bool decodes() const {
    return block.tiles() <= kernel.decoding_tiles && block.rows <= block.tiles() * kernel.decoding_rows;
  }

  // The pieces of the tile that has `rows` from `first` on, starting at a run.
  const uint8_t* inputs(int64_t first, int rows, int64_t run = 0) const {
    return staged + (first * kernel.runs + run * rows) * kernel.run_pieces * kernel.piece_bytes;
  }

  PW_INLINE void finish(int row, int panel, Floats* totals) const {
    PW_UNROLL for (int v = 0; v < kPanelVectors; ++v) totals[v] *= units[block.first + row];
    sink(block.first + row, panel, totals);
  }

  // Each tile by a panel of each stream. Streams lie `apart` panels from one another: 0 if one panel stands for all.
  void decode_panels(int panel, int apart) const {
    Floats totals[kMachine.sums];
    for (int tile = 0, first = 0; first < block.rows; first = block.start_of(++tile)) {
      const int rows = block.start_of(tile + 1) - first, panels = kernel.panels_at_once(rows);
      std::fill_n(totals, rows * panels * kPanelVectors, Floats{});
      kernel.decode(rows, matrix.panel(block.copy, panel), apart * matrix.panel_bytes, inputs(first, rows), totals);
      for (int r = 0; r < rows; ++r) {
        for (int p = 0; p < (apart ? panels : 1); ++p)
          finish(first + r, panel + p * apart, totals + (r * panels + p) * kPanelVectors);
      }
    }
  }

  // The panels are dealt into streams, each of which runs straight through memory. The few that are left over go one at
  // a time.
  void multiply_decoding(int begin, int end) const {
    const int streams = kernel.panels_at_once(block.rows), each = (end - begin) / streams;
    start_streams(matrix.panel(block.copy, begin), streams, each * matrix.panel_bytes, kStreamAhead / streams);
    for (int panel = begin; panel < begin + each; ++panel) decode_panels(panel, each);
    for (int panel = begin + streams * each; panel < end; ++panel) decode_panels(panel, 0);
  }

  // While the tiles go through one stretch, they share the fetching of the next.
  void multiply_unpacking(int begin, int end) const {
    Floats stretch[kStretchBytes / sizeof(Floats)], totals[kMostBlockRows * kPanelVectors];
    const int tiles = block.tiles(), most = std::size(stretch) / kernel.run_vectors;
    const int64_t share = ceil_div(matrix.panel_bytes, kernel.runs * kernel.run_pieces * tiles);
    int starts[kMostBlockRows + 1];
    for (int tile = 0; tile <= tiles; ++tile) starts[tile] = block.start_of(tile);
    for (int panel = begin; panel < end; ++panel) {
      const uint8_t* weights = matrix.panel(block.copy, panel);
      std::fill_n(totals, block.rows * kPanelVectors, Floats{});
      for (int done = 0; done < kernel.runs; done += most) {
        const int runs = std::min(most, kernel.runs - done);
        Lookahead ahead{weights + matrix.panel_bytes * (done + most) / kernel.runs, share};
        kernel.unpack(weights, done, runs, stretch);
        for (int tile = 0; tile < tiles; ++tile, ahead.next += runs * kernel.run_pieces * share) {
          const int first = starts[tile], rows = starts[tile + 1] - first;
          kernel.multiply(rows, stretch, runs, ahead, inputs(first, rows, done), totals + first * kPanelVectors);
        }
      }
      for (int r = 0; r < block.rows; ++r) finish(r, panel, totals + r * kPanelVectors);
    }
  }
};

// Rows starts[c] to starts[c + 1] go through copy c.
inline std::vector<RowBlock> row_blocks(const Matrix& matrix, const int* starts, int threads, int tile_rows) {
  const auto count_of = block_counter(matrix, starts, threads, kTileRows, kMostBlockRows);
  std::vector<RowBlock> blocks;
  for (int copy = 0; copy < matrix.copies; ++copy) {
    const int rows = starts[copy + 1] - starts[copy], parts = count_of(rows);
    for (int part = 0; part < parts; ++part) {
      const int first = cut(rows, parts, part);
      blocks.push_back({copy, starts[copy] + first, cut(rows, parts, part + 1) - first, tile_rows});
    }
  }
  return blocks;
}

struct Staged {
  uint8_t* rows;  // a block starts at its first row × the bytes of a row
  size_t row_bytes;
  float* units;
};

// Stages every row, in its matrix's order of inputs.
inline Staged stage_blocks(const CodesKernel& kernel, Pool& pool, const Matrix& matrix,
                           const std::vector<RowBlock>& blocks, const RowSource& input) {
  const size_t rows = blocks.back().first + blocks.back().rows;
  const size_t row_bytes = size_t{1} * kernel.runs * kernel.run_pieces * kernel.piece_bytes;
  uint8_t* staged = pool.common(rows * (row_bytes + sizeof(float)));
  float* units = reinterpret_cast<float*>(staged + rows * row_bytes);
  pool.reserve(Rows::row_bytes(matrix.inputs, false));
  pool.for_inputs(rows, kTileRows, [&](int begin, int end, Worker& worker) {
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
      uint8_t* to = staged + first * row_bytes + (row - first) * kernel.piece_bytes;
      units[row] = kernel.stage(order.empty() ? x : ordered, to, last - first);
    }
  });
  return {staged, row_bytes, units};
}

inline void multiply_with(const CodesKernel& kernel, Pool& pool, const Matrix& matrix, const int* starts,
                          const RowSource& input, const PanelSink& sink, const Sequel* sequel) {
  const std::vector<RowBlock> blocks = row_blocks(matrix, starts, pool.size(), kernel.tile_rows);
  if (blocks.empty()) return;
  const Staged staged = stage_blocks(kernel, pool, matrix, blocks, input);
  const int grain = kernel.panels_at_once(blocks.back().rows);
  for_panels(pool, matrix, blocks, grain, sequel, [&](int64_t index, int begin, int end, Worker&) {
    const RowBlock block = blocks[index];
    const BlockProduct product{kernel, matrix, block, staged.rows + block.first * staged.row_bytes, staged.units, sink};
    product.decodes() ? product.multiply_decoding(begin, end) : product.multiply_unpacking(begin, end);
  });
}

// `multiply` for a quantized matrix.
inline void multiply_codes(Pool& pool, const Matrix& matrix, const int* starts, const RowSource& input,
                           const PanelSink& finish, const Sequel* sequel) {
  const auto run = [&](const CodesKernel& kernel) {
    multiply_with(kernel, pool, matrix, starts, input, finish, sequel);
  };
  const bool rounds = matrix.format != Format::kFloat32;
  if (const auto& scheme = matrix.super_scheme) {
    if (!rounds) return run(FloatGroupKernel(*scheme));
    return with_form(*scheme, [&](auto form) { run(RoundedGroupKernel<decltype(form)>(*scheme)); });
  }
  with_encoding(matrix.scheme->encoding, [&](auto encoding) {
    constexpr Encoding E = encoding();
    rounds ? run(PlainKernel<E, FastestRuns<E>>(*matrix.scheme))
           : run(PlainKernel<E, FloatRuns<Float32>>(*matrix.scheme));
  });
}

}  // namespace PW_ISA
