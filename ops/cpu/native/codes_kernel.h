// What quantized.h needs to know of one form of codes in one precision. It is compiled once, whatever their number.
#pragma once

#include "packing.h"

namespace PW_ISA {

// A row is cut into runs, and a run is staged as one or two pieces. The rows of a tile are staged together:
//
//   | row 0, piece 0 | row 1, piece 0 | ... | row 0, piece 1 | ...
//
// A tile's totals are [rows, panels, kPanelVectors]. Whether it decodes or not, it adds the same chain to them.
class CodesKernel {
 public:
  int runs, run_pieces, piece_bytes;
  int run_vectors;     // of a panel, when unpacked
  int tile_rows;       // at most
  int decoding_rows;   // the most in a tile that decodes
  int decoding_tiles;  // the most in a block that decodes

  // How many panels a tile that decodes takes at once, since memory is fastest in several streams. It is 1 in a
  // block of several tiles.
  virtual int panels_at_once(int rows) const = 0;

  // Stages a row, with its pieces `apart` pieces from one another. Returns the unit in which its totals will be.
  virtual float stage(const float* row, uint8_t* to, int apart) const = 0;

  // A tile by whole panels as they are packed, which lie `apart` bytes from one another.
  virtual void decode(int rows, const uint8_t* panel, size_t apart, const uint8_t* inputs, Floats* totals) const = 0;

  // Writes out `count` runs of a panel, from run `first` on.
  virtual void unpack(const uint8_t* panel, int first, int count, Floats* to) const = 0;

  // A tile by runs that were written out. It takes a share from `ahead` for each piece.
  virtual void multiply(int rows, const Floats* stretch, int count, Lookahead ahead, const uint8_t* inputs,
                        Floats* totals) const = 0;

 protected:
  ~CodesKernel() = default;
};

}  // namespace PW_ISA
