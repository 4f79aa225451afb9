// The sizes and weights of a recurrent layer, and its state. See ops/scan.py.
//
// A column of a head's state depends on no other column. So the state is kept in strips, each small enough to stay in
// the first-level cache while a whole span goes through it, and a lane makes the same sums however spans are cut:
//
//   slot:  | [value head][strip][key_dim][kStrip] | [head][taps − 1][padded width]: the convolution's last inputs |
//
// A plain "head" is a run of channels: the query heads, then the key heads, then the value heads.
#pragma once

#include <tuple>

#include "batch.h"
#include "simd_dots.h"

namespace PW_ISA {

constexpr int kStripVectors = kMachine.panel_vectors;
constexpr int kStrip = kStripVectors * kLanes;

enum class ScanRule { kDelta, kMamba, kConvolution };

struct ScanShape {
  ScanShape(int key_heads, int key_dim, int value_heads, int value_dim, int taps, ScanRule rule)
      : rule(rule),
        key_heads(has_matrices() ? dimension(key_heads) : 0),
        key_dim(has_matrices() ? dimension(key_dim) : 0),
        value_heads(dimension(value_heads)),
        value_dim(dimension(value_dim)),
        taps(dimension(taps)),
        outputs(dimension(int64_t{value_heads} * value_dim)),
        channels(dimension(int64_t{2} * this->key_heads * this->key_dim + outputs)),
        heads(2 * this->key_heads + value_heads),
        strips(ceil_div(value_dim, kStrip)),
        stride(std::max(padded(0), padded(heads - 1))) {
    require(!has_matrices() || value_heads % key_heads == 0, "the value heads must be a multiple of the key heads");
    dimension(int64_t{heads} * stride);
  }

  auto sizes() const { return std::tuple(key_heads, key_dim, value_heads, value_dim, taps, rule); }
  bool has_matrices() const { return rule != ScanRule::kConvolution; }
  int inputs() const {
    return channels + (has_matrices() ? (rule == ScanRule::kDelta ? 2 : 1) * value_heads : 2 * outputs);
  }

  bool is_value(int head) const { return head >= 2 * key_heads; }
  int width(int head) const { return is_value(head) ? value_dim : key_dim; }
  int first_channel(int head) const { return is_value(head) ? channels - (heads - head) * value_dim : head * key_dim; }

  // In floats. A head is padded with zeros.
  size_t padded(int head) const { return round_up(width(head), std::max(kStrip, kSumLanes)); }
  size_t strip_size() const { return size_t(key_dim) * kStrip; }
  size_t history_start(int head) const {
    const int keys = std::min(head, 2 * key_heads);
    return strip_size() * value_heads * strips + (taps - 1) * (keys * padded(0) + (head - keys) * padded(heads - 1));
  }
  size_t slot_size() const { return history_start(heads); }

  const ScanRule rule;
  const int key_heads, key_dim, value_heads, value_dim, taps;
  const int outputs, channels, heads, strips;
  const size_t stride;  // the widest padded head
};

struct ScanWeights {
  ScanShape shape;
  Rows by_channel;  // [taps + 1, channels]: the convolution, and then its bias
  Rows by_head;     // [3, value_heads]

  float rate(int head) const { return by_head[0][head]; }
  float step_bias(int head) const { return by_head[1][head]; }
  float skip(int head) const { return by_head[2][head]; }
};

class State {
 public:
  State(Memory memory, int slots, ScanShape shape)
      : shape(shape),
        slots(dimension(slots)),
        memory_(memory),
        data_(reinterpret_cast<float*>(memory.holding(slots, 4 * shape.slot_size()))),
        slot_size_(shape.slot_size()) {}

  // Both are null for the null slot. Strips are numbered through all value heads.
  float* strip(int slot, int index) const { return at(slot, index * shape.strip_size()); }
  float* history(int slot, int head) const { return at(slot, shape.history_start(head)); }

  const ScanShape shape;
  const int slots;

 private:
  float* at(int slot, size_t offset) const { return slot == kNullSlot ? nullptr : data_ + slot * slot_size_ + offset; }

  Memory memory_;
  float* data_;
  size_t slot_size_;
};

}  // namespace PW_ISA
