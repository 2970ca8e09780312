// Compiled once per level, with that level's flags, into the table named by KT_TABLE.
#include "formats/floats.h"
#include "formats/i_quants.h"
#include "formats/k_quants.h"
#include "formats/repacked.h"
#include "kernels/attention.h"
#include "kernels/delta.h"
#include "kernels/float_strips.h"
#include "kernels/fp8_strips.h"
#include "kernels/integer_tiles.h"

namespace kt {
namespace {

// Below this, filling byte planes costs more than the tiles save.
constexpr int kFewestTileTokens = 8;

template <class Source, Format kFormat>
void multiply_integer_strip(const StripProduct& product) {
  if (product.tokens == 1) return stream_integer_strip<Source, kFormat, 1>(product);
  if (product.tokens == 2) return stream_integer_strip<Source, kFormat, 2>(product);
  if constexpr (kHasTiles) {
    if (product.tokens >= kFewestTileTokens) {
      return tile_integer_strip<Source, kFormat, Tiles>(product);
    }
  }
  unpack_integer_strip<Source, kFormat>(product);
}

template <class Source, Format kFormat>
FormatKernels kernels_of(int columns) {
  if constexpr (requires { Source::kShape; }) {
    using Inputs = InputsFor<Source::kShape>;
    return {Inputs::bytes, Inputs::prepare, multiply_integer_strip<Source, kFormat>,
            decode_integer_row<Source, kFormat>};
  } else if constexpr (kFormat == Format::FP8_128 && kHasTiles) {
    return {Fp8TileInputs::bytes, Fp8TileInputs::prepare, tile_fp8_strip<Tiles>, decode_fp8_row};
  } else if constexpr (kFormat == Format::FP8_128) {
    return {FloatInputs::bytes, FloatInputs::prepare, multiply_fp8_strip, decode_fp8_row};
  } else {
    if constexpr (kHasTiles && kFormat == Format::BF16) {
      if (columns % 32 == 0) {
        return {Bf16Inputs::bytes, Bf16Inputs::prepare, tile_bf16_strip<Tiles>,
                decode_float_row<Source, kFormat>};
      }
    }
    return {FloatInputs::bytes, FloatInputs::prepare, multiply_float_strip<Source, kFormat>,
            decode_float_row<Source, kFormat>};
  }
}

FormatKernels for_format(Format format, int columns) {
  switch (format) {
#define KT_CASE(name, ...) \
  case Format::name:       \
    return kernels_of<name, Format::name>(columns);
    KT_FORMATS(KT_CASE)
#undef KT_CASE
  }
  __builtin_unreachable();
}

uint32_t read_memory(const uint8_t* data, size_t bytes) {
  Words all{};
  for (size_t line = 0; line + 64 <= bytes; line += 64) {
    constexpr size_t kRun = 4096, kWindow = kPrefetchRuns * kRun;
    const size_t turn = line % kWindow / 64;
    prefetch_line(data + (line / kWindow + 1) * kWindow + turn % kPrefetchRuns * kRun +
                  turn / kPrefetchRuns * 64);
    KT_UNROLL
    for (size_t at = 0; at < 64; at += sizeof(Words)) all ^= load<Words>(data + line + at);
  }
  return fold_lanes(all, [](Words a, Words b) { return a ^ b; });
}

}  // namespace

extern const KernelTable KT_TABLE = {
    .for_format = for_format,
    .swiglu = swiglu,
    .clamped_swiglu = clamped_swiglu,
    .apply_gate = apply_gate,
    .convolve = convolve,
    .delta_step = delta_step,
    .add_weighted = add_weighted,
    .add_scaled = add_scaled,
    .rms_norm = rms_norm,
    .exponentiate = exponentiate,
    .weigh_logits = weigh_logits,
    .rotate = rotate,
    .store_kv = store_kv,
    .attend = attend,
    .read_memory = read_memory,
};

}  // namespace kt
