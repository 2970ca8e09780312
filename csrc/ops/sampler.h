// Draws a token from a row of logits, as ktserve/engine/sampler.py does on a GPU, in linear time.
#pragma once

#include <vector>

#include "kernels/table.h"

namespace kt {

class Sampler {
 public:
  struct Candidate {
    float weight;
    int token;
  };

  explicit Sampler(const KernelTable& kernels) : kernels_(kernels) {}

  // Applies top_k, top_p to what remains, and min_p. Then `uniform`, in [0, 1), is a share of the
  // mass, counted from the likeliest token. Gives -1 if a logit is NaN or the largest is infinite.
  int draw(const float* logits, int count, float temperature, double top_k, double top_p,
           double min_p, double uniform);

 private:
  void gather(float floor, size_t most);

  const KernelTable& kernels_;
  std::vector<float> weights_;  // The largest is 1.
  std::vector<Candidate> candidates_;
};

}  // namespace kt
