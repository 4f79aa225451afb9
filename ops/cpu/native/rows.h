// Views of memory that Python owns, which know their own bounds.
#pragma once

#include <algorithm>
#include <memory>
#include <optional>
#include <stdexcept>
#include <vector>

#include "simd.h"

namespace PW_ISA {

// Reaches Python as a ValueError. Every kernel makes its checks before it starts any thread.
inline void require(bool holds, const char* otherwise) {
  if (!holds) throw std::invalid_argument(otherwise);
}

// Dimensions stay below this, so that a product of two fits 64 bits with room to spare.
constexpr int kLargestDimension = 1 << 24;

inline int dimension(int64_t size) {
  require(0 < size && size <= kLargestDimension, "a dimension must be between 1 and 2^24");
  return size;
}

struct Memory {
  std::shared_ptr<uint8_t> bytes;  // keeps the owner alive
  size_t size = 0;

  // `count` items of `each` bytes must fit.
  uint8_t* holding(size_t count, size_t each) const {
    require(count <= size / each, "the buffer is too small");
    require(reinterpret_cast<uintptr_t>(bytes.get()) % alignof(float) == 0, "the buffer is not aligned");
    return bytes.get();
  }
};

// How many rows are live. It is read when an operation runs, so that a recorded step follows the batch.
struct Count {
  std::shared_ptr<const int> source;
  int skipped = 0;  // rows before this piece
  int most = 0;
  int each = 1;  // rows for each one counted

  static Count fixed(int rows) { return {std::make_shared<int>(rows), 0, rows}; }
  int live() const { return std::clamp(*source - skipped, 0, most) * each; }
  int capacity() const { return most * each; }
  Count times(int factor) const {
    dimension(int64_t{capacity()} * dimension(factor));
    return {source, skipped, most, each * factor};
  }
};

// The memory of some rows, for telling whether two operations may run at once.
struct Extent {
  const uint8_t *begin, *end;
  size_t stride;  // 0: they are only read, but in any order

  bool overlaps(const Extent& other) const { return begin < other.end && other.begin < end; }
  Extent in_any_order() const { return {begin, end, 0}; }
};

// [rows, width] activations. Each row is padded to whole panels with values that mean nothing.
class Rows {
 public:
  static constexpr int kPadding = 64;

  static size_t row_bytes(int width, bool bf16) {
    return round_up<size_t>(dimension(width), kPadding) * (bf16 ? 2 : 4);
  }

  Rows(Memory memory, Count count, int width, bool bf16 = false)
      : count(count), width(width), bf16(bf16), memory_(memory), stride_(row_bytes(width, bf16)) {
    data_ = memory.holding(count.capacity(), stride_);
  }

  int live() const { return count.live(); }
  float* operator[](int64_t row) const { return reinterpret_cast<float*>(data_ + row * stride_); }
  Extent extent() const { return {data_, data_ + count.capacity() * stride_, stride_}; }

  Rows piece(int first, int rows) const {
    require(count.each == 1 && 0 <= first && 0 < rows && rows <= count.most - first, "no such piece");
    Rows piece = *this;
    piece.count = {count.source, count.skipped + first, rows};
    piece.data_ += first * stride_;
    return piece;
  }

  // The kernels' usual check: float32, this wide, and with room for these rows.
  void expect(int rows, int columns) const {
    require(!bf16, "these rows must be float32");
    require(width == columns, "the rows have the wrong width");
    require(live() == rows, "the number of rows is wrong");
  }

  Count count;
  int width;
  bool bf16;

 private:
  Memory memory_;
  size_t stride_;
  uint8_t* data_;
};

// How many rows of this width are worth waking another thread for.
inline int row_grain(int64_t width) { return ceil_div(8192, width); }

}  // namespace PW_ISA
