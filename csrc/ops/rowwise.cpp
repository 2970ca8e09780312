#include "ops/rowwise.h"

#include <algorithm>

#include "runtime/buffer.h"

namespace kt {

void add_and_norm(Context& context, float* residual, const float* branch, float branch_scale,
                  Norm norm, float gain, int tokens, int width, float* out) {
  for_each_row(context, tokens, width, [&](int t) {
    const size_t row = size_t(t) * width;
    if (branch) context.kernels.add_scaled(branch + row, branch_scale, width, residual + row);
    context.kernels.rms_norm(residual + row, norm.weight, norm.epsilon, gain, width, out + row);
  });
}

void swiglu(Context& context, const float* gate_up, int tokens, int width, float* out) {
  for_each_row(context, tokens, width, [&](int t) {
    const float* gate = gate_up + 2 * size_t(t) * width;
    context.kernels.swiglu(gate, gate + width, 0, 1, width, out + size_t(t) * width, 0);
  });
}

void route(Context& context, const float* logits, int tokens, int experts, int top_k,
           bool renormalise, int64_t* ids, float* weights) {
  for_each_row(context, tokens, experts * top_k, [&](int t) {
    thread_local Buffer<float> buffer;
    float* scores = buffer.reserve(experts);
    std::copy_n(logits + size_t(t) * experts, experts, scores);
    const float total = context.kernels.exponentiate(scores, experts);
    float chosen = 0;
    for (int j = t * top_k; j < (t + 1) * top_k; ++j) {
      float* best = std::max_element(scores, scores + experts);
      ids[j] = best - scores;
      weights[j] = *best;
      chosen += *best;
      *best = -1;
    }
    for (int j = t * top_k; j < (t + 1) * top_k; ++j) weights[j] /= renormalise ? chosen : total;
  });
}

}  // namespace kt
