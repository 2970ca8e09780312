// Vectors that every x86-64 and Arm processor has, for code that only moves bytes.
#pragma once

#include <cstdint>
#include <cstring>

#include "formats/layout.h"

namespace kt {

using FourWords = uint32_t __attribute__((vector_size(16)));

inline FourWords load_four(const uint8_t* from) {
  FourWords words;
  std::memcpy(&words, from, sizeof words);
  return words;
}

inline void store_four(uint8_t* to, FourWords words) { std::memcpy(to, &words, sizeof words); }

// Word w of the four vectors goes to `to + w * stride`.
inline void store_transposed(uint8_t* to, size_t stride, FourWords a, FourWords b, FourWords c,
                             FourWords d) {
  constexpr FourWords kLow = {0, 4, 1, 5}, kHigh = {2, 6, 3, 7};
  const FourWords ac[] = {__builtin_shuffle(a, c, kLow), __builtin_shuffle(a, c, kHigh)};
  const FourWords bd[] = {__builtin_shuffle(b, d, kLow), __builtin_shuffle(b, d, kHigh)};
  store_four(to, __builtin_shuffle(ac[0], bd[0], kLow));
  store_four(to + stride, __builtin_shuffle(ac[0], bd[0], kHigh));
  store_four(to + 2 * stride, __builtin_shuffle(ac[1], bd[1], kLow));
  store_four(to + 3 * stride, __builtin_shuffle(ac[1], bd[1], kHigh));
}

// Four words of each of a strip's rows, as `change` leaves them, become four of its fields.
template <class Change>
inline void interleave_four_words(const uint8_t* from, size_t row_bytes, uint8_t* to,
                                  Change change) {
#pragma GCC unroll 4
  for (int r = 0; r < kStripRows; r += 4) {
    const auto row = [&](int n) { return change(load_four(from + (r + n) * row_bytes)); };
    store_transposed(to + 4 * r, 4 * kStripRows, row(0), row(1), row(2), row(3));
  }
}

}  // namespace kt
