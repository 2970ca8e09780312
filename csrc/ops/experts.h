// One layer's routed experts:
//
//   out[t] = sum over j of weights[t][j] * down_e(silu(gate_e(x[t])) * up_e(x[t])),  e = ids[t][j]
//
// A token's experts are added in the order of their ids. A negative id is skipped.
// Experts with biases add them to each product, and have the activation of Clamp instead.
#pragma once

#include <array>
#include <atomic>
#include <vector>

#include "runtime/context.h"

namespace kt {

struct RoutedTokens {
  const float* x;        // [count][hidden]
  const int64_t* ids;    // [count][top_k]
  const float* weights;  // [count][top_k]
  float* out;            // [count][hidden]
  int count;
  int top_k;
};

class Experts {
 public:
  enum Projection { kGate, kUp, kDown };
  using Expert = std::array<Matrix, 3>;

  // Each projection has the same format and shape in every expert.
  // `biases` is empty, or has for each expert those of its gate, up and down in one array.
  Experts(std::vector<Expert> experts, std::vector<const float*> biases, Clamp clamp);
  Experts(const Experts&) = delete;

  void run(Context& context, const RoutedTokens& tokens) const;

  // How often each expert has been picked. It is read while steps run, so it is only a guide.
  std::vector<uint64_t> picks() const { return {picks_.begin(), picks_.end()}; }

 private:
  std::vector<Expert> experts_;
  std::vector<const float*> biases_;
  Clamp clamp_;
  mutable std::vector<std::atomic<uint64_t>> picks_;
};

}  // namespace kt
