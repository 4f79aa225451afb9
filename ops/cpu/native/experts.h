// The MoE layer: route, the grouped product over unzipped rows, and zip_add. See `Routes` in ops/backend.py.
#pragma once

#include <numeric>

#include "products.h"
#include "rowwise.h"

namespace PW_ISA {

struct Routing {
  int top;
  bool normalize;
  float floor, scale;
  std::optional<Rows> correction;
  bool sigmoid;
  int groups, top_groups;
};

struct Gating {
  Activation activation;
  std::optional<float> limit;

  // The clamps let a NaN through.
  PW_INLINE Floats operator()(Floats gate, Floats up) const {
    if (!limit) return activate(activation, gate) * up;
    const Floats most = splat(*limit), held = gate > most ? most : gate;
    return held * sigmoid(1.702f * held) * ((up > most ? most : larger(-most, up)) + 1.f);
  }
};

struct Experts {
  Matrix inward, outward;    // gate and up; down
  std::vector<Rows> biases;  // none, or those of gate, up and down, each [experts, outputs]
  Gating gating;
};

// Unzipped rows are grouped by expert, and in token order within each.
struct Routes {
  std::vector<int> starts;  // [experts + 1]
  Index tokens, experts;
  std::vector<float> weights;
  std::vector<Index> ranks;  // [top][rows]: the token of each row of that rank, and −1 for the others
  int token_count = 0;
};

struct Choice {
  int expert;
  float weight;
};

inline void softmax(const float* logits, int experts, float* shares) {
  Floats most = splat(-kInfinity);
  for (int e = 0; e < experts; e += kLanes) most = larger(load_before(logits, e, experts, -kInfinity), most);
  const float largest = lane_max(most);
  const float total = sum_along(experts, [&](int e, Floats sum) PW_LAMBDA {
    store(shares + e, exp(load_before(logits, e, experts, -kInfinity) - largest));
    return sum + load(shares + e);
  });
  for (int e = 0; e < experts; ++e) shares[e] /= total;
}

// Puts every group but the best ones out of reach. `merits` has room for one number for each.
inline void close_groups(float* scores, int size, const Routing& routing, float* merits) {
  for (int group = 0; group < routing.groups; ++group) {
    float best = -kInfinity, second = -kInfinity;
    for (int e = group * size; e < (group + 1) * size; ++e) {
      second = std::max(second, std::min(best, scores[e])), best = std::max(best, scores[e]);
    }
    merits[group] = size > 1 ? best + second : best;
  }
  for (int group = 0; group < routing.groups; ++group) {
    int ahead = 0;
    for (int other = 0; other < routing.groups; ++other) {
      ahead += other < group ? merits[other] >= merits[group] : merits[other] > merits[group];
    }
    if (ahead >= routing.top_groups) std::fill_n(scores + group * size, size, -kInfinity);
  }
}

// `scratch` holds three padded rows of experts.
inline void choose_experts(const float* logits, int experts, const Routing& routing, float* scratch, Choice* chosen) {
  float *shares = scratch, *scores = scratch + round_up(experts, kSumLanes);
  if (routing.sigmoid) {
    for (int e = 0; e < experts; e += kLanes) store(shares + e, sigmoid(load(logits + e)));
  } else {
    softmax(logits, experts, shares);
  }
  for (int e = 0; e < experts; ++e) scores[e] = shares[e] + (routing.correction ? (*routing.correction)[0][e] : 0);
  if (routing.groups > 1) close_groups(scores, experts / routing.groups, routing, scores + experts);
  float kept = 0;
  for (int rank = 0; rank < routing.top; ++rank) {
    const int best = std::max_element(scores, scores + experts) - scores;
    chosen[rank] = {best, shares[best]};
    kept += shares[best];
    scores[best] = -kInfinity;
  }
  const float divisor = routing.normalize ? std::max(kept, routing.floor) : 1;
  for (int rank = 0; rank < routing.top; ++rank) chosen[rank].weight = chosen[rank].weight / divisor * routing.scale;
}

inline void route(Pool& pool, const Rows& logits, const Routing& routing, Routes& routes) {
  const int tokens = logits.live(), experts = logits.width, top = routing.top;
  logits.expect(tokens, experts);
  require(0 < routing.top_groups && routing.top_groups <= routing.groups && experts % routing.groups == 0,
          "the groups must divide the experts, and top_groups must be between 1 and their number");
  require(0 < top && top <= experts / routing.groups * routing.top_groups,
          "top must be between 1 and the number of experts in the chosen groups");
  if (routing.correction) routing.correction->expect(1, experts);
  const int rows = logits.count.times(top).live();
  std::vector<Choice> chosen(rows);
  pool.reserve(12 * round_up(experts, kSumLanes));
  pool.for_ranges(tokens, 8, [&](int begin, int end, Worker& worker) {
    for (int token = begin; token < end; ++token) {
      choose_experts(logits[token], experts, routing, reinterpret_cast<float*>(worker.scratch()), &chosen[token * top]);
    }
  });

  routes.token_count = tokens;
  routes.starts.assign(experts + 1, 0);
  for (const Choice& choice : chosen) ++routes.starts[choice.expert + 1];
  std::partial_sum(routes.starts.begin(), routes.starts.end(), routes.starts.begin());
  routes.tokens.resize(rows), routes.experts.resize(rows), routes.weights.resize(rows), routes.ranks.resize(top);
  for (Index& rank : routes.ranks) rank.assign(rows, -1);
  std::vector<int> next = routes.starts;
  for (int i = 0; i < rows; ++i) {
    const int row = next[chosen[i].expert]++;
    routes.tokens[row] = routes.ranks[i % top][row] = i / top;
    routes.experts[row] = chosen[i].expert, routes.weights[row] = chosen[i].weight;
  }
}

// An expert that no token chose has no rows, so its weights are never read. Ranks that share a model gather
// `inner` between the two products, so they leave out `out` for the first, and `x` for the second.
inline void experts(Pool& pool, const std::optional<Rows>& x, const Routes& routes, const Experts& weights,
                    const Rows& inner, const std::optional<Rows>& out) {
  const Matrix &inward = weights.inward, &outward = weights.outward;
  require(inward.gated && !outward.gated, "experts need a gated matrix and a plain one");
  require(inward.copies == outward.copies && inward.copies + 1 == int(routes.starts.size()), "wrong number of experts");
  const int rows = routes.tokens.size();
  if (x) x->expect(routes.token_count, inward.inputs), inner.expect(rows, inward.outputs);
  if (out) inner.expect(rows, outward.inputs), out->expect(rows, outward.outputs);
  const Rows* biases = weights.biases.empty() ? nullptr : weights.biases.data();
  require(!biases || weights.biases.size() == 3, "experts have three biases or none");
  for (int i = 0; biases && i < 3; ++i) biases[i].expect(inward.copies, (i < 2 ? inward : outward).outputs);

  const auto run = [&](auto gating, auto biased) {
    const auto combine = [=](int row, int column, Floats gate, Floats up)
                             PW_LAMBDA { return gating(biased(0, row, column, gate), biased(1, row, column, up)); };
    const auto unzipped = [&](int row) { return (*x)[routes.tokens[row]]; };
    if (x) multiply(pool, inward, routes.starts.data(), unzipped, combining(inner, combine));
    if (!out) return;
    multiply(
        pool, outward, routes.starts.data(), [&](int row) { return inner[row]; },
        [&](int row, int panel, const Floats* sums) {
          PW_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
            const int column = panel * kPanel + v * kLanes;
            store((*out)[row] + column, biased(2, row, column, sums[v]) * routes.weights[row]);
          }
        });
  };
  // Experts are narrow, so branches for every vector of sums would cost time. The usual kind is compiled without any.
  if (!biases && !weights.gating.limit && weights.gating.activation == Activation::kSilu) {
    return run([](Floats gate, Floats up) PW_LAMBDA { return activate(Activation::kSilu, gate) * up; },
               [](int, int, int, Floats sum) PW_LAMBDA { return sum; });
  }
  run(weights.gating, [&](int part, int row, int column, Floats sum)
                          PW_LAMBDA { return biases ? sum + load(biases[part][routes.experts[row]] + column) : sum; });
}

// The rows that a product by expert reads: the tokens' own for the inward one, and unzipped ones for the outward.
struct RoutedRows {
  const Rows& x;
  const Routes& routes;
  bool outward;

  void expect(int width) const { x.expect(outward ? routes.tokens.size() : routes.token_count, width); }
  const float* operator[](int row) const { return x[outward ? row : routes.tokens[row]]; }
  float weight(int row) const { return outward ? routes.weights[row] : 1.f; }
};

inline void by_expert(Pool& pool, const RoutedRows& rows, const Matrix& matrix, const std::optional<Rows>& bias,
                      const Rows& out) {
  const Routes& routes = rows.routes;
  require(!matrix.gated && matrix.copies + 1 == int(routes.starts.size()), "each expert needs one plain matrix");
  rows.expect(matrix.inputs), out.expect(routes.tokens.size(), matrix.outputs);
  if (bias) bias->expect(matrix.copies, matrix.outputs);
  multiply(
      pool, matrix, routes.starts.data(), [&](int row) { return rows[row]; },
      [&](int row, int panel, const Floats* sums) {
        PW_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
          const int column = panel * kPanel + v * kLanes;
          const Floats y = bias ? sums[v] + load((*bias)[routes.experts[row]] + column) : sums[v];
          store(out[row] + column, y * rows.weight(row));
        }
      });
}

inline void clamped_gate(Pool& pool, const Rows& gate, float limit, const Rows& x) {
  map_elements(pool, x, Gating{Activation::kSilu, limit}, gate, x);
}

// This goes by the rows of the accumulator, so that a token takes all of its experts in one job. Indices are unique.
// Every piece but the last is as long as the first.
inline void zip_add(Pool& pool, const std::vector<Rows>& pieces, const Rows& rows, const Index& index) {
  require(!pieces.empty() && int(index.size()) == rows.live(),
          "zip_add needs an accumulator, and an index for each row");
  const int each = pieces[0].count.capacity(), width = rows.width;
  require(each > 0, "the accumulator has no rows");
  for (const Rows& piece : pieces) piece.expect(piece.live(), width);
  std::vector<Index> sources;  // for each row of each piece, the one to add to it
  for (const Rows& piece : pieces) sources.emplace_back(piece.live(), -1);
  for (size_t i = 0; i < index.size(); ++i) {
    if (index[i] < 0) continue;
    const size_t piece = index[i] / each;
    require(piece < pieces.size() && index[i] % each < pieces[piece].live(), "an index is out of range");
    sources[piece][index[i] % each] = i;
  }
  for (size_t i = 0; i < pieces.size(); ++i) {
    auto add = [rows, sums = pieces[i], source = std::move(sources[i])](int row) {
      if (source[row] < 0) return;
      float *to = sums[row], *from = rows[source[row]];
      const uint16_t* halves = reinterpret_cast<const uint16_t*>(from);
      const bool bf16 = rows.bf16;
      for (int k = 0, width = rows.width; k < width; k += kLanes) {
        store(to + k, load(to + k) + (bf16 ? from_bf16(load<Halves>(halves + k)) : load(from + k)));
      }
    };
    for_rows(pool, pieces[i], {rows.extent().in_any_order()}, std::move(add));
  }
}

}  // namespace PW_ISA
