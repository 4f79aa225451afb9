// The layouts that matrix products read: weights are packed at load, and inputs are packed (staged) for each product.
//
// A matrix is a row of panels, each `kPanel` outputs wide and contiguous, so a product reads memory straight through.
// A gated matrix has gate columns in the first half of each panel and the matching up columns in the second.
// In int8, each run of four groups is rotated and has its own scale, on both sides (see rotation.h):
//
//   panel:  | a float32 scale for each column | 16 steps of words for each group | next run ...
//   input:  | a group's 64 bytes | scale | correction |
//
// Inputs are staged a group at a time in every format, so that a tile finds all of its rows from one address:
//
//   | row 0, group 0 | row 1, group 0 | ... | row 0, group 1 | ...
#pragma once

#include <variant>

#include "pool.h"
#include "rotation.h"
#include "rows.h"
#include "superblocks.h"

namespace PW_ISA {

constexpr int kGroupSteps = kGroup / Int8::kPack, kGroupBytes = kGroupSteps * kStepBytes;
constexpr int kScaleBytes = 4 * kPanel, kRotatedRunBytes = kScaleBytes + kRunGroups * kGroupBytes;
static_assert(Rows::kPadding % kPanel == 0 && Rows::kPadding % kGroup == 0);

// A run's scale is in its first group. So is its correction, unless sums are narrow and each group needs its own.
struct StagedGroup {
  int8_t values[kGroup];
  float scale;
  uint32_t correction;  // cancels the weights' offset
};

// A checkpoint's [outputs, inputs] matrix, contiguous.
struct Source {
  const void* values;
  int64_t outputs, inputs;
  bool bf16;

  // One output's weights as float32, followed by zeros up to a whole group. Outputs past the last are all zeros.
  void read(int output, float* to) const {
    const int64_t count = output < outputs ? inputs : 0;
    if (bf16) {
      const uint16_t* from = static_cast<const uint16_t*>(values) + output * count;
      for (int64_t i = 0; i < count; ++i) store(to + i, uint32_t{from[i]} << 16);
    } else {
      std::copy_n(static_cast<const float*>(values) + output * count, count, to);
    }
    std::fill(to + count, to + round_up(inputs, kGroup), 0.f);
  }
};

// How a matrix's codes are laid out, if it has any: see codes.h and superblocks.h.
using Layout = std::variant<std::monostate, Scheme, SuperScheme>;

// One or more packed matrices (copies) of one shape, such as one for each expert. If they hold quantized codes,
// the format only says whether products may round their inputs.
class Matrix {
 public:
  static size_t bytes(Format format, int outputs, int inputs, bool gated, const Layout& layout = {}) {
    return panels_of(outputs, gated) * panel_bytes_of(format, inputs, layout);
  }

  Matrix(Memory memory, Format format, int outputs, int inputs, bool gated, int copies, const Layout& layout = {})
      : format(format),
        scheme(held<Scheme>(layout)),
        super_scheme(held<SuperScheme>(layout)),
        outputs(outputs),
        inputs(inputs),
        gated(gated),
        copies(dimension(copies)),
        panels(panels_of(outputs, gated)),
        panel_bytes(panel_bytes_of(format, inputs, layout)),
        memory_(memory),
        data_(memory.holding(copies, panels * panel_bytes)),
        orders_(std::make_shared<std::vector<Index>>(copies)) {}

  bool has_codes() const { return scheme || super_scheme; }

  uint8_t* panel(int copy, int index) const { return data_ + (int64_t{copy} * panels + index) * panel_bytes; }

  // The input that each place in a panel is for. Empty: as they come.
  const Index& input_order(int copy) const { return (*orders_)[copy]; }

  // `sources` is the matrix, or the gate and the up matrix.
  void pack(Pool& pool, int copy, const std::vector<Source>& sources) const {
    require(!has_codes() && 0 <= copy && copy < copies && sources.size() == (gated ? 2 : 1), "no such matrix");
    for (const Source& source : sources) require(source.outputs == outputs && source.inputs == inputs, "wrong shape");
    const int each = kPanel / sources.size();
    pool.reserve(4 * round_up(inputs, kGroup));
    for_fresh_panels(pool, [&](int begin, int end, Worker& worker) {
      float* weights = reinterpret_cast<float*>(worker.scratch());
      for (int index = begin; index < end; ++index) {
        for (int column = 0; column < kPanel; ++column) {
          sources[column / each].read(index * each + column % each, weights);
          with_format(format, [&](auto f) { pack_column(f, weights, panel(copy, index), column); });
        }
      }
    });
  }

  void pack_codes(Pool& pool, int copy, const std::vector<Codes>& sources, const Index& order) const {
    pack_by(scheme, pool, copy, sources, order);
  }

  void pack_codes(Pool& pool, int copy, const std::vector<SuperCodes>& sources, const Index& order) const {
    pack_by(super_scheme, pool, copy, sources, order);
  }

  // to = scale × one output's weights. This is how a tied head serves as the embedding.
  void unpack(int output, float scale, float* to) const {
    const uint8_t* from = panel(0, output / kPanel);
    if (scheme) return unpack_column(*scheme, from, output % kPanel, input_order(0), scale, to);
    if (super_scheme) return unpack_column(*super_scheme, from, output % kPanel, input_order(0), scale, to);
    with_format(format, [&](auto f) { read_column(f, from, output % kPanel, scale, to); });
  }

  const Format format;
  const std::optional<Scheme> scheme;
  const std::optional<SuperScheme> super_scheme;
  const int outputs, inputs;
  const bool gated;
  const int copies, panels;
  const size_t panel_bytes;

 private:
  template <class S>
  static std::optional<S> held(const Layout& layout) {
    return std::holds_alternative<S>(layout) ? std::optional(std::get<S>(layout)) : std::nullopt;
  }

  template <class S, class C>
  void pack_by(const std::optional<S>& layout, Pool& pool, int copy, const std::vector<C>& sources,
               const Index& order) const {
    require(layout && 0 <= copy && copy < copies && sources.size() == (gated ? 2 : 1), "no such matrix");
    for (const C& source : sources) source.expect(*layout, outputs);
    require(order.empty() || int(order.size()) == inputs, "the input order has the wrong length");
    for (const int input : order) require(0 <= input && input < inputs, "the input order is out of range");
    (*orders_)[copy] = order;
    const int each = kPanel / sources.size();
    for_fresh_panels(pool, [&](int begin, int end, Worker&) {
      for (int index = begin; index < end; ++index) pack_panel(*layout, sources, index * each, panel(copy, index));
    });
  }

  // A panel is first written by the thread that will read it, for NUMA. For experts that depends on the routing.
  template <class Body>
  void for_fresh_panels(Pool& pool, const Body& body) const {
    copies == 1 ? pool.for_own_ranges(panels, body) : pool.for_ranges(panels, 1, body);
  }

  static int panels_of(int outputs, bool gated) { return ceil_div(dimension(outputs), gated ? kPanel / 2 : kPanel); }

  static size_t panel_bytes_of(Format format, int inputs, const Layout& layout) {
    const auto bytes_in = [&](const auto& scheme) {
      require(scheme.inputs == inputs, "the scheme is for another number of inputs");
      return scheme.panel_bytes();
    };
    if (const auto* plain = std::get_if<Scheme>(&layout)) return bytes_in(*plain);
    if (const auto* super = std::get_if<SuperScheme>(&layout)) return bytes_in(*super);
    const size_t terms = dimension(inputs);
    if (format == Format::kInt8)
      return ceil_div(terms, kRotatedRun) * kScaleBytes + ceil_div(terms, kGroup) * kGroupBytes;
    if (format == Format::kFloat32) return terms * kStepBytes;
    return round_up(terms, kHasAmx ? 32 : 2) / 2 * kStepBytes;  // AMX reads 16 steps at once
  }

  static void scatter(const void* words, int steps, uint8_t* to) {
    for (int step = 0; step < steps; ++step) {
      std::memcpy(to + int64_t{step} * kStepBytes, static_cast<const uint8_t*>(words) + 4 * step, 4);
    }
  }

  // This overwrites `weights`.
  template <class F>
  void pack_column(F, float* weights, uint8_t* panel, int column) const {
    const int steps = panel_bytes / kStepBytes;
    for (int k = 0; k < steps * F::kPack; k += kLanes)
      put(reinterpret_cast<typename F::Stored*>(weights) + k, load(weights + k));
    scatter(weights, steps, panel + 4 * column);
  }

  void pack_column(Int8, float* weights, uint8_t* panel, int column) const {
    for_rotated_runs(inputs, [&](int first, auto groups) {
      Group x[groups];
      read_rotated(weights, first, inputs, x);
      const float scale = scale_for<false>(x), inverse = inverse_of(scale);
      uint8_t bytes[groups][kGroup];
      for_tile<groups, kGroupVectors>(
          [&](int g, int v) { round_to_bytes(bytes[g] + v * kLanes, x[g][v] * inverse, kMachine.int8_offset); });
      uint8_t* run = panel + int64_t{first} / kRotatedRun * kRotatedRunBytes + 4 * column;
      store(run, scale / kRotationGain);
      scatter(bytes, groups * kGroupSteps, run + kScaleBytes);
    });
  }

  static float widen(float x) { return x; }
  static float widen(uint16_t x) { return from_bf16(Halves{x})[0]; }

  template <class F>
  void read_column(F, const uint8_t* panel, int column, float factor, float* to) const {
    using Stored = typename F::Stored;
    for (int64_t k = 0; k < inputs; ++k) {
      const uint8_t* word = panel + k / F::kPack * kStepBytes + 4 * column;
      to[k] = factor * widen(load<Stored>(word + k % F::kPack * sizeof(Stored)));
    }
  }

  void read_column(Int8, const uint8_t* panel, int column, float factor, float* to) const {
    for_rotated_runs(inputs, [&](int first, auto groups) {
      const uint8_t* run = panel + int64_t{first} / kRotatedRun * kRotatedRunBytes + 4 * column;
      float levels[groups * kGroup];
      for (int k = 0; k < groups * kGroup; ++k)
        levels[k] = int8_t(run[kScaleBytes + k / 4 * kStepBytes + k % 4] - kMachine.int8_offset);
      Group x[groups];
      std::memcpy(x, levels, sizeof x);
      spread(x), flip_signs(x);
      for_tile<groups, kGroupVectors>([&](int g, int v) {
        store_only(to, first + g * kGroup + v * kLanes, inputs, x[g][v] * load<float>(run) * factor);
      });
    });
  }

  Memory memory_;
  uint8_t* data_;
  std::shared_ptr<std::vector<Index>> orders_;
};

template <class F>
constexpr int kStagedGroupBytes = std::is_same_v<F, Int8> ? sizeof(StagedGroup) : kGroup * sizeof(typename F::Staged);

// Bytes from one group of a block's staged rows to the next: an odd number of lines, to use all of the cache's sets.
template <class F>
size_t staged_stride(int rows) {
  return (ceil_div(rows * kStagedGroupBytes<F>, kCacheLine) | 1) * kCacheLine;
}

// Stages a row, with its groups `stride` apart.
template <class F>
PW_INLINE void stage(F, const float* row, int inputs, uint8_t* to, size_t stride) {
  for (int first = 0; first < inputs; first += kGroup, to += stride) {
    typename F::Staged* values = reinterpret_cast<typename F::Staged*>(to);
    PW_UNROLL for (int k = 0; k < kGroup; k += kLanes) F::stage(values + k, load_before(row, first + k, inputs));
  }
}

// A run's scale is a long chain of dependent instructions. In two passes over a few runs, the processor overlaps them.
__attribute__((noinline)) inline void stage(Int8, const float* row, int inputs, uint8_t* to, size_t stride) {
  constexpr int kBatch = 4 * kRotatedRun;
  Group rotated[kBatch / kGroup];
  float inverses[kBatch / kRotatedRun];
  const auto group = [&](int g) PW_LAMBDA { return reinterpret_cast<StagedGroup*>(to + g * stride); };
  for (; inputs > 0; inputs -= kBatch, row += kBatch, to += kBatch / kGroup * stride) {
    const int count = std::min(inputs, kBatch);
    for_rotated_runs(count, [&](unsigned first, auto groups) PW_LAMBDA {
      Group x[groups];
      read_rotated(row, first, count, x);
      inverses[first / kRotatedRun] = inverse_of(group(first / kGroup)->scale = scale_for<true>(x));
      for_tile<groups, kGroupVectors>([&](int g, int v) PW_LAMBDA { rotated[first / kGroup + g][v] = x[g][v]; });
    });
    constexpr int kSumGroups = kMachine.narrow_sums ? 1 : kRunGroups;  // that share a correction
    for (int first = 0, groups = ceil_div(count, kGroup); first < groups; first += kSumGroups) {
      const float inverse = inverses[first / kRunGroups];
      Words sums{};
      for (int g = first; g < std::min(first + kSumGroups, groups); ++g) {
        prefetch_bytes<sizeof(Group)>(reinterpret_cast<const uint8_t*>(row + count + g * kGroup));  // the next batch
        PW_UNROLL for (int v = 0; v < kGroupVectors; ++v) sums +=
            round_to_bytes(group(g)->values + v * kLanes, rotated[g][v] * inverse);
      }
      group(first)->correction = correction_for(sums, kMachine.int8_offset);
    }
  }
}

}  // namespace PW_ISA
