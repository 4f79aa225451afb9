// Matrices that arrive quantized, as `Matrix` in ops/matrix.py defines them: their panels, and how to read those.
//
// Everything keeps the width that it came in. A group is a whole number of runs, of 64 inputs if it can be and of 32
// otherwise, and a run is one or two pieces of 32.
//
//   panel:   | a scale for each column | a zero for each, if any | the codes of the group's pieces | next group ...
//
//   4 bits:  | k0 k4  k1 k5  k2 k6  k3 k7 | next column ...      a word for each column; low halves are one step
//   int8:    | k0     k1     k2     k3    | next column ...      a word for each column
//   fp8:     | k0 | next column ...                              a byte for each column
//
// 4-bit zeros of the panel's first half of columns lie in the low halves of bytes, and the others in the high halves.
#pragma once

#include "rows.h"
#include "tile.h"

namespace PW_ISA {

using Index = std::vector<int32_t>;

enum class Encoding { kInt4, kInt8, kFp4, kFp8, kInt5, kInt6, kTable };  // the last three: see superblocks.h
enum class ScaleType { kFloat16, kBfloat16, kFloat32, kInt8, kFp8 };     // likewise the last two

constexpr int kPiece = 32;
constexpr int kLongestRun = 2 * kPiece;
constexpr int kInt8Bias = 128 - kMachine.int8_offset;  // taken off int8 codes where the dot product wants them signed

// Twice each E2M1 number, plus 12. So fp4 is read as small unsigned integers with a zero, like int4.
constexpr uint8_t kFp4Levels[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

// The zero that all 4-bit levels are moved to when they are unpacked. No level then falls below 0.
template <Encoding E>
constexpr int kCenter = E == Encoding::kFp4 ? kFp4Levels[0] : 15;

constexpr int bits_of(Encoding encoding) {
  constexpr int kBits[] = {4, 8, 4, 8, 5, 6, 4};
  return kBits[int(encoding)];
}

constexpr int bytes_of(ScaleType type) { return type < ScaleType::kFloat32 ? 2 : type == ScaleType::kFloat32 ? 4 : 1; }

// Calls body(encoding), as a constant.
template <class Body>
void with_encoding(Encoding encoding, const Body& body) {
  with_constant<4>(int(encoding) + 1, [&](auto n) { body(std::integral_constant<Encoding, Encoding(n() - 1)>{}); });
}

struct Scheme {
  Scheme(Encoding encoding, ScaleType scale_type, bool has_zeros, int group, int inputs)
      : encoding(encoding),
        scale_type(scale_type),
        has_zeros(has_zeros),
        inputs(dimension(inputs)),
        groups(ceil_div(inputs, dimension(group))),
        run(groups == 1 || group % kLongestRun == 0 ? kLongestRun : kPiece),
        runs(ceil_div(inputs, run)),
        group_runs(ceil_div(std::min(group, inputs), run)),
        scale_bytes(bytes_of(scale_type)),
        header_bytes(kPanel * scale_bytes + has_zeros * kPanel * bits_of(encoding) / 8),
        run_bytes(run * kPanel * bits_of(encoding) / 8) {
    require(encoding <= Encoding::kFp8 && scale_bytes > 1, "no such plain matrix");
    require(groups == 1 || group % kPiece == 0, "a group must be all of the inputs, or a multiple of 32");
    require(!has_zeros || encoding == Encoding::kInt4 || encoding == Encoding::kInt8, "only integers have zeros");
  }

  size_t panel_bytes() const { return size_t{1} * groups * header_bytes + size_t{1} * runs * run_bytes; }

  Encoding encoding;
  ScaleType scale_type;
  bool has_zeros;
  int inputs, groups, run, runs, group_runs;
  int scale_bytes, header_bytes, run_bytes;
};

// A contiguous array with a row for each output.
struct ByteRows {
  const uint8_t* bytes;
  int64_t rows, width;

  const uint8_t* operator[](int64_t row) const { return bytes + row * width; }
};

// A checkpoint's quantized matrix.
struct Codes {
  ByteRows values, scales;
  std::optional<ByteRows> zeros;

  void expect(const Scheme& scheme, int outputs) const {
    const int bits = bits_of(scheme.encoding);
    require(values.rows == outputs && 8 * values.width == bits * scheme.inputs, "the codes have the wrong shape");
    require(scales.rows == outputs && scales.width == scheme.groups * scheme.scale_bytes,
            "the scales have the wrong shape");
    require(zeros.has_value() == scheme.has_zeros, "the zeros do not fit the scheme");
    if (!zeros) return;
    require(zeros->rows == outputs && zeros->width == scheme.groups, "the zeros have the wrong shape");
    uint8_t all = 0;
    for (const uint8_t* zero = zeros->bytes; zero != (*zeros)[outputs]; ++zero) all |= *zero;
    require(all >> bits == 0, "a zero does not fit the codes' width");
  }
};

// The eight codes of a word, from their order in a file to their order in a panel.
inline uint32_t interleaved(uint32_t word) {
  uint32_t moved = (word ^ word >> 8) & 0x0000FF00u;
  word ^= moved | moved << 8;
  moved = (word ^ word >> 4) & 0x00F000F0u;
  return word ^ (moved | moved << 4);
}

// Puts `count` bytes of one output's codes in a column. Returns whether one of them is fp8's NaN.
template <Encoding E>
bool pack_group(const uint8_t* from, int count, uint8_t* codes, int column) {
  bool nan = false;
  if constexpr (E == Encoding::kFp8) {
    for (int64_t k = 0; k < count; ++k) codes[k * kPanel + column] = from[k], nan |= (from[k] & 0x7F) == 0x7F;
  } else {
    const auto put_word = [&](int64_t at, uint32_t word) {
      store(codes + at * kPanel + 4 * column,
            E == Encoding::kInt8 ? word ^ kInt8Bias * 0x01010101u : interleaved(word));
    };
    int at = 0;
    for (; at + 4 <= count; at += 4) put_word(at, load<uint32_t>(from + at));
    uint32_t tail = 0;
    if (at < count) std::memcpy(&tail, from + at, count - at), put_word(at, tail);
  }
  return nan;
}

// Packs the outputs from `first` on. `sources` is the matrix, or the gate and the up matrix.
inline void pack_panel(const Scheme& scheme, const std::vector<Codes>& sources, int first, uint8_t* panel) {
  std::memset(panel, 0, scheme.panel_bytes());
  const int each = kPanel / sources.size(), bits = bits_of(scheme.encoding);
  const int64_t group_bytes = scheme.group_runs * scheme.run * bits / 8;  // of one output
  with_encoding(scheme.encoding, [&](auto encoding) {
    for (int column = 0; column < kPanel; ++column) {
      const Codes& source = sources[column / each];
      const int output = first + column % each, zero_place = column % (kPanel * bits / 8);
      for (int group = 0; output < source.values.rows && group < scheme.groups; ++group) {
        uint8_t* header = panel + group * (scheme.header_bytes + group_bytes * kPanel);
        const int count = std::min(group_bytes, source.values.width - group * group_bytes);
        const uint8_t* from = source.values[output] + group * group_bytes;
        const bool nan = pack_group<encoding()>(from, count, header + scheme.header_bytes, column);
        // A code that is NaN passes that on to its scale, so that reading need not look for one.
        const uint8_t* scale = source.scales[output] + group * scheme.scale_bytes;
        if (scheme.scale_bytes == 2) store<uint16_t>(header + 2 * column, nan ? 0xFFFF : load<uint16_t>(scale));
        if (scheme.scale_bytes == 4) store<uint32_t>(header + 4 * column, nan ? ~0u : load<uint32_t>(scale));
        if (!source.zeros) continue;
        header[kPanel * scheme.scale_bytes + zero_place] |= (*source.zeros)[output][group]
                                                            << 4 * (column != zero_place);
      }
    }
  });
}

// What a group's levels stand for in one panel: a weight is (level − zero) × scale.
struct Header {
  Floats scales[kPanelVectors], zeros[kPanelVectors];
};

template <Encoding E>
PW_INLINE Header read_header(const Scheme& scheme, const uint8_t* from) {
  Header header;
  const auto fill = [](Floats* to, const auto& at)
                        PW_LAMBDA { PW_UNROLL for (int v = 0; v < kPanelVectors; ++v) to[v] = at(v * kLanes); };
  if (__builtin_expect(scheme.scale_type == ScaleType::kFloat16, true)) {
    fill(header.scales, [&](int column) PW_LAMBDA { return from_f16(load<Halves>(from + 2 * column)); });
  } else if (scheme.scale_type == ScaleType::kBfloat16) {
    fill(header.scales, [&](int column) PW_LAMBDA { return from_bf16(load<Halves>(from + 2 * column)); });
  } else {
    fill(header.scales, [&](int column) PW_LAMBDA { return load(from + 4 * column); });
    from += 2 * kPanel;
  }
  if constexpr (E == Encoding::kFp4 || E == Encoding::kFp8) {
    PW_UNROLL for (Floats& scale : header.scales) scale *= E == Encoding::kFp4 ? 0.5f : 256.f;
    fill(header.zeros, [](int) PW_LAMBDA { return splat(E == Encoding::kFp4 ? kFp4Levels[0] : 0); });
  } else if (__builtin_expect(scheme.has_zeros, true)) {
    fill(header.zeros, [zeros = from + 2 * kPanel](int column) PW_LAMBDA {
      if (E == Encoding::kInt8) return to_floats(load_bytes(zeros + column) - kInt8Bias);
      const Ints both = load_bytes(zeros + column % (kPanel / 2));
      return to_floats(column < kPanel / 2 ? both & 15 : both >> 4);
    });
  } else {
    fill(header.zeros, [](int) PW_LAMBDA { return splat(E == Encoding::kInt4 ? 8 : 128 - kInt8Bias); });
  }
  return header;
}

// Goes through P panels, which lie `apart` bytes from one another, a run at a time. Vector v belongs to panel
// v / kPanelVectors. F says whether a step holds four levels as bytes, one as float32, or two as bfloat16, the earlier
// on top.
template <Encoding E, class F, int P = 1>
class PackedReader {
 public:
  static constexpr int kPanels = P, kPieceBytes = kPiece * kPanel * bits_of(E) / 8;

  PackedReader(const Scheme& scheme, const uint8_t* panel, size_t apart = 0) : scheme(scheme), apart_(apart) {
    for (int p = 0; p < P; ++p) codes_[p] = panel + p * apart;
  }

  // Moves a new reader to the start of a run.
  void skip(int runs) {
    const int64_t groups = runs / scheme.group_runs, within = runs % scheme.group_runs;
    for (auto& codes : codes_) codes += groups * scheme.header_bytes + (runs - within) * scheme.run_bytes;
    if (within) open_run(), runs_left_ -= within - 1;
    for (auto& codes : codes_) codes += within * scheme.run_bytes;
  }

  PW_INLINE void open_run() {
    if (runs_left_-- > 0) return;
    header_ = codes_[0], runs_left_ = scheme.group_runs - 1;
    PW_UNROLL for (auto& codes : codes_) codes += scheme.header_bytes;
  }

  // The parts come to as many bytes as a piece and its header take, and a few more. All at once would stall.
  PW_INLINE void prefetch(int part, int parts) const {
    constexpr int kLines = ceil_div(kPieceBytes + 4 * kPanel, kCacheLine);
    PW_UNROLL for (int line = 0; line < kLines; ++line) {
      if (line * parts / kLines != part) continue;
      PW_UNROLL for (auto codes : codes_) __builtin_prefetch(codes + kStreamAhead / P + line * kCacheLine);
    }
  }

  // Two steps may share a word, but no register is free to hold it.
  PW_INLINE void open_step() { PW_UNROLL for (auto& codes : codes_) codes = afresh(codes); }
  PW_INLINE void close_piece() { PW_UNROLL for (auto& codes : codes_) codes += kPieceBytes; }
  PW_INLINE Header header(int p) const { return read_header<E>(scheme, header_ + p * apart_); }

  PW_INLINE Words levels(int step, int v) const {
    const uint8_t* from = codes_[v / kPanelVectors];
    const int column = v % kPanelVectors * kLanes, fours = step * F::kPack / 4;
    if constexpr (E == Encoding::kFp8) {
      const auto at = [&](int k)
                          PW_LAMBDA { return (Words)from_fp8(from + k * kPanel + column - v % 2 * kLanes, v % 2); };
      return F::kPack == 1 ? at(step) : at(2 * step) | at(2 * step + 1) >> 16;
    }
    Words bytes = load<Words>(from + fours * bits_of(E) / 8 * kStepBytes + 4 * column);
    if constexpr (bits_of(E) == 4) {
      bytes &= fours % 2 ? 0xF0F0F0F0u : 0x0F0F0F0Fu;
      pin(bytes);  // a mask can read its operand from memory, and a shift cannot
      bytes >>= fours % 2 * 4;
    }
    if constexpr (E == Encoding::kFp4) bytes = look_up(kFp4Levels, bytes);
    return F::kPack == 4 ? bytes : (Words)to_floats(weight_byte(bytes, step % 4));
  }

  Scheme scheme;

 private:
  size_t apart_;
  const uint8_t *codes_[P], *header_ = nullptr;
  int runs_left_ = 0;  // in this group
};

// Fetches weights that come later, a share at a time, so that memory works while the tiles compute.
struct Lookahead {
  const uint8_t* next;
  int64_t share;

  PW_INLINE void fetch_share() {
    __builtin_prefetch(next);
    for (int line = kCacheLine; __builtin_expect(line < share, false); line += kCacheLine)
      __builtin_prefetch(next + line);
    next += share;
  }
};

// A reader like `PackedReader`, of runs that `unpack_runs` has written out:
//
//   | header | the steps of one piece or two | next run ...
template <class F>
struct UnpackedReader {
  static constexpr int kPanels = 1, kHeaderVectors = 2 * kPanelVectors,
                       kPieceVectors = kPiece / F::kPack * kPanelVectors;
  const Floats* steps;
  Lookahead ahead;
  const Header* run = nullptr;

  PW_INLINE void prefetch(int part, int) { part ? void() : ahead.fetch_share(); }
  PW_INLINE void open_run() { run = reinterpret_cast<const Header*>(steps), steps += kHeaderVectors; }
  PW_INLINE void open_step() {}
  PW_INLINE void close_piece() { steps += kPieceVectors; }

  // A vector at a time. GCC would copy the whole through the stack in halves, and reading those back stalls.
  PW_INLINE Header header(int) const {
    Header copy;
    PW_UNROLL for (int v = 0; v < kPanelVectors; ++v) copy.scales[v] = run->scales[v], copy.zeros[v] = run->zeros[v];
    return copy;
  }

  PW_INLINE Words levels(int step, int v) const { return (Words)steps[step * kPanelVectors + v]; }
};

// Writes out a panel's next runs. Levels that become floats have their zeros taken off already, and with `kCenters`
// those of 4 bits get `kCenter` for their zero.
template <bool kCenters = false, Encoding E, class F>
__attribute__((noinline)) void unpack_runs(PackedReader<E, F>& from, int runs, Floats* __restrict to) {
  PackedReader<E, F> reader = from;
  for (; runs > 0; --runs) {
    reader.open_run();
    const Header header = reader.header(0);
    PW_UNROLL for (const Floats& scale : header.scales)* to++ = scale;
    PW_UNROLL for (const Floats& zero : header.zeros)* to++ = zero;
    Words moves[kPanelVectors] = {};
    PW_UNROLL for (int v = 0; kCenters && E == Encoding::kInt4 && v < kPanelVectors; ++v) {
      moves[v] = (Words) __builtin_convertvector(float(kCenter<E>) - header.zeros[v], Ints) * 0x01010101u;
    }
    for (int first = 0; first < reader.scheme.run; first += kPiece, reader.close_piece()) {
      PW_UNROLL for (int step = 0; step < kPiece / F::kPack; ++step) {
        PW_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
          const Floats levels = (Floats)(reader.levels(step, v) + moves[v]);
          *to++ = F::kPack == 1 && E != Encoding::kFp8 ? levels - header.zeros[v] : levels;
        }
      }
    }
  }
  from = reader;
}

// to = factor × the weights of one column, with the inputs in their own order.
inline void unpack_column(const Scheme& scheme, const uint8_t* panel, int column, const Index& order, float factor,
                          float* to) {
  with_encoding(scheme.encoding, [&](auto encoding) {
    PackedReader<encoding(), Float32> reader{scheme, panel};
    Floats run[2 + kLongestRun][kPanelVectors];
    const auto at = [&](int row) { return run[row][column / kLanes][column % kLanes]; };
    for (int k = 0; k < scheme.inputs;) {
      unpack_runs(reader, 1, reinterpret_cast<Floats*>(run));
      for (int i = 0; i < scheme.run && k < scheme.inputs; ++i, ++k) {
        to[order.empty() ? k : order[k]] = factor * (at(2 + i) * at(0));
      }
    }
  });
}

}  // namespace PW_ISA
