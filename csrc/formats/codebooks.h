// The tables of the codebook formats, which Python fills in from the gguf package.
//
// An entry lists the levels (0 for the smallest value, and up) of 8 columns, or of 4 for IQ3: the
// first four in the low nibbles of its bytes, the others in the high ones.
#pragma once

#include <cstdint>

namespace kt {

struct Codebooks {
  uint32_t iq1[2048];
  uint32_t iq2_xxs[256];
  uint32_t iq2_xs[512];
  uint32_t iq2_s[1024];
  uint32_t iq3_xxs[256];
  uint32_t iq3_s[512];
};

inline Codebooks codebooks;

}  // namespace kt
