// The tile instructions in plain C++, as Intel's manual defines them. amx_instructions.h takes it in under PW_EMULATE.
//
// What would be a fault on the processor throws, and every byte that the processor would touch is touched.

struct Registers {
  Configuration configuration;  // all zeros until it is loaded, and after a release
  Words tiles[8][kMostRows];
};

inline Registers& registers() {
  static thread_local Registers own;
  return own;
}

inline void fault_unless(bool holds, const char* otherwise) {
  if (!holds) throw std::logic_error(otherwise);
}

inline void load_configuration(const Configuration& from) {
  fault_unless(from.palette <= 1, "#GP: no such palette");
  for (int t = 0; from.palette && t < 16; ++t) {
    fault_unless(t >= 14 || !from.reserved[t], "#GP: a reserved byte is set");
    fault_unless(from.rows[t] <= (t < 8 ? 16 : 0) && from.row_bytes[t] <= (t < 8 ? 64 : 0), "#GP: a tile is too large");
    fault_unless(!from.rows[t] == !from.row_bytes[t], "#GP: a tile has rows or columns, but not both");
  }
  registers() = {from.palette ? from : Configuration{}};
}

inline void store_configuration(Configuration& to) { to = registers().configuration; }

// For a test to call. Palette 0 releases the registers.
extern "C" __attribute__((visibility("default"))) void configure_as_another_library(int palette) {
  load_configuration({uint8_t(palette), 0, {}, {8, 8, 8}, {2, 2, 2}});
}

struct Tile {
  explicit Tile(int t) {
    Registers& own = registers();
    rows = own.configuration.rows[t], words = own.configuration.row_bytes[t] / 4, data = own.tiles[t];
    fault_unless(own.configuration.palette && t < 8 && rows, "#UD: the tile is not configured");
    fault_unless(own.configuration.row_bytes[t] % 4 == 0, "#UD: a row is not whole words");
    fault_unless(!own.configuration.start_row, "the first rows would be skipped");
  }

  int rows, words;
  Words* data;
};

template <int T>
void zero_tile() {
  std::memset(Tile(T).data, 0, kMostRows * sizeof(Words));
}

template <int T, bool kPasses = false>
void load_tile(const void* from, size_t stride) {
  const Tile tile(T);
  zero_tile<T>();
  for (int r = 0; r < tile.rows; ++r)
    std::memcpy(tile.data + r, static_cast<const uint8_t*>(from) + r * stride, 4 * tile.words);
}

template <int T>
void store_tile(void* to, size_t stride) {
  const Tile tile(T);
  for (int r = 0; r < tile.rows; ++r)
    std::memcpy(static_cast<uint8_t*>(to) + r * stride, tile.data + r, 4 * tile.words);
}

// Even and odd terms are summed apart, then together, and only then added to what was there. A product of two bfloat16
// is exact in float32, so it needs no fusing. Denormals are flushed by the kernels' own mode.
__attribute__((optimize("O3"))) inline void dot_rows(Dot dot, const Tile& sums, const Tile& inputs,
                                                     const Tile& weights) {
  fault_unless(sums.rows == inputs.rows && sums.words == weights.words && inputs.words == weights.rows,
               "#UD: the shapes do not fit");
  for (int r = 0; r < sums.rows; ++r) {
    Floats even{}, odd{};
    for (int k = 0; k < inputs.words; ++k) {
      const Words x = Words{} + inputs.data[r][k], w = weights.data[k];
      if (dot == Dot::kBfloat16) {
        even += (Floats)(x << 16) * (Floats)(w << 16);
        odd += (Floats)(x & 0xFFFF0000u) * (Floats)(w & 0xFFFF0000u);
        continue;
      }
      for (int shift = 0; shift < 32; shift += 8) {
        const Words weight = dot == Dot::kSigned ? (Words)((Ints)(w << shift) >> 24) : w << shift >> 24;
        sums.data[r] += weight * (Words)((Ints)(x << shift) >> 24);
      }
    }
    if (dot == Dot::kBfloat16) sums.data[r] = (Words)((Floats)sums.data[r] + (even + odd));
  }
}

template <Dot D, int Sums, int Inputs, int Weights>
void dot_tiles() {
  static_assert(Sums != Inputs && Sums != Weights && Inputs != Weights, "#UD: a tile is named twice");
  dot_rows(D, Tile(Sums), Tile(Inputs), Tile(Weights));
}
