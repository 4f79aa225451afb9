// Which queries attend together: a tile's queries share a KV head, and all or most of their blocks.
#pragma once

#include "cache.h"

namespace PW_ISA {

// A band of queries has its sums in registers. The bands of a tile take turns at keys and values that are in the
// first-level cache.
constexpr int kBandQueries = std::min(kTileRows, 6);  // more would run out of registers for their addresses
constexpr int kTileQueries = kHasAmx ? 32 : 4 * kBandQueries;

struct Attention {
  float scale;
  bool causal, cross, groups;
  int window;                // 0: none
  std::optional<Rows> bias;  // [heads, 2 × reach + 1]
  std::optional<float> cap;
  std::optional<Rows> sinks;  // [1, heads]
};

constexpr int kSameSpan = std::numeric_limits<int>::max();  // queries of one span have all their blocks in common

struct Query {
  int row, head, position;
  int begin, end;        // the positions that it sees
  const int32_t* table;  // of the blocks that hold them
  int reader;            // the place in the plan of its span, or of its run in that span
  int shared;            // leading positions that it sees in the same blocks as the query before it, or kSameSpan

  float* in(const Rows& rows, int head_dim) const { return rows[row] + head * head_dim; }
};

struct Queries {
  Query each[kTileQueries];  // span by span, and in order of position within one
  int count, kv_head;
};

// Spans that begin with the same blocks are put side by side, and their queries cut into tiles as if they were one
// span's. A head's tiles follow each other, so a prefix comes from memory once, and then from the thread's cache.
class AttentionPlan {
 public:
  AttentionPlan(const Cache& cache, const Batch& batch, const Attention& attention, int group, int tile_queries)
      : attention_(attention), group_(group), tile_queries_(tile_queries) {
    for (const Span& span : batch.spans) {
      require(!attention.cross || span.source_length > 0, "cross-attention needs a source");
      const int32_t* table = batch.heap.data() + (attention.cross ? span.source_table : cache.table_of(span));
      for (int start = span.start; start < span.end; start = readers_.back().end) {
        Reader reader = run_from(batch, span, start);
        reader.table = table, reader.blocks = end_of(reader, start) / cache.block_size;
        longest_ = std::max(longest_, end_of(reader, reader.end - 1));
        readers_.push_back(reader);
      }
    }
    // A latent cache's many heads fill their tiles anyway.
    const bool from_zero = !attention.window && (attention.causal || !attention.groups);
    if (from_zero && !cache.windowed && !cache.latent) find_prefixes(cache.block_size);
    for (size_t first = 0, end; first < readers_.size(); first = end) {
      for (end = first + 1; end < readers_.size() && readers_[end].shared;) ++end;
      add_tiles(first, end, cache.kv_heads);
    }
  }

  int tiles() const { return tiles_.size(); }
  int tile_queries() const { return tile_queries_; }  // at most
  int longest() const { return longest_; }

  // The range of positions that a reader's queries see between them.
  std::pair<int, int> positions(int reader) const {
    const Reader& own = readers_[reader];
    return {begin_of(own, own.start), end_of(own, own.end - 1)};
  }

  Queries queries(int index) const {
    auto [reader, pair, count, kv_head] = tiles_[index];
    Queries queries;
    queries.count = count, queries.kv_head = kv_head;
    for (int i = 0, token = pair / group_, member = pair % group_; i < count; ++i, ++member) {
      if (member == group_) ++token, member = 0;
      int shared = kSameSpan;
      if (token * group_ == pairs(reader)) shared = readers_[++reader].shared, token = 0;
      const Reader& own = readers_[reader];
      const int position = own.start + token, begin = begin_of(own, position), end = end_of(own, position);
      const int row = own.span->first + position - own.span->start, head = kv_head * group_ + member;
      queries.each[i] = {row, head, position, begin, end, own.table, reader, shared};
    }
    return queries;
  }

 private:
  // A span or, if it has groups, a run of its positions: one group, or what lies between two. What a query sees then
  // differs by one position at most from what the query before it sees, as the softmax's margins need.
  struct Reader {
    const Span* span;
    int start, end;
    bool is_group;
    const int32_t* table = nullptr;  // of the blocks that this attention reads for it
    int blocks = 0;                  // how many of them all of its queries see whole
    int shared = 0;                  // leading positions in common with the reader before it
  };

  struct Tile {
    int reader, pair;  // its first query, among that reader's (token, head in the group) pairs
    int count, kv_head;
  };

  Reader run_from(const Batch& batch, const Span& span, int start) const {
    if (!attention_.groups) return {&span, start, span.end, false};
    const auto token = [&](int position) -> const Token& { return batch.tokens[span.first + position - span.start]; };
    if (int end = token(start).group_end) {
      const bool has_start = attention_.causal || token(start).group_start == start;
      require(has_start && start < end && end <= span.end, "a span cuts a group");
      return {&span, start, end, true};
    }
    int end = start + 1;
    while (end < span.end && !token(end).group_end) ++end;
    return {&span, start, end, false};
  }

  // The positions that a query sees are from begin_of to end_of.
  int begin_of(const Reader& reader, int position) const {
    if (attention_.cross) return 0;
    const int first = reader.is_group && !attention_.causal ? reader.start : 0;
    return attention_.window > 0 ? std::max(first, position + 1 - attention_.window) : first;
  }

  int end_of(const Reader& reader, int position) const {
    if (attention_.cross) return reader.span->source_length;
    if (attention_.causal) return reader.is_group ? reader.end : position + 1;
    const int last = reader.is_group ? reader.end : reader.span->end;
    return attention_.window > 0 ? position + std::min(attention_.window, last - position) : last;
  }

  int pairs(int reader) const { return (readers_[reader].end - readers_[reader].start) * group_; }

  // A short prefix is ignored: it would gain less than the rest loses in tiles that are cut in two.
  void find_prefixes(int block_size) {
    std::sort(readers_.begin(), readers_.end(), [](const Reader& a, const Reader& b) {
      return std::lexicographical_compare(a.table, a.table + a.blocks, b.table, b.table + b.blocks);
    });
    for (size_t i = 1; i < readers_.size(); ++i) {
      const Reader &a = readers_[i - 1], &b = readers_[i];
      const int blocks = std::mismatch(a.table, a.table + a.blocks, b.table, b.table + b.blocks).first - a.table;
      if (4 * blocks >= std::max(a.blocks, b.blocks)) readers_[i].shared = blocks * block_size;
    }
  }

  void add_tiles(int first, int end, int kv_heads) {
    int total = 0;
    for (int reader = first; reader < end; ++reader) total += pairs(reader);
    const int tiles = ceil_div(total, tile_queries_);
    for (int kv_head = 0; kv_head < kv_heads; ++kv_head) {
      for (int tile = 0, reader = first, pair = 0; tile < tiles; ++tile) {
        while (pair >= pairs(reader)) pair -= pairs(reader++);
        tiles_.push_back({reader, pair, cut(total, tiles, tile + 1) - cut(total, tiles, tile), kv_head});
        pair += tiles_.back().count;
      }
    }
  }

  const Attention& attention_;
  const int group_, tile_queries_;
  int longest_ = 0;
  std::vector<Reader> readers_;
  std::vector<Tile> tiles_;
};

}  // namespace PW_ISA
