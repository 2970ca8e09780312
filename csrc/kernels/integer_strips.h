// Strip products for integer formats, on vectors. For each block, with x the input bytes:
//
//   dot  = sum over groups of scale * sum((code - bias) * x)      exact, in 32 bits
//   mins = sum over groups of min * sum(x)                        exact, in 32 bits
//   out += step * (factor * dot - min_factor * mins)              in floats, block after block
//
// The tile kernels compute the same integers and share `add_block`, so they give the same bits.
#pragma once

#include "kernels/code_reader.h"
#include "kernels/inputs.h"
#include "kernels/strip_reader.h"

namespace kt {
namespace {

// A block's per-row numbers. The offsets are what each pair of input group sums is multiplied by:
// the mins, or bias * scale.
template <Shape kShape>
struct BlockTerms {
  static_assert(!(kShape.has_min && kShape.bias));
  using Header = typename InputsFor<kShape>::Header;

  Floats factor;
  Floats min_factor;
  Words offsets[kShape.group_pairs];

  template <class Source>
  KT_INLINE void read(const Source& source) {
    factor = source.factor();
    if constexpr (kShape.has_min) min_factor = -source.min_factor();
    if constexpr (kShape.groups == 1) {
      offsets[0] = Words{} + (kShape.has_min ? 1 : kShape.bias);
    } else {
      KT_UNROLL
      for (int p = 0; p < kShape.group_pairs; ++p) {
        if constexpr (kShape.has_min) {
          offsets[p] = mins_of(source, 2 * p, 2 * p + 1);
        } else {
          offsets[p] = Words(Shorts(scales_of(source, 2 * p, 2 * p + 1)) * uint16_t{kShape.bias});
        }
      }
    }
  }

  KT_INLINE Ints offset_sum(const Header& input) const {
    Ints sum{};
    KT_UNROLL
    for (int p = 0; p < kShape.group_pairs; ++p) {
      sum = add_pair_products(sum, offsets[p], splat_word(input.group_sums + 2 * p));
    }
    return sum;
  }

  // `dot` has had the bias removed.
  KT_INLINE Floats add_block(Floats sum, Ints dot, const Header& input) const {
    Floats value = factor * to_floats(dot);
    if constexpr (kShape.has_min) {
      value = multiply_add(min_factor, to_floats(offset_sum(input)), value);
    }
    return multiply_add(value, splat(input.step), sum);
  }

  KT_INLINE Floats add_biased_block(Floats sum, Ints dot, const Header& input) const {
    if constexpr (kShape.bias != 0) dot -= offset_sum(input);
    return add_block(sum, dot, input);
  }
};

// With one or two tokens, memory is the limit: unpack in registers and read the strip once.
template <class Source, Format kFormat, int kTokens>
void stream_integer_strip(const StripProduct& product) {
  constexpr Shape kShape = Source::kShape;
  constexpr int kParts = kStripRows / kLanes;
  const StripReader<kFormat> reader(product);
  const size_t stride = product.input_stride;
  Floats sums[kParts][kTokens] = {};
  for (int b = 0; b < reader.blocks; ++b) {
    for (int part = 0; part < kParts; ++part) {
      const Source source{reader.block(b, part * kLanes)};
      const uint8_t* inputs = afresh(product.inputs + b * kShape.columns);
      Ints dots[kTokens] = {};
      const CodeReader groups(source);
      groups.for_each_group([&](int g) __attribute__((always_inline)) {
        reader.template prefetch_part<kShape.groups, kParts>(b, part, g);
        Words codes[kShape.group_words];
        groups.read(g, codes);
        add_group_dots<kShape.max_code, (kShape.groups > 1)>(
            dots, codes, groups.multiplier(g), inputs + g * kShape.group_columns, stride);
      });
      BlockTerms<kShape> terms;
      terms.read(source);
      KT_UNROLL
      for (int t = 0; t < kTokens; ++t) {
        sums[part][t] = terms.add_biased_block(
            sums[part][t], dots[t],
            InputsFor<kShape>::header(product.inputs + t * stride, product.columns, b));
      }
    }
  }
  for (int t = 0; t < kTokens; ++t) {
    for (int part = 0; part < kParts; ++part) {
      store(product.out + t * kStripRows + part * kLanes, sums[part][t]);
    }
  }
}

template <Shape kShape>
struct UnpackedBlock {
  Words codes[kShape.groups][kShape.group_words];
  Ints scales[kShape.groups];
  BlockTerms<kShape> terms;
};

// Adds blocks [first, first + count) to the outputs of tokens `token` and up, kTokens at a time.
template <Shape kShape, int kTokens = kRegisterRows>
void add_unpacked_span(const StripProduct& product, const UnpackedBlock<kShape>* span, int first,
                       int count, int first_row, int token = 0) {
  const size_t stride = product.input_stride;
  for (; token + kTokens <= product.tokens; token += kTokens) {
    const uint8_t* inputs = product.inputs + token * stride;
    float* out = product.out + token * kStripRows + first_row;
    for (int b = 0; b < count; ++b) {
      Ints dots[kTokens] = {};
      KT_NO_UNROLL
      for (int g = 0; g < kShape.groups; ++g) {
        add_group_dots<kShape.max_code, (kShape.groups > 1)>(
            dots, span[b].codes[g], span[b].scales[g],
            inputs + (first + b) * kShape.columns + g * kShape.group_columns, stride);
      }
      const BlockTerms<kShape> terms = span[b].terms;
      const int columns = product.columns;
      KT_UNROLL
      for (int t = 0; t < kTokens; ++t) {
        const auto& header = InputsFor<kShape>::header(inputs + t * stride, columns, first + b);
        float* sum = out + t * kStripRows;
        store(sum, terms.add_biased_block(load<Floats>(sum), dots[t], header));
      }
    }
  }
  if constexpr (kTokens > 1) {
    if (token < product.tokens) {
      add_unpacked_span<kShape, kTokens / 2>(product, span, first, count, first_row, token);
    }
  }
}

// With more tokens, arithmetic is the limit: unpack 256 columns into L1 and run every token on
// them.
template <class Source, Format kFormat>
void unpack_integer_strip(const StripProduct& product) {
  constexpr Shape kShape = Source::kShape;
  constexpr int kParts = kStripRows / kLanes;
  const StripReader<kFormat> reader(product);
  std::memset(product.out, 0, sizeof(float) * kStripRows * product.tokens);
  UnpackedBlock<kShape> span[reader.kSpanBlocks];
  for (int first = 0; first < reader.blocks; first += reader.kSpanBlocks) {
    const int count = smaller(reader.kSpanBlocks, reader.blocks - first);
    for (int part = 0; part < kParts; ++part) {
      for (int b = 0; b < count; ++b) {
        const Source source{reader.block(first + b, part * kLanes)};
        const CodeReader groups(source);
        groups.for_each_group([&](int g) __attribute__((always_inline)) {
          reader.template prefetch_part<kShape.groups, kParts>(first + b, part, g);
          span[b].scales[g] = groups.multiplier(g);
          groups.read(g, span[b].codes[g]);
        });
        span[b].terms.read(source);
      }
      add_unpacked_span<kShape>(product, span, first, count, part * kLanes);
    }
  }
}

template <class Source, Format kFormat>
void decode_integer_row(const uint8_t* strip, int row, int columns, float* out) {
  constexpr Shape kShape = Source::kShape;
  const int lane = row % kLanes;
  for (int b = 0; b < columns / kShape.columns; ++b) {
    const Source source{{strip + b * StripReader<kFormat>::kBlockBytes, row - lane}};
    const CodeReader groups(source);
    KT_NO_UNROLL
    for (int g = 0; g < kShape.groups; ++g) {
      const float step = source.factor()[lane] * float(groups.scale(g)[lane]);
      float min = 0;
      if constexpr (kShape.has_min) min = source.min_factor()[lane];
      if constexpr (kShape.has_min && kShape.groups > 1) min *= float(source.min(g)[lane]);
      Words words[kShape.group_words];
      groups.read(g, words);
      KT_NO_UNROLL
      for (int w = 0; w < kShape.group_words; ++w) {
        const uint32_t codes = words[w][lane];
        for (int i = 0; i < 4; ++i) {
          *out++ = step * float(int(codes >> 8 * i & 0xFF) - kShape.bias) - min;
        }
      }
    }
  }
}

}  // namespace
}  // namespace kt
