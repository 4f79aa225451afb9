// A recurrent layer, token by token: one kernel for prompts, decoding and verification.
#pragma once

#include <cmath>

#include "elementary.h"
#include "pool.h"
#include "scan_rules.h"

namespace PW_ISA {

// One call's two phases, the convolution and the recurrence, and what the first leaves in shared memory for the second.
class Scan {
 public:
  static size_t common_bytes(const ScanShape& shape, size_t tokens) {
    return shape.has_matrices() ? tokens * (4 * shape.heads * shape.stride + sizeof(ScanGates) * shape.value_heads) : 0;
  }

  static size_t scratch_bytes(const ScanShape& shape, int longest) {
    return 4 * std::max(shape.strip_size(), (2 * shape.taps + 1 + longest) * shape.stride);
  }

  Scan(const Rows& x, const ScanWeights& weights, const State& state, const Rows& out, uint8_t* common)
      : x_(x),
        out_(out),
        weights_(weights),
        state_(state),
        shape_(weights.shape),
        tokens_(x.live()),
        convolved_(reinterpret_cast<float*>(common)) {}

  // One head's queries, keys or values for a span's tokens [begin, end). A piece is no shorter than the convolution,
  // so only the first reads the history, and may replace it.
  void prepare(const Span& span, int head, int begin, int end, float* scratch) const {
    const int channel = shape_.first_channel(head), width = shape_.width(head), earlier = shape_.taps - 1;
    const size_t padded = shape_.padded(head), history = earlier * padded;
    const int gates = shape_.has_matrices() ? 0 : shape_.channels;  // from an input to its first gate, and on
    const auto copy_head = [=](const float* row, float* to) {
      for (size_t c = 0; c < padded; c += kLanes) store(to + c, load_only(row + channel, c, width));
    };
    const auto copy_input = [&](int t, float* to) {
      const float* row = x_[span.first + t];
      copy_head(row, to);
      for (int c = 0; gates && c < width; c += kLanes) {
        store(to + c, load(to + c) * load_only(row + gates + channel, c, width));
      }
    };
    float *weights = scratch, *inputs = scratch + (shape_.taps + 1) * padded;  // the history, and then the piece's own
    const auto copy_history = [&](int before, float* to) {
      for (int t = before - earlier; t < before; ++t, to += padded) {
        t < 0 ? void(std::copy_n(inputs + (t + earlier) * padded, padded, to)) : copy_input(t, to);
      }
    };
    for (int tap = 0; tap <= shape_.taps; ++tap) copy_head(weights_.by_channel[tap], weights + tap * padded);
    if (begin) {
      copy_history(begin, inputs);
    } else {
      const float* before = state_.history(span.state_from, head);
      before ? std::copy_n(before, history, inputs) : std::fill_n(inputs, history, 0.f);
      for (const auto& [slot, at] : {std::pair(span.state_to, span.state_end), {span.snapshot, span.snapshot_end}}) {
        if (float* to = state_.history(slot, head)) copy_history(at - span.start, to);
      }
    }
    for (int t = begin, row = span.first + begin; t < end; ++t, ++row, inputs += padded) {
      const float* ahead = x_[span.first + std::min(t + kRowsAhead, end - 1)] + channel;
      for (int c = 0; c < width; c += kCacheLine / 4) {
        for (int part = 0; part < (gates ? 3 : 1); ++part) __builtin_prefetch(ahead + part * gates + c);
      }
      copy_input(t, inputs + history);
      if (gates) {
        convolve(weights, inputs, padded,
                 [=, to = out_[row] + channel, by = x_[row] + 2 * gates + channel](int c, Floats sum)
                     PW_LAMBDA { store_only(to, c, width, sum * load_only(by, c, width)); });
        continue;
      }
      convolve(weights, inputs, padded, [to = convolved(head, row)](int c, Floats sum) PW_LAMBDA {
        store(to + c, activate(Activation::kSilu, sum));
      });
      if (shape_.rule == ScanRule::kDelta && !shape_.is_value(head)) normalize(head, row);
    }
    if (!gates && shape_.is_value(head)) open_gates(head - 2 * shape_.key_heads, span.first + begin, span.first + end);
  }

  // Takes a strip through a span. Each pass writes it where it is wanted next, so a slot is never copied in or out.
  template <class Rule>
  void recur(const Span& span, int strip, float* scratch) const {
    const int head = strip / shape_.strips, column = strip % shape_.strips * kStrip;
    const int query_head = head / (shape_.value_heads / shape_.key_heads);
    const auto step_at = [&](int row) {
      return ScanStep{convolved(query_head, row),
                      convolved(shape_.key_heads + query_head, row),
                      convolved(2 * shape_.key_heads + head, row) + column,
                      gates(head, row),
                      shape_.stride,
                      size_t(shape_.key_dim),
                      weights_.skip(head)};
    };
    const float* from = state_.strip(span.state_from, strip);
    const float* ahead = from ? from + shape_.strip_size() : scratch;  // this thread's likely next
    if (!from) std::fill_n(scratch, shape_.strip_size(), 0.f), from = scratch;
    Rule rule(step_at(span.first), from);
    for (int row = span.first, done = span.start; done < span.end;) {
      int count = std::min(Rule::kTokens, span.end - done);
      for (const int stop : {span.state_end, span.snapshot_end}) {
        if (stop > done) count = std::min(count, stop - done);
      }
      done += count;
      float* kept = done == span.state_end ? state_.strip(span.state_to, strip) : nullptr;
      float* snapshot = done == span.snapshot_end ? state_.strip(span.snapshot, strip) : nullptr;
      float* to = kept ? kept : snapshot ? snapshot : scratch;
      StripRow answers[Rule::kTokens];
      rule.pass(step_at(row), count, from, to, done == span.end ? ahead : nullptr, answers);
      for (int t = 0; t < count; ++t, ++row) {
        float* answer = out_[row] + head * shape_.value_dim;
        PW_UNROLL for (int v = 0; v < kStripVectors; ++v) {
          store_only(answer, column + v * kLanes, shape_.value_dim, answers[t][v]);
        }
      }
      if (kept && snapshot) std::memmove(snapshot, kept, 4 * shape_.strip_size());
      from = to;
    }
  }

 private:
  static constexpr int kRowsAhead = 4;  // of the input, whose rows are too far apart for the processor to foresee

  // The shared memory is [heads, tokens, stride], and then [value_heads, tokens] gates.
  float* convolved(int head, int row) const { return convolved_ + (head * tokens_ + row) * shape_.stride; }
  ScanGates* gates(int head, int row) const {
    return reinterpret_cast<ScanGates*>(convolved(shape_.heads, 0)) + head * tokens_ + row;
  }

  // Calls finish(channel, sums) for each vector of one token's head. The bias follows the taps' weights.
  template <class Finish>
  PW_INLINE void convolve(const float* weights, const float* inputs, size_t padded, const Finish& finish) const {
    const size_t end = shape_.taps * padded;
    for (size_t c = 0; c < padded; c += kStrip) {
      StripRow sums;
      PW_UNROLL for (int v = 0; v < kStripVectors; ++v) sums[v] = load(weights + end + c + v * kLanes);
      for (size_t at = c; at < end; at += padded) {
        PW_UNROLL for (int v = 0; v < kStripVectors; ++v) {
          sums[v] = multiply_add(load(weights + at + v * kLanes), load(inputs + at + v * kLanes), sums[v]);
        }
      }
      PW_UNROLL for (int v = 0; v < kStripVectors; ++v) finish(c + v * kLanes, sums[v]);
    }
  }

  // A query is multiplied by the output's scale too.
  void normalize(int head, int row) const {
    float* x = convolved(head, row);
    const int width = shape_.key_dim;
    const float squares =
        sum_along(width, [&](int k, Floats sum) PW_LAMBDA { return multiply_add(load(x + k), load(x + k), sum); });
    const float scale = 1 / std::sqrt((squares + 1e-6f) * (head < shape_.key_heads ? width : 1));
    for (int k = 0; k < width; k += kLanes) store(x + k, load(x + k) * scale);
  }

  // A value head's gates for the rows [begin, end), each in a lane. Mamba has only the second of the two inputs.
  void open_gates(int head, int begin, int end) const {
    const int first = shape_.channels + head, last = shape_.inputs() - shape_.value_heads + head;
    for (int row = begin; row < end; row += kLanes) {
      const int count = std::min(kLanes, end - row);
      Floats b{}, a{};
      for (int lane = 0; lane < count; ++lane) b[lane] = x_[row + lane][first], a[lane] = x_[row + lane][last];
      const Floats step = softplus(a + weights_.step_bias(head)), decay = exp(-weights_.rate(head) * step);
      const Floats strength = shape_.rule == ScanRule::kDelta ? sigmoid(b) : step;
      for (int lane = 0; lane < count; ++lane) *gates(head, row + lane) = {decay[lane], strength[lane]};
    }
  }

  const Rows &x_, &out_;
  const ScanWeights& weights_;
  const State& state_;
  const ScanShape& shape_;
  const size_t tokens_;
  float* const convolved_;
};

inline void scan(Pool& pool, const Rows& x, const ScanWeights& weights, const State& state, const Batch& batch,
                 const Rows& out) {
  const ScanShape& shape = weights.shape;
  require(shape.sizes() == state.shape.sizes(), "the state has another shape than the layer");
  require(batch.state_slots <= state.slots, "a slot is beyond the state");
  x.expect(batch.tokens.size(), shape.inputs()), out.expect(batch.tokens.size(), shape.outputs);
  weights.by_channel.expect(shape.taps + 1, shape.channels), weights.by_head.expect(3, shape.value_heads);

  int longest = 0;
  for (const Span& span : batch.spans) longest = std::max(longest, span.end - span.start);
  pool.reserve(Scan::scratch_bytes(shape, longest));
  const Scan work(x, weights, state, out, pool.common(Scan::common_bytes(shape, batch.tokens.size())));
  const auto for_each_span = [&](int64_t parts, const auto& body) {
    pool.for_each(batch.spans.size() * parts, [&](int64_t item, Worker& worker) {
      body(batch.spans[item / parts], item % parts, reinterpret_cast<float*>(worker.scratch()));
    });
  };
  // A long span is cut in pieces, until its heads make a few items for each thread.
  const auto pieces_of = [&](int tokens) {
    return std::clamp(tokens / std::max(shape.taps, 16), 1, ceil_div(4 * pool.size(), shape.heads));
  };
  for_each_span(int64_t{pieces_of(longest)} * shape.heads, [&](const Span& span, int64_t part, float* scratch) {
    const int tokens = span.end - span.start, pieces = pieces_of(tokens), piece = part / shape.heads;
    if (piece >= pieces) return;
    work.prepare(span, part % shape.heads, cut(tokens, pieces, piece), cut(tokens, pieces, piece + 1), scratch);
  });
  if (!shape.has_matrices()) return;
  for_each_span(shape.value_heads * shape.strips, [&](const Span& span, int strip, float* scratch) {
    shape.rule == ScanRule::kDelta ? work.recur<DeltaRule>(span, strip, scratch)
                                   : work.recur<MambaRule>(span, strip, scratch);
  });
}

}  // namespace PW_ISA
