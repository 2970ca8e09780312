// Floating-point formats. Their block is a pair of columns, and kLanes rows of it fill two vectors,
// its *parts*. A kernel adds up weights(part) * inputs(pair, part) for each part. `even` and `odd`
// turn two such vectors into one lane a row, for each column of the pair.
#pragma once

#include "formats/block.h"

namespace kt {
namespace {

// A part is a column.
struct F32 : Block {
  KT_INLINE Floats weights(int part) const { return Floats(word(4 * part)); }
  static KT_INLINE Floats inputs(const uint8_t* pair, int part) {
    return splat(load<float>(pair + 4 * part));
  }
  static KT_INLINE Floats even(Floats first, Floats) { return first; }
  static KT_INLINE Floats odd(Floats, Floats second) { return second; }
};

// A part is half of the rows, their columns alternating as in memory, so it widens with no shuffle.
struct ShortFloats : Block {
  static KT_INLINE Floats inputs(const uint8_t* pair, int) {
    using Pairs = uint64_t __attribute__((vector_size(sizeof(Floats))));
    return Floats(load<uint64_t>(pair) - Pairs{});
  }
  static KT_INLINE Floats even(Floats first, Floats second) { return alternate(first, second, 0); }
  static KT_INLINE Floats odd(Floats first, Floats second) { return alternate(first, second, 1); }

 protected:
  KT_INLINE const uint8_t* shorts(int part) const {
    return data + 4 * first_row + 2 * kLanes * part;
  }

 private:
  static KT_INLINE Floats alternate(Floats first, Floats second, int start) {
    Ints lanes;
    KT_UNROLL
    for (int i = 0; i < kLanes; ++i) lanes[i] = start + 2 * i;
    return __builtin_shuffle(first, second, lanes);
  }
};

struct F16 : ShortFloats {
  KT_INLINE Floats weights(int part) const { return load_halves(shorts(part)); }
};

struct BF16 : ShortFloats {
  KT_INLINE Floats weights(int part) const { return Floats(widen_shorts(shorts(part)) << 16); }
};

}  // namespace
}  // namespace kt
