// Dense products and row look-ups.
#pragma once

#include <span>

#include "runtime/context.h"

namespace kt {

// out[t] = the products of `matrices` with x[t], side by side, plus `bias` unless it is null.
// The matrices have equal widths and may differ in format.
void linear(Context& context, std::span<const Matrix> matrices, const float* bias, const float* x,
            int tokens, float* out);

// `matrix` is one matrix of whole strips for each head. Head h reads a token's row from column
// h * x_step, and writes from column h * out_step.
void linear_by_heads(Context& context, const Matrix& matrix, int heads, int tokens, Rows x,
                     int x_step, Rows out, int out_step);

// out[t] = scale * table[ids[t]]
void embed(Context& context, const Matrix& table, const int32_t* ids, int tokens, float scale,
           float* out);

}  // namespace kt
