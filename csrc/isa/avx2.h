// AVX2, FMA and F16C primitives; portable.h says what each computes.
#pragma once

#include <immintrin.h>

#include "isa/vectors.h"
#include "isa/x86_entries.h"

namespace kt {
namespace {

constexpr bool kScalesInPairs = true;
constexpr int kRegisterRows = 4;
constexpr int kMostGatheredEntries = 0;

constexpr unsigned kPrefetchRuns = 2;
constexpr bool hardware_prefetches_floats() { return true; }
constexpr int kFloatRuns = 3;

KT_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

KT_INLINE Floats low_halves(Words bits) {
  const __m256i low = __m256i(bits & 0xFFFF);
  return _mm256_cvtph_ps(
      _mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
}

KT_INLINE Floats load_halves(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }

KT_INLINE Ints load_bytes(const void* from) {
  return Ints(_mm256_cvtepu8_epi32(_mm_loadl_epi64(static_cast<const __m128i*>(from))));
}

KT_INLINE LaneShorts to_halves(Floats value) {
  return LaneShorts(_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}

KT_INLINE Words widen_bytes(const void* from) {
  return Words(_mm256_cvtepu8_epi32(_mm_loadl_epi64(static_cast<const __m128i*>(from))));
}

KT_INLINE Words widen_shorts(const void* from) {
  return Words(_mm256_cvtepu16_epi32(load<__m128i>(from)));
}

KT_INLINE LaneBytes narrow_to_bytes(Ints value) {
  const __m256i lanes = __m256i(value);
  const __m128i shorts =
      _mm_packs_epi32(_mm256_castsi256_si128(lanes), _mm256_extracti128_si256(lanes, 1));
  return __builtin_bit_cast(LaneBytes, _mm_cvtsi128_si64(_mm_packs_epi16(shorts, shorts)));
}

KT_INLINE Words look_up(const ByteTable& table, Words indices) {
  return Words(
      _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)), __m256i(indices)));
}

KT_INLINE Words repeat_byte(Words value, int byte) {
  return Words(_mm256_shuffle_epi8(__m256i(value), __m256i(lane_starts() + byte * 0x01010101)));
}

KT_INLINE Words byte_pair(Words value, int low, int high) {
  const Words order = (lane_starts() + low + (high << 16)) | 0x80008000;
  return Words(_mm256_shuffle_epi8(__m256i(value), __m256i(order)));
}

KT_INLINE Ints add_pair_products(Ints sum, Words a, Words b) {
  return sum + Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
}

template <int kMaxCode, bool kScaled, int kWords, int kTokens>
KT_INLINE void add_group_dots(Ints (&sums)[kTokens], const Words (&codes)[kWords], Ints scale,
                              const uint8_t* inputs, size_t stride) {
  if constexpr (!kScaled) scale = Ints{} + 0x10001;
  if constexpr (kMaxCode > 128) {
    // A pair of full-byte products would saturate 16 bits, so take the nibbles apart.
    Words nibbles[kWords];
    KT_UNROLL
    for (int w = 0; w < kWords; ++w) nibbles[w] = codes[w] & 0x0F0F0F0F;
    add_group_dots<15, true>(sums, nibbles, scale, inputs, stride);
    KT_UNROLL
    for (int w = 0; w < kWords; ++w) nibbles[w] = codes[w] >> 4 & 0x0F0F0F0F;
    add_group_dots<15, true>(sums, nibbles, Ints(Shorts(scale) << 4), inputs, stride);
  } else {
    // Words whose products can be added in 16 bits before widening.
    constexpr int kRun = 32767 / (2 * 127 * kMaxCode);
    const uint8_t* rows[kTokens];
    KT_UNROLL
    for (int t = 0; t < kTokens; ++t) rows[t] = t ? afresh(rows[t - 1] + stride) : inputs;
    Shorts partial[kTokens] = {};
    KT_UNROLL
    for (int w = 0; w < kWords; ++w) {
      KT_UNROLL
      for (int t = 0; t < kTokens; ++t) {
        const Words x = splat_word(rows[t] + 4 * w);
        partial[t] += Shorts(_mm256_maddubs_epi16(__m256i(codes[w]), __m256i(x)));
        // Keeps the compiler from regrouping the additions, which spills every product.
        if (w % kRun) asm volatile("" : "+x"(partial[t]));
        if ((w + 1) % kRun == 0 || w + 1 == kWords) {
          sums[t] = add_pair_products(sums[t], Words(partial[t]), Words(scale));
          asm volatile("" : "+x"(sums[t]));
          partial[t] = Shorts{};
        }
      }
    }
  }
}

}  // namespace
}  // namespace kt
