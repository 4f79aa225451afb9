// Which products AMX takes, and how threads share them: by (block of rows, slab of panels), so no sum is ever split.
#pragma once

#include "amx_bfloat16.h"
#include "amx_scaled.h"

namespace PW_ISA::tmul {

constexpr int kMostVectorRows = 6;          // up to here, vectors multiply integers as fast, and stream better
constexpr int kMostUnsharedRows = 4;        // each thread stages so few for itself, rather than wait for the others
constexpr size_t kResidentBytes = 1 << 20;  // staged rows that stay in the second-level cache from panel to panel

// The panels that a block goes through together. Where it must be fetched for each slab, they are as wide as leaves
// every thread its share.
inline int slab_for(const std::vector<Block>& blocks, int panels, int threads) {
  const auto spills = [](const Block& block) { return block.end() - block.offset > kResidentBytes; };
  if (std::none_of(blocks.begin(), blocks.end(), spills)) return 1;
  const int64_t share = ceil_div(blocks.size() * panels, threads);
  return ceil_div(share, ceil_div(share, kWidestSlab));
}

template <class Product>
void share_out(Pool& pool, const Matrix& matrix, const int* starts, const RowSource& input, const PanelSink& finish,
               const Sequel* sequel) {
  const Product product(matrix);
  const Runs& runs = product.runs;
  const std::vector<Block> blocks = blocks_of(matrix, runs, starts, pool.size());
  if (blocks.empty()) return;
  const int rows = starts[matrix.copies], slab = slab_for(blocks, matrix.panels, pool.size());
  const bool shares_rows = rows > kMostUnsharedRows;
  size_t own_at = product.staging_bytes();  // before it, a row on its way to be staged, and later a slab's totals
  for (const Block& block : blocks) own_at = std::max(own_at, size_t{1} * slab * block.rows * kStepBytes);
  own_at = round_up(own_at, kCacheLine);
  pool.reserve(own_at + (shares_rows ? 0 : blocks.back().end()));

  uint8_t* common = shares_rows ? pool.common(blocks.back().end()) : nullptr;
  const auto stage = [&](int begin, int end, Worker& worker) {
    const Block* block = blocks.data();
    for (int row = begin; row < end; ++row) {
      while (row >= block->first + block->rows) ++block;
      const StagedRow to(runs, *block, row - block->first, common ? common : worker.scratch() + own_at);
      product.stage(input(row), block->copy, to, worker.scratch());
    }
  };
  if (shares_rows) pool.for_inputs(rows, 2, stage);

  const int grain = std::max(slab, blocks.back().rows <= kMostRows ? 2 : 1);
  for_panels(pool, matrix, blocks, grain, sequel, [&](int64_t index, int begin, int end, Worker& worker) {
    const Block& block = blocks[index];
    if (!common && std::exchange(worker.holds, index) != index) stage(block.first, block.first + block.rows, worker);
    configure(block.height, runs.steps);
    product.multiply(block, common ? common : worker.scratch() + own_at, begin, end, slab,
                     reinterpret_cast<Floats*>(worker.scratch()), finish);
  });
}

// `multiply` on AMX. Returns false if the vector code is to do it: never for bfloat16 or fp8, which it sums
// differently.
inline bool multiplies(Pool& pool, const Matrix& matrix, const int* starts, const RowSource& input,
                       const PanelSink& finish, const Sequel* sequel) {
  if (matrix.super_scheme) return false;  // its sums are too short to pay for leaving the tiles
  const bool floats = matrix.scheme ? matrix.scheme->encoding == Encoding::kFp8 : matrix.format == Format::kBfloat16;
  int most = 0;
  for (int copy = 0; copy < matrix.copies; ++copy) most = std::max(most, starts[copy + 1] - starts[copy]);
  if (matrix.format == Format::kFloat32 || (!floats && most <= kMostVectorRows)) return false;
  if (matrix.scheme) {
    with_encoding(matrix.scheme->encoding, [&](auto encoding) {
      share_out<ScaledProduct<CodedWeights<encoding()>>>(pool, matrix, starts, input, finish, sequel);
    });
  } else {
    (floats ? share_out<Bfloat16Product> : share_out<ScaledProduct<Int8Weights>>)(pool, matrix, starts, input, finish,
                                                                                  sequel);
  }
  return true;
}

}  // namespace PW_ISA::tmul
