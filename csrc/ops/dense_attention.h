// Attention of rotated queries to all of their context, or to a window of it.
#pragma once

#include "ops/attention.h"

namespace kt {

// `out` gets [tokens][query heads][value width]. The step's keys and values are stored already.
void attend_to_context(Context& context, const AttentionLayer& layer, const PackedBatch& batch,
                       Rows queries, float* out);

}  // namespace kt
