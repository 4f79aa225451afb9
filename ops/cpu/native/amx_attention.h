// Attention's two products on AMX, for a bfloat16 cache and up to 32 queries.
//
// A score is one chain over a head's elements. A result is one chain over pages, each of which adds its 16 positions at
// once, those that the query does not see as zeros.
#pragma once

#include "amx_instructions.h"
#include "attention_plan.h"
#include "attention_products.h"

namespace PW_ISA::tmul {

static_assert(kPage == kLanes && kTileQueries <= kBandRows);

// Calls body(grid, at) for pairs of the places from `begin` to `end`, and for the one that is left over.
template <class Body>
PW_INLINE void for_grids(int rows, int begin, int end, const Body& body) {
  with_constant<2>(ceil_div(rows, kMostRows), [&](auto down) PW_LAMBDA {
    const int second = rows - height_for(rows);
    for (; begin + 2 <= end; begin += 2) body(Grid<down, 2>{second}, begin);
    if (begin < end) body(Grid<down, 1>{second}, begin);
  });
}

class Products {
 public:
  Products(const Cache& cache, int left, int right) : dim_(cache.padded_dim), left_(left), right_(right) {}

  // scores = queries · keys. Lanes that no query sees may come out as anything.
  static void score(const Cache& cache, const float* queries, int rows, const Page* keys, int pages, float* scores,
                    size_t stride) {
    const size_t dim = cache.padded_dim, steps = dim % (2 * kMostSteps) ? kMostSteps / 2 : kMostSteps;
    configure(height_for(rows), steps);
    for_grids(rows, 0, pages, [&](auto grid, int page) PW_LAMBDA {
      grid.zero();
      for (size_t step = 0; step < dim / 2; step += steps) {
        const auto columns = [&](int w) PW_LAMBDA {
          // Many queries are a prompt's, and find the pages where the tile before them left them.
          for (size_t line = step; rows <= kMostRows && line < step + steps; ++line)
            fetch(keys[page + w + kPagesAhead] + line * kCacheLine);
          return keys[page + w] + step * sizeof(Words);
        };
        grid.template add<Dot::kBfloat16>(queries + step, 4 * dim, columns, sizeof(Words));
      }
      grid.store(across(scores + page * kPage), 4 * stride);
    });
  }

  // mixed += weights · values, in the columns [left, right), for queries in order of position.
  // `weights` has a row for each query, by position. `values` lists the pages from `begin`, a page's edge, to `end`.
  void mix(const Query* queries, int rows, const uint16_t* weights, size_t stride, const Page* values, int begin,
           int end, float* mixed) const {
    const int all_begin = round_up(queries[rows - 1].begin, kPage), all_end = std::min(queries[0].end, end);
    // A few pages at a time stay in the first-level cache, but many queries' sums are not worth moving so often.
    const int most = rows <= kMostRows ? kPagesAhead : 32;
    for (int at = begin, pages; at < end; at += pages * kPage, values += pages) {
      pages = at < all_begin ? 0 : std::min((all_end - at) / kPage, most);
      if (pages > 0) {
        add_pages(rows, weights + at, stride, values, pages, mixed, rows <= kMostRows);
      } else {
        add_edge(queries, rows, weights + at, stride, *values, at, mixed), pages = 1;
      }
    }
  }

 private:
  static constexpr int kPageSteps = kPage / 2;

  void add_pages(int rows, const uint16_t* weights, size_t stride, const Page* values, int pages, float* mixed,
                 bool fetches) const {
    const size_t dim = dim_;
    const bool all_columns = right_ - left_ == dim_;  // then the strips fetch a page from front to back between them
    configure(height_for(rows), kPageSteps);
    for_grids(rows, left_ / kLanes, right_ / kLanes, [&](auto grid, size_t strip) PW_LAMBDA {
      grid.load(across(mixed + strip * kLanes), 4 * dim);
      for (int page = 0; page < pages; ++page) {
        const auto columns = [&](int w) PW_LAMBDA {
          for (int step = 0; fetches && step < kPageSteps; ++step) {
            const size_t line = all_columns ? (strip + w) * kPageSteps + step : step * dim / kLanes + strip + w;
            fetch(values[page + kPagesAhead] + line * kCacheLine);
          }
          return values[page] + (strip + w) * sizeof(Words);
        };
        grid.template add<Dot::kBfloat16>(weights + page * kPage, stride, columns, 4 * dim);
      }
      grid.store(across(mixed + strip * kLanes), 4 * dim);
    });
  }

  // A page that some query sees only in part. A weight of zero silences a value only if that is finite.
  void add_edge(const Query* queries, int rows, const uint16_t* weights, size_t stride, Page values, int first,
                float* mixed) const {
    Halves seen[kBandRows];
    Ints sees[kBandRows];
    for (int r = 0; r < rows; ++r) {
      sees[r] = (counting_from(first) >= queries[r].begin) & (counting_from(first) < queries[r].end);
      seen[r] = load<Halves>(weights + r * stride / 2) & __builtin_convertvector(sees[r], Halves);
    }
    const uint16_t* masked = reinterpret_cast<const uint16_t*>(seen);
    if (is_finite(values)) return add_pages(rows, masked, sizeof(Halves), &values, 1, mixed, false);
    for (int r = 0; r < rows; ++r) add_alone(masked + r * kPage, sees[r], values, mixed + r * dim_);
  }

  bool is_finite(Page values) const {
    Words carries{};  // out of an exponent that is all ones
    for (int step = 0; step < kPageSteps; ++step) {
      for (int d = left_; d < right_; d += kLanes)
        carries |= (load<Words>(values + 4 * (step * dim_ + d)) & 0x7F807F80u) + 0x00800080u;
    }
    return !lane_bits((carries & 0x80008000u) != 0);
  }

  // One query, with zeros in place of the values that it does not see.
  void add_alone(const uint16_t* weights, Ints sees, Page values, float* mixed) const {
    const Grid<1, 1> grid{};
    configure(1, kPageSteps);
    for (int d = left_; d < right_; d += kLanes) {
      Words visible[kPageSteps];
      for (int step = 0; step < kPageSteps; ++step) {
        const uint32_t mask = (sees[2 * step] & 0xFFFFu) | (sees[2 * step + 1] & 0xFFFF0000u);
        visible[step] = load<Words>(values + 4 * (step * dim_ + d)) & mask;
      }
      grid.load(across(mixed + d), 0);
      grid.add<Dot::kBfloat16>(weights, 0, across(visible), sizeof(Words));
      grid.store(across(mixed + d), 0);
    }
  }

  const int dim_, left_, right_;
};

}  // namespace PW_ISA::tmul

template <>
struct PW_ISA::AttentionProducts<PW_ISA::Bfloat16> : tmul::Products {
  using Products::Products;
};
