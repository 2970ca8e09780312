// Primitives in plain C++. This file also documents what every level provides.
#pragma once

#include "isa/vectors.h"

namespace kt {
namespace {

// Whether `add_group_dots` takes a scale in both halves of a lane, and not as the whole lane.
constexpr bool kScalesInPairs = false;

// Rows of input whose accumulators fit in registers together.
constexpr int kRegisterRows = 4;

// A core reads several runs of memory side by side faster than it reads one.
constexpr unsigned kPrefetchRuns = 4;

// Whether one token reads floats faster with no prefetch of ours, and in how many runs at once.
constexpr bool hardware_prefetches_floats() { return false; }
constexpr int kFloatRuns = 1;

KT_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

// IEEE half precision in the low 16 bits of each lane.
KT_INLINE Floats low_halves(Words bits) {
  const Words magnitude = (bits & 0x7FFF) << 13;
  const Words finite = Words(Floats(magnitude) * 0x1p112f);
  return Floats((magnitude >= 0x0F800000 ? magnitude | 0x7F800000 : finite) | (bits & 0x8000)
                                                                                  << 16);
}

KT_INLINE Floats load_halves(const void* from) {
  return low_halves(__builtin_convertvector(load<LaneShorts>(from), Words));
}

KT_INLINE Ints load_bytes(const void* from) {
  return __builtin_convertvector(load<LaneBytes>(from), Ints);
}

KT_INLINE LaneShorts to_halves(Floats value) {
  const Words magnitude = Words(value) & 0x7FFFFFFF;
  const Words subnormal = Words(Floats(magnitude) + 0.5f) - 0x3F000000;
  const Words normal = (magnitude - 0x38000000 + 0xFFF + (magnitude >> 13 & 1)) >> 13;
  Words bits = magnitude < 0x38800000 ? subnormal : normal;
  bits = magnitude >= 0x47800000 ? Words{} + 0x7C00 : bits;
  bits = magnitude > 0x7F800000 ? Words{} + 0x7E00 : bits;
  return __builtin_convertvector(bits | (Words(value) >> 16 & 0x8000), LaneShorts);
}

KT_INLINE Words widen_bytes(const void* from) {
  return __builtin_convertvector(load<LaneBytes>(from), Words);
}

KT_INLINE Words widen_shorts(const void* from) {
  return __builtin_convertvector(load<LaneShorts>(from), Words);
}

// The low byte of each lane, which holds a value that fits a signed one.
KT_INLINE LaneBytes narrow_to_bytes(Ints value) {
  return __builtin_convertvector(value, LaneBytes);
}

// table[index] for each byte; indices are under 16.
[[maybe_unused]] Words look_up(const ByteTable& table, Words indices) {
  Bytes found;
  for (int i = 0; i < 4 * kLanes; ++i) found[i] = table[Bytes(indices)[i]];
  return Words(found);
}

// Each lane's byte number `byte`, four times.
KT_INLINE Words repeat_byte(Words value, int byte) {
  return (value >> 8 * byte & 0xFF) * 0x01010101;
}

// Each lane's bytes number `low` and `high`, as two 16-bit integers.
KT_INLINE Words byte_pair(Words value, int low, int high) {
  return (value >> 8 * low & 0xFF) | (value >> 8 * high & 0xFF) << 16;
}

// Word w of each lane's entry goes to out[w].
template <int kWords>
void load_entries(const uint32_t (*table)[kWords], const uint32_t* indices, Words* out) {
  for (int w = 0; w < kWords; ++w) {
    Words found{};
    for (int i = 0; i < kLanes; ++i) found[i] = table[indices[i]][w];
    out[w] = found;
  }
}

// The largest table that `gather` takes. A level with none needs no `gather`.
constexpr int kMostGatheredEntries = 512;

template <int kEntries>
Words gather(const uint16_t (&table)[kEntries], Ints indices) {
  Words found;
  for (int i = 0; i < kLanes; ++i) found[i] = table[indices[i]];
  return found;
}

// sum + a.low * b.low + a.high * b.high, on signed 16-bit halves.
KT_INLINE Ints add_pair_products(Ints sum, Words a, Words b) {
  return sum + (Ints(a << 16) >> 16) * (Ints(b << 16) >> 16) + (Ints(a) >> 16) * (Ints(b) >> 16);
}

// sums[t] += scale * (the lane's 4 * kWords unsigned codes . the signed bytes at inputs + t *
// stride) Codes are at most kMaxCode and inputs within +-127. `scale` is ignored unless kScaled.
template <int kMaxCode, bool kScaled, int kWords, int kTokens>
KT_INLINE void add_group_dots(Ints (&sums)[kTokens], const Words (&codes)[kWords], Ints scale,
                              const uint8_t* inputs, size_t stride) {
  using Signed = SignedShorts;
  for (int t = 0; t < kTokens; ++t) {
    Ints dot{};
    for (int w = 0; w < kWords; ++w) {
      const Shorts x = Shorts(splat_word(inputs + t * stride + 4 * w));
      const Signed even = Signed(Shorts(codes[w]) & 0xFF) * (Signed(x << 8) >> 8);
      const Signed odd = Signed(Shorts(codes[w]) >> 8) * (Signed(x) >> 8);
      dot += (Ints(Words(even) << 16) >> 16) + (Ints(even) >> 16);
      dot += (Ints(Words(odd) << 16) >> 16) + (Ints(odd) >> 16);
    }
    sums[t] += kScaled ? dot * scale : dot;
  }
}

}  // namespace
}  // namespace kt
