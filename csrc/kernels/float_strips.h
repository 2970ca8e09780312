// Strip products for floating-point formats: out[t][r] = sum over c of strip[r][c] * x[t][c].
#pragma once

#include "kernels/inputs.h"
#include "kernels/strip_reader.h"

namespace kt {
namespace {

// Adds column pairs [first, last) to the outputs of tokens `token` and up, kTokens at a time.
template <class Source, Format kFormat, int kTokens = kRegisterRows>
void add_float_span(const StripProduct& product, int first, int last, int first_row,
                    int token = 0) {
  const StripReader<kFormat> reader(product);
  const size_t stride = product.input_stride;
  for (; token + kTokens <= product.tokens; token += kTokens) {
    const uint8_t* inputs = product.inputs + token * stride;
    const bool first_pass = token == 0 && first_row == 0;
    Floats even[kTokens] = {}, odd[kTokens] = {};
    for (int b = first; b < last; ++b) {
      if (first_pass) reader.template prefetch_part<1>(b, 0);
      const Source source{reader.block(b, first_row)};
      const Floats even_weights = source.even(), odd_weights = source.odd();
      KT_UNROLL
      for (int t = 0; t < kTokens; ++t) {
        const uint8_t* x = inputs + t * stride + 8 * size_t(b);
        even[t] = multiply_add(even_weights, splat(load<float>(x)), even[t]);
        odd[t] = multiply_add(odd_weights, splat(load<float>(x + 4)), odd[t]);
      }
    }
    KT_UNROLL
    for (int t = 0; t < kTokens; ++t) {
      float* sum = product.out + (token + t) * kStripRows + first_row;
      store(sum, load<Floats>(sum) + (even[t] + odd[t]));
    }
  }
  if constexpr (kTokens > 1) {
    if (token < product.tokens) {
      add_float_span<Source, kFormat, kTokens / 2>(product, first, last, first_row, token);
    }
  }
}

template <class Source, Format kFormat>
void multiply_float_strip(const StripProduct& product) {
  const StripReader<kFormat> reader(product);
  std::memset(product.out, 0, sizeof(float) * kStripRows * product.tokens);
  for (int first = 0; first < reader.blocks; first += reader.kSpanBlocks) {
    const int last = smaller(first + reader.kSpanBlocks, reader.blocks);
    for (int row = 0; row < kStripRows; row += kLanes) {
      add_float_span<Source, kFormat>(product, first, last, row);
    }
  }
}

// An interleaved BF16 strip is already a sequence of weight tiles. Tiles round differently from
// vectors, so a single token takes this path too.
template <class TileUnit>
void tile_bf16_strip(const StripProduct& product) {
  const StripReader<Format::BF16> reader(product);
  const size_t stride = product.input_stride;
  TileUnit tiles(64);
  for (int token = 0; token < product.tokens; token += 64) {
    const auto each_tile = [&](auto action) {
      action.template operator()<0>(token);
      if (token + 16 < product.tokens) action.template operator()<1>(token + 16);
      if (token + 32 < product.tokens) action.template operator()<2>(token + 32);
      if (token + 48 < product.tokens) action.template operator()<3>(token + 48);
    };
    each_tile([&]<int kSum>(int) { tiles.template zero<kSum>(); });
    for (int c = 0; c < product.columns; c += 32) {
      for (int b = c / 2; token == 0 && b < c / 2 + 16; ++b) reader.prefetch_part<1>(b, 0);
      tiles.template load<6>(product.strip + 32 * size_t(c), 64);
      each_tile([&]<int kSum>(int first) {
        tiles.template load<4 + kSum % 2>(product.inputs + first * stride + 2 * c, stride);
        tiles.template add_bf16_products<kSum, 4 + kSum % 2, 6>();
      });
    }
    each_tile(
        [&]<int kSum>(int first) { tiles.template store<kSum>(product.out + first * kStripRows); });
  }
}

template <class Source, Format kFormat>
void decode_float_row(const uint8_t* strip, int row, int columns, float* out) {
  const int lane = row % kLanes;
  for (int b = 0; b < columns / 2; ++b) {
    const Source source{{strip + b * StripReader<kFormat>::kBlockBytes, row - lane}};
    out[2 * b] = source.even()[lane];
    out[2 * b + 1] = source.odd()[lane];
  }
}

}  // namespace
}  // namespace kt
