// Paged grouped-query attention: one kernel for prompts, decoding and verification.
//
// A few queries that share a key head are scored against all of their keys, softmaxed, and mixed with the values. A
// position's lane and its place in every sum follow from the position alone, so a query's company changes nothing.
#pragma once

#include "cache.h"

namespace PW_ISA {

struct Attention {
  float scale;
  bool causal, cross;
  int window;                // 0: none
  std::optional<Rows> bias;  // [heads, 2 × reach + 1]
  std::optional<float> cap;
  std::optional<Rows> sinks;  // [1, heads]
};

struct Query {
  int row, head, position;
  int begin, end;  // the positions that it sees
};

// Where the keys and values of one span and one key head are, by page. All of their tiles share it.
template <class F>
struct Pages {
  static size_t scratch_bytes(const Cache& cache, int length) {
    return ceil_div(length, kPage) * (2 * sizeof(uint8_t*) + (cache.latent ? cache.half_bytes : 0));
  }

  Pages(const Cache& cache, int length, uint8_t* scratch)
      : cache(cache),
        rearranged(scratch),
        keys(reinterpret_cast<const uint8_t**>(scratch + scratch_bytes(cache, length)) - 2 * ceil_div(length, kPage)),
        values(keys + ceil_div(length, kPage)) {}

  // Finds those of positions [begin, end), and looks at no other block.
  void find(const int32_t* table, int kv_head, int begin, int end) const {
    const int size = cache.block_size;
    for (int block = begin / size; block * size < end; ++block) {
      for (int at = 0; at < size && block * size + at < end; at += kPage) {
        const int page = (block * size + at) / kPage;
        keys[page] = cache.page(int64_t{table[block]} * size + at, kv_head);
        values[page] = cache.latent ? rearranged + page * cache.half_bytes : keys[page] + cache.half_bytes;
        if (cache.latent) keys_as_values<F>(keys[page], cache.padded_dim, rearranged + page * cache.half_bytes);
      }
    }
  }

  const Cache& cache;
  uint8_t* const rearranged;  // a latent cache's values
  const uint8_t **const keys, **const values;
};

// Attention of up to `kRows` queries of one span and one key head, in one thread's scratch memory.
template <class F>
class QueryTile {
 public:
  static constexpr int kRows = std::min(kTileRows, 6);  // more would run out of registers for their addresses

  static size_t scratch_bytes(const Cache& cache, int length) {
    return 4 * ((2 * kRows + 1) * size_t(cache.padded_dim) + 2 * kRows * row_floats(length));
  }

  QueryTile(const Pages<F>& pages, const Attention& attention, const Query* queries, int count, uint8_t* scratch)
      : cache_(pages.cache),
        attention_(attention),
        queries_(queries),
        count_(count),
        dim_(cache_.padded_dim),
        begin_(queries[0].begin),
        end_(queries[count - 1].end),
        stride_(row_floats(end_)),
        staged_(reinterpret_cast<float*>(scratch)),
        mixed_(staged_ + kRows * dim_),
        edge_(mixed_ + kRows * dim_),
        scores_(edge_ + dim_),
        weights_(std::is_same_v<Staged, float> ? scores_ : scores_ + kRows * stride_),
        keys_(pages.keys),
        values_(pages.values) {}

  void run(const Rows& queries, const Rows& out) {
    const int head_dim = cache_.head_dim;
    for (int r = 0; r < count_; ++r) {
      std::copy_n(queries[queries_[r].row] + queries_[r].head * head_dim, head_dim, edge_);
      Staged* staged = reinterpret_cast<Staged*>(staged_ + r * dim_);
      for (int d = 0; d < dim_; d += kLanes) put(staged + d, boosted(load_before(edge_, d, head_dim)));
    }
    with_constant<kRows>(count_, [&](auto rows) { score<rows>(); });
    float totals[kRows];
    for (int r = 0; r < count_; ++r) totals[r] = softmax(r);
    mix_visible();
    for (int r = 0; r < count_; ++r) {
      float* to = out[queries_[r].row] + queries_[r].head * head_dim;
      for (int d = 0; d < head_dim; ++d) to[d] = mixed_[r * dim_ + d] / (totals[r] * gain());
    }
  }

 private:
  using Staged = typename F::Staged;
  static constexpr int kPack = F::kPack;
  static constexpr int kWidest = 4;  // vectors in a tile
  static constexpr int kKeyStepBytes = 4 * kPage;

  static constexpr int vectors_for(int rows) { return rows * kWidest <= kMachine.sums ? kWidest : kWidest / 2; }

  static Floats boosted(Floats x) {
    if constexpr (kIsScaled<F>) return x * F::kBoost;
    return x;
  }

  static constexpr float gain() {
    if constexpr (kIsScaled<F>) return F::kBoost * F::kUnit;
    return 1;
  }

  // Room for a last tile's overhang, and an odd number of lines.
  static size_t row_floats(int length) { return (ceil_div<size_t>(length + kWidest * kLanes, 16) | 1) * 16; }

  // scores = scale × queries · keys. Lanes that no query sees may come out as anything.
  template <int R>
  __attribute__((noinline)) void score() {
    constexpr int V = vectors_for(R), kPages = ceil_div(V * kLanes, kPage);
    const int last = (end_ - 1) / kPage, steps = dim_ / kPack;
    const size_t stride = 4 * dim_;
    for (int first = begin_ / kPage * kPage; first < end_; first += V * kLanes) {
      const uint8_t *keys[kPages], *ahead[kPages];
      PW_UNROLL for (int p = 0; p < kPages; ++p) {
        const int page = first / kPage + p, next = page + kPages;
        keys[p] = keys_[std::min(page, last)] + 4 * (first % kPage);
        // After the last keys come the first values.
        ahead[p] = next <= last ? keys_[next] : values_[std::min(begin_ / kPage + p, last)];
      }
      Floats sums[R][V];
      for_tile<R, V>([&](int r, int v) PW_LAMBDA { sums[r][v] = Floats{}; });
      const uint8_t* inputs = reinterpret_cast<const uint8_t*>(staged_);
      for (size_t at = 0; at < size_t(steps) * kKeyStepBytes; at += kKeyStepBytes, inputs += 4 * F::kParts) {
        PW_UNROLL for (int p = 0; p < kPages; ++p) __builtin_prefetch(ahead[p] + at);
        tile_step<F>(
            sums, [&](int r) PW_LAMBDA { return inputs + r * stride; },
            [&](int v) PW_LAMBDA { return keys[v * kLanes / kPage] + 4 * (v * kLanes % kPage) + at; });
      }
      float* to = scores_ + first;
      const size_t row = stride_;
      const float scale = attention_.scale / gain();
      for_tile<R, V>([&](int r, int v) PW_LAMBDA {
        const uint8_t* scales = cache_.scales(keys[v * kLanes / kPage], v * kLanes);
        store(to + r * row + v * kLanes, sums[r][v] * (kIsScaled<F> ? load(scales) * scale : splat(scale)));
      });
    }
  }

  // weights = exp(scores − their largest). Returns the sum.
  float softmax(int r) {
    const Query& query = queries_[r];
    float* scores = scores_ + r * stride_;
    Staged* weights = reinterpret_cast<Staged*>(weights_ + r * stride_);
    const int first = query.begin / kLanes * kLanes, last = (query.end - 1) / kLanes * kLanes;
    if (const std::optional<float> cap = attention_.cap) {
      for (int at = first; at <= last; at += kLanes) store(scores + at, soft_cap(load(scores + at), *cap));
    }
    if (attention_.bias) {
      const int reach = attention_.bias->width / 2;
      const float* bias = (*attention_.bias)[query.head] + reach;
      for (int at = query.begin; at < query.end; ++at)
        scores[at] += bias[std::clamp(at - query.position, -reach, reach)];
    }
    store(scores + first, counting_from(first) >= query.begin ? load(scores + first) : splat(-kInfinity));
    store(scores + last, load_before(scores, last, query.end, -kInfinity));
    const float sink = attention_.sinks ? (*attention_.sinks)[0][query.head] : -kInfinity;
    Floats most = splat(sink), sum{};
    for (int at = first; at <= last; at += kLanes) most = larger(load(scores + at), most);
    const float largest = lane_max(most);
    for (int at = first; at <= last; at += kLanes) {
      const Floats weight = exp(load(scores + at) - largest);
      if constexpr (kIsScaled<F>) {
        put(weights + at, weight == 0 ? weight : boosted(weight * load(cache_.scales(values_[at / kPage], at))));
      } else {
        put(weights + at, weight);
      }
      sum += weight;
    }
    return attention_.sinks ? lane_sum(sum) + exp(sink - largest) : lane_sum(sum);
  }

  // A weight of zero would not silence a NaN, so no query touches a value that it does not see. All go through the
  // positions that they share together, and each through its own edges alone, always in order of position.
  void mix_visible() {
    std::fill_n(mixed_, count_ * dim_, 0.f);
    // Bytes are never NaN, so whole words of them are harmless.
    const auto up = [](int position) { return (position + (kIsScaled<F> ? 0 : kPack - 1)) / kPack * kPack; };
    const auto down = [](int position) { return (position + (kIsScaled<F> ? kPack - 1 : 0)) / kPack * kPack; };
    const int shared_begin = up(queries_[count_ - 1].begin), shared_end = down(queries_[0].end);
    const bool shares = shared_begin < shared_end;
    for (int r = 0; r < count_; ++r) {
      const Query& query = queries_[r];
      if (up(query.begin) > query.begin) mix_half_word(r, query.begin);
      mix<1>(r, up(query.begin), shares ? shared_begin : down(query.end));
    }
    if (shares) with_constant<kRows>(count_, [&](auto rows) { mix<rows>(0, shared_begin, shared_end); });
    for (int r = 0; r < count_; ++r) {
      const Query& query = queries_[r];
      if (shares) mix<1>(r, shared_end, down(query.end));
      if (down(query.end) < query.end) mix_half_word(r, query.end - 1);
    }
  }

  const uint8_t* values_at(int position) const {
    return values_[position / kPage] + position % kPage / kPack * 4 * dim_;
  }

  const uint8_t* weights_at(int r, int position) const {
    return reinterpret_cast<const uint8_t*>(weights_ + r * stride_) + position * sizeof(Staged);
  }

  // One position of the two that share each word of values. The other's weight is zero, and here its value is too.
  void mix_half_word(int r, int position) {
    const uint8_t *values = values_at(position), *weights = weights_at(r, position / 2 * 2);
    for (int d = 0; d < dim_; d += kLanes) {
      store(edge_ + d, load<Words>(values + 4 * d) & (position % 2 ? 0xFFFF0000u : 0xFFFFu));
      Floats sums[1][1] = {{load(mixed_ + r * dim_ + d)}};
      tile_step<F>(sums, [&](int) { return weights; }, [&](int) { return reinterpret_cast<uint8_t*>(edge_ + d); });
      store(mixed_ + r * dim_ + d, sums[0][0]);
    }
  }

  // mixed += weights · values, for R queries from `r`, over whole words of positions.
  template <int R>
  void mix(int r, int begin, int end) {
    constexpr int V = vectors_for(R);
    if (begin >= end) return;
    int d = 0;
    for (; d + V * kLanes <= dim_; d += V * kLanes) mix_columns<R, V>(r, d, begin, end);
    for (; d < dim_; d += kLanes) mix_columns<R, 1>(r, d, begin, end);
  }

  template <int R, int V>
  __attribute__((noinline)) void mix_columns(int first_row, int d, int begin, int end) {
    const size_t dim = dim_, stride = 4 * stride_;
    float* mixed = mixed_ + first_row * dim + d;
    Floats sums[R][V];
    for_tile<R, V>([&](int r, int v) PW_LAMBDA { sums[r][v] = load(mixed + r * dim + v * kLanes); });
    const uint8_t* weights = weights_at(first_row, begin);
    for (int at = begin, stop; at < end; at = stop) {
      stop = std::min(end, at / kPage * kPage + kPage);
      const uint8_t* values = values_at(at) + 4 * d;
      const uint8_t* ahead = values_at(std::min(at + 2 * kPage, end - 1) / kPage * kPage) + 4 * d;
      for (int steps = (stop - at) / kPack; steps > 0; --steps) {
        PW_UNROLL for (int line = 0; line < 4 * V * kLanes; line += kCacheLine) __builtin_prefetch(ahead + line);
        tile_step<F>(
            sums, [&](int r) PW_LAMBDA { return weights + r * stride; },
            [&](int v) PW_LAMBDA { return values + v * sizeof(Words); });
        weights += 4 * F::kParts, values += 4 * dim, ahead += 4 * dim;
      }
    }
    for_tile<R, V>([&](int r, int v) PW_LAMBDA { store(mixed + r * dim + v * kLanes, sums[r][v]); });
  }

  const Cache& cache_;
  const Attention& attention_;
  const Query* const queries_;  // in order of position
  const int count_, dim_, begin_, end_;
  const size_t stride_;
  float *const staged_, *const mixed_, *const edge_;  // [kRows, dim], [kRows, dim], [dim]
  float *const scores_, *const weights_;              // [kRows, stride], by position
  const uint8_t *const *const keys_, *const *const values_;
};

inline Query query_of(const Span& span, const Attention& attention, int token, int head) {
  const int position = span.start + token;
  const int end = attention.cross ? span.source_length : attention.causal ? position + 1 : span.end;
  const bool windowed = attention.window > 0 && attention.causal && !attention.cross;
  return {span.first + token, head, position, windowed ? std::max(0, end - attention.window) : 0, end};
}

inline void attend(Pool& pool, const Rows& queries, const Cache& cache, const Batch& batch, const Attention& attention,
                   const Rows& out) {
  const int heads = queries.width / cache.head_dim, group = heads / cache.kv_heads;
  cache.expect(batch);
  queries.expect(batch.tokens.size(), group * cache.kv_heads * cache.head_dim);
  out.expect(batch.tokens.size(), queries.width);
  require(batch.tokens.size() * group <= 1 << 30, "too many queries");
  if (attention.bias) attention.bias->expect(heads, attention.bias->width | 1);
  if (attention.sinks) attention.sinks->expect(1, heads);
  require(!attention.cross || !cache.windowed, "a source cannot be in a windowed cache");

  with_format(cache.format, [&](auto format) {
    using F = decltype(format);
    using Tile = QueryTile<F>;
    struct Item {
      const Span* span;
      int kv_head, first, count;  // of the span's (token, head in the group) pairs
    };
    std::vector<Item> items;
    int longest = 0;
    for (const Span& span : batch.spans) {
      require(!attention.cross || span.source_length > 0, "cross-attention needs a source");
      longest = std::max({longest, span.end, span.source_length});
      const int pairs = (span.end - span.start) * group, tiles = ceil_div(pairs, Tile::kRows);
      for (int kv_head = 0; kv_head < cache.kv_heads; ++kv_head) {
        for (int tile = 0; tile < tiles; ++tile) {
          items.push_back(
              {&span, kv_head, cut(pairs, tiles, tile), cut(pairs, tiles, tile + 1) - cut(pairs, tiles, tile)});
        }
      }
    }
    const size_t tile_bytes = Tile::scratch_bytes(cache, longest);
    pool.reserve(tile_bytes + Pages<F>::scratch_bytes(cache, longest));
    pool.for_each(items.size(), [&](int64_t index, Worker& worker) {
      const auto [span, kv_head, first, count] = items[index];
      Query tile[Tile::kRows];
      for (int i = 0; i < count; ++i) {
        tile[i] = query_of(*span, attention, (first + i) / group, kv_head * group + (first + i) % group);
      }
      const Pages<F> pages(cache, longest, worker.scratch() + tile_bytes);
      const int64_t head_of_span = (span - batch.spans.data()) * cache.kv_heads + kv_head;
      if (std::exchange(worker.holds, head_of_span) != head_of_span) {
        const int32_t* table = batch.heap.data() + (attention.cross ? span->source_table : cache.table_of(*span));
        const int end = attention.cross ? span->source_length : span->end;
        pages.find(table, kv_head, query_of(*span, attention, 0, 0).begin, end);
      }
      Tile(pages, attention, tile, count, worker.scratch()).run(queries, out);
    });
  });
}

}  // namespace PW_ISA
