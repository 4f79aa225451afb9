// Operations that compute each row by itself, without a matrix product.
#pragma once

#include <cmath>

#include "batch.h"
#include "packing.h"

namespace PW_ISA {

// Calls body(row) for each row of `out`, perhaps only after the kernel has returned (see row_chain.h). So the body
// holds copies of its operands, and `inputs` lists all the activations that it reads.
template <class Body, class Extents = std::initializer_list<Extent>>
void for_rows(Pool& pool, const Rows& out, const Extents& inputs, Body body) {
  if (out.live() <= 1) return pool.for_ranges(out.live(), 1, [&](int, int, Worker&) { body(0); });  // needs no barrier
  std::vector<Extent> operands(1 + inputs.size(), out.extent());
  std::copy(inputs.begin(), inputs.end(), operands.begin());
  pool.for_rows(out.live(), out.width, std::move(operands), std::move(body));
}

// Calls body(row, left, right) for runs of columns, for work that has too few rows to go round. An element costs
// `cost` additions.
template <class Body>
void for_strips(Pool& pool, const Rows& out, int64_t cost, const Body& body) {
  constexpr int kStrip = kCacheLine / 4;
  for_grid(pool, out.live(), ceil_div(out.width, kStrip), row_grain(kStrip * cost),
           [&](int row, int begin, int end, Worker&) { body(row, begin * kStrip, std::min(end * kStrip, out.width)); });
}

inline void embed(Pool& pool, const Matrix& table, const Batch& batch, float scale, const Rows& out) {
  require(!table.gated, "an embedding is a plain matrix");
  require(batch.ids <= table.outputs, "a token's id is beyond the embedding");
  out.expect(batch.tokens.size(), table.inputs);
  for_rows(pool, out, {}, [=, &batch](int row) { table.unpack(batch.tokens[row].id, scale, out[row]); });
}

inline void select(Pool& pool, const Rows& x, const Batch& batch, const Rows& out) {
  x.expect(batch.tokens.size(), out.width), out.expect(batch.picks.size(), x.width);
  for_rows(pool, out, {x.extent().in_any_order()},
           [=, &batch](int row) { std::memmove(out[row], x[batch.picks[row].row], 4 * x.width); });
}

struct Norm {
  Rows weight;
  float epsilon;

  void apply(const float* x, float* out) const {
    const int width = weight.width;
    const float squares = sum_along(width, [&](int k, Floats sum) PW_LAMBDA {
      const Floats value = load_only(x, k, width);
      return multiply_add(value, value, sum);
    });
    const float inverse = 1 / std::sqrt(squares / width + epsilon);
    for (int k = 0; k < width; k += kLanes)
      store_only(out, k, width, load_only(x, k, width) * inverse * load(weight[0] + k));
  }
};

inline void norm(Pool& pool, const Rows& x, const Norm& norm, const Rows& out) {
  const int run = norm.weight.width;
  require(x.width % run == 0, "the rows' width must be a multiple of the norm's");
  norm.weight.expect(1, run), x.expect(out.live(), out.width), out.expect(x.live(), x.width);
  for_rows(pool, out, {x.extent()}, [=](int row) {
    for (int at = 0; at < x.width; at += run) norm.apply(x[row] + at, out[row] + at);
  });
}

// out = body(a vector of each input).
template <class Body, class... Inputs>
void map_elements(Pool& pool, const Rows& out, const Body& body, const Inputs&... inputs) {
  constexpr int kWorthABarrier = 16384;  // columns, such as a row of logits
  const int width = out.width;
  out.expect(out.live(), width), (inputs.expect(out.live(), width), ...);
  const auto map = [=](int row, int left, int right) {
    for (int k = left; k < right; k += kLanes) store(out[row] + k, body(load(inputs[row] + k)...));
  };
  if (out.live() < pool.size() && width >= kWorthABarrier) return for_strips(pool, out, 1, map);
  for_rows(pool, out, {inputs.extent()...}, [=](int row) { map(row, 0, width); });
}

inline void add(Pool& pool, const Rows& x, const std::optional<Rows>& other, float scale, const Rows& out) {
  if (other) return map_elements(pool, out, [=](Floats a, Floats b) { return (a + b) * scale; }, x, *other);
  map_elements(pool, out, [=](Floats a) { return a * scale; }, x);
}

inline void gate(Pool& pool, const Rows& gates, const Rows& x, Activation activation, const Rows& out) {
  if (activation == Activation::kGelu)
    return map_elements(pool, out, [](Floats a, Floats b) PW_LAMBDA { return gelu(a) * b; }, gates, x);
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
  std::vector<Extent> inputs;
  for (const auto& [rows, start, end] : parts) {
    require(0 <= start && start <= end && end <= rows.width, "no such columns");
    rows.expect(out.live(), rows.width);
    width += end - start, inputs.push_back(rows.extent());
  }
  out.expect(out.live(), dimension(width));
  for_rows(pool, out, inputs, [=](int row) {
    float* to = out[row];
    for (const auto& [rows, start, end] : parts) to = std::copy(rows[row] + start, rows[row] + end, to);
  });
}

}  // namespace PW_ISA
