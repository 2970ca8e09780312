// Table entries, loaded one by one. The gather instruction is slower on most processors.
#pragma once

#include <immintrin.h>

#include "isa/vectors.h"

namespace kt {
namespace {

KT_INLINE void load_eight(const uint32_t (*table)[1], const uint32_t* at, __m256i (&words)[1]) {
  words[0] = _mm256_setr_epi32(*table[at[0]], *table[at[1]], *table[at[2]], *table[at[3]],
                               *table[at[4]], *table[at[5]], *table[at[6]], *table[at[7]]);
}

KT_INLINE void load_eight(const uint32_t (*table)[2], const uint32_t* at, __m256i (&words)[2]) {
  const auto entry = [&](int lane) { return load<int64_t>(table[at[lane]]); };
  const __m256 a = __m256(_mm256_setr_epi64x(entry(0), entry(1), entry(4), entry(5)));
  const __m256 b = __m256(_mm256_setr_epi64x(entry(2), entry(3), entry(6), entry(7)));
  words[0] = __m256i(_mm256_shuffle_ps(a, b, 0x88));
  words[1] = __m256i(_mm256_shuffle_ps(a, b, 0xDD));
}

template <int kWords>
KT_INLINE void load_entries(const uint32_t (*table)[kWords], const uint32_t* indices, Words* out) {
  __m256i eights[kLanes / 8][kWords];
  KT_UNROLL
  for (int part = 0; part < kLanes / 8; ++part) load_eight(table, indices + 8 * part, eights[part]);
  KT_UNROLL
  for (int w = 0; w < kWords; ++w) {
#if KT_LANES == 8
    out[w] = Words(eights[0][w]);
#else
    out[w] = Words(_mm512_inserti64x4(_mm512_castsi256_si512(eights[0][w]), eights[1][w], 1));
#endif
  }
}

}  // namespace
}  // namespace kt
