// Operations that make each row by itself, without a product.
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

  void apply(const float* x, float* out) const {
    const int width = weight.width;
    Floats squares{};
    for (int k = 0; k < width; k += kLanes) {
      const Floats value = load_only(x, k, width);
      squares = multiply_add(value, value, squares);
    }
    const float inverse = 1 / std::sqrt(lane_sum(squares) / width + epsilon);
    for (int k = 0; k < width; k += kLanes)
      store_only(out, k, width, load_only(x, k, width) * inverse * load(weight[0] + k));
  }
};

inline void norm(Pool& pool, const Rows& x, const Norm& norm, const Rows& out) {
  const int run = norm.weight.width;
  require(x.width % run == 0, "the rows' width must be a multiple of the norm's");
  norm.weight.expect(1, run), x.expect(out.live(), out.width), out.expect(x.live(), x.width);
  for_rows(pool, out, [&](int row) {
    for (int at = 0; at < x.width; at += run) norm.apply(x[row] + at, out[row] + at);
  });
}

// out = body(a vector of each input).
template <class Body, class... Inputs>
void map_elements(Pool& pool, const Rows& out, const Body& body, const Inputs&... inputs) {
  const int width = out.width;
  out.expect(out.live(), width), (inputs.expect(out.live(), width), ...);
  for_rows(pool, out, [&](int row) {
    for (int k = 0; k < width; k += kLanes) store(out[row] + k, body(load(inputs[row] + k)...));
  });
}

inline void add(Pool& pool, const Rows& x, const std::optional<Rows>& other, float scale, const Rows& out) {
  if (other) return map_elements(pool, out, [=](Floats a, Floats b) { return (a + b) * scale; }, x, *other);
  map_elements(pool, out, [=](Floats a) { return a * scale; }, x);
}

inline void gate(Pool& pool, const Rows& gates, const Rows& x, Activation activation, const Rows& out) {
  map_elements(pool, out, [=](Floats a, Floats b) { return activate(activation, a) * b; }, gates, x);
}

inline void cap(Pool& pool, const Rows& x, float limit, const Rows& out) {
  map_elements(pool, out, [=](Floats a) { return soft_cap(a, limit); }, x);
}

struct Columns {
  Rows rows;
  int start, end;
};

inline void columns(Pool& pool, const std::vector<Columns>& parts, const Rows& out) {
  int64_t width = 0;
  for (const auto& [rows, start, end] : parts) {
    require(0 <= start && start <= end && end <= rows.width, "no such columns");
    rows.expect(out.live(), rows.width);
    width += end - start;
  }
  out.expect(out.live(), dimension(width));
  for_rows(pool, out, [&](int row) {
    float* to = out[row];
    for (const auto& [rows, start, end] : parts) to = std::copy(rows[row] + start, rows[row] + end, to);
  });
}

}  // namespace PW_ISA
