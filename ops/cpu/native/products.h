// Rows times packed matrices.
#pragma once

#include "panel_tile.h"
#include "quantized.h"

#if defined(PW_ISA_amx)
#include "amx_products.h"
#endif

namespace PW_ISA {

constexpr int kStagedBytes = 320 << 10;  // a block of staged rows should stay in the second-level cache,
constexpr int kFewestBlockRows = 36;     // but must be worth fetching the weights for

// Consecutive rows that go through one of a matrix's copies.
struct Block {
  int copy, first, rows;
  size_t offset, bytes;  // when staged, after the blocks before it
};

// Splits the panels from `begin` on into streams, for a block of one tile. Returns the first of the few that are left
// over.
template <class F, class Finish>
int stream_block(const Matrix& matrix, Block block, const uint8_t* staged, int begin, int end, const Finish& finish) {
  const int streams = streams_for<F>(block.rows), each = (end - begin) / streams;
  const int64_t bytes = matrix.panel_bytes;
  const int lead = lead_for<F>(block.rows);
  if (each) start_streams(matrix.panel(block.copy, begin), streams, each * bytes, lead);
  Floats out[kStreams * kMachine.sums];
  for (int panel = begin; panel < begin + each; ++panel) {
    const uint8_t* weights = matrix.panel(block.copy, panel);
    const TileOperands operands{staged, staged_stride<F>(block.rows), weights, bytes, each * bytes, weights + lead};
    with_constant<kTileRows>(block.rows, [&](auto r) { multiply_tile<r, true>(F{}, operands, out); });
    for (int stream = 0; stream < streams; ++stream) {
      for (int r = 0; r < block.rows; ++r)
        finish(block.first + r, panel + stream * each, out + (stream * block.rows + r) * kPanelVectors);
    }
  }
  return begin + streams * each;
}

// Multiplies a block's staged rows by panels [begin, end), and hands each row of each panel to `finish`.
template <class F, class Finish>
void multiply_block(const Matrix& matrix, Block block, const uint8_t* staged, int begin, int end,
                    const Finish& finish) {
  const int tiles = ceil_div(block.rows, tile_rows<F>(block.rows));
  const int64_t bytes = matrix.panel_bytes;
  if (tiles == 1) begin = stream_block<F>(matrix, block, staged, begin, end, finish);
  Floats out[kMachine.sums];
  for (int panel = begin; panel < end; ++panel) {
    const uint8_t* weights = matrix.panel(block.copy, panel);
    for (int tile = 0; tile < tiles; ++tile) {
      const int first = cut(block.rows, tiles, tile), rows = cut(block.rows, tiles, tile + 1) - first;
      // With several tiles, each fetches its share of the next panel, so that memory works while they compute.
      const uint8_t* ahead = weights + (tiles == 1 ? kStreamAhead : bytes + bytes * tile / tiles);
      const uint8_t* inputs = staged + first * kStagedGroupBytes<F>;
      const TileOperands operands{inputs, staged_stride<F>(block.rows), weights, bytes, 0,
                                  ahead,  ceil_div(kLineBytes, tiles)};
      with_constant<kTileRows>(rows, [&](auto r) { multiply_tile<r, false>(F{}, operands, out); });
      for (int r = 0; r < rows; ++r) finish(block.first + first + r, panel, out + r * kPanelVectors);
    }
  }
}

// Rows starts[c] to starts[c + 1] go through copy c.
template <class F>
std::vector<Block> blocks_of(const Matrix& matrix, const int* starts, int threads) {
  const int groups = ceil_div(matrix.inputs, kGroup);
  const int most = round_up(std::clamp(kStagedBytes / kStagedGroupBytes<F> / groups, kFewestBlockRows, 120), kTileRows);
  const auto count_of = block_counter(matrix, starts, threads, kTileRows, most);
  std::vector<Block> blocks;
  for (int copy = 0; copy < matrix.copies; ++copy) {
    const int rows = starts[copy + 1] - starts[copy], parts = count_of(rows);
    for (int part = 0; part < parts; ++part) {
      const int first = cut(rows, parts, part), count = cut(rows, parts, part + 1) - first;
      const size_t offset = blocks.empty() ? 0 : blocks.back().offset + blocks.back().bytes;
      blocks.push_back({copy, starts[copy] + first, count, offset, groups * staged_stride<F>(count)});
    }
  }
  return blocks;
}

// `input(row)` says where a row is: staging also unzips it.
//
// Floats are quick to stage, so each thread stages its own copy of a block and waits for nobody. Quantizing is slow, so
// the threads share that out first.
template <class Input, class Finish>
void multiply(Pool& pool, const Matrix& matrix, const int* starts, const Input& input, const Finish& finish,
              const Sequel* sequel = nullptr) {
#if defined(PW_ISA_amx)
  if (tmul::multiplies(pool, matrix, starts, std::cref(input), std::cref(finish), sequel)) return;
#endif
  if (matrix.has_codes()) return multiply_codes(pool, matrix, starts, std::cref(input), std::cref(finish), sequel);
  with_format(matrix.format, [&](auto format) {
    using F = decltype(format);
    const std::vector<Block> blocks = blocks_of<F>(matrix, starts, pool.size());
    if (blocks.empty()) return;
    const auto stage_row = [&](const Block& block, int row, uint8_t* staged) {
      uint8_t* to = staged + (row - block.first) * kStagedGroupBytes<F>;
      stage(format, input(row), matrix.inputs, to, staged_stride<F>(block.rows));
    };
    uint8_t* common = nullptr;
    if constexpr (std::is_same_v<F, Int8>) {
      common = pool.common(blocks.back().offset + blocks.back().bytes);
      pool.for_inputs(starts[matrix.copies], 2, [&](int begin, int end, Worker&) {
        const Block* block = blocks.data();
        for (int row = begin; row < end; ++row) {
          while (row >= block->first + block->rows) ++block;
          stage_row(*block, row, common + block->offset);
        }
      });
    } else {
      for (const Block& block : blocks) pool.reserve(block.bytes);
    }
    const int grain = blocks.back().rows <= kTileRows ? streams_for<F>(blocks.back().rows) : 1;
    for_panels(pool, matrix, blocks, grain, sequel, [&](int64_t index, int begin, int end, Worker& worker) {
      const Block& block = blocks[index];
      uint8_t* staged = common ? common + block.offset : worker.scratch();
      if (!common && std::exchange(worker.holds, index) != index) {
        for (int row = block.first; row < block.first + block.rows; ++row) stage_row(block, row, staged);
      }
      multiply_block<F>(matrix, block, staged, begin, end, finish);
    });
  });
}

struct Epilogue {
  std::optional<Rows> bias;
  float scale;
  bool relu, accumulate;
};

inline void linear(Pool& pool, const Rows& x, const Matrix& matrix, const Epilogue& epilogue, const Rows& out,
                   const Sequel* sequel = nullptr) {
  require(!matrix.gated && matrix.copies == 1, "linear needs one plain matrix");
  const int starts[] = {0, x.live()};
  x.expect(x.live(), matrix.inputs), out.expect(x.live(), matrix.outputs);
  if (epilogue.bias) epilogue.bias->expect(1, matrix.outputs);
  const float* bias = epilogue.bias ? (*epilogue.bias)[0] : nullptr;
  pool.expect_inputs(x);
  multiply(
      pool, matrix, starts, [&](int row) { return x[row]; },
      [&](int row, int panel, const Floats* sums) {
        PW_UNROLL for (int line = 0; line < kPanel; line += kCacheLine / 4)
            prefetch_to_write(out[row] + (panel + 1) * kPanel + line);
        PW_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
          const int column = panel * kPanel + v * kLanes;
          Floats y = bias ? sums[v] + load(bias + column) : sums[v];
          if (epilogue.relu) y = y < 0 ? Floats{} : y;
          y *= epilogue.scale;
          store(out[row] + column, epilogue.accumulate ? load(out[row] + column) + y : y);
        }
      },
      sequel);
}

// Head h goes through copy h. Staging reads past a run's end, so the heads first get padded rows, in `apart`.
inline void by_head(Pool& pool, const Rows& x, const Matrix& matrix, const Rows& apart, const Rows& out) {
  require(!matrix.gated, "by_head needs plain matrices");
  const int rows = x.live(), heads = matrix.copies, inputs = matrix.inputs, outputs = matrix.outputs;
  x.expect(rows, dimension(int64_t{heads} * inputs)), out.expect(rows, dimension(int64_t{heads} * outputs));
  apart.expect(x.count.times(heads).live(), inputs);
  pool.for_ranges(apart.live(), row_grain(inputs), [&](int begin, int end, Worker&) {
    for (int i = begin; i < end; ++i) std::copy_n(x[i % rows] + i / rows * inputs, inputs, apart[i]);
  });
  std::vector<int> starts(heads + 1);
  for (int head = 0; head <= heads; ++head) starts[head] = head * rows;
  multiply(
      pool, matrix, starts.data(), [&](int i) { return apart[i]; },
      [&](int i, int panel, const Floats* sums) {
        float* head = out[i % rows] + i / rows * outputs;
        PW_UNROLL for (int v = 0; v < kPanelVectors; ++v)
            store_only(head, panel * kPanel + v * kLanes, outputs, sums[v]);
      });
}

// The `finish` of a gated matrix, which stores combine(row, column, gate, up).
template <class Combine>
auto combining(const Rows& out, Combine combine) {
  return [&out, combine](int row, int panel, const Floats* sums) PW_LAMBDA {
    constexpr int kHalf = kPanelVectors / 2;
    prefetch_to_write(out[row] + panel * kHalf * kLanes + kCacheLine / 4);
    PW_UNROLL for (int v = 0; v < kHalf; ++v) {
      const int column = (panel * kHalf + v) * kLanes;
      store(out[row] + column, combine(row, column, sums[v], sums[kHalf + v]));
    }
  };
}

inline void gated(Pool& pool, const Rows& x, const Matrix& matrix, Activation activation, const Rows& out) {
  require(matrix.gated && matrix.copies == 1, "gated needs one gated matrix");
  const int starts[] = {0, x.live()};
  x.expect(x.live(), matrix.inputs), out.expect(x.live(), matrix.outputs);
  const auto combine = [=](int, int, Floats gate, Floats up) PW_LAMBDA { return activate(activation, gate) * up; };
  pool.expect_inputs(x);
  multiply(pool, matrix, starts, [&](int row) { return x[row]; }, combining(out, combine));
}

}  // namespace PW_ISA
