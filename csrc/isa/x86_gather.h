// Table look-ups by scalar loads. The gather instruction is far slower on many processors.
#pragma once

#include <immintrin.h>

#include "isa/vectors.h"

namespace kt {
namespace {

KT_INLINE LaneShorts gather_by_lanes(const uint16_t* table, Ints indices) {
  // Reading the lanes back from memory is cheaper than extracting them.
  struct {
    uint32_t lanes[kLanes];
  } spilled;
  store(&spilled, indices);
  asm("" : "+m"(spilled));
  __m128i eights[kLanes / 8];
  KT_UNROLL
  for (int part = 0; part < kLanes / 8; ++part) {
    const uint32_t* at = spilled.lanes + 8 * part;
    __m128i found = _mm_loadu_si16(table + at[0]);
    found = _mm_insert_epi16(found, table[at[1]], 1);
    found = _mm_insert_epi16(found, table[at[2]], 2);
    found = _mm_insert_epi16(found, table[at[3]], 3);
    found = _mm_insert_epi16(found, table[at[4]], 4);
    found = _mm_insert_epi16(found, table[at[5]], 5);
    found = _mm_insert_epi16(found, table[at[6]], 6);
    eights[part] = _mm_insert_epi16(found, table[at[7]], 7);
  }
#if KT_LANES == 8
  return LaneShorts(eights[0]);
#else
  return LaneShorts(_mm256_setr_m128i(eights[0], eights[1]));
#endif
}

}  // namespace
}  // namespace kt
