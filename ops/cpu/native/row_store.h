// Rows that outlive a step, kept by slot: a plain [slots, width] array of float32 or bfloat16.
#pragma once

#include "rowwise.h"

namespace PW_ISA {

class RowStore {
 public:
  RowStore(Memory memory, int64_t slots, int width, bool bf16)
      : slots(slots),
        width(width),
        bf16(bf16),
        memory_(memory),
        stride_(Rows::row_bytes(width, bf16)),
        data_(memory.holding(slots, stride_)) {}

  uint8_t* operator[](int64_t slot) const { return data_ + slot * stride_; }
  const Memory& memory() const { return memory_; }
  void expect(int64_t slot) const { require(0 <= slot && slot < slots, "a slot is beyond the store"); }

  // Writes the columns [left, right) of a slot, from a row that need not be padded.
  void put(int64_t slot, const float* row, int left, int right) const {
    uint8_t* to = (*this)[slot];
    for (int k = left; k < right; k += kLanes) {
      const Floats values = load_only(row, k, width);
      bf16 ? store(to + 2 * k, to_bf16(values)) : store(to + 4 * k, values);
    }
  }

  const int64_t slots;
  const int width;
  const bool bf16;

 private:
  Memory memory_;
  size_t stride_;
  uint8_t* data_;
};

inline void store_rows(Pool& pool, const Rows& x, const RowStore& kept, const Batch& batch, int offset) {
  x.expect(batch.tokens.size(), kept.width);
  for (const Token& token : batch.tokens) kept.expect(int64_t{offset} + token.slot);
  for_strips(pool, x, 1, [&](int row, int left, int right) {
    kept.put(int64_t{offset} + batch.tokens[row].slot, x[row], left, right);
  });
}

inline void write_rows(Pool& pool, const float* rows, int count, const RowStore& kept, int64_t first) {
  kept.expect(first), kept.expect(first + dimension(count) - 1);
  pool.for_ranges(count, row_grain(kept.width), [&](int begin, int end, Worker&) {
    for (int64_t row = begin; row < end; ++row) kept.put(first + row, rows + row * kept.width, 0, kept.width);
  });
}

// With `keeps`, a token that names the null slot keeps its row of `out`.
inline void gather_rows(Pool& pool, const RowStore& kept, const Batch& batch, int offset, bool keeps, const Rows& out) {
  out.expect(batch.tokens.size(), kept.width);
  for (const Token& token : batch.tokens) kept.expect(int64_t{offset} + token.gather_slot);
  for_rows(pool, out, {}, [=, &batch](int row) {
    const int slot = batch.tokens[row].gather_slot;
    if (slot == kNullSlot && keeps) return;
    const uint8_t* from = kept[int64_t{offset} + slot];
    for (int k = 0; k < kept.width; k += kLanes) {
      store(out[row] + k, slot == kNullSlot ? Floats{}
                          : kept.bf16       ? from_bf16(load<Halves>(from + 2 * k))
                                            : load(from + 4 * k));
    }
  });
}

}  // namespace PW_ISA
