// GGML's types and NVFP4: the forms of `Matrix` in ops/matrix.py that are not plain. Their panels, and how to read
// those. A superblock is 256 inputs, or a row's last few, in groups of 16 or 32. Everything keeps its stored width:
//
//   panel:    | block scales | block minima | a header for each group | the codes of each group | next superblock ...
//
// Block scales that are for all inputs stand in the first superblock only. A header has a scale for each column, and a
// minimum if there are any. Two integers of six bits take a byte and a half, and the halves lie as zeros do in codes.h.
//
// Codes are in words of one column, whose four bytes belong to one step of four inputs, or to several:
//
//   4 bits:   | step 0, step 1 | ...                        the earlier step in the low halves
//   5 bits:   the same for the low four bits, and then a word in whose bytes bit s is the fifth of step s
//   6 bits:   | step 0 | step 1 | step 2 |                  each with two bits of step 3 on top
#pragma once

#include <array>

#include "codes.h"

namespace PW_ISA {

constexpr int kSuperblock = 256;
constexpr uint32_t kEachByte = 0x01010101u;

using Levels = std::array<int8_t, 16>;

// What the kernels are compiled for. The types of scales are left to the run.
template <Encoding E, int G, bool M>
struct Form {
  static constexpr Encoding kEncoding = E;
  static constexpr int kInputs = G, kSteps = G / 4, kWords = G * bits_of(E) / 32, kCodeBytes = kWords * kStepBytes;
  static constexpr bool kMinima = M, kLooksUp = E == Encoding::kFp4 || E == Encoding::kTable;

  // A level as it is read, less this, is what a sum takes. It brings levels near enough to 0 for a narrow sum.
  static constexpr int kCenter = E == Encoding::kInt4    ? 0
                                 : E == Encoding::kFp4   ? kFp4Levels[0]
                                 : E == Encoding::kTable ? kMachine.int8_offset
                                                         : 1 << (bits_of(E) - 1);
};

// Calls body(form), or returns false if there is no such form.
template <class Body>
bool with_form(Encoding encoding, int group, bool minima, const Body& body) {
  const auto among = [&](auto... forms) {
    return ((forms.kEncoding == encoding && forms.kInputs == group && forms.kMinima == minima && (body(forms), true)) ||
            ...);
  };
  return among(Form<Encoding::kInt4, 32, true>{}, Form<Encoding::kInt4, 16, true>{}, Form<Encoding::kInt5, 32, true>{},
               Form<Encoding::kInt5, 32, false>{}, Form<Encoding::kInt6, 16, false>{},
               Form<Encoding::kFp4, 16, false>{}, Form<Encoding::kTable, 32, false>{},
               Form<Encoding::kTable, 16, false>{});
}

struct SuperScheme {
  // Without a `block_type` there is one level of scales. With one, they are for `blocks` runs of the inputs.
  SuperScheme(Encoding encoding, int group, int inputs, bool has_minima, ScaleType scale_type,
              std::optional<ScaleType> block_type, int blocks, const std::optional<Levels>& levels)
      : encoding(encoding),
        scale_type(scale_type),
        has_minima(has_minima),
        inputs(dimension(inputs)),
        group(dimension(group)),
        groups(inputs / group),
        blocks(block_type ? dimension(blocks) : 0),
        block_scale_bytes(block_type ? bytes_of(*block_type) : 0),
        block_bytes(kPanel * block_scale_bytes * (1 + has_minima)),
        header_bytes(kPanel *
                     (scale_type == ScaleType::kFloat16 ? 16
                      : has_minima                      ? 6
                                                        : 8) *
                     (1 + has_minima) / 8) {
    require(with_form(encoding, group, has_minima, [](auto) {}), "no such encoding, group and minima");
    require(inputs % kPiece == 0, "the inputs must be a multiple of 32");
    require(scale_type == ScaleType::kFloat16 || scale_type == ScaleType::kInt8 ||
                (scale_type == ScaleType::kFp8 && !has_minima),
            "no such type of scales");
    require(!block_type || block_type == ScaleType::kFloat16 || block_type == ScaleType::kFloat32,
            "no such type of block scales");
    require(this->blocks <= 1 || int64_t{blocks} * kSuperblock == inputs, "a block must be 256 inputs, or all");
    require(levels.has_value() == (encoding == Encoding::kTable), "the levels do not fit the encoding");
    for (int code = 0; code < 16; ++code) {
      table[code] = levels ? (*levels)[code] + kMachine.int8_offset : kFp4Levels[code];
    }
  }

  size_t panel_bytes() const {
    return size_t{1} * blocks * block_bytes +
           size_t{1} * groups * (header_bytes + kPanel * group * bits_of(encoding) / 8);
  }

  Encoding encoding;
  ScaleType scale_type;
  bool has_minima;
  int inputs, group, groups, blocks;
  int block_scale_bytes, block_bytes, header_bytes;  // of one column's; of a superblock's; of a group's
  uint8_t table[16];
};

template <class Body>
void with_form(const SuperScheme& scheme, const Body& body) {
  with_form(scheme.encoding, scheme.group, scheme.has_minima, body);
}

// A checkpoint's matrix. Codes of five or six bits take a byte each.
struct SuperCodes {
  ByteRows values, scales;
  std::optional<ByteRows> minima, block_scales, block_minima;

  void expect(const SuperScheme& scheme, int outputs) const {
    const auto fits = [&](const std::optional<ByteRows>& part, int64_t width) {
      return part ? part->rows == outputs && part->width == width : width == 0;
    };
    const int64_t by_group = scheme.groups * bytes_of(scheme.scale_type),
                  by_block = scheme.blocks * scheme.block_scale_bytes;
    require(fits(values, scheme.inputs / (bits_of(scheme.encoding) == 4 ? 2 : 1)), "the codes have the wrong shape");
    require(fits(scales, by_group) && fits(block_scales, by_block), "the scales have the wrong shape");
    require(fits(minima, by_group * scheme.has_minima) && fits(block_minima, by_block * scheme.has_minima),
            "the minima have the wrong shape");
    if (scheme.scale_type == ScaleType::kFp8) require(largest(scales, 0x7F) != 0x7F, "a scale is NaN");
    if (scheme.scale_type == ScaleType::kInt8 && scheme.has_minima)
      require(largest(scales, 0xFF) < 64 && largest(*minima, 0xFF) < 64, "a scale or minimum does not fit six bits");
  }

 private:
  static uint8_t largest(const ByteRows& rows, uint8_t mask) {
    uint8_t most = 0;
    for (const uint8_t* byte = rows.bytes; byte != rows[rows.rows]; ++byte)
      most = std::max<uint8_t>(most, *byte & mask);
    return most;
  }
};

// Puts one output's codes of a group in the column that starts at `to`.
template <class F>
PW_INLINE void pack_group(F, const uint8_t* from, uint8_t* to) {
  const auto word = [&](int index) PW_LAMBDA { return load<uint32_t>(from + 4 * index); };
  const auto put_word = [&](int index, uint32_t value) PW_LAMBDA { store(to + index * kStepBytes, value); };
  if constexpr (F::kEncoding == Encoding::kInt6) {
    PW_UNROLL for (int step = 0; step < 3; ++step) {
      put_word(step, (word(step) & 63 * kEachByte) | (word(3) << (6 - 2 * step) & 0xC0 * kEachByte));
    }
  } else if constexpr (F::kEncoding == Encoding::kInt5) {
    uint32_t fifths = 0;
    PW_UNROLL for (int step = 0; step < 8; ++step) fifths |= (word(step) >> 4 & kEachByte) << step;
    PW_UNROLL for (int i = 0; i < 4; ++i) {
      put_word(i, (word(2 * i) & 15 * kEachByte) | (word(2 * i + 1) & 15 * kEachByte) << 4);
    }
    put_word(4, fifths);
  } else {
    PW_UNROLL for (int i = 0; i < F::kWords; ++i) put_word(i, interleaved(word(i)));
  }
}

// Puts one output's scale and minimum of a group in a header that was zeroed.
PW_INLINE void pack_header(const SuperScheme& scheme, const SuperCodes& source, int output, int group, uint8_t* header,
                           int column) {
  const uint8_t *scales = source.scales[output], *minima = source.minima ? (*source.minima)[output] : nullptr;
  if (scheme.scale_type == ScaleType::kFloat16) {
    store(header + 2 * column, load<uint16_t>(scales + 2 * group));
    if (minima) store(header + 2 * (kPanel + column), load<uint16_t>(minima + 2 * group));
  } else if (minima) {
    header[column] = scales[group] | minima[group] << 6;
    header[kPanel + column % (kPanel / 2)] |= minima[group] >> 2 << 4 * (column >= kPanel / 2);
  } else {
    header[column] = scales[group] ^ (scheme.scale_type == ScaleType::kInt8) * 128;
  }
}

// Packs the outputs from `first` on. `sources` is the matrix, or the gate and the up matrix.
// The scheme and the source are copied, or each store of a byte would have them read again.
template <class F>
void pack_panel(F form, const SuperScheme scheme, const std::vector<SuperCodes>& sources, int first, uint8_t* panel) {
  const int each = kPanel / sources.size(), size = scheme.block_scale_bytes;
  std::memset(panel, 0, scheme.panel_bytes());
  constexpr int kGroups = kSuperblock / form.kInputs,
                kSourceBytes = form.kInputs / (bits_of(form.kEncoding) == 4 ? 2 : 1);
  for (int block = 0; block * kGroups < scheme.groups; ++block) {
    const int groups = std::min(kGroups, scheme.groups - block * kGroups);
    uint8_t* headers = panel + (block < scheme.blocks) * scheme.block_bytes;
    uint8_t* codes = headers + groups * scheme.header_bytes;
    for (int column = 0; column < kPanel; ++column) {
      const SuperCodes source = sources[column / each];
      const int output = first + column % each;
      if (output >= source.values.rows) continue;
      const auto put_block = [&](const std::optional<ByteRows>& part, int place) {
        if (!part || block >= scheme.blocks) return;
        const uint8_t* from = (*part)[output] + block * size;
        size == 2 ? store(panel + 2 * place, load<uint16_t>(from)) : store(panel + 4 * place, load<uint32_t>(from));
      };
      put_block(source.block_scales, column), put_block(source.block_minima, kPanel + column);
      for (int g = 0, group = block * kGroups; g < groups; ++g, ++group) {
        pack_header(scheme, source, output, group, headers + g * scheme.header_bytes, column);
        pack_group(form, source.values[output] + group * kSourceBytes, codes + g * form.kCodeBytes + 4 * column);
      }
    }
    panel = codes + groups * form.kCodeBytes;
  }
}

inline void pack_panel(const SuperScheme& scheme, const std::vector<SuperCodes>& sources, int first, uint8_t* panel) {
  with_form(scheme, [&](auto form) { pack_panel(form, scheme, sources, first, panel); });
}

// What a group's levels stand for in one panel: a weight is (level − zero) × scale − minimum. The zero is the form's
// centre, unless there are minima.
struct GroupScales {
  Floats scales[kPanelVectors], minima[kPanelVectors];
};

// Goes through P panels, which lie `apart` bytes from one another, a group at a time. Vector v belongs to panel
// v / kPanelVectors.
template <class F, int P = 1>
class GroupReader {
 public:
  static constexpr int kPanels = P;

  GroupReader(const SuperScheme& scheme, const uint8_t* panel, size_t apart = 0)
      : scheme_(&scheme), apart_(apart), codes_(panel) {}

  // Moves a new reader to the start of a group.
  void skip(int groups) {
    const int64_t blocks = groups / kGroups;
    block_ = codes_, group_ = blocks * kGroups;
    codes_ += std::min<int64_t>(blocks, scheme_->blocks) * scheme_->block_bytes;
    codes_ += int64_t{group_} * (scheme_->header_bytes + F::kCodeBytes);
    while (int(group_) < groups) open_group(), close_group();
  }

  PW_INLINE void open_group() {
    if (group_ % kGroups == 0) {
      if (int(group_ / kGroups) < scheme_->blocks) block_ = codes_, codes_ += scheme_->block_bytes;
      header_ = codes_, codes_ += std::min<int>(kGroups, scheme_->groups - group_) * scheme_->header_bytes;
    }
  }

  PW_INLINE void close_group() { ++group_, header_ += scheme_->header_bytes, codes_ += F::kCodeBytes; }

  // Several steps share a word, but no register is free to hold it.
  PW_INLINE void open_step() { codes_ = afresh(codes_); }

  // Four levels in each word.
  PW_INLINE Words levels(int step, int v) const {
    const uint8_t* from = codes_ + v / kPanelVectors * apart_ + v % kPanelVectors * sizeof(Words);
    const auto word = [&](int index) PW_LAMBDA { return load<Words>(from + index * kStepBytes); };
    if constexpr (F::kEncoding == Encoding::kInt6) {
      if (step < 3) return word(step) & 63 * kEachByte;
      return (word(0) >> 6 & 3 * kEachByte) | (word(1) >> 4 & 12 * kEachByte) | (word(2) >> 2 & 48 * kEachByte);
    }
    const Words low = step % 2 ? upper_nibbles(word(step / 2)) : word(step / 2) & 15 * kEachByte;
    if constexpr (F::kEncoding == Encoding::kInt5) {
      return low | ((step < 4 ? word(4) << (4 - step) : word(4) >> (step - 4)) & 16 * kEachByte);
    }
    return F::kLooksUp ? look_up(scheme_->table, low) : low;
  }

  PW_INLINE GroupScales scales(int p) const {
    const uint8_t* from = header_ + p * apart_;
    GroupScales group{};
    if (__builtin_expect(scheme_->scale_type == ScaleType::kFloat16, false)) {
      for_vectors([&](int v, int column) PW_LAMBDA {
        group.scales[v] = from_f16(load<Halves>(from + 2 * column));
        if (F::kMinima) group.minima[v] = from_f16(load<Halves>(from + 2 * (kPanel + column)));
      });
    } else if (F::kMinima) {
      for_vectors([&](int v, int column) PW_LAMBDA {
        const Ints bytes = load_bytes(from + column), halves = load_bytes(from + kPanel + column % (kPanel / 2));
        group.scales[v] = to_floats(bytes & 63);
        group.minima[v] = to_floats(bytes >> 6 | ((column < kPanel / 2 ? halves << 2 : halves >> 2) & 60));
      });
    } else if (scheme_->scale_type == ScaleType::kInt8) {
      for_vectors([&](int v, int column) PW_LAMBDA { group.scales[v] = to_floats(load_bytes(from + column) - 128); });
    } else {
      for_vectors([&](int v, int column)
                      PW_LAMBDA { group.scales[v] = from_fp8(from + column - v % 2 * kLanes, v % 2) * 256; });
    }
    const auto multiply = [&](const auto& block_scales_at) PW_LAMBDA {
      for_vectors([&](int v, int column) PW_LAMBDA {
        group.scales[v] *= block_scales_at(column);
        if (F::kMinima) group.minima[v] *= block_scales_at(kPanel + column);
      });
    };
    if (__builtin_expect(scheme_->block_scale_bytes == 2, true)) {
      multiply([&](int place) PW_LAMBDA { return from_f16(load<Halves>(block_ + p * apart_ + 2 * place)); });
    } else if (scheme_->block_scale_bytes == 4) {
      multiply([&](int place) PW_LAMBDA { return load(block_ + p * apart_ + 4 * place); });
    }
    if (F::kEncoding == Encoding::kFp4) multiply([](int) PW_LAMBDA { return 0.5f; });  // its levels are doubled
    return group;
  }

 private:
  static constexpr unsigned kGroups = kSuperblock / F::kInputs;

  template <class Body>
  static PW_INLINE void for_vectors(const Body& body) {
    PW_UNROLL for (int v = 0; v < kPanelVectors; ++v) body(v, v * kLanes);
  }

  const SuperScheme* scheme_;
  size_t apart_;
  const uint8_t *codes_, *header_ = nullptr, *block_ = nullptr;
  unsigned group_ = 0;
};

// Writes out the weights of a panel's next groups, as `Matrix.dequantized` rounds them: a row of vectors for each
// input.
template <class F>
__attribute__((noinline)) void unpack_weights(GroupReader<F>& from, int groups, Floats* __restrict to) {
  GroupReader<F> reader = from;
  for (; groups > 0; --groups, reader.close_group()) {
    reader.open_group();
    const GroupScales group = reader.scales(0);
    PW_UNROLL for (int step = 0; step < F::kSteps; ++step, to += 4 * kPanelVectors) {
      PW_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        const Words levels = reader.levels(step, v);
        PW_UNROLL for (int k = 0; k < 4; ++k) {
          const Floats scaled = to_floats(weight_byte(levels, k) - (F::kMinima ? 0 : F::kCenter)) * group.scales[v];
          to[k * kPanelVectors + v] = F::kMinima ? scaled - group.minima[v] : scaled;
        }
      }
    }
  }
  from = reader;
}

// to = factor × the weights of one column, with the inputs in their own order.
inline void unpack_column(const SuperScheme& scheme, const uint8_t* panel, int column, const Index& order, float factor,
                          float* to) {
  with_form(scheme, [&](auto form) {
    GroupReader<decltype(form)> reader(scheme, panel);
    Floats weights[form.kInputs][kPanelVectors];
    for (int k = 0; k < scheme.inputs;) {
      unpack_weights(reader, 1, reinterpret_cast<Floats*>(weights));
      for (int i = 0; i < form.kInputs; ++i, ++k) {
        to[order.empty() ? k : order[k]] = factor * weights[i][column / kLanes][column % kLanes];
      }
    }
  });
}

}  // namespace PW_ISA
