// The qkv product fused with RoPE and the write to the KV cache, as one job.
#pragma once

#include "cache.h"
#include "products.h"

namespace PW_ISA {

// `linear` as a value, which the next operation can find in a recording.
struct Product {
  Rows x;
  Matrix matrix;
  Epilogue epilogue;
  Rows out;

  void operator()(Pool& pool, const Sequel* sequel = nullptr) const { linear(pool, x, matrix, epilogue, out, sequel); }

  // Whether the two can be fused. They cannot if the queries reuse the input's buffer, which is still being read.
  bool feeds(const Caching& caching) const {
    const auto is_apart = [&](const Rows& rows) {
      return !caching.queries || !caching.queries->extent().overlaps(rows.extent());
    };
    return caching.qkv[0] == out[0] && caching.qkv.width == out.width && is_apart(x) && is_apart(out);
  }
};

inline void project_and_cache(Pool& pool, const Product& product, const Caching& caching, const Batch& batch) {
  caching.expect(batch), product.out.expect(caching.qkv.live(), caching.qkv.width);
  const Sequel sequel{
      caching.cache.head_dim, [&](int first, int rows, int begin, int end) {
        std::vector<float> head(caching.scratch_floats());  // the thread's scratch memory holds staged rows
        for (int row = first; row < first + rows; ++row) caching.apply(batch, row, begin, end, head.data());
      }};
  product(pool, &sequel);
}

}  // namespace PW_ISA
