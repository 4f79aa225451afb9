// The two recurrences, each as a pass over one strip of state: it takes in up to `kTokens` tokens, and answers them.
//
// A pass reads the strip at `from` and writes it at `to`. A span's last pass also fetches the strip at `ahead`, so
// that memory works while it computes.
#pragma once

#include <array>

#include "scan_state.h"

namespace PW_ISA {

using StripRow = std::array<Floats, kStripVectors>;

struct ScanGates {
  float decay, strength;
};

// A token's inputs for one strip. Those of the next token lie `stride` further on, and in the next gates.
struct ScanStep {
  const float *query, *key, *value;
  const ScanGates* gates;
  size_t stride, key_dim;
  float skip;
};

// The gated delta rule. A token's update needs keyᵀ × the whole state before it, so a pass takes only one token, and
// makes those sums for the next.
class DeltaRule {
 public:
  static constexpr int kTokens = 1;

  DeltaRule(const ScanStep& first, const float* state) {
    StripRow sums{};
    for (size_t k = 0; k < first.key_dim; ++k, state += kStrip) {
      PW_UNROLL for (int v = 0; v < kStripVectors; ++v) {
        sums[v] = multiply_add(splat(first.key[k]), load(state + v * kLanes), sums[v]);
      }
    }
    recalled_ = sums;
  }

  void pass(const ScanStep& step, int, const float* from, float* to, const float* ahead, StripRow* answers) {
    *answers = ahead ? advance<true>(step, from, to, ahead) : advance<false>(step, from, to, nullptr);
  }

 private:
  template <bool kLast>
  __attribute__((noinline)) StripRow advance(const ScanStep& step, const float* from, float* to, const float* ahead) {
    const Floats decay = splat(step.gates->decay);
    const float *query = step.query, *key = step.key, *next_key = key + step.stride;
    StripRow change, answer{}, next{};
    PW_UNROLL for (int v = 0; v < kStripVectors; ++v) {
      change[v] = (load(step.value + v * kLanes) - decay * recalled_[v]) * step.gates->strength;
    }
    for (size_t k = 0, rows = step.key_dim; k < rows; ++k) {
      const Floats written = splat(key[k]), asked = splat(query[k]), asked_next = splat(kLast ? 0 : next_key[k]);
      PW_UNROLL for (int v = 0; v < kStripVectors; ++v) {
        const size_t at = k * kStrip + v * kLanes;
        if (kLast && 4 * v * kLanes % kCacheLine == 0) __builtin_prefetch(ahead + at);
        const Floats cell = multiply_add(written, change[v], decay * load(from + at));
        store(to + at, cell);
        answer[v] = multiply_add(asked, cell, answer[v]);
        if (!kLast) next[v] = multiply_add(asked_next, cell, next[v]);
      }
    }
    recalled_ = next;
    return answer;
  }

  StripRow recalled_;
};

// Mamba-2. A cell of the state depends on no other, so it stays in a register through several tokens. Each of them
// does to it just what it would do alone, and their answers are sums that do not wait for each other.
class MambaRule {
 public:
  static constexpr int kTokens = kMachine.sums / (2 * kStripVectors + 2);  // changes, answers, a decay, and a spare

  MambaRule(const ScanStep&, const float*) {}

  template <int kCount = kTokens>
  void pass(const ScanStep& step, int count, const float* from, float* to, const float* ahead, StripRow* answers) {
    if constexpr (kCount > 1) {
      if (count < kCount) return pass<kCount - 1>(step, count, from, to, ahead, answers);
    }
    ahead ? advance<kCount, true>(step, from, to, ahead, answers) : advance<kCount, false>(step, from, to, to, answers);
  }

 private:
  template <int kCount, bool kLast>
  static __attribute__((noinline)) void advance(const ScanStep& step, const float* from, float* to, const float* ahead,
                                                StripRow* answers) {
    const float *query = step.query, *key = step.key;
    const size_t stride = step.stride;
    Floats decay[kCount], change[kCount][kStripVectors], answer[kCount][kStripVectors];
    PW_UNROLL for (int t = 0; t < kCount; ++t) {
      decay[t] = splat(step.gates[t].decay);
      PW_UNROLL for (int v = 0; v < kStripVectors; ++v) {
        const Floats value = load(step.value + t * stride + v * kLanes);
        change[t][v] = value * step.gates[t].strength, answer[t][v] = value * step.skip;
      }
    }
    for (size_t k = 0, rows = step.key_dim; k < rows; ++k) {
      Floats cells[kStripVectors];
      PW_UNROLL for (int v = 0; v < kStripVectors; ++v) {
        if (kLast && 4 * v * kLanes % kCacheLine == 0) __builtin_prefetch(ahead + k * kStrip + v * kLanes);
        cells[v] = load(from + k * kStrip + v * kLanes);
      }
      PW_UNROLL for (int t = 0; t < kCount; ++t) {
        const Floats written = splat(key[t * stride + k]), asked = splat(query[t * stride + k]);
        PW_UNROLL for (int v = 0; v < kStripVectors; ++v) {
          cells[v] =
              multiply_add(decay[t], cells[v], written * change[t][v]);  // one instruction waits for the last token
          answer[t][v] = multiply_add(asked, cells[v], answer[t][v]);
        }
      }
      PW_UNROLL for (int v = 0; v < kStripVectors; ++v) store(to + k * kStrip + v * kLanes, cells[v]);
    }
    PW_UNROLL for (int t = 0; t < kCount; ++t) {
      PW_UNROLL for (int v = 0; v < kStripVectors; ++v) answers[t][v] = answer[t][v];
    }
  }
};

}  // namespace PW_ISA
