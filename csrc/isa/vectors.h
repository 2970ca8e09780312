// Vector types of KT_LANES 32-bit lanes, and the operations that the compiler can derive alone.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#define KT_INLINE inline __attribute__((always_inline))
#define KT_NO_UNROLL _Pragma("GCC unroll 1")

namespace kt {
namespace {

constexpr int kLanes = KT_LANES;

using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Floats = float __attribute__((vector_size(4 * kLanes)));
using Shorts = uint16_t __attribute__((vector_size(4 * kLanes)));
using SignedShorts = int16_t __attribute__((vector_size(4 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(4 * kLanes)));
// One narrow value per lane.
using LaneShorts = uint16_t __attribute__((vector_size(2 * kLanes)));
using LaneBytes = uint8_t __attribute__((vector_size(kLanes)));
using ByteTable = uint8_t[16];

template <class T>
KT_INLINE T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
KT_INLINE void store(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

// The same pointer, of which the compiler then knows nothing. It would otherwise keep dozens of
// addresses and loaded vectors for later, on the stack, which is dearer than making them again.
KT_INLINE const uint8_t* afresh(const uint8_t* pointer) {
  asm volatile("" : "+r"(pointer));
  return pointer;
}

// The first `count` lanes, which may be more than a vector holds; the rest are `fill`.
KT_INLINE Floats load_some(const float* from, int count, float fill = 0) {
  if (count >= kLanes) return load<Floats>(from);
  Floats value = fill - Floats{};
  for (int i = 0; i < count; ++i) value[i] = from[i];
  return value;
}

KT_INLINE void store_some(float* to, Floats value, int count) {
  if (count >= kLanes) return store(to, value);
  for (int i = 0; i < count; ++i) to[i] = value[i];
}

// Subtracting zero is exact for every value, so the compiler reduces this to a broadcast.
KT_INLINE Floats splat(float value) { return value - Floats{}; }
KT_INLINE Words splat_word(const void* from) { return load<uint32_t>(from) - Words{}; }
KT_INLINE Floats to_floats(Ints value) { return __builtin_convertvector(value, Floats); }
KT_INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }
KT_INLINE int smaller(int a, int b) { return a < b ? a : b; }

// In each lane, the offset of its first byte within a run of 16, in all four bytes.
KT_INLINE Words lane_starts() {
  Words starts;
  KT_UNROLL
  for (int i = 0; i < kLanes; ++i) starts[i] = i % 4 * 0x04040404;
  return starts;
}

// Two 16-bit integers in each lane.
KT_INLINE Words pair_of(Ints low, Ints high) { return (Words(low) & 0xFFFF) | Words(high) << 16; }

template <int kDistance = kLanes / 2, class Vector, class Combine>
KT_INLINE auto fold_lanes(Vector value, Combine combine) {
  Vector partner;
  KT_UNROLL
  for (int i = 0; i < kLanes; ++i) partner[i] = value[i ^ kDistance];
  if constexpr (kDistance == 1) {
    return combine(value, partner)[0];
  } else {
    return fold_lanes<kDistance / 2>(combine(value, partner), combine);
  }
}

template <class Vector>
KT_INLINE auto lane_sum(Vector value) {
  return fold_lanes(value, [](Vector a, Vector b) { return a + b; });
}

KT_INLINE float lane_max(Floats value) {
  return fold_lanes(value, [](Floats a, Floats b) { return larger(a, b); });
}

// Round to nearest even, for magnitudes under 2^22: the addition pushes the fraction out.
KT_INLINE Ints round_to_ints(Floats value) { return Ints(value + 12582912.0f) - 0x4B400000; }

}  // namespace
}  // namespace kt
