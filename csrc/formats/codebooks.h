// The tables of the codebook formats, which Python fills in from the gguf package.
//
// An entry has a nibble for each of columns 0, 2, 1 and 3, in that order. For IQ3 it is the
// column's level (0 for the smallest value, and up). For the others it is two 2-bit levels: that
// column's, and above it that of the column four further on.
#pragma once

#include <cstdint>

namespace kt {

struct alignas(64) Codebooks {
  uint16_t iq1[2048];
  uint16_t iq2_xxs[256];
  uint16_t iq2_xs[512];
  uint16_t iq2_s[1024];
  uint16_t iq3_s[512];
  // Last, as the longer ones may be read a word at a time.
  uint16_t iq3_xxs[256];
};

inline Codebooks codebooks;

}  // namespace kt
