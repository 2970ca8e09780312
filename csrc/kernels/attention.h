// Paged attention for some query rows, over one block of tokens; table.h gives the formulas.
// Widths are multiples of 16. Each row sums over tokens in order, whatever rows join it.
//
// A few rows read the cache as it is. More share a *panel*: two vectors' width of keys or values,
// widened to floats once, which then stays in L1.
#pragma once

#include <type_traits>

#include "kernels/elementwise.h"
#include "kernels/kv_pages.h"
#include "kernels/strip_reader.h"

namespace kt {
namespace {

// With 16 registers, 12 hold sums.
constexpr int kPanelRows = kRegisterRows == 4 ? 6 : kRegisterRows;

// Calls body<n>(row) for groups of n rows that cover [first, last).
template <int kRows, class Body>
KT_INLINE void for_row_groups(int first, int last, const Body& body) {
  for (; first + kRows <= last; first += kRows) body.template operator()<kRows>(first);
  if constexpr (kRows > 1) for_row_groups<kRows / 2>(first, last, body);
}

// sums[r][v] += left(r)[k] * right(k, v), for k from `begin` up to `end`.
template <int kRows, int kVectors, class Left, class Right>
KT_INLINE void add_products(Floats (&sums)[kRows][kVectors], int begin, int end, const Left& left,
                            const Right& right) {
  const float* factors[kRows];
  KT_UNROLL
  for (int r = 0; r < kRows; ++r) factors[r] = left(r);
  for (ptrdiff_t k = begin; k < end; ++k) {
    Floats x[kVectors];
    KT_UNROLL
    for (int v = 0; v < kVectors; ++v) x[v] = right(k, v);
    KT_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Floats factor = splat(factors[r][k]);
      KT_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[r][v] = multiply_add(x[v], factor, sums[r][v]);
    }
  }
}

// Tokens are counted from the block's first.
template <class Kv>
class BlockAttention {
 public:
  BlockAttention(const AttentionRows& rows, int block, float* scratch, float* partials)
      : rows_(rows),
        offset_(block * kBlockTokens),
        key_dim_(rows.cache.key_dim),
        value_dim_(rows.cache.value_dim),
        scores_(scratch),
        panel_(scratch + kMaxAttentionRows * kScoreStride),
        partials_(partials) {}

  void run() {
    int first = 0, last = rows_.count;
    while (first < last && rows_.lengths[first] <= offset_) tail(first++).total = 0;
    while (first < last && rows_.starts[last - 1] >= offset_ + kBlockTokens) tail(--last).total = 0;
    if (last - first > kMostDirectRows) {
      score_by_panels(first, last);
      weigh(first, last);
      mix_by_panels(first, last);
      return;
    }
    for_row_groups<kRegisterRows>(first, last, [&]<int kRows>(int row) {
      score<kRows>(row);
      weigh(row, row + kRows);
      constexpr int kVectors = kRows == kRegisterRows ? 2 : 4;
      int d = 0;
      for (; d + kVectors * kLanes <= value_dim_; d += kVectors * kLanes) {
        mix<kRows, kVectors>(row, d);
      }
      for (; d < value_dim_; d += kLanes) mix<kRows, 1>(row, d);
    });
  }

 private:
  // Halves are so cheap to widen that doing it twice beats a panel.
  static constexpr int kMostDirectRows = std::is_same_v<Kv, KvFormat<16>> ? 8 : kRegisterRows;

  KT_INLINE int begin(int row) const { return -smaller(0, offset_ - rows_.starts[row]); }
  KT_INLINE int end(int row) const { return smaller(kBlockTokens, rows_.lengths[row] - offset_); }
  KT_INLINE float* scores(int row) const { return scores_ + row * kScoreStride; }
  KT_INLINE float* sums(int row) const { return partials_ + row * partial_floats(value_dim_); }
  KT_INLINE PartialTail& tail(int row) const { return tail_of(sums(row), value_dim_); }

  // Past the last row's length there may be no page, and the first is given.
  KT_INLINE int page(int token) const {
    const bool exists = offset_ + token < rows_.lengths[rows_.count - 1];
    return rows_.pages[exists ? (offset_ + token) / kPageTokens : 0];
  }
  KT_INLINE const uint8_t* keys(int token) const {
    return Kv::keys(rows_.cache, page(token), rows_.head);
  }
  KT_INLINE const uint8_t* values(int token) const {
    return Kv::values(rows_.cache, page(token), rows_.head);
  }

  // Gives (d, v) -> column d of the v-th vector of tokens. It also fetches keys a little ahead,
  // and these tokens' values, which are later read across their pages.
  KT_INLINE auto key_reader(int token) const {
    const uint8_t* own[] = {keys(token), keys(token + kLanes)};
    const uint8_t* ahead[] = {keys(token + 32), keys(token + 32 + kLanes)};
    const uint8_t* later[] = {values(token), values(token + kLanes)};
    return [=, dim = key_dim_](int d, int v) __attribute__((always_inline)) {
      // Two narrow vectors are of one page.
      const int page = kLanes == kPageTokens ? v : 0;
      const int at = Kv::code_bytes(d / 2 * 2) * kPageTokens;
      if (page == v) prefetch_line((d % 2 ? ahead : later)[page] + at);
      return Kv::key_lanes(own[page], dim, d, unsigned(token + v * kLanes) % kPageTokens);
    };
  }

  // Calls body(from, to, reader) for each page's tokens, where reader(token, v) gives the v-th
  // vector of values from column d. It also fetches as much of the next block's keys as has
  // been read of these values, in the order of their addresses, which RAM serves far faster.
  template <int kVectors, class Body>
  KT_INLINE void for_value_pages(int from, int to, int d, const Body& body) const {
    const int width = Kv::vector_bytes(value_dim_), dim = value_dim_;
    const int step = Kv::code_bytes(kVectors * kLanes);
    for (int token = from / kPageTokens * kPageTokens; token < to; token += kPageTokens) {
      const uint8_t* own = values(token);
      const int read = Kv::code_bytes(d) * kBlockTokens + token * step;
      const uint8_t* ahead = keys(kBlockTokens + read / width) + read % (kPageTokens * width);
      const auto reader = [=](int at, int v) __attribute__((always_inline)) {
        const int skipped = Kv::code_bytes(v * kLanes);
        if (skipped % 64 == 0) prefetch_line(ahead + (at - token) * step + skipped);
        return Kv::value_lanes(own + (at - token) * width, dim, d + v * kLanes);
      };
      body(token < from ? from : token, smaller(token + kPageTokens, to), reader);
    }
  }

  // Lanes are tokens. Scores of those that a row does not see are garbage, which `weigh` replaces.
  template <int kRows, class Keys>
  KT_INLINE void score_tokens(int row, int token, const Keys& keys) const {
    Floats dots[kRows][2] = {};
    add_products(dots, 0, key_dim_, [&](int r) { return rows_.queries[row + r]; }, keys);
    KT_UNROLL
    for (int i = 0; i < 2 * kRows; ++i) {
      store(scores(row + i / 2) + token + i % 2 * kLanes, dots[i / 2][i % 2] * rows_.scale);
    }
  }

  template <int kRows>
  void score(int row) const {
    for (int token = begin(row) / 32 * 32; token < end(row + kRows - 1); token += 2 * kLanes) {
      score_tokens<kRows>(row, token, key_reader(token));
    }
  }

  KT_INLINE auto panel_reader() const {
    return
        [panel = panel_](ptrdiff_t k, int v) { return load<Floats>(panel + (2 * k + v) * kLanes); };
  }

  void score_by_panels(int first, int last) const {
    for (int token = begin(first) / 32 * 32; token < end(last - 1); token += 2 * kLanes) {
      const auto keys = key_reader(token);
      float* panel = panel_;
      for (int d = 0, dim = key_dim_; d < dim; ++d) {
        KT_UNROLL
        for (int v = 0; v < 2; ++v) store(panel + (2 * d + v) * kLanes, keys(d, v));
      }
      for_row_groups<kPanelRows>(first, last, [&]<int kRows>(int row) {
        if (token < end(row + kRows - 1)) score_tokens<kRows>(row, token, panel_reader());
      });
    }
  }

  // Each row gets a weight for every token that any of them sees.
  void weigh(int first, int last) const {
    for (int row = first; row < last; ++row) {
      float* own = scores(row);
      const int from = begin(row), to = end(row);
      const float peak = largest(own + from, to - from);
      tail(row) = {peak, exponentiate_below(peak, own + from, to - from)};
      for (int token = begin(first); token < from; ++token) own[token] = 0;
      for (int token = to, after = end(last - 1); token < after; ++token) own[token] = 0;
    }
  }

  template <int kRows, int kVectors>
  KT_INLINE void store_sums(const Floats (&mixed)[kRows][kVectors], int row, int d) const {
    KT_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i) {
      store(sums(row + i / kVectors) + d + i % kVectors * kLanes,
            mixed[i / kVectors][i % kVectors]);
    }
  }

  // Lanes are head dimensions: kVectors vectors of them, from dimension `d`.
  template <int kRows, int kVectors>
  void mix(int row, int d) const {
    Floats mixed[kRows][kVectors] = {};
    const auto add = [&](int from, int to, const auto& values) __attribute__((always_inline)) {
      add_products(mixed, from, to, [&](int r) { return scores(row) + r * kScoreStride; }, values);
    };
    for_value_pages<kVectors>(begin(row), end(row + kRows - 1), d, add);
    store_sums(mixed, row, d);
  }

  template <int kVectors>
  void mix_panel(int first, int last, int d) const {
    float* panel = panel_;
    for_value_pages<kVectors>(begin(first), end(last - 1), d,
                              [&](int from, int to, const auto& values) {
                                for (int token = from; token < to; ++token) {
                                  KT_UNROLL
                                  for (int v = 0; v < kVectors; ++v)
                                    store(panel + (2 * token + v) * kLanes, values(token, v));
                                }
                              });
    for_row_groups<kPanelRows>(first, last, [&]<int kRows>(int row) {
      Floats mixed[kRows][kVectors] = {};
      const auto weights = [&](int r) { return scores(row) + r * kScoreStride; };
      add_products(mixed, begin(row), end(row + kRows - 1), weights, panel_reader());
      store_sums(mixed, row, d);
    });
  }

  void mix_by_panels(int first, int last) const {
    int d = 0;
    for (; d + 2 * kLanes <= value_dim_; d += 2 * kLanes) mix_panel<2>(first, last, d);
    if (d < value_dim_) mix_panel<1>(first, last, d);
  }

  const AttentionRows& rows_;
  const int offset_, key_dim_, value_dim_;
  float* const scores_;
  float* const panel_;
  float* const partials_;
};

void attend(const AttentionRows& rows, int block, float* scratch, float* partials) {
  with_kv_format(rows.cache.bits,
                 [&]<class Kv>(Kv) { BlockAttention<Kv>(rows, block, scratch, partials).run(); });
}

void join_partial(float* partial, int dim, float* joined) {
  const PartialTail added = tail_of(partial, dim);
  if (added.total == 0) return;
  PartialTail& tail = tail_of(joined, dim);
  const float peak = added.peak > tail.peak ? added.peak : tail.peak;
  const Floats kept = exponential(splat(tail.peak - peak));
  const Floats share = exponential(splat(added.peak - peak));
  for (int d = 0; d < dim; d += kLanes) {
    const Floats before = load<Floats>(joined + d) * kept;
    store(joined + d, multiply_add(load<Floats>(partial + d), share, before));
  }
  tail = {peak, tail.total * kept[0] + added.total * share[0]};
}

}  // namespace
}  // namespace kt
