// The two steps of a gated delta net; table.h gives their formulas.
#pragma once

#include "kernels/elementwise.h"

namespace kt {
namespace {

void convolve(const float* const* rows, const float* weights, int taps, int width, float* out) {
  for (int i = 0; i < width; i += kLanes) {
    Floats sum{};
    for (int tap = 0; tap < taps; ++tap) {
      sum = multiply_add(load_some(rows[tap] + i, width - i),
                         load_some(weights + tap * width + i, width - i), sum);
    }
    store_some(out + i, sum / (1.0f + exponential(-sum)), width - i);
  }
}

// Some columns of a state.
struct StateColumns {
  float* data;
  ptrdiff_t stride;

  KT_INLINE float* at(ptrdiff_t row, int vector) const {
    return data + row * stride + vector * kLanes;
  }
};

// What row k of the state is multiplied by, to find what the state recalls for the token's key.
template <bool kByRow>
KT_INLINE Floats recalling(const DeltaToken& token, ptrdiff_t k) {
  return splat(kByRow ? token.key[k] * token.row_decays[k] : token.key[k]);
}

// Takes one token into the state. With kHasNext, `recalled` is left as the next token's.
template <bool kByRow, bool kHasNext, int kVectors>
KT_INLINE void take_token(const DeltaToken* tokens, int key_dim, int first, StateColumns from,
                          StateColumns to, Floats (&recalled)[kVectors]) {
  const DeltaToken token = tokens[0], next = tokens[kHasNext];
  Floats changes[kVectors], outs[kVectors] = {};
  KT_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    const Floats value = load<Floats>(token.value + first + v * kLanes);
    changes[v] = (value - (kByRow ? recalled[v] : recalled[v] * token.decay)) * token.strength;
    recalled[v] = Floats{};
  }
  for (ptrdiff_t k = 0; k < key_dim; ++k) {
    const Floats key = splat(token.key[k]), query = splat(token.query[k]);
    const Floats next_key = recalling<kByRow>(next, k);
    const float decay = kByRow ? token.row_decays[k] : token.decay;
    KT_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Floats now = multiply_add(key, changes[v], load<Floats>(from.at(k, v)) * decay);
      store(to.at(k, v), now);
      outs[v] = multiply_add(now, query, outs[v]);
      if (kHasNext) recalled[v] = multiply_add(now, next_key, recalled[v]);
    }
  }
  KT_UNROLL
  for (int v = 0; v < kVectors; ++v) store(token.out + first + v * kLanes, outs[v]);
}

// Columns of the state are independent, so kVectors of them stay in L1 for the whole chunk, and
// are passed over once for each token. The arithmetic is that of one token after another: solving
// a chunk with matrices would save none of it, and would round by where the chunks begin.
template <int kVectors, bool kByRow>
void take_columns(const DeltaChunk& chunk, int first) {
  const StateColumns home{chunk.state + first, chunk.value_dim};
  const StateColumns packed{chunk.scratch, kVectors * kLanes};
  const int key_dim = chunk.key_dim, last = chunk.count - 1;
  Floats recalled[kVectors] = {};
  for (int k = 0; k < key_dim; ++k) {
    const Floats key = recalling<kByRow>(chunk.tokens[0], k);
    KT_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      recalled[v] = multiply_add(load<Floats>(home.at(k, v)), key, recalled[v]);
    }
  }
  for (int t = 0; t < last; ++t) {
    take_token<kByRow, true>(chunk.tokens + t, key_dim, first, t ? packed : home, packed, recalled);
  }
  take_token<kByRow, false>(chunk.tokens + last, key_dim, first, last ? packed : home, home,
                            recalled);
}

template <bool kByRow>
void take_all_columns(const DeltaChunk& chunk) {
  int at = 0;
  // A lone token has fewer sums in flight, so it takes more columns. It needs no scratch.
  for (; chunk.count == 1 && at + 4 * kLanes <= chunk.value_dim; at += 4 * kLanes) {
    take_columns<4, kByRow>(chunk, at);
  }
  for (; at + 2 * kLanes <= chunk.value_dim; at += 2 * kLanes) take_columns<2, kByRow>(chunk, at);
  if (at < chunk.value_dim) take_columns<1, kByRow>(chunk, at);
}

void delta_chunk(const DeltaChunk& chunk) {
  chunk.tokens[0].row_decays ? take_all_columns<true>(chunk) : take_all_columns<false>(chunk);
}

}  // namespace
}  // namespace kt
