// AVX-512 (F, BW, DQ, VL, VNNI) primitives; portable.h says what each computes.
#pragma once

#include <immintrin.h>

#include "isa/vectors.h"
#include "isa/x86_entries.h"

namespace kt {
namespace {

constexpr bool kScalesInPairs = false;
constexpr int kRegisterRows = 8;

// Processors with AMX do. Earlier Intel ones are slowed by a security fix, and AMD's use microcode.
#ifdef KT_LEVEL_amx
constexpr bool kGathersQuickly = true;
#else
constexpr bool kGathersQuickly = false;
#endif
constexpr int kMostGatheredEntries = kGathersQuickly ? 2048 : 256;

// Zen 4 is quickest with two.
constexpr unsigned kPrefetchRuns = kGathersQuickly ? 4 : 2;

// Zen 4 is quickest left alone on one run. Intel's processors have not been timed that way.
KT_INLINE bool hardware_prefetches_floats() { return __builtin_cpu_is("amd"); }
constexpr int kFloatRuns = 1;

KT_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

KT_INLINE Floats low_halves(Words bits) {
  return _mm512_cvtph_ps(_mm512_cvtepi32_epi16(__m512i(bits)));
}

KT_INLINE Floats load_halves(const void* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }

KT_INLINE Ints load_bytes(const void* from) {
  return Ints(_mm512_cvtepu8_epi32(load<__m128i>(from)));
}

KT_INLINE LaneShorts to_halves(Floats value) {
  return LaneShorts(_mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}

KT_INLINE Words widen_bytes(const void* from) {
  return Words(_mm512_cvtepu8_epi32(load<__m128i>(from)));
}

KT_INLINE Words widen_shorts(const void* from) {
  return Words(_mm512_cvtepu16_epi32(load<__m256i>(from)));
}

KT_INLINE LaneBytes narrow_to_bytes(Ints value) {
  return LaneBytes(_mm512_cvtepi32_epi8(__m512i(value)));
}

KT_INLINE Words look_up(const ByteTable& table, Words indices) {
  return Words(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(table)), __m512i(indices)));
}

KT_INLINE Words repeat_byte(Words value, int byte) {
  return Words(_mm512_shuffle_epi8(__m512i(value), __m512i(lane_starts() + byte * 0x01010101)));
}

KT_INLINE Words byte_pair(Words value, int low, int high) {
  const Words order = (lane_starts() + low + (high << 16)) | 0x80008000;
  return Words(_mm512_shuffle_epi8(__m512i(value), __m512i(order)));
}

// The word that holds each entry. A permute chooses among 64 entries, and index bits among
// permutes.
template <int kEntries>
KT_INLINE Words permute_pairs(const uint16_t* table, Ints indices) {
  if constexpr (kEntries == 64) {
    return Words(_mm512_permutex2var_epi32(load<__m512i>(table), __m512i(indices >> 1),
                                           load<__m512i>(table + 32)));
  } else {
    const Words low = permute_pairs<kEntries / 2>(table, indices);
    const Words high = permute_pairs<kEntries / 2>(table + kEntries / 2, indices);
    return (indices & kEntries / 2) != 0 ? high : low;
  }
}

template <int kEntries>
KT_INLINE Words gather(const uint16_t (&table)[kEntries], Ints indices) {
  if constexpr (kGathersQuickly) {
    // Reads two bytes past the last entry.
    return Words(_mm512_i32gather_epi32(__m512i(indices), table, 2)) & 0xFFFF;
  } else {
    const Words pairs = permute_pairs<kEntries>(table, indices);
    return (indices & 1) != 0 ? pairs >> 16 : pairs & 0xFFFF;
  }
}

KT_INLINE Ints add_pair_products(Ints sum, Words a, Words b) {
  return Ints(_mm512_dpwssd_epi32(__m512i(sum), __m512i(a), __m512i(b)));
}

// Written as assembly so that the broadcast is always folded into the instruction.
KT_INLINE void add_quad_products(Ints& sum, Words codes, const uint8_t* inputs) {
  struct Quad {
    uint8_t bytes[4];
  };
  asm("vpdpbusd %2%{1to16%}, %1, %0"
      : "+v"(sum)
      : "v"(codes), "m"(*reinterpret_cast<const Quad*>(inputs)));
}

template <int kMaxCode, bool kScaled, int kWords, int kTokens>
KT_INLINE void add_group_dots(Ints (&sums)[kTokens], const Words (&codes)[kWords], Ints scale,
                              const uint8_t* inputs, size_t stride) {
  const uint8_t* rows[kTokens];
  KT_UNROLL
  for (int t = 0; t < kTokens; ++t) rows[t] = t ? afresh(rows[t - 1] + stride) : inputs;
  Ints dots[kTokens] = {};
  KT_UNROLL
  for (int w = 0; w < kWords; ++w) {
    KT_UNROLL
    for (int t = 0; t < kTokens; ++t) {
      add_quad_products(kScaled ? dots[t] : sums[t], codes[w], rows[t] + 4 * w);
    }
  }
  if constexpr (kScaled) {
    KT_UNROLL
    for (int t = 0; t < kTokens; ++t) sums[t] += dots[t] * scale;
  }
}

}  // namespace
}  // namespace kt
