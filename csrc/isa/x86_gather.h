// What the AVX2 and AVX-512 table look-ups share.
#pragma once

#include <immintrin.h>

#include "isa/vectors.h"

namespace kt {
namespace {

// The gather instruction is several times slower than this on many processors.
KT_INLINE __m128i gather_eight(const uint16_t* table, Ints indices, int first) {
  // Reading the lanes back from memory is cheaper than extracting them.
  struct {
    int32_t lanes[kLanes];
  } spilled;
  store(&spilled, indices);
  asm("" : "+m"(spilled));
  const int32_t* at = spilled.lanes + first;
  return _mm_setr_epi16(table[at[0]], table[at[1]], table[at[2]], table[at[3]], table[at[4]],
                        table[at[5]], table[at[6]], table[at[7]]);
}

}  // namespace
}  // namespace kt
