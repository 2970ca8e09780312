// AMX tile primitives; emulated_tiles.h says what each computes.
#pragma once

#include "isa/vectors.h"

namespace kt {
namespace {

constexpr bool kHasTiles = true;

class Tiles {
 public:
  // The configuration is loaded every time because other libraries on this thread may change it.
  explicit Tiles(int depth_bytes) {
    struct alignas(64) {
      uint8_t palette = 1, reserved[15] = {};
      uint16_t row_bytes[16] = {};
      uint8_t rows[16] = {};
    } config;
    for (int tile = 0; tile < 8; ++tile) {
      config.row_bytes[tile] = tile == 4 || tile == 5 ? depth_bytes : 64;
      config.rows[tile] = tile >= 6 ? depth_bytes / 4 : 16;
    }
    asm volatile("ldtilecfg %0" ::"m"(config));
  }
  ~Tiles() { asm volatile("tilerelease"); }

  template <int kTile>
  KT_INLINE void zero() {
    asm volatile("tilezero %%tmm%c0" ::"i"(kTile));
  }

  template <int kTile>
  KT_INLINE void load(const void* from, size_t stride) {
    asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(kTile) : "memory");
  }

  template <int kTile>
  KT_INLINE void load_in_passing(const void* from, size_t stride) {
    asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(kTile) : "memory");
  }

  template <int kTile>
  KT_INLINE void store(void* to) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(to), "r"(size_t{64}), "i"(kTile)
                 : "memory");
  }

  template <int kSum, int kInputs, int kWeights, bool kSignedWeights>
  KT_INLINE void add_byte_products() {
    if constexpr (kSignedWeights) {
      asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSum), "i"(kInputs), "i"(kWeights));
    } else {
      asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSum), "i"(kInputs), "i"(kWeights));
    }
  }

  template <int kSum, int kInputs, int kWeights>
  KT_INLINE void add_bf16_products() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSum), "i"(kInputs), "i"(kWeights));
  }
};

}  // namespace
}  // namespace kt
