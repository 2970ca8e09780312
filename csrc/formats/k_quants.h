// The K formats: 256 columns under one float factor, with an integer scale for each group.
#pragma once

#include "formats/block.h"

namespace kt {
namespace {

// Within each 128 columns, column c is in byte c % 32 of a run of bit pairs.
KT_INLINE Words bit_pairs(const Block& block, int offset, int g, int w) {
  return block.byte_fields(offset + g / 8 * 32 + g % 2 * 16 + 4 * w, g % 8 / 2 * 2, 2);
}

// 16 bytes with a scale under a min, 64 bytes of bit pairs, half factor, half min_factor
struct Q2_K : Block {
  static constexpr Shape kShape{
      .columns = 256, .group_columns = 16, .max_code = 3, .has_min = true, .max_scale = 15};
  KT_INLINE Floats factor() const { return low_halves(word(80)); }
  KT_INLINE Floats min_factor() const { return low_halves(word(80) >> 16); }
  KT_INLINE Ints scale(int g) const { return bits(0, 8 * g, 4); }
  KT_INLINE Ints min(int g) const { return bits(0, 8 * g + 4, 4); }
  KT_INLINE Words codes(int g, int w) const { return bit_pairs(*this, 16, g, w); }
};

// 32 bytes of third bits (column c in byte c % 32), 64 bytes of bit pairs, the scales' low nibbles
// (8 bytes) and high pairs (4 bytes), half factor
struct Q3_K : Block {
  static constexpr Shape kShape{.columns = 256, .group_columns = 16, .max_code = 7, .bias = 4};
  KT_INLINE Floats factor() const { return half(108); }
  KT_INLINE Ints scale(int g) const {
    const Words four =
        byte_fields(96 + g % 8 / 4 * 4, g / 8 * 4, 4) | byte_fields(104, g / 4 * 2, 2, 4);
    return Ints(four >> g % 4 * 8 & 0xFF) - 32;
  }
  KT_INLINE Words codes(int g, int w) const {
    return bit_pairs(*this, 32, g, w) | byte_fields(g % 2 * 16 + 4 * w, g / 2, 1, 2);
  }
};

// half factor, half min_factor, 12 bytes of 6-bit scales and mins, 128 bytes of nibbles.
// Each run of 32 bytes holds an even group in its low nibbles and the next in its high ones.
struct Q4_K : Block {
  static constexpr Shape kShape{
      .columns = 256, .group_columns = 32, .max_code = 15, .has_min = true};
  KT_INLINE Floats factor() const { return low_halves(word(0)); }
  KT_INLINE Floats min_factor() const { return low_halves(word(0) >> 16); }
  KT_INLINE Ints scale(int g) const { return Ints(six_bits(4, 0, g) >> g % 4 * 8 & 0xFF); }
  KT_INLINE Ints min(int g) const { return Ints(six_bits(8, 4, g) >> g % 4 * 8 & 0xFF); }
  KT_INLINE Words scales(int g, int h) const { return byte_pair(six_bits(4, 0, g), g % 4, h % 4); }
  KT_INLINE Words mins(int g, int h) const { return byte_pair(six_bits(8, 4, g), g % 4, h % 4); }
  KT_INLINE Words codes(int g, int w) const {
    return byte_fields(16 + g / 2 * 32 + 4 * w, g % 2 * 4, 4);
  }

  // Groups 0-3 are the low 6 bits of the bytes at `offset`. Groups 4-7 join those bytes' top 2 bits
  // to a nibble of the bytes at 12. This gives the four that include group `g`.
  KT_INLINE Words six_bits(int offset, int nibble, int g) const {
    return g < 4 ? byte_fields(offset, 0, 6)
                 : byte_fields(12, nibble, 4) | byte_fields(offset, 6, 2, 4);
  }
};

// As Q4_K, with 32 bytes of fifth bits (column c in byte c % 32) before the nibbles.
struct Q5_K : Q4_K {
  static constexpr Shape kShape{
      .columns = 256, .group_columns = 32, .max_code = 31, .has_min = true};
  KT_INLINE Words codes(int g, int w) const {
    return byte_fields(48 + g / 2 * 32 + 4 * w, g % 2 * 4, 4) | byte_fields(16 + 4 * w, g, 1, 4);
  }
};

// 128 bytes of low nibbles, 64 bytes of high bit pairs, 16 signed scales, half factor.
// Within each 128 columns, column c is in nibble byte c % 64 and in bit-pair byte c % 32.
struct Q6_K : Block {
  static constexpr Shape kShape{.columns = 256, .group_columns = 16, .max_code = 63, .bias = 32};
  KT_INLINE Floats factor() const { return half(208); }
  KT_INLINE Ints scale(int g) const { return signed_byte(192, g); }
  KT_INLINE Words scales(int g, int h) const {
    const Words four = word(192 + g / 4 * 4);
    const Words high = g == h ? repeat_byte(four, g % 4) : byte_pair(four, g % 4, h % 4) << 8;
    return Words(SignedShorts(high) >> 8);
  }
  KT_INLINE Words codes(int g, int w) const {
    const int c = g % 8 * 16 + 4 * w;
    return byte_fields(g / 8 * 64 + c % 64, c / 64 * 4, 4) |
           byte_fields(128 + g / 8 * 32 + c % 32, c / 32 * 2, 2, 4);
  }
};

}  // namespace
}  // namespace kt
