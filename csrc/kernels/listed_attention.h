// Attention and index scores over lists of cached vectors; kernels/lists.h describes the inputs.
//
// The vectors of a list lie anywhere, so each is read whole, and lanes are its columns.
#pragma once

#include "kernels/attention.h"

namespace kt {
namespace {

// Values are mixed this many at a time, so that they stay in L1 for all their columns.
constexpr int kMixedVectors = 32;

// Lane i of the result is the sum of the lanes of sums[i], added in one order for every i.
template <int kHalf = kLanes / 2>
KT_INLINE Floats fold_each(Floats* sums) {
  Ints is_high;
  KT_UNROLL
  for (int i = 0; i < kLanes; ++i) is_high[i] = i & kHalf;
  KT_UNROLL
  for (int j = 0; j < kHalf; ++j) {
    const Floats own = is_high ? sums[j + kHalf] : sums[j];
    const Floats other = is_high ? sums[j] : sums[j + kHalf];
    Floats partner;
    KT_UNROLL
    for (int i = 0; i < kLanes; ++i) partner[i] = other[i ^ kHalf];
    sums[j] = own + partner;
  }
  if constexpr (kHalf == 1) {
    return sums[0];
  } else {
    return fold_each<kHalf / 2>(sums);
  }
}

// dots[r][t] = scale * queries[r] . keys[t], in rows of listed_score_stride(length).
template <class Kv, int kRows = kRegisterRows>
void dot_with_list(const float* const* queries, int count, const uint8_t* const* keys, int length,
                   int dim, float scale, float* dots) {
  constexpr int kKeys = kLanes / kRows, kAhead = 4;
  const size_t stride = listed_score_stride(length);
  for (; count >= kRows; count -= kRows, queries += kRows, dots += kRows * stride) {
    for (int first = 0; first < length; first += kKeys) {
      const uint8_t *vectors[kKeys], *ahead[kKeys];
      KT_UNROLL
      for (int t = 0; t < kKeys; ++t) {
        vectors[t] = keys[smaller(first + t, length - 1)];
        ahead[t] = keys[smaller(first + t + kKeys + kAhead, length - 1)];
      }
      Floats sums[kLanes] = {};
      for (int d = 0; d < dim; d += kLanes) {
        KT_UNROLL
        for (int t = 0; t < kKeys; ++t) {
          __builtin_prefetch(ahead[t] + Kv::byte_of(d));
          const Floats key = Kv::value_lanes(vectors[t], dim, d);
          KT_UNROLL
          for (int r = 0; r < kRows; ++r) {
            Floats& sum = sums[r * kKeys + t];
            sum = multiply_add(key, load<Floats>(queries[r] + d), sum);
          }
        }
      }
      float totals[kLanes];
      store(totals, fold_each(sums) * scale);
      KT_UNROLL
      for (int r = 0; r < kRows; ++r) {
        std::memcpy(dots + r * stride + first, totals + r * kKeys, kKeys * sizeof(float));
      }
    }
  }
  if constexpr (kRows > 1) {
    dot_with_list<Kv, kRows / 2>(queries, count, keys, length, dim, scale, dots);
  }
}

// Adds the values from `first` on, in kVectors vectors of columns from `d`, to the rows from `row`.
template <class Kv, int kRows, int kVectors>
KT_INLINE void mix_some_listed(const ListedRows& rows, int row, int first, int d) {
  const uint8_t* const* values = rows.values ? rows.values : rows.keys;
  const int stored_dim = rows.values ? rows.value_dim : rows.key_dim;
  const size_t stride = listed_score_stride(rows.length);
  Floats sums[kRows][kVectors];
  KT_UNROLL
  for (int i = 0; i < kRows * kVectors; ++i) {
    const float* out = rows.outs[row + i / kVectors] + d + i % kVectors * kLanes;
    sums[i / kVectors][i % kVectors] = first ? load<Floats>(out) : Floats{};
  }
  const auto scores = [&](int r) { return rows.scores + (row + r) * stride; };
  const auto value = [&](int t, int v) __attribute__((always_inline)) {
    const uint8_t* ahead = values[smaller(t + kMixedVectors, rows.length - 1)];
    if (v * kLanes % 32 == 0) __builtin_prefetch(ahead + Kv::byte_of(d + v * kLanes), 0, 2);
    return Kv::value_lanes(values[t], stored_dim, d + v * kLanes);
  };
  add_products(sums, first, smaller(first + kMixedVectors, rows.length), scores, value);
  KT_UNROLL
  for (int i = 0; i < kRows * kVectors; ++i) {
    float* out = rows.outs[row + i / kVectors] + d + i % kVectors * kLanes;
    store(out, sums[i / kVectors][i % kVectors]);
  }
}

template <class Kv>
void mix_listed(const ListedRows& rows) {
  for_row_groups<kRegisterRows>(0, rows.count, [&]<int kRows>(int row) {
    constexpr int kVectors = kRows == kRegisterRows ? 2 : 4;
    for (int first = 0; first < rows.length; first += kMixedVectors) {
      int d = 0;
      for (; d + kVectors * kLanes <= rows.value_dim; d += kVectors * kLanes) {
        mix_some_listed<Kv, kRows, kVectors>(rows, row, first, d);
      }
      for (; d < rows.value_dim; d += kLanes) mix_some_listed<Kv, kRows, 1>(rows, row, first, d);
    }
  });
}

void attend_to_list(const ListedRows& rows) {
  with_kv_format(rows.bits, [&]<class Kv>(Kv) {
    dot_with_list<Kv>(rows.queries, rows.count, rows.keys, rows.length, rows.key_dim, rows.scale,
                      rows.scores);
    float totals[kMaxListedRows];
    for (int r = 0; r < rows.count; ++r) {
      float* scores = rows.scores + r * listed_score_stride(rows.length);
      if (rows.sinks[r]) scores[rows.length] = *rows.sinks[r];
      totals[r] = exponentiate(scores, rows.length + (rows.sinks[r] != nullptr));
    }
    mix_listed<Kv>(rows);
    for (int r = 0; r < rows.count; ++r) {
      for (int d = 0; d < rows.value_dim; d += kLanes) {
        store(rows.outs[r] + d, load<Floats>(rows.outs[r] + d) / totals[r]);
      }
    }
  });
}

// Calls body(head, its dot with each key) for the heads in order.
template <class Body>
KT_INLINE void for_each_index_head(const ListedIndexKeys& list, const Body& body) {
  for (int first = 0; first < list.heads; first += kMaxListedRows) {
    const int count = smaller(kMaxListedRows, list.heads - first);
    const float* queries[kMaxListedRows];
    for (int r = 0; r < count; ++r) queries[r] = list.queries + (first + r) * list.dim;
    dot_with_list<KvFormat<16>>(queries, count, list.keys, list.length, list.dim, 1, list.dots);
    for (int r = 0; r < count; ++r) {
      body(first + r, list.dots + r * listed_score_stride(list.length));
    }
  }
}

void sum_index_scores(const ListedIndexKeys& list, const float* weights, float* out) {
  for_each_index_head(list, [&](int head, const float* dots) {
    const Floats weight = splat(weights ? weights[head] : 1);
    for (int t = 0; t < list.length; t += kLanes) {
      const int rest = list.length - t;
      const Floats sum = head ? load_some(out + t, rest) : Floats{};
      const Floats rectified = larger(load_some(dots + t, rest), Floats{});
      store_some(out + t, multiply_add(rectified, weight, sum), rest);
    }
  });
}

void peak_index_scores(const ListedIndexKeys& list, float* out, size_t out_stride) {
  for_each_index_head(list, [&](int head, const float* dots) {
    Floats peaks = splat(dots[0]);
    for (int t = 0; t < list.length; t += kLanes) {
      peaks = larger(peaks, load_some(dots + t, list.length - t, dots[0]));
    }
    out[head * out_stride] = lane_max(peaks);
  });
}

void store_vector(const float* x, int dim, int bits, uint8_t* to) {
  with_kv_format(bits, [&]<class Kv>(Kv) { Kv::write(x, dim, to, 1, 0); });
}

void load_vector(const uint8_t* from, int dim, int bits, float* x) {
  with_kv_format(bits, [&]<class Kv>(Kv) {
    for (int d = 0; d < dim; d += kLanes) store(x + d, Kv::value_lanes(from, dim, d));
  });
}

}  // namespace
}  // namespace kt
