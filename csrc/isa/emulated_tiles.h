// A plain C++ stand-in for AMX tiles, so that any machine can test and sanitise the tile kernels.
//
// Tiles 0-3 hold sums, [16 tokens][16 rows] of 32 bits. Tiles 4-5 hold inputs, [16 tokens][depth].
// Tiles 6-7 hold weights, [depth / 4][16 rows][4 bytes].
#pragma once

#include "isa/vectors.h"

namespace kt {
namespace {

constexpr bool kHasTiles = true;

class Tiles {
 public:
  explicit Tiles(int depth_bytes) : depth_(depth_bytes) {}

  template <int kTile>
  void zero() {
    std::memset(tiles_[kTile], 0, sizeof tiles_[kTile]);
  }

  template <int kTile>
  void load(const void* from, size_t stride) {
    for (int row = 0; row < (kTile >= 6 ? depth_ / 4 : 16); ++row) {
      std::memcpy(tiles_[kTile][row], static_cast<const uint8_t*>(from) + row * stride,
                  kTile == 4 || kTile == 5 ? depth_ : 64);
    }
  }

  template <int kTile>
  void store(void* to) {
    std::memcpy(to, tiles_[kTile], sizeof tiles_[kTile]);
  }

  // Inputs are signed bytes.
  template <int kSum, int kInputs, int kWeights, bool kSignedWeights>
  void add_byte_products() {
    add_products<int32_t, 1>(kSum, kInputs, kWeights, [](const uint8_t* x, const uint8_t* w) {
      return int8_t(*x) * (kSignedWeights ? int(int8_t(*w)) : int(*w));
    });
  }

  template <int kSum, int kInputs, int kWeights>
  void add_bf16_products() {
    add_products<float, 2>(kSum, kInputs, kWeights,
                           [](const uint8_t* x, const uint8_t* w) { return widen(x) * widen(w); });
  }

 private:
  static float widen(const uint8_t* bf16) {
    return __builtin_bit_cast(float, uint32_t{kt::load<uint16_t>(bf16)} << 16);
  }

  template <class Sum, int kWidth, class Multiply>
  void add_products(int sums, int inputs, int weights, Multiply multiply) {
    for (int token = 0; token < 16; ++token) {
      for (int row = 0; row < 16; ++row) {
        Sum sum = kt::load<Sum>(&tiles_[sums][token][4 * row]);
        for (int k = 0; k < depth_; k += kWidth) {
          sum += multiply(&tiles_[inputs][token][k], &tiles_[weights][k / 4][4 * row + k % 4]);
        }
        kt::store(&tiles_[sums][token][4 * row], sum);
      }
    }
  }

  int depth_;
  uint8_t tiles_[8][16][64];
};

}  // namespace
}  // namespace kt
