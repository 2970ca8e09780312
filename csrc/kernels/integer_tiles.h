// Strip products for integer formats, on matrix tiles. integer_strips.h gives the formula.
#pragma once

#include "kernels/integer_strips.h"

namespace kt {
namespace {

// A tile product sums 64 columns, more than a group, so the scales must be inside the weights.
// scale * (code - bias) needs more than a byte; it is split exactly into two planes of bytes:
//
//   scale * (code - bias) = (high << kShift) + low
template <Shape kShape>
struct BytePlanes {
  // Where it does fit a signed byte, `low` is all there is.
  static constexpr bool kOnePlane = kShape.max_scale > 0;
  static_assert(kShape.max_scale * kShape.bias <= 128 &&
                kShape.max_scale * (kShape.max_code - kShape.bias) <= 127);
  // Formats with mins have unsigned 6-bit scales. Three bits of one times a code fit in a byte.
  static constexpr bool kSplitScale = kShape.has_min && kShape.max_code * 7 <= 255;
  static constexpr int kShift = kSplitScale ? 3 : 8;

  Words low[kShape.columns / 4];
  Words high[kShape.columns / 4];

  template <class Source>
  KT_INLINE void read_group(const CodeReader<Source>& groups, int g) {
    const Shorts scale = Shorts(pair_of(groups.scale(g), groups.scale(g)));
    Words words[kShape.group_words];
    groups.read(g, words);
    KT_UNROLL
    for (int w = 0; w < kShape.group_words; ++w) {
      const Shorts codes = Shorts(words[w]);
      const int at = g * kShape.group_words + w;
      if constexpr (kOnePlane) {
        low[at] = Words(Bytes(codes * scale) - Bytes(scale * uint16_t{kShape.bias * 0x0101}));
      } else if constexpr (kSplitScale) {
        low[at] = Words(codes * (scale & 7));
        high[at] = Words(codes * (scale >> 3));
      } else {
        const Shorts even = ((codes & 0xFF) - uint16_t{kShape.bias}) * scale;
        const Shorts odd = ((codes >> 8) - uint16_t{kShape.bias}) * scale;
        low[at] = Words((even & 0xFF) | odd << 8);
        high[at] = Words(even >> 8 | (odd & 0xFF00));
      }
    }
  }
};

// A strip's product in *turns*, of one block and up to 32 tokens. Tiles 0 and 1 sum the low and
// high planes, and 2 and 3 do so for tokens 16 and up.
//
// Neither unit should wait for the other. So between a turn's tile products, the vector units add
// up the turn before, and unpack the next block over the columns that the tiles have just read.
template <class Source, Format kFormat, class TileUnit>
class PlaneTurns {
 public:
  KT_INLINE explicit PlaneTurns(const StripProduct& product)
      : product_(product), reader_(product), tiles_(64) {}

  KT_INLINE void run() {
    std::memset(product_.out, 0, sizeof(float) * kStripRows * product_.tokens);
    unpack(0, [](int) {}, [](int) {});
    for (int b = 0; b < reader_.blocks; ++b) {
      for (int token = 0; token < product_.tokens; token += 32) {
        take({b, token, smaller(32, product_.tokens - token)});
      }
    }
    add_up_stored(0, 32);
  }

 private:
  static constexpr Shape kShape = Source::kShape;
  using Planes = BytePlanes<kShape>;
  static constexpr bool kTwoPlanes = !Planes::kOnePlane;
  static constexpr int kSteps = kShape.columns / 64, kStepGroups = kShape.groups / kSteps;

  struct Turn {
    int block, token, count;
  };

  KT_INLINE void take(const Turn turn) {
    const bool both_halves = turn.count > 16;
    const auto multiply_step = [&](int step)
                                   __attribute__((always_inline)) { multiply(turn, step); };
    // A load cannot take data from a pending tile store, so the first step adds up nothing.
    const auto add_up_part = [&](int step) __attribute__((always_inline)) {
      constexpr int kPart = 32 / (kSteps - 1) + 1;
      if (step > 0) add_up_stored((step - 1) * kPart, step * kPart);
    };
    tiles_.template zero<0>();
    if (kTwoPlanes) tiles_.template zero<1>();
    if (both_halves) tiles_.template zero<2>();
    if (both_halves && kTwoPlanes) tiles_.template zero<3>();
    if (turn.token + turn.count == product_.tokens && turn.block + 1 < reader_.blocks) {
      unpack(turn.block + 1, multiply_step, add_up_part);
    } else {
      KT_UNROLL
      for (int step = 0; step < kSteps; ++step) multiply_step(step), add_up_part(step);
    }
    tiles_.template store<0>(low_);
    if (kTwoPlanes) tiles_.template store<1>(high_);
    if (both_halves) tiles_.template store<2>(low_ + 16);
    if (both_halves && kTwoPlanes) tiles_.template store<3>(high_ + 16);
    stored_ = turn;
  }

  // Calls before(step) and after(step) around each 64 columns.
  template <class Before, class After>
  KT_INLINE void unpack(int block, const Before& before, const After& after) {
    const Source source{reader_.block(block, 0)};
    const CodeReader groups(source);
    groups.for_each_group([&](int g) __attribute__((always_inline)) {
      if (g % kStepGroups == 0) before(g / kStepGroups);
      reader_.template prefetch_part<kShape.groups>(block, g);
      planes_.read_group(groups, g);
      if ((g + 1) % kStepGroups == 0) after(g / kStepGroups);
    });
    terms_[block % 2].read(source);
  }

  KT_INLINE void multiply(const Turn turn, int step) {
    constexpr bool kSignedHigh = !Planes::kSplitScale;
    const size_t stride = product_.input_stride;
    const uint8_t* inputs =
        product_.inputs + turn.token * stride + turn.block * kShape.columns + 64 * step;
    tiles_.template load_in_passing<4>(inputs, stride);
    tiles_.template load<6>(planes_.low + 16 * step, 64);
    tiles_.template add_byte_products<0, 4, 6, Planes::kOnePlane>();
    if (kTwoPlanes) {
      tiles_.template load<7>(planes_.high + 16 * step, 64);
      tiles_.template add_byte_products<1, 4, 7, kSignedHigh>();
    }
    if (turn.count > 16) {
      tiles_.template load_in_passing<5>(inputs + 16 * stride, stride);
      tiles_.template add_byte_products<2, 5, 6, Planes::kOnePlane>();
      if (kTwoPlanes) tiles_.template add_byte_products<3, 5, 7, kSignedHigh>();
    }
  }

  // For these tokens of the turn whose sums were stored last.
  KT_INLINE void add_up_stored(int first, int end) {
    const auto [block, token, count] = stored_;
    const BlockTerms<kShape> terms = terms_[block % 2];
    const StripProduct product = product_;
    for (int t = first; t < smaller(end, count); ++t) {
      const uint8_t* row = product.inputs + (token + t) * product.input_stride;
      float* sum = product.out + (token + t) * kStripRows;
      const Ints dot = kTwoPlanes ? high_[t] * (1 << Planes::kShift) + low_[t] : low_[t];
      const auto& header = InputsFor<kShape>::header(row, product.columns, block);
      store(sum, terms.add_block(load<Floats>(sum), dot, header));
    }
  }

  const StripProduct product_;
  const StripReader<kFormat> reader_;
  TileUnit tiles_;
  Turn stored_{};
  Planes planes_;
  BlockTerms<kShape> terms_[2];
  Ints low_[32], high_[32];
};

template <class Source, Format kFormat, class TileUnit>
  requires(Source::kShape.groups > 1)
void tile_integer_strip(const StripProduct& product) {
  PlaneTurns<Source, kFormat, TileUnit>(product).run();
}

// A block with a single group: code - bias as signed bytes.
template <Shape kShape>
struct SignedBlock {
  Words weights[kShape.group_words];
  BlockTerms<kShape> terms;
};

template <Shape kShape, class TileUnit>
void add_signed_span(TileUnit& tiles, const StripProduct product, const SignedBlock<kShape>* span,
                     int first, int count) {
  const size_t stride = product.input_stride;
  Ints dots[kSpanColumns / 16][16];
  for (int token = 0; token < product.tokens; token += 16) {
    const uint8_t* inputs = product.inputs + token * stride;
    const auto multiply = [&]<int kTurn>(int b) {
      if (b >= count) return;
      tiles.template zero<kTurn>();
      for (int c = 0; c < kShape.columns; c += 64) {
        tiles.template load<4 + kTurn % 2>(inputs + (first + b) * kShape.columns + c, stride);
        tiles.template load<6 + kTurn % 2>(span[b].weights + c / 4, 64);
        tiles.template add_byte_products<kTurn, 4 + kTurn % 2, 6 + kTurn % 2, true>();
      }
    };
    for (int b = 0; b < count; b += 4) {
      multiply.template operator()<0>(b);
      multiply.template operator()<1>(b + 1);
      multiply.template operator()<2>(b + 2);
      multiply.template operator()<3>(b + 3);
      tiles.template store<0>(dots[b]);
      if (b + 1 < count) tiles.template store<1>(dots[b + 1]);
      if (b + 2 < count) tiles.template store<2>(dots[b + 2]);
      if (b + 3 < count) tiles.template store<3>(dots[b + 3]);
    }
    for (int t = 0; t < smaller(16, product.tokens - token); ++t) {
      float* out = product.out + (token + t) * kStripRows;
      Floats sum = load<Floats>(out);
      for (int b = 0; b < count; ++b) {
        sum = span[b].terms.add_block(
            sum, dots[b][t],
            InputsFor<kShape>::header(inputs + t * stride, product.columns, first + b));
      }
      store(out, sum);
    }
  }
}

template <class Source, Format kFormat, class TileUnit>
  requires(Source::kShape.groups == 1)
void tile_integer_strip(const StripProduct& product) {
  constexpr Shape kShape = Source::kShape;
  const StripReader<kFormat> reader(product);
  TileUnit tiles(smaller(kShape.columns, 64));
  std::memset(product.out, 0, sizeof(float) * kStripRows * product.tokens);
  SignedBlock<kShape> span[reader.kSpanBlocks];
  for (int first = 0; first < reader.blocks; first += reader.kSpanBlocks) {
    const int count = smaller(reader.kSpanBlocks, reader.blocks - first);
    for (int b = 0; b < count; ++b) {
      const Source source{reader.block(first + b, 0)};
      reader.template prefetch_part<1>(first + b, 0);
      KT_UNROLL
      for (int w = 0; w < kShape.group_words; ++w) {
        span[b].weights[w] = Words(Bytes(source.codes(0, w)) - uint8_t{kShape.bias});
      }
      span[b].terms.read(source);
    }
    add_signed_span(tiles, product, span, first, count);
  }
}

}  // namespace
}  // namespace kt
