// Formats with one float scale for every 32 columns.
#pragma once

#include "formats/block.h"

namespace kt {
namespace {

// half factor, 32 signed bytes
struct Q8_0 : Block {
  static constexpr Shape kShape{.columns = 32, .group_columns = 32, .max_code = 255, .bias = 128};
  KT_INLINE Floats factor() const { return half(0); }
  KT_INLINE Words codes(int, int w) const { return word(2 + 4 * w) ^ 0x80808080; }
};

}  // namespace
}  // namespace kt
