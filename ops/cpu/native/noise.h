// The keyed Gumbel noise of ops/sampling.py.
#pragma once

#include "batch.h"
#include "elementary.h"

namespace PW_ISA {

// Gumbel noise lies between −2.82 and 16.64, so a token this far below the best can never overtake it.
constexpr float kHopeless = -19.5f;
constexpr float kLeastNoise = -3;

PW_INLINE Words scramble(Words x) {
  x = (x ^ (x >> 16)) * 0x85EBCA6Bu;
  x = (x ^ (x >> 13)) * 0xC2B2AE35u;
  return x ^ (x >> 16);
}

PW_INLINE Floats uniform(const Pick& pick, Words tokens) {
  const Words bits = scramble(scramble(tokens ^ pick.key_low) + pick.key_high);
  return (to_floats((Ints)(bits >> 9)) + 0.5f) * 0x1p-23f;
}

PW_INLINE Floats gumbel(const Pick& pick, Words tokens) { return -log(-log(uniform(pick, tokens))); }

// Above the noise, with room for rounding. The noise is below −log(1 − u), and a float's bits are below its logarithm.
PW_INLINE Floats gumbel_ceiling(const Pick& pick, Words tokens) {
  return to_floats(0x3F800000 - (Ints)(1.f - uniform(pick, tokens))) * (0.6932f * 0x1p-23f) + 0.01f;
}

}  // namespace PW_ISA
