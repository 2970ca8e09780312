// The tables of the codebook formats, which Python fills in from the gguf package.
#pragma once

#include <cstdint>

namespace kt {

// An entry is a run of 4 or 8 columns. It is kept twice: as bytes, for levels that load entries one
// by one, and packed into 16 bits, for those that hold the table in registers.
template <int kEntryCount, int kColumns>
struct alignas(64) Codebook {
  static constexpr int kEntries = kEntryCount;
  static constexpr int kRunWords = kColumns / 4;

  uint32_t values[kEntries][kRunWords];
  // A nibble for each of columns 0, 2, 1 and 3, which also stands for the column four further on.
  uint16_t packed[kEntries];
  // The value that a nibble stands for, in each word of a run.
  uint8_t by_nibble[kRunWords][16];
};

struct Codebooks {
  Codebook<2048, 8> iq1;
  Codebook<256, 8> iq2_xxs;
  Codebook<512, 8> iq2_xs;
  Codebook<1024, 8> iq2_s;
  Codebook<512, 4> iq3_s;
  Codebook<256, 4> iq3_xxs;
};

inline Codebooks codebooks;

}  // namespace kt
