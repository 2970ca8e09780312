// A gated delta net over packed sequences. ktserve/kernels/interface.py describes the layer.
#pragma once

#include "ops/batch.h"
#include "ops/rowwise.h"

namespace kt {

struct DeltaLayer {
  int key_heads;
  int value_heads;
  int key_dim;
  int value_dim;
  bool tiled_heads;
  int taps;
  const float* filter;
  const float* rates;
  const float* rate_biases;
  Norm norm;
  float* histories;
  float* states;

  int channels() const { return 2 * key_heads * key_dim + value_heads * value_dim; }
};

void delta_net(Context& context, const DeltaLayer& layer, const PackedBatch& batch,
               const float* qkvz, const float* ba, float* out);

}  // namespace kt
