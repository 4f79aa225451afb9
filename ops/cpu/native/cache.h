// The paged cache of keys and values, and the operation that writes to it.
//
// Both are kept as the right-hand side of a tile (see tile.h), in pages of 16 positions for each head:
//
//   keys:    [head_dim / pack][16 positions][pack]      scores = queries × keys
//   values:  [16 positions / pack][head_dim][pack]      output = weights × values
//
// A block is a run of whole pages, so the block size changes addresses and nothing else.
#pragma once

#include "rowwise.h"

namespace PW_ISA {

class Cache {
 public:
  static size_t page_bytes(Format format, int kv_heads, int head_dim) {
    return 2 * half_bytes_of(format, head_dim) * dimension(kv_heads);
  }

  Cache(Memory memory, Format format, int blocks, int block_size, int kv_heads, int head_dim)
      : format(format),
        block_size(dimension(block_size)),
        slots(int64_t{dimension(blocks)} * block_size),
        kv_heads(kv_heads),
        head_dim(head_dim),
        padded_dim(round_up(head_dim, kPage)),
        half_bytes(half_bytes_of(format, head_dim)),
        memory_(memory),
        data_(memory.holding(ceil_div(slots, kPage), page_bytes(format, kv_heads, head_dim))) {}

  // The keys of the page that holds this slot. Its values follow after `half_bytes`.
  uint8_t* page(int64_t slot, int head) const { return data_ + (slot / kPage * kv_heads + head) * 2 * half_bytes; }

  void expect(const Batch& batch) const {
    require(batch.block_size == block_size, "the batch and the cache differ in block size");
    require(batch.slots <= slots, "a block is beyond the cache");
  }

  template <class Body>
  void with_format(const Body& body) const {
    format == Format::kFloat32 ? body(Float32{}) : body(Bfloat16{});
  }

  const Format format;
  const int block_size;
  const int64_t slots;
  const int kv_heads, head_dim, padded_dim;
  const size_t half_bytes;

 private:
  static size_t half_bytes_of(Format format, int head_dim) {
    require(format != Format::kInt8, "a cache is float32 or bfloat16");
    return size_t{kPage} * round_up(dimension(head_dim), kPage) * (format == Format::kFloat32 ? 4 : 2);
  }

  Memory memory_;
  uint8_t* data_;
};

struct Rotation {
  std::optional<Rows> table;  // [positions, head_dim]: cosines, then sines
  std::optional<Norm> query_norm, key_norm;
};

inline void rotate(float* head, const float* table, int half) {
  for (int i = 0; i < half; ++i) {
    const float a = head[i], b = head[half + i], cos = table[i], sin = table[half + i];
    head[i] = a * cos - b * sin;
    head[half + i] = b * cos + a * sin;
  }
}

// Writes one head's key or value, which it overwrites, to its place in a page.
template <class F>
void write_head(const Cache& cache, uint8_t* page, int position, bool is_value, float* head) {
  using Stored = typename F::Stored;
  constexpr int kPack = F::kPack;
  const int dim = cache.padded_dim;
  Stored* rounded = reinterpret_cast<Stored*>(head);
  for (int d = 0; d < dim; d += kLanes) put(rounded + d, load_before(head, d, cache.head_dim));
  if (is_value) {
    Stored* to = reinterpret_cast<Stored*>(page + cache.half_bytes) + position / kPack * dim * kPack + position % kPack;
    for (int d = 0; d < dim; ++d) to[d * kPack] = load<Stored>(rounded + d);
  } else {
    for (int step = 0; step < dim / kPack; ++step)
      std::memcpy(page + 4 * (step * kPage + position), rounded + step * kPack, 4);
  }
}

// `queries` is absent if `qkv` holds only keys and values.
inline void rotate_and_cache(Pool& pool, const Rows& qkv, const Cache& cache, const Batch& batch,
                             const Rotation& rotation, const std::optional<Rows>& queries) {
  const int tokens = batch.tokens.size(), dim = cache.head_dim, kv_heads = cache.kv_heads;
  const int heads = queries ? queries->width / dim : 0;
  cache.expect(batch);
  qkv.expect(tokens, dimension((heads + int64_t{2} * kv_heads) * dim));
  if (queries) queries->expect(tokens, heads * dim);
  if (rotation.table) {
    rotation.table->expect(rotation.table->live(), dim);
    require(batch.positions <= rotation.table->live(), "a position is beyond the rotary table");
  }
  if (rotation.query_norm) rotation.query_norm->weight.expect(1, dim);
  if (rotation.key_norm) rotation.key_norm->weight.expect(1, dim);

  pool.reserve(4 * cache.padded_dim);
  pool.for_ranges(tokens, 2, [&](int begin, int end, Worker& worker) {
    float* head = reinterpret_cast<float*>(worker.scratch());
    for (int row = begin; row < end; ++row) {
      const Token& token = batch.tokens[row];
      for (int h = 0; h < heads + 2 * kv_heads; ++h) {
        const bool is_query = h < heads, is_value = h >= heads + kv_heads;
        const std::optional<Norm>& norm = is_query ? rotation.query_norm : rotation.key_norm;
        std::copy_n(qkv[row] + h * dim, dim, head);
        if (!is_value && norm) norm->apply(head, head);
        if (!is_value && rotation.table) rotate(head, (*rotation.table)[token.position], dim / 2);
        if (is_query) {
          std::copy_n(head, dim, (*queries)[row] + h * dim);
          continue;
        }
        uint8_t* page = cache.page(token.slot, (h - heads) % kv_heads);
        cache.with_format([&](auto f) { write_head<decltype(f)>(cache, page, token.slot % kPage, is_value, head); });
      }
    }
  });
}

}  // namespace PW_ISA
