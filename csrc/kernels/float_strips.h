// Strip products for floating-point formats: out[t][r] = sum over c of strip[r][c] * x[t][c].
#pragma once

#include "kernels/inputs.h"
#include "kernels/strip_reader.h"

namespace kt {
namespace {

// Narrow vectors take two groups of rows at once. Each input then serves twice, and one token has
// four independent sums, which is enough to keep up with memory.
constexpr int kRowGroups = kLanes < kStripRows ? 2 : 1;
constexpr int kFloatTokens = kRowGroups == 2 ? 3 : kRegisterRows;

template <class Source>
KT_INLINE void add_parts(const Floats (&sums)[2], float* out) {
  store(out, load<Floats>(out) + (Source::even(sums[0], sums[1]) + Source::odd(sums[0], sums[1])));
}

// Adds column pairs [first, last) to the outputs of tokens `token` and up, kTokens at a time.
template <class Source, Format kFormat, int kTokens = kFloatTokens>
void add_float_span(const StripProduct& product, int first, int last, int first_row,
                    int token = 0) {
  const StripReader<kFormat> reader(product);
  const size_t stride = product.input_stride;
  for (; token + kTokens <= product.tokens; token += kTokens) {
    const uint8_t* inputs = product.inputs + token * stride;
    const bool first_pass = token == 0 && first_row == 0;
    Floats sums[kRowGroups][kTokens][2] = {};
    for (int b = first; b < last; ++b) {
      if (first_pass) reader.template prefetch_part<1>(b, 0);
      KT_UNROLL
      for (int part = 0; part < 2; ++part) {
        Floats x[kTokens];
        KT_UNROLL
        for (int t = 0; t < kTokens; ++t) {
          x[t] = Source::inputs(inputs + t * stride + 8 * size_t(b), part);
        }
        KT_UNROLL
        for (int g = 0; g < kRowGroups; ++g) {
          const Floats weights = Source{reader.block(b, first_row + g * kLanes)}.weights(part);
          KT_UNROLL
          for (int t = 0; t < kTokens; ++t) {
            sums[g][t][part] = multiply_add(weights, x[t], sums[g][t][part]);
          }
        }
      }
    }
    KT_UNROLL
    for (int g = 0; g < kRowGroups; ++g) {
      KT_UNROLL
      for (int t = 0; t < kTokens; ++t) {
        add_parts<Source>(sums[g][t],
                          product.out + (token + t) * kStripRows + first_row + g * kLanes);
      }
    }
  }
  if constexpr (kTokens > 1) {
    if (token < product.tokens) {
      add_float_span<Source, kFormat, (kTokens + 1) / 2>(product, first, last, first_row, token);
    }
  }
}

// Adds whole spans from block `first` on to one token's output, reading kSpans side by side, and
// returns the block after them. The next strip is not prefetched.
template <class Source, Format kFormat, int kSpans = kFloatRuns>
int add_spans_together(const StripProduct& product, int first = 0) {
  // The fewer instructions a line takes, the more lines are in flight. So a lone run is unrolled,
  // with one hint a step to start the hardware on the pages ahead.
  constexpr int kSums = kSpans * kRowGroups * 2, kStep = kSpans == 1 ? 4 : 1, kHintBytes = 8192;
  const StripReader<kFormat> reader(product);
  for (; first + kSpans * reader.kSpanBlocks <= reader.blocks;
       first += kSpans * reader.kSpanBlocks) {
    Floats sums[kSpans][kRowGroups][2] = {};
    for (size_t b = first; b < size_t(first + reader.kSpanBlocks); b += kStep) {
      if (kSpans == 1) prefetch_line(product.strip + b * reader.kBlockBytes + kHintBytes);
      KT_UNROLL
      for (int i = 0; i < kStep * kSums; ++i) {
        const int span = i % kSums / (2 * kRowGroups), g = i / 2 % kRowGroups, part = i % 2;
        const size_t block = b + i / kSums + span * reader.kSpanBlocks;
        const Source source{Block{product.strip + block * reader.kBlockBytes, g * kLanes}};
        sums[span][g][part] =
            multiply_add(source.weights(part), Source::inputs(product.inputs + 8 * block, part),
                         sums[span][g][part]);
      }
    }
    KT_UNROLL
    for (int i = 0; i < kSpans * kRowGroups; ++i) {
      const int g = i % kRowGroups;
      add_parts<Source>(sums[i / kRowGroups][g], product.out + g * kLanes);
    }
  }
  if constexpr (kSpans > 2) return add_spans_together<Source, kFormat, kSpans - 1>(product, first);
  return first;
}

template <class Source, Format kFormat>
void multiply_float_strip(const StripProduct& product) {
  const StripReader<kFormat> reader(product);
  std::memset(product.out, 0, sizeof(float) * kStripRows * product.tokens);
  int first = 0;
  if constexpr (kRowGroups * kLanes == kStripRows) {
    if (product.tokens == 1 && hardware_prefetches_floats()) {
      first = add_spans_together<Source, kFormat>(product);
    }
  }
  for (; first < reader.blocks; first += reader.kSpanBlocks) {
    const int last = smaller(first + reader.kSpanBlocks, reader.blocks);
    for (int row = 0; row < kStripRows; row += kRowGroups * kLanes) {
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
    const Source source{Block{strip + b * StripReader<kFormat>::kBlockBytes, row - lane}};
    out[2 * b] = Source::even(source.weights(0), source.weights(1))[lane];
    out[2 * b + 1] = Source::odd(source.weights(0), source.weights(1))[lane];
  }
}

}  // namespace
}  // namespace kt
