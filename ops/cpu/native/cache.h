// The paged KV cache, and the operation that writes to it.
//
// Both are kept as the right-hand side of a tile (see tile.h), in pages of 16 positions for each head:
//
//   keys:    [head_dim / pack][16 positions][pack]      scores = queries × keys
//   values:  [16 positions / pack][head_dim][pack]      output = weights × values
//
// In an 8-bit cache, each is followed by its 16 scales. A block is a run of whole pages, so the block size changes
// addresses and nothing else. A latent cache has only the keys, which attention rearranges into values as it needs
// them.
#pragma once

#include "cache_formats.h"
#include "rowwise.h"

namespace PW_ISA {

class Cache {
 public:
  static size_t page_bytes(CacheFormat format, int kv_heads, int head_dim, bool latent = false) {
    return (latent ? 1 : 2) * half_bytes_of(format, head_dim) * dimension(kv_heads);
  }

  Cache(Memory memory, CacheFormat format, int blocks, int block_size, int kv_heads, int head_dim,
        bool windowed = false, bool latent = false)
      : format(format),
        block_size(dimension(block_size)),
        slots(int64_t{dimension(blocks)} * block_size),
        kv_heads(kv_heads),
        head_dim(head_dim),
        padded_dim(round_up(dimension(head_dim), kPage)),
        windowed(windowed),
        latent(latent),
        half_bytes(half_bytes_of(format, head_dim)),
        head_bytes_(page_bytes(format, 1, head_dim, latent)),
        memory_(memory),
        data_(memory.holding(ceil_div(slots, kPage), page_bytes(format, kv_heads, head_dim, latent))) {}

  // The keys of the page that holds this slot. Its values, if any, follow after `half_bytes`.
  uint8_t* page(int64_t slot, int head) const { return data_ + (slot / kPage * kv_heads + head) * head_bytes_; }

  // Lists the keys of the pages from position `begin`, a page's edge, to `end`. Returns the end of the list.
  const uint8_t** find_keys(const int32_t* table, int head, int begin, int end, const uint8_t** list) const {
    for (int block = begin / block_size, at = begin % block_size; begin < end; begin += kPage, at += kPage) {
      if (at == block_size) ++block, at = 0;
      *list++ = page(int64_t{table[block]} * block_size + at, head);
    }
    return list;
  }

  const Memory& memory() const { return memory_; }
  int slot_of(const Token& token) const { return windowed ? token.window_slot : token.slot; }
  int table_of(const Span& span) const { return windowed ? span.window_table : span.table; }

  void expect(const Batch& batch) const {
    require(batch.block_size == block_size, "the batch and the cache differ in block size");
    require((windowed ? batch.window_slots : batch.slots) <= slots, "a block is beyond the cache");
  }

  // The scales of an 8-bit page's keys, or of its values.
  template <class Byte>
  Byte* scales(Byte* half, int position = 0) const {
    return half + kPage * padded_dim + 4 * (position % kPage);
  }

  const CacheFormat format;
  const int block_size;
  const int64_t slots;
  const int kv_heads, head_dim, padded_dim;
  const bool windowed, latent;
  const size_t half_bytes;

 private:
  static size_t half_bytes_of(CacheFormat format, int head_dim) {
    return with_format(format, [&](auto f) {
      using F = decltype(f);
      return kPage * (round_up(dimension(head_dim), kPage) * sizeof(typename F::Stored) + 4 * kIsScaled<F>);
    });
  }

  size_t head_bytes_;
  Memory memory_;
  uint8_t* data_;
};

struct Rotation {
  std::optional<Rows> table;  // [positions, width]: cosines, then sines, for a head's first `width` elements
  std::optional<Norm> query_norm, key_norm;
  std::optional<Rows> axes;  // [1, width / 2]: which of a token's coordinates each pair turns by

  // The token's row of the table. One that draws on several is put together in `spare`.
  const float* angles(const Token& token, float* spare) const {
    if (!axes) return (*table)[token.position];
    const float *first = (*table)[token.coordinates[0]], *second = (*table)[token.coordinates[1]],
                *third = (*table)[token.coordinates[2]];
    if (first == second && first == third) return first;
    const int half = axes->width;
    for (const int from : {0, half}) {
      for (int i = 0; i < half; i += kLanes) {
        const Floats axis = load((*axes)[0] + i), a = load_only(first + from, i, half),
                     b = load_only(second + from, i, half), c = load_only(third + from, i, half);
        store_only(spare + from, i, half, axis == 0 ? a : axis == 1 ? b : c);
      }
    }
    return spare;
  }
};

inline void rotate(float* head, const float* table, int half) {
  for (int i = 0; i < half; ++i) {
    const float a = head[i], b = head[half + i], cos = table[i], sin = table[half + i];
    head[i] = a * cos - b * sin;
    head[half + i] = b * cos + a * sin;
  }
}

// Writes one head's key or value to its place in a page. `head` is overwritten on the way.
template <class F>
void write_head(const Cache& cache, uint8_t* page, int position, bool is_value, float* head) {
  using Stored = typename F::Stored;
  constexpr int kPack = F::kPack;
  const int dim = cache.padded_dim;
  Stored* rounded = reinterpret_cast<Stored*>(head);
  const float scale = round_head<F>(head, cache.head_dim, dim);
  if (kIsScaled<F>) store(cache.scales(page + is_value * cache.half_bytes, position), scale);
  if (is_value) {
    Stored* to = reinterpret_cast<Stored*>(page + cache.half_bytes) + position / kPack * dim * kPack + position % kPack;
    for (int d = 0; d < dim; ++d) to[d * kPack] = load<Stored>(rounded + d);
  } else {
    for (int step = 0; step < dim / kPack; ++step)
      std::memcpy(page + 4 * (step * kPage + position), rounded + step * kPack, 4);
  }
}

// Rearranges a page of keys into a page of the same numbers as values.
template <class F>
void keys_as_values(const uint8_t* page, size_t dim, uint8_t* to) {
  using Stored = typename F::Stored;
  constexpr int kPack = F::kPack;
  const Stored* keys = reinterpret_cast<const Stored*>(page);
  Stored* values = reinterpret_cast<Stored*>(to);
  for (size_t d = 0; d < dim; d += kPack, keys += kPage * kPack) {
    PW_UNROLL for (int i = 0; i < kPage * kPack; ++i) {
      const int position = i / kPack;
      values[(position / kPack * dim + d + i % kPack) * kPack + position % kPack] = keys[i];
    }
  }
  if (kIsScaled<F>) std::memcpy(to + kPage * dim, page + kPage * dim, 4 * kPage);
}

// Applies RoPE to queries and keys, and caches keys and values. Each head of each token is done by itself.
struct Caching {
  Rows qkv;
  Cache cache;
  Rotation rotation;
  std::optional<Rows> queries;  // absent if `qkv` holds only keys and values
  bool queries_only = false;

  int query_heads() const { return queries ? queries->width / cache.head_dim : 0; }
  int heads() const { return query_heads() + (queries_only ? 0 : cache.latent ? 1 : 2) * cache.kv_heads; }

  void expect(const Batch& batch) const {
    const int tokens = batch.tokens.size(), dim = cache.head_dim;
    cache.expect(batch);
    qkv.expect(tokens, dimension(int64_t{heads()} * dim));
    if (queries) queries->expect(tokens, query_heads() * dim);
    if (rotation.table) {
      rotation.table->expect(rotation.table->live(), std::min(dim, rotation.table->width));
      require((rotation.axes ? batch.coordinates : batch.positions) <= rotation.table->live(),
              "a position is beyond the rotary table");
      if (rotation.axes) rotation.axes->expect(1, rotation.table->width / 2);
    }
    if (rotation.query_norm) rotation.query_norm->weight.expect(1, dim);
    if (rotation.key_norm) rotation.key_norm->weight.expect(1, dim);
  }

  int scratch_floats() const { return 2 * cache.padded_dim; }  // for a head, and a row of angles

  // Heads [begin, end) of one token. `head` has room for `scratch_floats`.
  void apply(const Batch& batch, int row, int begin, int end, float* head) const {
    const Token& token = batch.tokens[row];
    const int slot = cache.slot_of(token), dim = cache.head_dim, keys = query_heads(), values = keys + cache.kv_heads;
    const float* angles = rotation.table && begin < values ? rotation.angles(token, head + cache.padded_dim) : nullptr;
    for (int h = begin; h < end; ++h) {
      const bool is_query = h < keys, is_value = h >= values;
      const std::optional<Norm>& norm = is_query ? rotation.query_norm : rotation.key_norm;
      std::copy_n(qkv[row] + h * dim, dim, head);
      if (!is_value && norm) norm->apply(head, head);
      if (!is_value && angles) rotate(head, angles, rotation.table->width / 2);
      if (is_query) {
        std::copy_n(head, dim, (*queries)[row] + h * dim);
        continue;
      }
      uint8_t* page = cache.page(slot, h - (is_value ? values : keys));
      with_format(cache.format, [&](auto f) { write_head<decltype(f)>(cache, page, slot % kPage, is_value, head); });
    }
  }
};

inline void rotate_and_cache(Pool& pool, const Caching& caching, const Batch& batch) {
  caching.expect(batch);
  pool.reserve(4 * caching.scratch_floats());
  const int grain = row_grain(caching.cache.head_dim);
  for_grid(pool, batch.tokens.size(), caching.heads(), grain, [&](int row, int begin, int end, Worker& worker) {
    caching.apply(batch, row, begin, end, reinterpret_cast<float*>(worker.scratch()));
  });
}

}  // namespace PW_ISA
