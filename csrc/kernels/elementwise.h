// Kernels over single rows of floats; table.h gives their formulas.
#pragma once

#include "isa/isa.h"
#include "kernels/table.h"

namespace kt {
namespace {

// e^x = 2^n * e^r with |r| <= ln(2) / 2, and e^r from its series. The relative error is under 3e-7.
// Arguments below -87 give zero, those above 87 are capped, and a NaN stays one.
KT_INLINE Floats exponential(Floats x) {
  const Floats capped = x > 87.0f ? splat(87.0f) : x < -87.0f ? splat(-87.0f) : x;
  const Ints n = round_to_ints(capped * 1.44269504f);
  Floats r = multiply_add(to_floats(n), splat(-0.693359375f), capped);
  r = multiply_add(to_floats(n), splat(2.12194440e-4f), r);
  Floats series = splat(1.0f / 720);
  constexpr float kCoefficients[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
  KT_UNROLL
  for (float coefficient : kCoefficients) series = multiply_add(series, r, splat(coefficient));
  return x < -87.0f ? Floats{} : series * Floats((Words(n) + 127) << 23);
}

void swiglu(const float* gate, const float* up, size_t stride, int tokens, int width, float* out,
            size_t out_stride) {
  for (int t = 0; t < tokens; ++t, gate += stride, up += stride, out += out_stride) {
    for (int i = 0; i < width; i += kLanes) {
      const Floats g = load_some(gate + i, width - i);
      store_some(out + i, g / (1.0f + exponential(-g)) * load_some(up + i, width - i), width - i);
    }
  }
}

void activate(Activation activation, const float* gate, const float* gate_bias, const float* up,
              const float* up_bias, int tokens, int width, float* out, size_t out_stride) {
  const Floats gate_limit = splat(activation.gate_limit), up_limit = splat(activation.up_limit);
  for (int t = 0; t < tokens; ++t, gate += kStripRows, up += kStripRows, out += out_stride) {
    for (int i = 0; i < width; i += kLanes) {
      const int rest = width - i;
      Floats g = load_some(gate + i, rest), u = load_some(up + i, rest);
      if (gate_bias) {
        g += load_some(gate_bias + i, rest);
        u += load_some(up_bias + i, rest);
      }
      g = g > gate_limit ? gate_limit : g;
      u = u > up_limit ? up_limit : u < -up_limit ? -up_limit : u;
      const Floats slope = activation.alpha + activation.cubic * g * g;
      store_some(out + i, g / (1.0f + exponential(-slope * g)) * (u + activation.up_shift), rest);
    }
  }
}

void apply_gate(const float* gate, int width, float* x) {
  for (int i = 0; i < width; i += kLanes) {
    const int rest = width - i;
    store_some(x + i, load_some(x + i, rest) / (1.0f + exponential(-load_some(gate + i, rest))),
               rest);
  }
}

void add_weighted(const float* rows, const int32_t* targets, const float* weights, int count,
                  float* sums) {
  for (int i = 0; i < count; ++i) {
    for (int lane = 0; lane < kStripRows; lane += kLanes) {
      float* sum = sums + targets[i] * kStripRows + lane;
      const Floats row = load<Floats>(rows + i * kStripRows + lane);
      store(sum, multiply_add(row, splat(weights[i]), load<Floats>(sum)));
    }
  }
}

void add_scaled(const float* x, float scale, int width, float* sum) {
  for (int i = 0; i < width; i += kLanes) {
    const int rest = width - i;
    store_some(sum + i,
               multiply_add(load_some(x + i, rest), splat(scale), load_some(sum + i, rest)), rest);
  }
}

void rms_norm(const float* x, const float* weight, float epsilon, float gain, int width,
              float* out) {
  Floats squares{};
  for (int i = 0; i < width; i += kLanes) {
    const Floats value = load_some(x + i, width - i);
    squares = multiply_add(value, value, squares);
  }
  const float scale = gain / __builtin_sqrtf(lane_sum(squares) / float(width) + epsilon);
  for (int i = 0; i < width; i += kLanes) {
    const int rest = width - i;
    store_some(out + i, load_some(x + i, rest) * scale * load_some(weight + i, rest), rest);
  }
}

constexpr float kNothing = -__builtin_inff();

KT_INLINE float largest(const float* x, int width) {
  Floats peaks = splat(kNothing);
  for (int i = 0; i < width; i += kLanes) {
    peaks = larger(peaks, load_some(x + i, width - i, kNothing));
  }
  return lane_max(peaks);
}

// x = exp(x - peak); returns the sum.
KT_INLINE float exponentiate_below(float peak, float* x, int width) {
  Floats sums{};
  for (int i = 0; i < width; i += kLanes) {
    const Floats value = exponential(load_some(x + i, width - i, kNothing) - peak);
    store_some(x + i, value, width - i);
    sums += value;
  }
  return lane_sum(sums);
}

float exponentiate(float* x, int width) { return exponentiate_below(largest(x, width), x, width); }

double weigh_logits(const float* logits, float peak, float temperature, int width, float* out) {
  // Summed a span at a time: one float would lose a vocabulary's many small weights.
  double total = 0;
  for (int first = 0; first < width; first += kSpanColumns) {
    Floats sums{};
    for (int i = first; i < smaller(first + kSpanColumns, width); i += kLanes) {
      const Floats x = load_some(logits + i, width - i, kNothing);
      const Floats weights = exponential((x - peak) / temperature);
      store_some(out + i, weights, width - i);
      sums += weights;
    }
    total += lane_sum(sums);
  }
  return total;
}

void rotate(float* x, const float* angles, int width) {
  const int half = width / 2;
  for (int i = 0; i < half; i += kLanes) {
    const int rest = half - i;
    const Floats a = load_some(x + i, rest), b = load_some(x + half + i, rest);
    const Floats cosine = load_some(angles + i, rest), sine = load_some(angles + half + i, rest);
    store_some(x + i, a * cosine - b * sine, rest);
    store_some(x + half + i, b * cosine + a * sine, rest);
  }
}

}  // namespace
}  // namespace kt
