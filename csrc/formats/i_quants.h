// The IQ formats of 256 columns. Most look up runs of 8 or 4 columns in a codebook.
#pragma once

#include "formats/codebooks.h"
#include "formats/small_blocks.h"

namespace kt {
namespace {

// half factor, 16 bits with the top two of each scale, their low nibbles, 8 groups as in IQ4_NL
struct IQ4_XS : Block {
  static constexpr Shape kShape{.columns = 256, .group_columns = 32, .max_code = 241, .bias = 128};
  KT_INLINE Floats factor() const { return low_halves(word(0)); }
  KT_INLINE Ints scale(int g) const {
    return (bits(4, 4 * g, 4) | bits(0, 16 + 2 * g, 2) << 4) - 32;
  }
  KT_INLINE Words codes(int g, int w) const {
    return look_up(kNonLinear, nibbles(*this, 8 + 16 * g, w));
  }
};

// 64 plus or minus each magnitude, by nibble `nibble` of `signs`.
KT_INLINE Words signed_codes(Words magnitudes, Words signs, int nibble) {
  return select_by_bits(signs, nibble, 0x40404040 - magnitudes, 0x40404040 + magnitudes);
}

// Sets the top bit of each byte so that the byte has an even number of ones.
KT_INLINE Words with_parity(Words sevens) {
  constexpr ByteTable kOdd = {0, 128, 128, 0, 128, 0, 0, 128, 128, 0, 0, 128, 0, 128, 128, 0};
  return sevens | look_up(kOdd, (sevens ^ sevens >> 4) & 0x0F0F0F0F);
}

// The signs of 32 columns, from four runs of seven bits.
KT_INLINE Words spread_signs(Words packed) {
  const Words pairs = (packed & 0x3FFF) | (packed << 2 & 0x3FFF0000);
  return with_parity((pairs & 0x007F007F) | (pairs << 1 & 0x7F007F00));
}

// half factor; then for each group 4 indices, and a word of 28 sign bits under a 4-bit scale
struct IQ2_XXS : Block {
  static constexpr const auto& kCodebook = codebooks.iq2_xxs;
  static constexpr Shape kShape{.columns = 256, .group_columns = 32, .max_code = 107, .bias = 64};
  KT_INLINE Floats factor() const { return half(0) * 0.125f; }
  KT_INLINE Ints scale(int g) const { return 2 * bits(6 + 8 * g, 28, 4) + 1; }
  KT_INLINE Ints index(int g, int run) const { return bits(2 + 8 * g, 8 * run, 8); }
  KT_INLINE Words codes(int g, int w, Words found) const {
    return signed_codes(found, spread_signs(word(6 + 8 * g)), w);
  }
};

// half factor, 32 times a 9-bit index under 7 sign bits, 16 nibble scales
struct IQ2_XS : Block {
  static constexpr const auto& kCodebook = codebooks.iq2_xs;
  static constexpr Shape kShape{.columns = 256, .group_columns = 16, .max_code = 107, .bias = 64};
  KT_INLINE Floats factor() const { return half(0) * 0.125f; }
  KT_INLINE Ints scale(int g) const { return 2 * bits(66, 4 * g, 4) + 1; }
  KT_INLINE Ints index(int g, int run) const { return bits(2 + 4 * g, 16 * run, 9); }
  KT_INLINE Words codes(int g, int w, Words found) const {
    const Words signs = with_parity(word(2 + 4 * g) >> 9 & 0x007F007F);
    return signed_codes(found, signs, w / 2 * 4 + w % 2);
  }
};

// half factor, 32 low index bytes, 256 sign bits, 32 high index bit pairs, 16 nibble scales
struct IQ2_S : Block {
  static constexpr const auto& kCodebook = codebooks.iq2_s;
  static constexpr Shape kShape{.columns = 256, .group_columns = 16, .max_code = 107, .bias = 64};
  KT_INLINE Floats factor() const { return half(0) * 0.125f; }
  KT_INLINE Ints scale(int g) const { return 2 * bits(74, 4 * g, 4) + 1; }
  KT_INLINE Ints index(int g, int run) const {
    return bits(2, 16 * g + 8 * run, 8) | bits(66, 4 * g + 2 * run, 2) << 8;
  }
  KT_INLINE Words codes(int g, int w, Words found) const {
    return signed_codes(found, word(34 + g / 2 * 4), g % 2 * 4 + w);
  }
};

// half factor, 64 indices, then for each group a word as in IQ2_XXS
struct IQ3_XXS : Block {
  static constexpr const auto& kCodebook = codebooks.iq3_xxs;
  static constexpr Shape kShape{.columns = 256, .group_columns = 32, .max_code = 126, .bias = 64};
  KT_INLINE Floats factor() const { return half(0) * 0.25f; }
  KT_INLINE Ints scale(int g) const { return 2 * bits(66 + 4 * g, 28, 4) + 1; }
  KT_INLINE Ints index(int g, int run) const { return bits(2 + 8 * g, 8 * run, 8); }
  KT_INLINE Words codes(int g, int w, Words found) const {
    return signed_codes(found, spread_signs(word(66 + 4 * g)), w);
  }
};

// half factor, 64 low index bytes, 64 high index bits, 256 sign bits, 8 nibble scales
struct IQ3_S : Block {
  static constexpr const auto& kCodebook = codebooks.iq3_s;
  static constexpr Shape kShape{.columns = 256, .group_columns = 32, .max_code = 79, .bias = 64};
  KT_INLINE Floats factor() const { return half(0); }
  KT_INLINE Ints scale(int g) const { return 2 * bits(106, 4 * g, 4) + 1; }
  KT_INLINE Ints index(int g, int run) const {
    return bits(2 + 8 * g, 8 * run, 8) | bits(66, 8 * g + run, 1) << 8;
  }
  KT_INLINE Words codes(int g, int w, Words found) const {
    return signed_codes(found, word(74 + 4 * g), w);
  }
};

// IQ1 values are -1, 0 or 1, shifted up by an eighth, or down if `lowered`. Codes count eighths.
KT_INLINE Words shifted_codes(Words eighths, Ints lowered) {
  return eighths + (Words(lowered - 1) & 0x02020202);
}

// half factor, 32 low index bytes; then for each group 16 bits: 4 x 3 of index, 3 of scale, a shift
struct IQ1_S : Block {
  static constexpr const auto& kCodebook = codebooks.iq1;
  static constexpr Shape kShape{.columns = 256, .group_columns = 32, .max_code = 18, .bias = 9};
  KT_INLINE Floats factor() const { return half(0) * 0.125f; }
  KT_INLINE Ints scale(int g) const { return 2 * bits(34, 16 * g + 12, 3) + 1; }
  KT_INLINE Ints index(int g, int run) const {
    return bits(2 + 4 * g, 8 * run, 8) | bits(34, 16 * g + 3 * run, 3) << 8;
  }
  KT_INLINE Words codes(int g, int, Words found) const {
    return shifted_codes(found, bits(34, 16 * g + 15, 1));
  }
};

// 32 low index bytes; 32 nibbles of 3 index bits under a shift; then four times 16 bits, with four
// 3-bit scales under one nibble of the half factor
struct IQ1_M : Block {
  static constexpr const auto& kCodebook = codebooks.iq1;
  static constexpr Shape kShape{.columns = 256, .group_columns = 16, .max_code = 18, .bias = 9};
  KT_INLINE Floats factor() const {
    const Ints low = bits(48, 12, 4) | bits(48, 28, 4) << 4;
    return low_halves(Words(low | bits(48, 44, 4) << 8 | bits(48, 60, 4) << 12)) * 0.125f;
  }
  KT_INLINE Ints scale(int g) const { return 2 * bits(48, g / 4 * 16 + g % 4 * 3, 3) + 1; }
  KT_INLINE Ints index(int g, int run) const {
    return bits(0, 16 * g + 8 * run, 8) | bits(32, 8 * g + 4 * run, 3) << 8;
  }
  KT_INLINE Words codes(int g, int w, Words found) const {
    return shifted_codes(found, bits(32, 8 * g + w / 2 * 4 + 3, 1));
  }
};

}  // namespace
}  // namespace kt
