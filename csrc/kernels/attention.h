// Paged attention for a few query rows: out[r] = softmax(scale * query[r] . keys) . values.
// The head width is a multiple of 16. Each row sums over tokens in order, whatever rows join it.
#pragma once

#include "kernels/elementwise.h"

namespace kt {
namespace {

KT_INLINE size_t page_offset(const KvPages& cache, int page, int head) {
  return (size_t(page) * cache.heads + head) * kPageTokens * cache.head_dim;
}

void store_kv(const KvPages& cache, int head, int slot, const float* key, const float* value) {
  const size_t page = page_offset(cache, slot / kPageTokens, head);
  const int token = slot % kPageTokens;
  for (int d = 0; d < cache.head_dim; d += kLanes) {
    store(cache.values + page + token * cache.head_dim + d, to_halves(load<Floats>(value + d)));
    const LaneShorts halves = to_halves(load<Floats>(key + d));
    for (int i = 0; i < kLanes; ++i) cache.keys[page + (d + i) * kPageTokens + token] = halves[i];
  }
}

// Lanes are tokens. Scores past a row's length are garbage, which the caller replaces.
template <int kRows>
KT_INLINE void score_rows(const AttentionRows& rows, int first, int length) {
  const auto keys_at = [&](int token) {
    if (token >= length) token = 0;
    return rows.cache.keys + page_offset(rows.cache, rows.pages[token / kPageTokens], rows.head) +
           token % kPageTokens;
  };
  for (int token = 0; token < length; token += 2 * kLanes) {
    const uint16_t* keys[2] = {keys_at(token), keys_at(token + kLanes)};
    const uint16_t* ahead[2] = {keys_at(token + 32), keys_at(token + 32 + kLanes)};
    Floats sums[kRows][2] = {};
    for (int d = 0; d < rows.cache.head_dim; ++d) {
      __builtin_prefetch(ahead[d % 2] + d / 2 * 2 * kPageTokens);
      const Floats left = load_halves(keys[0] + d * kPageTokens);
      const Floats right = load_halves(keys[1] + d * kPageTokens);
      KT_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Floats query = splat(rows.queries[first + r][d]);
        sums[r][0] = multiply_add(left, query, sums[r][0]);
        sums[r][1] = multiply_add(right, query, sums[r][1]);
      }
    }
    KT_UNROLL
    for (int r = 0; r < kRows; ++r) {
      float* scores = rows.scores + r * rows.score_stride + token;
      store(scores, sums[r][0] * rows.scale);
      store(scores + kLanes, sums[r][1] * rows.scale);
    }
  }
}

// Lanes are head dimensions: kVectors vectors of them, from dimension `d`.
template <int kRows, int kVectors>
KT_INLINE void mix_values(const AttentionRows& rows, int first, int length, const float* totals,
                          int d) {
  const int width = rows.cache.head_dim;
  const auto values_at = [&](int token) {
    if (token >= length) token = 0;
    return rows.cache.values + page_offset(rows.cache, rows.pages[token / kPageTokens], rows.head);
  };
  Floats sums[kRows][kVectors] = {};
  for (int token = 0; token < length; token += kPageTokens) {
    const uint16_t* values = values_at(token) + d;
    const uint16_t* ahead = values_at(token + 2 * kPageTokens) + d;
    for (int t = 0; t < smaller(kPageTokens, length - token); ++t) {
      Floats value[kVectors];
      KT_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        if (v * kLanes % 32 == 0) __builtin_prefetch(ahead + t * width + v * kLanes);
        value[v] = load_halves(values + t * width + v * kLanes);
      }
      KT_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Floats weight = splat(rows.scores[r * rows.score_stride + token + t]);
        KT_UNROLL
        for (int v = 0; v < kVectors; ++v) sums[r][v] = multiply_add(value[v], weight, sums[r][v]);
      }
    }
  }
  KT_UNROLL
  for (int r = 0; r < kRows; ++r) {
    KT_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      store(rows.outs[first + r] + d + v * kLanes, sums[r][v] / totals[r]);
    }
  }
}

template <int kRows = kRegisterRows>
void attend_from(const AttentionRows& rows, int first) {
  for (; first + kRows <= rows.count; first += kRows) {
    const int* lengths = rows.lengths + first;
    int length = 0;
    for (int r = 0; r < kRows; ++r) length = lengths[r] > length ? lengths[r] : length;
    score_rows<kRows>(rows, first, length);
    float totals[kRows];
    for (int r = 0; r < kRows; ++r) {
      float* scores = rows.scores + r * rows.score_stride;
      totals[r] = exponentiate(scores, lengths[r]);
      for (int t = lengths[r]; t < length; ++t) scores[t] = 0;
    }
    constexpr int kVectors = kRows == kRegisterRows ? 2 : 4;
    int d = 0;
    for (; d + kVectors * kLanes <= rows.cache.head_dim; d += kVectors * kLanes) {
      mix_values<kRows, kVectors>(rows, first, length, totals, d);
    }
    for (; d < rows.cache.head_dim; d += kLanes) {
      mix_values<kRows, 1>(rows, first, length, totals, d);
    }
  }
  if constexpr (kRows > 1) attend_from<kRows / 2>(rows, first);
}

void attend(const AttentionRows& rows) { attend_from(rows, 0); }

}  // namespace
}  // namespace kt
