// Operations that make each row from one other: embed, select and norm.
#pragma once

#include <cmath>

#include "batch.h"
#include "packing.h"

namespace PW_ISA {

template <class Body>
void for_rows(Pool& pool, const Rows& rows, const Body& body) {
  pool.for_ranges(rows.live(), row_grain(rows.width), [&](int begin, int end, Worker&) {
    for (int row = begin; row < end; ++row) body(row);
  });
}

inline void embed(Pool& pool, const Matrix& table, const Batch& batch, float scale, const Rows& out) {
  require(!table.gated, "an embedding is a plain matrix");
  require(batch.ids <= table.outputs, "a token's id is beyond the embedding");
  out.expect(batch.tokens.size(), table.inputs);
  for_rows(pool, out, [&](int row) { table.unpack(batch.tokens[row].id, scale, out[row]); });
}

inline void select(Pool& pool, const Rows& x, const Batch& batch, const Rows& out) {
  x.expect(batch.tokens.size(), out.width), out.expect(batch.picks.size(), x.width);
  for_rows(pool, out, [&](int row) { std::memmove(out[row], x[batch.picks[row].row], 4 * x.width); });
}

struct Norm {
  Rows weight;
  float epsilon;

  // Reads and writes whole vectors, so both sides must be padded.
  void apply(const float* x, float* out) const {
    const int width = weight.width;
    Floats squares{};
    for (int k = 0; k < width; k += kLanes) {
      const Floats value = load_before(x, k, width);
      squares = multiply_add(value, value, squares);
    }
    const float inverse = 1 / std::sqrt(lane_sum(squares) / width + epsilon);
    for (int k = 0; k < width; k += kLanes) store(out + k, load(x + k) * inverse * load(weight[0] + k));
  }
};

inline void norm(Pool& pool, const Rows& x, const Norm& norm, const Rows& out) {
  norm.weight.expect(1, x.width), x.expect(out.live(), out.width), out.expect(x.live(), x.width);
  for_rows(pool, out, [&](int row) { norm.apply(x[row], out[row]); });
}

}  // namespace PW_ISA
