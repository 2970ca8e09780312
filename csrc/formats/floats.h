// Floating-point formats. Their block is a pair of columns.
#pragma once

#include "formats/block.h"

namespace kt {
namespace {

struct F32 : Block {
  KT_INLINE Floats even() const { return Floats(word(0)); }
  KT_INLINE Floats odd() const { return Floats(word(4)); }
};

struct F16 : Block {
  KT_INLINE Floats even() const { return low_halves(word(0)); }
  KT_INLINE Floats odd() const { return low_halves(word(0) >> 16); }
};

struct BF16 : Block {
  KT_INLINE Floats even() const { return Floats(word(0) << 16); }
  KT_INLINE Floats odd() const { return Floats(word(0) & 0xFFFF0000); }
};

}  // namespace
}  // namespace kt
