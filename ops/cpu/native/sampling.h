// Picks a token from each row of logits, as `Sampler` in ops/sampling.py defines. One thread does a whole row.
#pragma once

#include "batch.h"
#include "elementary.h"
#include "pool.h"

namespace PW_ISA {

struct Picked {
  int32_t token;
  float logprob, given_logprob, entropy;
  int32_t top_tokens[kTopLogprobs];
  float top_logprobs[kTopLogprobs];
};

// Gumbel noise lies between −2.82 and 16.64, so a token this far below the best can never overtake it.
constexpr float kHopeless = -19.5f;

PW_INLINE Words scramble(Words x) {
  x = (x ^ (x >> 16)) * 0x85EBCA6Bu;
  x = (x ^ (x >> 13)) * 0xC2B2AE35u;
  return x ^ (x >> 16);
}

PW_INLINE Floats gumbel(const Pick& pick, Words tokens) {
  const Words bits = scramble(scramble(tokens ^ pick.key_low) + pick.key_high);
  return -log(-log((to_floats((Ints)(bits >> 9)) + 0.5f) * 0x1p-23f));
}

class RowSampler {
 public:
  static size_t scratch_bytes(int columns) { return (sizeof(float) + sizeof(Candidate)) * round_up(columns, 32); }

  RowSampler(const Batch& batch, const Pick& pick, const float* raw, int columns, uint8_t* scratch)
      : pick_(pick),
        heap_(batch.heap.data()),
        raw_(raw),
        columns_(columns),
        vocabulary_(std::min(columns, batch.vocabulary)),
        padded_(round_up(columns, 32)),
        logits_(reinterpret_cast<float*>(scratch)),
        candidates_(reinterpret_cast<Candidate*>(logits_ + padded_)) {}

  Picked run() {
    Picked out{kNoToken, 0, 0, 0, {}, {}};
    std::fill_n(out.top_tokens, kTopLogprobs, kNoToken);
    std::copy_n(raw_, columns_, logits_);
    std::fill(logits_ + columns_, logits_ + padded_, -kInfinity);
    if (!find_largest()) return out;
    const bool wants_model = pick_.logprobs || pick_.top_logprobs || pick_.entropy == Entropy::kModel;
    const Mass model = wants_model ? measure(1) : Mass{1, 0};
    const auto logprob = [&, largest = largest_, log_total = log(float(model.total))](int token) {
      return raw_[token] - largest - log_total;
    };
    if (0 <= pick_.given && pick_.given < columns_) out.given_logprob = logprob(pick_.given);

    std::fill(logits_ + vocabulary_, logits_ + columns_, -kInfinity);
    const int top = pick_.top_logprobs ? gather_best(pick_.top_logprobs) : 0;
    std::sort(candidates_, candidates_ + top);
    for (int i = 0; i < top; ++i) out.top_logprobs[i] = logprob(out.top_tokens[i] = candidates_[i].token);

    penalize(), forbid();
    const bool changed = vocabulary_ < columns_ || pick_.history_length || pick_.held_length || pick_.mask >= 0;
    if (changed && !find_largest()) return out;
    const bool greedy = !(pick_.temperature > 0);
    const bool wants_mass = pick_.entropy == Entropy::kSampling || (!greedy && pick_.top_p < 1 && pick_.top_k <= 0);
    const Mass mass = wants_mass ? measure(greedy ? 1 : pick_.temperature) : Mass{1, 0};
    out.entropy = (pick_.entropy == Entropy::kModel ? model : mass).entropy();
    out.token = greedy ? first_largest() : draw(filter(mass.total));
    if (out.token != kNoToken) out.logprob = logprob(out.token);
    return out;
  }

 private:
  struct Candidate {
    float logit;
    int32_t token;

    // Likeliest first. The order is total, so any selection algorithm keeps the same tokens.
    bool operator<(const Candidate& other) const {
      return logit > other.logit || (logit == other.logit && token < other.token);
    }
  };

  struct Mass {
    double total, moment;  // Σ exp(z) and Σ z exp(z)

    float entropy() const { return log(float(total)) - moment / total; }
  };

  // False if the logits hold NaN or +∞, or nothing but −∞.
  bool find_largest() {
    Floats most = splat(-kInfinity);
    Ints broken{};
    for (int at = 0; at < padded_; at += kLanes) {
      const Floats x = load(logits_ + at);
      most = larger(x, most);
      broken |= x != x;
    }
    largest_ = lane_max(most);
    return !lane_bits(broken) && -kInfinity < largest_ && largest_ < kInfinity;
  }

  int first_largest() const {
    for (int at = 0; at < padded_; at += kLanes) {
      if (const uint32_t bits = lane_bits(load(logits_ + at) == largest_)) return at + __builtin_ctz(bits);
    }
    return kNoToken;
  }

  // Short runs are added in float32 and the runs in float64, so that a long tail of small terms is not lost.
  Mass measure(float temperature) const {
    constexpr int kRun = 1024;
    const float inverse = 1 / temperature;
    Mass mass{0, 0};
    for (int first = 0; first < padded_; first += kRun) {
      Floats total{}, moment{};
      for (int at = first; at < std::min(padded_, first + kRun); at += kLanes) {
        const Floats z = larger((load(logits_ + at) - largest_) * inverse, splat(-100));  // no 0 × −∞
        const Floats weight = exp(z);
        total += weight;
        moment = multiply_add(weight, z, moment);
      }
      mass.total += lane_sum(total), mass.moment += lane_sum(moment);
    }
    return mass;
  }

  bool known(int token) const { return 0 <= token && token < vocabulary_; }

  void penalize() {
    const int32_t* history = heap_ + pick_.history;
    const auto for_history = [&](const auto& body) {
      for (int i = 0; i < pick_.history_length; ++i) {
        if (known(history[i])) body(logits_[history[i]], candidates_[history[i]].token, i >= pick_.prompt_length);
      }
    };
    // The candidates' memory is idle here, and holds a tally for each token: 1 + the times that it was generated.
    for_history([](float&, int32_t& tally, bool) { tally = 1; });
    for_history([](float&, int32_t& tally, bool generated) { tally += generated; });
    for_history([&](float& logit, int32_t& tally, bool) {
      if (tally > 0) logit = logit < 0 ? logit * pick_.repetition_penalty : logit / pick_.repetition_penalty;
      if (tally > 1) logit -= pick_.presence_penalty + (tally - 1) * pick_.frequency_penalty;
      tally = 0;
    });
  }

  void forbid() {
    for (int i = 0; i < pick_.held_length; ++i) {
      if (known(heap_[pick_.held + i])) logits_[heap_[pick_.held + i]] = -kInfinity;
    }
    if (pick_.mask < 0) return;
    const Words lane_masks = (Words{} + 1) << (Words)counting_from(0);
    for (int at = 0; at < vocabulary_; at += kLanes) {
      const uint32_t bits = uint32_t(heap_[pick_.mask + at / 32]) >> at % 32;
      store(logits_ + at, (lane_masks & bits) != 0 ? load(logits_ + at) : splat(-kInfinity));
    }
  }

  PW_INLINE int append(int count, int at, Ints wanted) {
    for (uint32_t bits = lane_bits(wanted); bits; bits &= bits - 1) {
      const int token = at + __builtin_ctz(bits);
      candidates_[count++] = {logits_[token], token};
    }
    return count;
  }

  // Leaves the k likeliest tokens in `candidates_`, unordered. A rising bar turns most tokens away a vector at a time.
  int gather_best(int k) {
    int count = 0;
    float bar = -kInfinity;
    const auto trim = [&] {
      std::nth_element(candidates_, candidates_ + k - 1, candidates_ + count);
      bar = candidates_[k - 1].logit, count = k;
    };
    for (int at = 0; at < padded_; at += kLanes) {
      count = append(count, at, load(logits_ + at) > bar);
      if (count / 2 > k) trim();
    }
    if (count > k) trim();
    return count;
  }

  // Calls body(z, tokens) on candidates a vector at a time, with z = −∞ in spare lanes.
  template <class Body>
  PW_INLINE void for_candidates(int begin, int end, const Body& body) const {
    for (int first = begin; first < end; first += kLanes) {
      float logits[kLanes];
      int32_t tokens[kLanes];
      for (int lane = 0; lane < kLanes; ++lane) {
        const Candidate candidate = first + lane < end ? candidates_[first + lane] : Candidate{-kInfinity, 0};
        logits[lane] = candidate.logit, tokens[lane] = candidate.token;
      }
      body((load(logits) - largest_) / pick_.temperature, load<Ints>(tokens));
    }
  }

  // In fixed point, so that the order in which a library's selection left the candidates cannot matter.
  int64_t weigh(int begin, int end) const {
    int64_t total = 0;
    for_candidates(begin, end, [&](Floats z, Ints) {
      const Floats weights = exp(z) * float(kWeightUnit);
      for (int lane = 0; lane < kLanes; ++lane) total += weights[lane] > 0 ? int64_t(weights[lane]) : 0;
    });
    return total;
  }

  // Top-k, then top-p. Returns how many candidates are left.
  int filter(double total) {
    const bool nucleus = pick_.top_p < 1;
    int count = 0;
    if (pick_.top_k > 0) {
      count = gather_best(pick_.top_k);
      total = weigh(0, count) / kWeightUnit;
    } else {
      // All the tokens under this floor together weigh less than top-p leaves out.
      const float floor = nucleus ? log(float((1 - pick_.top_p) * total / vocabulary_ / 2)) : kHopeless;
      const float bar = std::clamp(floor, kHopeless, -1.f) * pick_.temperature;
      for (int at = 0; at < padded_; at += kLanes) count = append(count, at, load(logits_ + at) - largest_ >= bar);
    }
    if (!nucleus) return count;
    // Halve the range that holds the nucleus's last token, never sorting it.
    const double wanted = pick_.top_p * total * kWeightUnit;
    int64_t kept = 0;
    int begin = 0;
    while (count - begin > 1) {
      const int middle = (begin + count) / 2;
      std::nth_element(candidates_ + begin, candidates_ + middle, candidates_ + count);
      const int64_t with_half = kept + weigh(begin, middle);
      if (with_half >= wanted) {
        count = middle;
      } else {
        kept = with_half, begin = middle;
      }
    }
    return count;
  }

  // Min-p, then the largest z + noise.
  int draw(int count) const {
    Candidate best{-kInfinity, kNoToken};
    for_candidates(0, count, [&](Floats z, Ints tokens) {
      const Floats scores = exp(z) >= pick_.min_p ? z + gumbel(pick_, (Words)tokens) : splat(-kInfinity);
      for (uint32_t bits = lane_bits(scores >= best.logit); bits; bits &= bits - 1) {
        best = std::min(best, Candidate{scores[__builtin_ctz(bits)], tokens[__builtin_ctz(bits)]});
      }
    });
    return best.token;
  }

  static constexpr double kWeightUnit = 0x1p38;  // times the largest vocabulary, it still fits 63 bits

  const Pick& pick_;
  const int32_t* const heap_;
  const float* const raw_;
  const int columns_, vocabulary_, padded_;
  float* const logits_;  // a copy to penalize and mask, padded with −∞
  Candidate* const candidates_;
  float largest_ = 0;
};

inline void sample(Pool& pool, const Rows& logits, const Batch& batch, Picked* out, size_t count) {
  require(count == batch.picks.size(), "there must be a result for each pick");
  logits.expect(count, logits.width);
  pool.reserve(RowSampler::scratch_bytes(logits.width));
  pool.for_each(count, [&](int64_t row, Worker& worker) {
    out[row] = RowSampler(batch, batch.picks[row], logits[row], logits.width, worker.scratch()).run();
  });
}

}  // namespace PW_ISA
