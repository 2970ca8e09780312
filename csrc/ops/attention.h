// Grouped-query attention over a paged cache, for packed sequences.
#pragma once

#include "ops/rowwise.h"

namespace kt {

// Sequence s owns tokens [token_starts[s], token_starts[s + 1]) and the pages listed from
// pages[page_starts[s]]. A slot is page * 16 + the place within the page.
struct PackedBatch {
  int tokens;
  int sequences;
  const int32_t* positions;
  const int32_t* slots;
  const int32_t* token_starts;
  const int32_t* page_starts;
  const int32_t* pages;
};

struct AttentionLayer {
  KvPages cache;
  int query_heads;
  float scale;
  const float* angles;  // [position][head_dim]: cosines, then sines.
  Norm query_norm;      // Per head; a null weight means none.
  Norm key_norm;
};

// `qkv` is [tokens][query heads + 2 * cache heads][head_dim]. Queries and keys are normalised and
// rotated in place, keys and values are stored, and `out` gets [tokens][query heads][head_dim].
void attention(Context& context, const AttentionLayer& layer, const PackedBatch& batch, float* qkv,
               float* out);

}  // namespace kt
