// exp, log and the activations, on vectors. The C library's differ between versions and between vector widths.
#pragma once

#include "simd.h"

namespace PW_ISA {

// Adding this leaves a float's nearest integer in the low bits of the sum.
constexpr float kRounder = 0x1.8p23f;
constexpr float kLn2High = 0x1.63p-1f;  // short enough to multiply by any exponent exactly
constexpr float kLn2Low = 0.6931471805599453 - kLn2High;

// Relative error under 3e-7. Exactly 1 at 0, and exactly 0 below −87, −∞ included.
// Several vectors go through the series abreast, since each of its terms waits for the one before.
template <int N>
PW_INLINE void exp_each(Floats (&x)[N]) {
  Floats shifted[N], rest[N], series[N];
  PW_UNROLL for (int i = 0; i < N; ++i) {
    const Floats bounded = x[i] > 88.f ? splat(88) : x[i];
    shifted[i] = multiply_add(bounded, splat(1.4426950408889634f), splat(kRounder));
    const Floats exponent = shifted[i] - kRounder;
    rest[i] = multiply_add(exponent, splat(-kLn2Low), multiply_add(exponent, splat(-kLn2High), bounded));
    series[i] = splat(1.f / 720);
  }
  constexpr float kTaylor[] = {1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1, 1};
  PW_UNROLL for (float term : kTaylor) {
    PW_UNROLL for (int i = 0; i < N; ++i) {
      series[i] = multiply_add(series[i], rest[i], splat(term));
      if (N > 1) pin(series[i]);
    }
  }
  PW_UNROLL for (int i = 0; i < N; ++i) {
    x[i] = x[i] < -87.f ? Floats{} : series[i] * (Floats)(((Words)shifted[i] << 23) + 0x3F800000u);
  }
}

PW_INLINE Floats exp(Floats x) {
  Floats one[] = {x};
  exp_each(one);
  return one[0];
}

// For positive, normal x. The error is relative even next to 1, where the largest Gumbel noise comes from.
PW_INLINE Floats log(Floats x) {
  const Ints exponent = ((Ints)x - 0x3F3504F3) >> 23;  // leaves a mantissa between √½ and √2
  const Floats mantissa = (Floats)((Words)x - ((Words)exponent << 23));
  const Floats s = (mantissa - 1.f) / (mantissa + 1.f);  // log(mantissa) = 2 artanh(s)
  constexpr float kTaylor[] = {2.f / 7, 2.f / 5, 2.f / 3, 2};
  Floats series = splat(2.f / 9);
  PW_UNROLL for (float term : kTaylor) series = multiply_add(series, s * s, splat(term));
  const Floats scale = to_floats(exponent);
  return multiply_add(scale, splat(kLn2High), multiply_add(scale, splat(kLn2Low), series * s));
}

PW_INLINE float exp(float x) { return exp(splat(x))[0]; }
PW_INLINE float log(float x) { return log(splat(x))[0]; }

PW_INLINE Floats sigmoid(Floats x) { return 1.f / (1.f + exp(-x)); }

// Near zero, 1 − exp(−2x) would cancel, and a series takes over.
PW_INLINE Floats tanh(Floats x) {
  const Floats falling = exp(-2.f * magnitude(x)), far = (1.f - falling) / (1.f + falling);
  constexpr float kTaylor[] = {-17.f / 315, 2.f / 15, -1.f / 3, 1};
  Floats series = splat(62.f / 2835);
  PW_UNROLL for (float term : kTaylor) series = multiply_add(series, x * x, splat(term));
  return magnitude(x) < 0.25f ? series * x : x < 0 ? -far : far;
}

PW_INLINE Floats soft_cap(Floats x, float limit) { return limit * tanh(x * (1 / limit)); }

// log(1 + exp(x)). The quotient makes up for what adding 1 has rounded away.
PW_INLINE Floats softplus(Floats x) {
  const Floats small = exp(-magnitude(x)), sum = 1.f + small;
  return larger(x, Floats{}) + (sum == 1.f ? small : log(sum) * (small / (sum - 1.f)));
}

// x × Φ(x), with Φ's tail from Abramowitz and Stegun's 7.1.26, which is within 1e-7 of it.
PW_INLINE Floats gelu(Floats x) {
  const Floats size = magnitude(x), t = 1.f / multiply_add(size, splat(0.2316419f), splat(1));
  constexpr float kTerms[] = {-0.7265760135f, 0.7107068705f, -0.142248368f, 0.127414796f};
  Floats series = splat(0.5307027145f);
  PW_UNROLL for (float term : kTerms) series = multiply_add(series, t, splat(term));
  return larger(x, Floats{}) - size * t * series * exp(-0.5f * x * x);
}

// kGelu is for `gate` alone, so that the products' inner loops need not carry it.
enum class Activation { kSilu, kGeluTanh, kSigmoid, kRelu, kGelu };

// The first two are x × sigmoid(something), since (1 + tanh(y)) / 2 = sigmoid(2y).
PW_INLINE Floats activate(Activation activation, Floats x) {
  if (activation == Activation::kSigmoid) return sigmoid(x);
  if (activation == Activation::kRelu) return x < 0 ? Floats{} : x;
  constexpr float kGeluSlope = 1.5957691216057308f;  // 2 √(2 / π)
  const Floats inner = activation == Activation::kSilu ? x : kGeluSlope * (x + 0.044715f * x * x * x);
  return x / (1.f + exp(-inner));
}

}  // namespace PW_ISA
