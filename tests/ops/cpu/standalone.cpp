// The kernels against scalar float64 definitions, without Python, so that they can run under an emulator.
#include <array>
#include <cfloat>
#include <cstdio>
#include <numeric>
#include <random>

#include "attention.h"
#include "products.h"
#include "sampling.h"
#include "scan.h"

namespace PW_ISA {
namespace {

int failures = 0;
std::mt19937 generator;

void report(const char* what, double error, double limit) {
  const bool passes = error <= limit;  // NaN fails
  std::printf("%-4s %-48s error %.1e, limit %.0e\n", passes ? "ok" : "FAIL", what, error, limit);
  failures += !passes;
}

// The largest difference so far. A NaN sticks.
struct Error {
  double most = 0;
  void add(double difference) { most = std::isnan(most) || std::abs(difference) <= most ? most : std::abs(difference); }
};

// Every bit is set, which is NaN as float32 and as bfloat16.
Memory nan_memory(size_t size) {
  const std::shared_ptr<uint8_t> bytes(new uint8_t[size], std::default_delete<uint8_t[]>());
  std::memset(bytes.get(), 0xFF, size);
  return {bytes, size};
}

Rows nan_rows(int count, int width) {
  return Rows(nan_memory(count * Rows::row_bytes(width, false)), Count::fixed(count), width);
}

std::vector<float> normal(size_t count, float deviation = 1) {
  std::vector<float> values(count);
  for (float& value : values) value = std::normal_distribution<float>(0, deviation)(generator);
  return values;
}

Rows normal_rows(int count, int width, float deviation = 1) {
  const Rows rows = nan_rows(count, width);
  for (int r = 0; r < count; ++r) std::copy_n(normal(width, deviation).begin(), width, rows[r]);
  return rows;
}

int differing(const float* a, const float* b, int count) { return std::memcmp(a, b, 4 * count) != 0; }

void check_products(Pool& pool, Format format, const char* name, double limit) {
  Error plain, gate;
  int changed = 0;
  for (const auto& [count, inputs, outputs] : {std::array{1, 72, 150}, {2, 1, 70}, {7, 200, 131}, {131, 33, 19}}) {
    const std::vector<float> a = normal(outputs * inputs, 1 / std::sqrt(inputs)), b(a.rbegin(), a.rend());
    const Source first{a.data(), outputs, inputs, false}, second{b.data(), outputs, inputs, false};
    const Matrix one(nan_memory(Matrix::bytes(format, outputs, inputs, false)), format, outputs, inputs, false, 1);
    const Matrix two(nan_memory(Matrix::bytes(format, outputs, inputs, true)), format, outputs, inputs, true, 1);
    one.pack(pool, 0, {first}), two.pack(pool, 0, {first, second});
    const Rows x = normal_rows(count, inputs), y = nan_rows(count, outputs), z = nan_rows(count, outputs);
    const Rows alone = nan_rows(1, outputs);
    linear(pool, x, one, {{}, 1, false, false}, y), gated(pool, x, two, Activation::kSilu, z);
    for (int r = 0; r < count; ++r) {
      for (int o = 0; o < outputs; ++o) {
        double g = 0, u = 0;
        for (int k = 0; k < inputs; ++k) g += 1.0 * x[r][k] * a[o * inputs + k], u += 1.0 * x[r][k] * b[o * inputs + k];
        plain.add(y[r][o] - g), gate.add((z[r][o] - g / (1 + std::exp(-g)) * u) / (1 + std::abs(g) + std::abs(u)));
      }
      linear(pool, x.piece(r, 1), one, {{}, 1, false, false}, alone);
      changed += differing(alone[0], y[r], outputs);
      gated(pool, x.piece(r, 1), two, Activation::kSilu, alone);
      changed += differing(alone[0], z[r], outputs);
    }
  }
  std::printf("%s products\n", name);
  report("linear", plain.most, limit), report("gated", gate.most, limit);
  report("rows that differ alone and in company", changed, 0);
}

double level_of(Encoding encoding, int code) {
  if (encoding == Encoding::kInt4 || encoding == Encoding::kInt8) return code;
  const bool fp4 = encoding == Encoding::kFp4;
  const int sign = fp4 ? 8 : 128, steps = fp4 ? 2 : 8, exponent = code % sign / steps, bias = fp4 ? 1 : 7;
  return std::ldexp((exponent > 0) + 1.0 * (code % steps) / steps, std::max(exponent, 1) - bias) *
         (code & sign ? -1 : 1);
}

// Scales are powers of two, in float16.
void check_codes(Pool& pool, Encoding encoding, int group, const char* name) {
  constexpr int kCount = 15, kInputs = 200, kOutputs = 70;
  const bool has_zeros = encoding == Encoding::kInt4 || encoding == Encoding::kInt8;
  const Scheme scheme(encoding, ScaleType::kFloat16, has_zeros, group, kInputs);
  const int bits = bits_of(encoding), width = kInputs * bits / 8, groups = scheme.groups;
  std::vector<uint8_t> values(kOutputs * width), zeros(kOutputs * groups);
  std::vector<uint16_t> scales(zeros.size());
  for (uint8_t& value : values) value = generator() % 127 + generator() % 2 * 128;  // never fp8's NaN
  for (uint8_t& zero : zeros) zero = has_zeros ? generator() % (1 << bits) : 0;
  for (uint16_t& scale : scales) scale = (10 + generator() % 3) << 10;
  Codes codes{{values.data(), kOutputs, width}, {reinterpret_cast<uint8_t*>(scales.data()), kOutputs, 2 * groups}, {}};
  if (has_zeros) codes.zeros = ByteRows{zeros.data(), kOutputs, groups};
  const Rows x = normal_rows(kCount, kInputs), y = nan_rows(kCount, kOutputs);
  std::printf("%s codes\n", name);
  for (const Format format : {Format::kFloat32, Format::kBfloat16}) {
    const Memory memory = nan_memory(Matrix::bytes(format, kOutputs, kInputs, false, scheme));
    const Matrix matrix(memory, format, kOutputs, kInputs, false, 1, scheme);
    matrix.pack_codes(pool, 0, {codes}, {});
    linear(pool, x, matrix, {{}, 1, false, false}, y);
    Error error;
    int changed = 0;
    for (int r = 0; r < kCount; ++r) {
      for (int o = 0; o < kOutputs; ++o) {
        double sum = 0, squares = 0;
        for (int k = 0; k < kInputs; ++k) {
          const int code = values[o * width + k * bits / 8] >> k * bits % 8 & ((1 << bits) - 1),
                    g = o * groups + k / group;
          const double weight = std::ldexp(level_of(encoding, code) - zeros[g], (scales[g] >> 10) - 15);
          sum += weight * x[r][k], squares += weight * weight;
        }
        error.add((y[r][o] - sum) / std::sqrt(squares));
      }
      const Rows fewer = nan_rows(r + 1, kOutputs);
      linear(pool, x.piece(0, r + 1), matrix, {{}, 1, false, false}, fewer);
      changed += differing(fewer[r], y[r], kOutputs);
    }
    report("linear", error.most, format == Format::kFloat32 ? 1e-5 : 5e-2);
    report("rows that differ in less company", changed, 0);
  }
}

// Positions [start, end) of one sequence, in the layout of ops/batch.py. Each token gets a copy of `pick`, if given.
// A state goes on from slot 1, and is left there.
Batch batch_of(int start, int end, const std::vector<int32_t>& table, int vocabulary = 1, const Pick* pick = nullptr) {
  const int count = end - start;
  std::vector<int32_t> words{count, 1, pick ? count : 0, int(table.size())};
  for (int p = start; p < end; ++p) {
    const int slot = table[p / kPage] * kPage + p % kPage;
    words.insert(words.end(), {0, p, slot, 0, slot});
  }
  words.insert(words.end(), {0, start, end, 0, 0, 0, 0, 0, start ? 1 : kNullSlot, 1, end, kNullSlot, 0});
  for (int row = 0; row < count; ++row) {
    Pick record = pick ? *pick : Pick{};
    record.row = record.key_low = row;
    words.resize(words.size() + sizeof record / 4);
    std::memcpy(&words[words.size() - sizeof record / 4], &record, sizeof record);
  }
  words.insert(words.end(), table.begin(), table.end());
  Batch batch(count, 1, count, kPage, vocabulary);
  batch.upload(words.data(), words.size());
  return batch;
}

void check_attention(Pool& pool, CacheFormat format, const char* name, double limit) {
  constexpr int kLength = 53, kHeads = 6, kKvHeads = 2, kDim = 24, kWidth = kHeads * kDim;
  const std::vector<int32_t> table{3, 1, 4, 2};
  const Rows queries = nan_rows(kLength, kWidth), sinks = normal_rows(1, kHeads);
  const Rows whole = nan_rows(kLength, kWidth), alone = nan_rows(1, kWidth);
  Error error;
  int changed = 0;
  for (const auto& [window, latent] : {std::pair(0, false), {11, false}, {0, true}, {11, true}}) {
    Attention attention{0.2f, true, false, window, {}, {}, {}};
    if (latent) attention.cap = 1.5f, attention.sinks = sinks;
    const Rows qkv = normal_rows(kLength, (kHeads + (latent ? 1 : 2) * kKvHeads) * kDim);
    const size_t bytes = 5 * Cache::page_bytes(format, kKvHeads, kDim, latent);
    const Cache cache(nan_memory(bytes), format, 5, kPage, kKvHeads, kDim, window > 0, latent);
    const Cache growing(nan_memory(bytes), format, 5, kPage, kKvHeads, kDim, window > 0, latent);
    const Batch prompt = batch_of(0, kLength, table);
    rotate_and_cache(pool, {qkv, cache, {}, queries}, prompt), attend(pool, queries, cache, prompt, attention, whole);
    for (int p = 0; p < kLength; ++p) {
      const Batch token = batch_of(p, p + 1, table);
      rotate_and_cache(pool, {qkv.piece(p, 1), growing, {}, queries.piece(p, 1)}, token);
      attend(pool, queries.piece(p, 1), growing, token, attention, alone);
      changed += differing(alone[0], whole[p], kWidth);
      for (int head = 0; head < kHeads; ++head) {
        const int key = kWidth + head / (kHeads / kKvHeads) * kDim, value = latent ? key : key + kKvHeads * kDim;
        double mixed[kDim] = {}, total = latent ? std::exp(double{sinks[0][head]}) : 0;
        for (int seen = window ? std::max(0, p + 1 - window) : 0; seen <= p; ++seen) {
          double score = 0;
          for (int d = 0; d < kDim; ++d) score += 1.0 * qkv[p][head * kDim + d] * qkv[seen][key + d];
          score *= attention.scale;
          const double weight = std::exp(latent ? 1.5 * std::tanh(score / 1.5) : score);
          for (int d = 0; d < kDim; ++d) mixed[d] += weight * qkv[seen][value + d];
          total += weight;
        }
        for (int d = 0; d < kDim; ++d) error.add(whole[p][head * kDim + d] - mixed[d] / total);
      }
    }
  }
  std::printf("%s attention, in caches full of NaN\n", name);
  report("plain, windowed, and latent with cap and sinks", error.most, limit);
  report("rows that differ decoded and in a prompt", changed, 0);
}

void check_scan(Pool& pool) {
  constexpr int kLength = 21, kKeyDim = 10, kHeads = 2, kValueDim = 37, kTaps = 4, kWidth = kHeads * kValueDim;
  const DeltaShape shape(1, kKeyDim, kHeads, kValueDim, kTaps);
  const Delta delta{shape, normal_rows(kTaps, shape.channels), nan_rows(1, kHeads), normal_rows(1, kHeads)};
  delta.rate[0][0] = 0.05f, delta.rate[0][1] = 2;
  const State state(nan_memory(8 * shape.slot_size()), 2, shape);
  const Rows x = normal_rows(kLength, shape.channels + 2 * kHeads);
  const Rows whole = nan_rows(kLength, kWidth), alone = nan_rows(1, kWidth);
  scan(pool, x, delta, state, batch_of(0, kLength, {1, 2}), whole);
  double columns[kWidth][kKeyDim] = {};
  Error error;
  int changed = 0;
  for (int p = 0; p < kLength; ++p) {
    scan(pool, x.piece(p, 1), delta, state, batch_of(p, p + 1, {1, 2}), alone);
    changed += differing(alone[0], whole[p], kWidth);
    std::vector<double> mixed(shape.channels);
    for (int c = 0; c < shape.channels; ++c) {
      for (int ago = 0; ago < kTaps && ago <= p; ++ago)
        mixed[c] += 1.0 * delta.convolution[kTaps - 1 - ago][c] * x[p - ago][c];
      mixed[c] /= 1 + std::exp(-mixed[c]);
    }
    double *query = mixed.data(), *key = query + kKeyDim, *values = key + kKeyDim;
    const auto dot = [](const double* a, const double* b) { return std::inner_product(a, a + kKeyDim, b, 0.0); };
    for (double* head : {query, key}) {
      const double length = std::sqrt(dot(head, head) + 1e-6);
      for (int k = 0; k < kKeyDim; ++k) head[k] /= length;
    }
    for (int c = 0; c < kWidth; ++c) {
      const int head = c / kValueDim;
      const double b = x[p][shape.channels + head], a = x[p][shape.channels + kHeads + head];
      for (double& cell : columns[c]) cell *= std::pow(1 + std::exp(a + delta.bias[0][head]), -delta.rate[0][head]);
      const double change = (values[c] - dot(key, columns[c])) / (1 + std::exp(-b));
      for (int k = 0; k < kKeyDim; ++k) columns[c][k] += key[k] * change;
      error.add(whole[p][c] - dot(query, columns[c]) / std::sqrt(kKeyDim));
    }
  }
  report("scan", error.most, 1e-5), report("rows that differ decoded and in a prompt", changed, 0);
}

// The heads are narrower than a vector, and fill their rows to the last byte.
void check_by_head(Pool& pool) {
  constexpr int kCount = 5, kHeads = 64, kInputs = 3, kOutputs = 2;
  constexpr Format kFormat = Format::kFloat32;
  const std::vector<float> weights = normal(kHeads * kOutputs * kInputs);
  const Memory memory = nan_memory(kHeads * Matrix::bytes(kFormat, kOutputs, kInputs, false));
  const Matrix matrix(memory, kFormat, kOutputs, kInputs, false, kHeads);
  for (int h = 0; h < kHeads; ++h) matrix.pack(pool, h, {{&weights[h * kOutputs * kInputs], kOutputs, kInputs, false}});
  const Rows x = normal_rows(kCount, kHeads * kInputs), out = nan_rows(kCount, kHeads * kOutputs);
  by_head(pool, x, matrix, nan_rows(kCount * kHeads, kInputs), out);
  Error error;
  for (int r = 0; r < kCount; ++r) {
    for (int o = 0; o < out.width; ++o) {
      const float* head = x[r] + o / kOutputs * kInputs;
      error.add(out[r][o] - std::inner_product(head, head + kInputs, &weights[o * kInputs], 0.0));
    }
  }
  report("by_head", error.most, 1e-5);
}

void check_norm(Pool& pool, int runs, int run) {
  constexpr int kCount = 7;
  const Rows x = normal_rows(kCount, runs * run), weight = normal_rows(1, run), out = nan_rows(kCount, runs * run);
  norm(pool, x, {weight, 0.25f}, out);
  Error error;
  for (int r = 0; r < kCount; ++r) {
    for (int k = 0; k < x.width; ++k) {
      const float* first = x[r] + k / run * run;
      const double squares = std::inner_product(first, first + run, first, 0.0);
      error.add(out[r][k] - x[r][k] / std::sqrt(squares / run + 0.25) * weight[0][k % run]);
    }
  }
  report(runs > 1 ? "norm, in runs" : "norm", error.most, 1e-5);
}

double noise(const Pick& pick, uint32_t token) {
  const auto mix = [](uint32_t x) {
    x = (x ^ x >> 16) * 0x85EBCA6B, x = (x ^ x >> 13) * 0xC2B2AE35;
    return x ^ x >> 16;
  };
  return -std::log(-std::log(((mix(mix(token ^ pick.key_low) + pick.key_high) >> 9) + 0.5) / (1 << 23)));
}

// The definition in ops/sampling.py, without penalties or masks.
int expected_token(const Pick& pick, const float* logits, int columns) {
  std::vector<int> order(columns);
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](int a, int b) { return logits[a] > logits[b]; });
  if (pick.temperature == 0) return order[0];
  if (pick.top_k) order.resize(pick.top_k);
  const auto z = [&](int token) { return (double{logits[token]} - logits[order[0]]) / pick.temperature; };
  double total = 0, kept = 0;
  for (const int token : order) total += std::exp(z(token));
  int best = order[0];
  for (const int token : order) {
    if (kept >= pick.top_p * total || std::exp(z(token)) < pick.min_p) break;
    kept += std::exp(z(token));
    if (z(token) + noise(pick, token) > z(best) + noise(pick, best)) best = token;
  }
  return best;
}

void check_sampling(Pool& pool) {
  constexpr int kCount = 32, kColumns = 1103;
  Error error;
  int wrong = 0;
  for (const auto& [temperature, top_k, top_p, min_p] :
       {std::array<float, 4>{0, 0, 1, 0}, {1.5, 0, 1, 0}, {2, 9, 0.8, 0}, {1, 0, 0.6, 0}, {1, 0, 1, 0.2}}) {
    const Pick pick{0, kNoToken, 0, 77, 0, 0, 0, 0, -1, 0, temperature, int(top_k), top_p, min_p, 1, 0, 0, 1, 0, {}};
    const Batch batch = batch_of(0, kCount, {1, 2}, kColumns, &pick);
    const Rows logits = normal_rows(kCount, kColumns, 2);
    Picked picked[kCount];
    sample(pool, logits, batch, picked, kCount);
    for (int r = 0; r < kCount; ++r) {
      const int token = expected_token(batch.picks[r], logits[r], kColumns);
      double total = 0;
      for (int k = 0; k < kColumns; ++k) total += std::exp(double{logits[r][k]});
      wrong += picked[r].token != token;
      error.add(picked[r].logprob - (logits[r][token] - std::log(total)));
    }
  }
  report("wrong picks", wrong, 0), report("log-probabilities", error.most, 1e-5);
}

void check_elementary() {
  Error exponential, logarithm;
  for (float x = -87; x < 88; x += 0.013f) exponential.add(exp(x) / std::exp(double{x}) - 1);
  for (float x = FLT_MIN; x < FLT_MAX / 2; x *= 1.013f) logarithm.add(log(x) / std::log(double{x}) - 1);
  logarithm.add(log(1 - 0x1p-24f) / std::log(1 - 0x1p-24) - 1);
  report("exp, relative", exponential.most, 3e-7), report("log, relative", logarithm.most, 3e-7);
  Error hyperbolic, soft;
  for (float size = 1e-9f; size < 80; size *= 1.003f) {
    for (const double x : {size, -size}) {
      hyperbolic.add(tanh(splat(x))[0] / std::tanh(x) - 1),
          soft.add(softplus(splat(x))[0] / std::log1p(std::exp(x)) - 1);
    }
  }
  report("tanh, relative", hyperbolic.most, 1e-6), report("softplus, relative", soft.most, 1e-6);
  report("exp(0) - 1 and exp(-inf)", std::abs(exp(0.f) - 1) + exp(-kInfinity), 0);
}

}  // namespace
}  // namespace PW_ISA

int main() {
  using namespace PW_ISA;
  const FloatMode mode;
  Pool pool(3);
  check_elementary(), check_sampling(pool), check_scan(pool), check_by_head(pool);
  check_norm(pool, 1, 203), check_norm(pool, 64, 3);
  check_products(pool, Format::kFloat32, "float32", 1e-5);
  check_products(pool, Format::kBfloat16, "bfloat16", 3e-2);
  check_products(pool, Format::kInt8, "int8", 8e-2);
  check_codes(pool, Encoding::kInt4, 64, "int4"), check_codes(pool, Encoding::kInt8, 32, "int8");
  check_codes(pool, Encoding::kFp4, 32, "fp4"), check_codes(pool, Encoding::kFp8, 128, "fp8");
  check_attention(pool, CacheFormat::kFloat32, "float32", 1e-5);
  check_attention(pool, CacheFormat::kBfloat16, "bfloat16", 3e-2);
  check_attention(pool, CacheFormat::kInt8, "int8", 5e-2);
  check_attention(pool, CacheFormat::kFp8, "fp8", 3e-1);
  return failures != 0;
}
