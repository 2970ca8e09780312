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

  // The same, for data that should not push other data out of L1.
  template <int kTile>
  void load_in_passing(const void* from, size_t stride) {
    load<kTile>(from, stride);
  }

  template <int kTile>
  void store(void* to) {
    std::memcpy(to, tiles_[kTile], sizeof tiles_[kTile]);
  }

  // Inputs are signed bytes. One tile's products add up to under 2^24, so floats hold them exactly.
  template <int kSum, int kInputs, int kWeights, bool kSignedWeights>
  void add_byte_products() {
    const auto input = [](const uint8_t* x) { return float(int8_t(*x)); };
    const auto weight = [](const uint8_t* w) { return float(kSignedWeights ? int8_t(*w) : *w); };
    float products[16][16] = {};
    add_products<1>(products, kInputs, kWeights, input, weight);
    for (int token = 0; token < 16; ++token) {
      for (int row = 0; row < 16; ++row) {
        uint8_t* sum = &tiles_[kSum][token][4 * row];
        kt::store(sum, kt::load<int32_t>(sum) + int32_t(products[token][row]));
      }
    }
  }

  template <int kSum, int kInputs, int kWeights>
  void add_bf16_products() {
    add_products<2>(tiles_[kSum], kInputs, kWeights, widen, widen);
  }

 private:
  using Four = float __attribute__((vector_size(16)));

  static float widen(const uint8_t* bf16) {
    return __builtin_bit_cast(float, uint32_t{kt::load<uint16_t>(bf16)} << 16);
  }

  // `sums` are [16 tokens][16 rows] floats.
  template <int kWidth, class Input, class Weight>
  void add_products(void* sums, int inputs, int weights, Input input, Weight weight) {
    Four totals[16][4];
    std::memcpy(totals, sums, sizeof totals);
    for (int k = 0; k < depth_; k += kWidth) {
      Four column[4];
      for (int row = 0; row < 16; ++row) {
        column[row / 4][row % 4] = weight(&tiles_[weights][k / 4][4 * row + k % 4]);
      }
      for (int token = 0; token < 16; ++token) {
        const float x = input(&tiles_[inputs][token][k]);
        for (int part = 0; part < 4; ++part) totals[token][part] += x * column[part];
      }
    }
    std::memcpy(sums, totals, sizeof totals);
  }

  int depth_;
  uint8_t tiles_[8][16][64];
};

}  // namespace
}  // namespace kt
