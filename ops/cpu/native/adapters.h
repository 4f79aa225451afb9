// LoRA, where each row may have another adapter. Rows are grouped by adapter, as they are by expert.
#pragma once

#include "experts.h"

namespace PW_ISA {

struct LowRank {
  Matrix down, up;  // a copy for each adapter, or for each expert of each adapter
  std::vector<int> adapters;
};

// The adapter of each token, or of each pick.
inline std::vector<int> adapters_of_rows(const Batch& batch, bool picked) {
  std::vector<int> of_tokens, of_picks;
  for (const Span& span : batch.spans) of_tokens.insert(of_tokens.end(), span.end - span.start, span.adapter);
  if (!picked) return of_tokens;
  for (const Pick& pick : batch.picks) of_picks.push_back(of_tokens[pick.row]);
  return of_picks;
}

// The rows that have an adapter, in the order of its matrices' copies.
struct AdaptedRows {
  struct Row {
    const float* x;
    float* out;
    float scale;
  };
  std::vector<Row> rows;
  std::vector<int> starts{0};

  void end_copy() { starts.push_back(rows.size()); }
};

inline void add_low_rank(Pool& pool, const LowRank& weights, const AdaptedRows& adapted, const Rows& inner) {
  const Matrix &down = weights.down, &up = weights.up;
  const std::vector<int>& starts = adapted.starts;
  require(!down.gated && !up.gated && down.copies == up.copies && down.copies + 1 == int(starts.size()) &&
              down.outputs == up.inputs,
          "an adapter's matrices do not match");
  require(int(adapted.rows.size()) <= inner.live(), "an adapter is listed twice");
  multiply(
      pool, down, starts.data(), [&](int i) { return adapted.rows[i].x; },
      [&](int i, int panel, const Floats* sums) {
        PW_UNROLL for (int v = 0; v < kPanelVectors; ++v) store(inner[i] + panel * kPanel + v * kLanes, sums[v]);
      });
  multiply(
      pool, up, starts.data(), [&](int i) { return inner[i]; },
      [&](int i, int panel, const Floats* sums) {
        float* to = adapted.rows[i].out + panel * kPanel;
        PW_UNROLL for (int v = 0; v < kPanelVectors; ++v)
            store(to + v * kLanes, load(to + v * kLanes) + sums[v] * adapted.rows[i].scale);
      });
}

inline void adapt(Pool& pool, const Rows& x, const LowRank& weights, const std::vector<int>& adapters, float scale,
                  const Rows& inner, const Rows& out) {
  const int live = adapters.size();
  x.expect(live, weights.down.inputs), inner.expect(live, weights.down.outputs), out.expect(live, weights.up.outputs);
  AdaptedRows adapted;
  for (const int adapter : weights.adapters) {
    for (int row = 0; row < live; ++row) {
      if (adapters[row] == adapter) adapted.rows.push_back({x[row], out[row], scale});
    }
    adapted.end_copy();
  }
  add_low_rank(pool, weights, adapted, inner);
}

// The routed tokens are those of `adapters` from `first` on.
inline void adapt_by_expert(Pool& pool, const RoutedRows& x, const LowRank& weights, const std::vector<int>& adapters,
                            int first, const Rows& inner, const Rows& out) {
  const Routes& routes = x.routes;
  const int live = routes.tokens.size();
  require(!live || (0 <= first && first <= int(adapters.size()) - routes.token_count), "the batch has no such rows");
  x.expect(weights.down.inputs), inner.expect(live, weights.down.outputs), out.expect(live, weights.up.outputs);
  AdaptedRows adapted;
  for (const int adapter : weights.adapters) {
    for (size_t expert = 0; expert + 1 < routes.starts.size(); ++expert) {
      for (int row = routes.starts[expert]; row < routes.starts[expert + 1]; ++row) {
        if (adapters[first + routes.tokens[row]] == adapter) adapted.rows.push_back({x[row], out[row], x.weight(row)});
      }
      adapted.end_copy();
    }
  }
  add_low_rank(pool, weights, adapted, inner);
}

inline void choose(Pool& pool, const Rows& x, int adapter, const std::vector<int>& adapters, const Rows& out) {
  x.expect(adapters.size(), out.width), out.expect(adapters.size(), x.width);
  for_rows(pool, out, {x.extent()}, [=](int row) {
    if (adapters[row] == adapter) std::memmove(out[row], x[row], 4 * x.width);
  });
}

inline void rectify(Pool& pool, const Rows& x) {
  map_elements(pool, x, [](Floats a) { return a < 0 ? Floats{} : a; }, x);
}

}  // namespace PW_ISA
