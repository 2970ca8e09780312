// What a format's unpacker is built from.
//
// An integer format describes one block as groups of unsigned codes:
//
//   weight = factor * scale(group) * (code - bias)  -  min_factor * min(group)
//
// `factor` and `min_factor` are floats; `scale` and `min` are integers that fit in 16 bits, as does
// scale * (code - bias). `codes(group, word)` gives four neighbouring codes, one a byte. A block
// with a single group has no scale(), and its min() is 1. Each lane is a different row. A format
// with a `kCodebook` gives each run's `index(group, run)`, and `codes` gets the values found there.
// One with `column_at(place)` gives the codes of each 16 columns in that order. One that can make
// two neighbouring groups' scales or mins as `pair_of` would, but sooner, has `scales` or `mins`.
#pragma once

#include "formats/layout.h"
#include "isa/isa.h"

namespace kt {
namespace {

struct Shape {
  int columns;
  int group_columns;
  int max_code;
  int bias = 0;
  bool has_min = false;
  int max_scale = 0;  // Given only if scales are never negative, and small.

  int groups = columns / group_columns;
  int group_words = group_columns / 4;
  int group_pairs = (groups + 1) / 2;
};

// Byte i of each lane comes from `set` if bit 4 * nibble + i of `bits` is set, else from `clear`.
KT_INLINE Words select_by_bits(Words bits, int nibble, Words set, Words clear) {
  const Words flags = repeat_byte(bits, nibble / 2) & 0x08040201u << nibble % 2 * 4;
  return Words(Bytes(flags) != 0 ? Bytes(set) : Bytes(clear));
}

template <class Source>
KT_INLINE Words scales_of(const Source& source, int g, int h) {
  if constexpr (requires { &Source::scales; }) {
    return source.scales(g, h);
  } else {
    return pair_of(source.scale(g), source.scale(h));
  }
}

template <class Source>
KT_INLINE Words mins_of(const Source& source, int g, int h) {
  if constexpr (requires { &Source::mins; }) {
    return source.mins(g, h);
  } else {
    return pair_of(source.min(g), source.min(h));
  }
}

// kLanes rows of one interleaved block. Offsets are those of the block in a file.
struct Block {
  const uint8_t* data;
  int first_row;

  KT_INLINE Words word(int offset) const {
    return load<Words>(data + kStripRows * offset + 4 * first_row);
  }

  // The block's short field, as half precision.
  KT_INLINE Floats half(int offset) const {
    return load_halves(data + kStripRows * offset + 2 * first_row);
  }

  // `count` bits from bit `first` of the words that start at `offset`, within one word.
  KT_INLINE Ints bits(int offset, unsigned first, int count) const {
    return Ints(word(offset + first / 32 * 4) >> first % 32 & ((1u << count) - 1));
  }

  KT_INLINE Ints signed_byte(int offset, int index) const {
    return Ints(word(offset + index / 4 * 4) << (24 - index % 4 * 8)) >> 24;
  }

  // From each byte of a word, `count` bits starting at bit `first`, moved to bit `to`.
  KT_INLINE Words byte_fields(int offset, int first, int count, int to = 0) const {
    const Words moved = first >= to ? word(offset) >> (first - to) : word(offset) << (to - first);
    return moved & (((1u << count) - 1) << to) * 0x01010101u;
  }
};

}  // namespace
}  // namespace kt
