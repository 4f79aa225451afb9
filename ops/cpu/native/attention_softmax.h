// Turns a query's row of scores into weights, in place.
//
// Scores are logarithms to base 2: the queries were multiplied by log₂ e along with their scale.
#pragma once

#include <iterator>

#include "attention_plan.h"

namespace PW_ISA {

constexpr float kLog2E = 1.4426950408889634f;

// The softmax takes this many vectors abreast, since each term of its series waits for the one before.
constexpr int kAbreast = 4, kSoftmaxStep = kAbreast * kLanes;

// A query has weights of zero for this many positions on either side of those that it sees. That covers what the other
// queries of its band see, rounded out to whole words of up to four values.
constexpr int kMargin = (kBandQueries - 1) + 3;

// How far the softmax may go on from the start of the vector in which a query's positions end.
constexpr int kOverrun = round_up(kMargin, kLanes) + kSoftmaxStep;

// A row for each query, by position. The weights take the scores' place.
template <class F>
struct Scores {
  static size_t stride_for(int length) { return (ceil_div<size_t>(length + kOverrun, 16) | 1) * 16; }

  float* row(int r) const { return data + r * stride; }
  auto* weights(int r) const { return reinterpret_cast<typename F::Staged*>(row(r)); }

  float* data;
  size_t stride;  // an odd number of lines, so that the rows fall in different sets of the cache
};

// The polynomials that are 1 at 0 and nearest to 2^x from there to 1, highest term first. Their relative errors are
// 1e-7 and 1e-4. The second is raised by half of bfloat16's last place, so that cutting off the lower bits rounds it.
constexpr float kPreciseSeries[] = {0.00186713f, 0.009017031f, 0.055799913f, 0.24016444f, 0.6931513f, 1};
constexpr float kShortSeries[] = {0.07706704f, 0.227645f, 0.69511676f, 1 + 0x1p-8f};

// 2^x / 2 for x ≤ 0: exactly ½ at 0, and 0 below −125. Halving keeps the series under 2, as `times_power_of_two` asks.
template <bool kAsBfloat16, int N>
PW_INLINE void halved_powers(Floats (&x)[N]) {
  constexpr const float* kSeries = kAsBfloat16 ? kShortSeries : kPreciseSeries;
  constexpr int kTerms = kAsBfloat16 ? std::size(kShortSeries) : std::size(kPreciseSeries);
  Floats rest[N], series[N];
  PW_UNROLL for (int i = 0; i < N; ++i) rest[i] = fraction(x[i]), series[i] = splat(kSeries[0] / 2);
  PW_UNROLL for (int term = 1; term < kTerms; ++term) {
    PW_UNROLL for (int i = 0; i < N; ++i) {
      Floats sum = multiply_add(series[i], rest[i], splat(kSeries[term] / 2));
      pin(sum);
      series[i] = sum;
    }
  }
  PW_UNROLL for (int i = 0; i < N; ++i) {
    x[i] = times_power_of_two(series[i], x[i]);
    if (kAsBfloat16) x[i] = (Floats)((Words)x[i] & 0xFFFF0000u);
  }
}

template <class F>
class Softmax {
 public:
  // Caps, biases and masks the query's scores, and finds the largest.
  PW_INLINE Softmax(const Attention& attention, const Query& query, float* scores)
      : scores_(scores),
        begin_(std::max(query.begin - kMargin, 0) / kSumLanes * kSumLanes),
        end_(begin_ + round_up(query.end + kMargin - begin_, kSoftmaxStep)),
        sink_(attention.sinks ? kLog2E * (*attention.sinks)[0][query.head] : -kInfinity) {
    if (attention.cap || attention.bias) adjust(attention, query, scores);
    for (int at = begin_; at < query.begin; at += kLanes)
      store(scores + at, counting_from(at) < query.begin ? splat(-kInfinity) : load(scores + at));
    const int edge = query.end / kLanes * kLanes;
    store(scores + edge, counting_from(edge) < query.end ? load(scores + edge) : splat(-kInfinity));
    PW_UNROLL for (int at = kLanes; at < kOverrun; at += kLanes) store(scores + edge + at, splat(-kInfinity));

    Floats most[kAbreast];
    PW_UNROLL for (Floats& own : most) own = splat(sink_);
    for (const float *at = scores + begin_, *end = scores + end_; at < end; at += kSoftmaxStep) {
      PW_UNROLL for (int i = 0; i < kAbreast; ++i) most[i] = larger(load(at + i * kLanes), most[i]);
    }
    PW_UNROLL for (int half = kAbreast / 2; half > 0; half /= 2) {
      PW_UNROLL for (int i = 0; i < half; ++i) most[i] = larger(most[i], most[i + half]);
    }
    largest_ = lane_max(most[0]);
  }

  // weights = 2^(scores − the largest) / 2. Returns their sum, with the sink's. It prefetches the row `next`.
  PW_INLINE float weigh(const float* next) const {
    float* const scores = scores_;
    const float largest = largest_;
    LaneSums sums;
    for (size_t at = begin_, end = end_; at < end; at += kSoftmaxStep) {
      prefetch_bytes<4 * kSoftmaxStep>(reinterpret_cast<const uint8_t*>(next + at));
      Floats x[kAbreast];
      PW_UNROLL for (int i = 0; i < kAbreast; ++i) x[i] = load(scores + at + i * kLanes) - largest;
      halved_powers<std::is_same_v<F, Bfloat16>>(x);
      PW_UNROLL for (int i = 0; i < kAbreast; ++i) sums.of(i * kLanes) += x[i];
      put_weights(reinterpret_cast<typename F::Staged*>(scores) + at, x);
    }
    if (sink_ == -kInfinity) return sums.total();
    Floats sink[] = {splat(sink_ - largest)};
    halved_powers<false>(sink);
    return sums.total() + sink[0][0];
  }

 private:
  static_assert(kSoftmaxStep % kSumLanes == 0);

  static PW_INLINE void put_weights(float* to, const Floats (&x)[kAbreast]) {
    PW_UNROLL for (int i = 0; i < kAbreast; ++i) store(to + i * kLanes, x[i]);
  }

  static PW_INLINE void put_weights(uint16_t* to, const Floats (&x)[kAbreast]) {
    PW_UNROLL for (int i = 0; i < kAbreast; i += 2) {
      store(to + i * kLanes, upper_halves_of(x[i], x[i + 1], std::make_integer_sequence<int, 2 * kLanes>{}));
    }
  }

  template <int... Lane>
  static PW_INLINE Words upper_halves_of(Floats first, Floats second, std::integer_sequence<int, Lane...>) {
    typedef uint16_t Pairs __attribute__((vector_size(4 * kLanes)));
#if defined(__clang__)
    return (Words)__builtin_shufflevector((Pairs)first, (Pairs)second, (2 * Lane + 1)...);
#else
    return (Words)__builtin_shuffle((Pairs)first, (Pairs)second, Pairs{(2 * Lane + 1)...});
#endif
  }

  __attribute__((noinline)) static void adjust(const Attention& attention, const Query& query, float* scores) {
    if (const std::optional<float> cap = attention.cap) {
      for (int at = query.begin / kLanes * kLanes; at < query.end; at += kLanes)
        store(scores + at, soft_cap(load(scores + at), kLog2E * *cap));
    }
    if (attention.bias) {
      const int reach = attention.bias->width / 2;
      const float* __restrict bias = (*attention.bias)[query.head];
      // Keys out of reach share the first or the last bias. So there are three plain loops, which become vector code.
      const int first = query.position - reach, end = query.end;
      const int near = std::clamp(first, query.begin, end), far = std::clamp(first + 2 * reach + 1, near, end);
      for (int at = query.begin; at < near; ++at) scores[at] += kLog2E * bias[0];
      for (int at = near; at < far; ++at) scores[at] += kLog2E * bias[at - first];
      for (int at = far; at < end; ++at) scores[at] += kLog2E * bias[2 * reach];
    }
  }

  float* scores_;
  int begin_, end_;  // the positions that get a weight
  float sink_, largest_;
};

}  // namespace PW_ISA
