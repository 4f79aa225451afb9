// Operations of encoders and embedding models: learned positions, layer norm, GELU, clipping and pooling.
#pragma once

#include "rowwise.h"

namespace PW_ISA {

inline void expect_a_pick_for_each_span(const Batch& batch) {
  require(batch.picks.size() == batch.spans.size(), "each span needs one pick");
}

inline void add_positions(Pool& pool, const Rows& x, const Rows& table, const Batch& batch, int second) {
  expect_a_pick_for_each_span(batch);
  x.expect(batch.tokens.size(), table.width), table.expect(table.live(), x.width);
  require(second >= 0 && batch.positions + second <= table.live(), "a position is beyond the table");
  for (const Token& token : batch.tokens) require(size_t(token.span) < batch.spans.size(), "a token has no span");
  for_rows(pool, x, {}, [=, &batch](int row) {
    const Token& token = batch.tokens[row];
    const float* place = table[token.position + (token.position < batch.picks[token.span].prompt_length ? 0 : second)];
    for (int k = 0; k < x.width; k += kLanes) store(x[row] + k, load(x[row] + k) + load(place + k));
  });
}

inline void layer_norm(Pool& pool, const Rows& x, const Rows& weights, float epsilon, const Rows& out) {
  const int width = x.width;
  x.expect(x.live(), width), out.expect(x.live(), width), weights.expect(2, width);
  for_rows(pool, out, {x.extent()}, [=](int row) {
    float *values = x[row], *gain = weights[0], *shift = weights[1];
    const float mean =
        sum_along(width, [&](int k, Floats sum) PW_LAMBDA { return sum + load_before(values, k, width); }) / width;
    const float squares = sum_along(width, [&](int k, Floats sum) PW_LAMBDA {
      const Floats centred = load_before(values, k, width, mean) - mean;
      return multiply_add(centred, centred, sum);
    });
    const float inverse = 1 / std::sqrt(squares / width + epsilon);
    for (int k = 0; k < width; k += kLanes)
      store(out[row] + k, multiply_add((load(values + k) - mean) * inverse, load(gain + k), load(shift + k)));
  });
}

inline void gelu(Pool& pool, const Rows& x, bool with_tanh) {
  if (with_tanh) return map_elements(pool, x, [](Floats a) PW_LAMBDA { return activate(Activation::kGeluTanh, a); }, x);
  map_elements(pool, x, [](Floats a) PW_LAMBDA { return gelu(a); }, x);
}

inline void clip(Pool& pool, const Rows& x, float low, float high, const Rows& out) {
  map_elements(pool, out, [=](Floats a) PW_LAMBDA { return a < low ? splat(low) : a > high ? splat(high) : a; }, x);
}

enum class Pooling { kFirst, kMax, kMean, kRootMean, kWeightedMean };

inline void pool_spans(Pool& pool, const Rows& x, const Batch& batch, Pooling kind, bool skips, const Rows& out) {
  expect_a_pick_for_each_span(batch);
  x.expect(batch.tokens.size(), out.width), out.expect(batch.picks.size(), x.width);
  const int64_t length = std::max(1, x.live() / std::max(1, out.live()));
  for_strips(pool, out, length, [&](int number, int left, int right) {
    const Span& span = batch.spans[number];
    const int begin = std::clamp(skips ? batch.picks[number].prompt_length : 0, span.start, span.end - 1);
    const int end = kind == Pooling::kFirst ? begin + 1 : span.end;
    float *pooled = out[number], total = 0;
    std::fill(pooled + left, pooled + round_up(right, kLanes), kind == Pooling::kMax ? -kInfinity : 0);
    for (int position = begin; position < end; ++position) {
      const float *row = x[span.first + position - span.start],
                  weight = kind == Pooling::kWeightedMean ? position + 1 : 1;
      for (int k = left; k < right; k += kLanes) {
        const Floats value = load(row + k), so_far = load(pooled + k);
        // Unlike `larger`, this keeps a NaN from either side.
        const Floats most = (value > so_far) | (value != value) ? value : so_far;
        store(pooled + k, kind == Pooling::kMax ? most : multiply_add(value, splat(weight), so_far));
      }
      total += weight;
    }
    const float divisor = kind == Pooling::kMax ? 1 : kind == Pooling::kRootMean ? std::sqrt(total) : total;
    for (int k = left; k < right; k += kLanes) store(pooled + k, load(pooled + k) / divisor);
  });
}

}  // namespace PW_ISA
