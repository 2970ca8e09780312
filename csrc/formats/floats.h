// Floating-point formats. Their block is a pair of columns, and kLanes rows of it fill two vectors,
// its *parts*. A kernel adds up weights(part) * inputs(pair, part) for each part. `even` and `odd`
// turn two such vectors into one lane a row, for each column of the pair.
#pragma once

#include "formats/block.h"

namespace kt {
namespace {

// A part is a column.
struct ColumnParts : Block {
  static KT_INLINE Floats inputs(const uint8_t* pair, int part) {
    return splat(load<float>(pair + 4 * part));
  }
  static KT_INLINE Floats even(Floats first, Floats) { return first; }
  static KT_INLINE Floats odd(Floats, Floats second) { return second; }
};

struct F32 : ColumnParts {
  KT_INLINE Floats weights(int part) const { return Floats(word(4 * part)); }
};

struct BF16 : ColumnParts {
  KT_INLINE Floats weights(int part) const {
    return Floats(part ? word(0) & 0xFFFF0000 : word(0) << 16);
  }
};

// A part is half of the rows, their columns alternating as in memory, so it widens with no shuffle.
struct F16 : Block {
  KT_INLINE Floats weights(int part) const {
    return load_halves(data + 4 * first_row + 2 * kLanes * part);
  }
  static KT_INLINE Floats inputs(const uint8_t* pair, int) {
    using Pairs = uint64_t __attribute__((vector_size(sizeof(Floats))));
    return Floats(load<uint64_t>(pair) - Pairs{});
  }
  static KT_INLINE Floats even(Floats first, Floats second) { return alternate(first, second, 0); }
  static KT_INLINE Floats odd(Floats first, Floats second) { return alternate(first, second, 1); }

 private:
  static KT_INLINE Floats alternate(Floats first, Floats second, int start) {
    Ints lanes;
    KT_UNROLL
    for (int i = 0; i < kLanes; ++i) lanes[i] = start + 2 * i;
    return __builtin_shuffle(first, second, lanes);
  }
};

}  // namespace
}  // namespace kt
