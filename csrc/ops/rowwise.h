// Operations that treat each token's row alone.
#pragma once

#include "runtime/context.h"

namespace kt {

struct Norm {
  const float* weight;
  float epsilon;
};

// residual += branch_scale * branch, unless `branch` is null; then out = gain * norm(residual).
void add_and_norm(Context& context, float* residual, const float* branch, float branch_scale,
                  Norm norm, float gain, int tokens, int width, float* out);

// `gate_up` is [tokens][2 * width], gates first; out = silu(gate) * up.
void swiglu(Context& context, const float* gate_up, int tokens, int width, float* out);

// The `top_k` likeliest experts under softmax(logits), lowest id first among equals.
void route(Context& context, const float* logits, int tokens, int experts, int top_k,
           bool renormalise, int64_t* ids, float* weights);

}  // namespace kt
