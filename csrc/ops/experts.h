// One layer's routed experts:
//
//   out[t] = sum over j of weights[t][j] * down_e(silu(gate_e(x[t])) * up_e(x[t])),  e = ids[t][j]
//
// A token's experts are added in the order of their ids. A negative id is skipped.
#pragma once

#include <array>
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
  explicit Experts(std::vector<Expert> experts);

  void run(Context& context, const RoutedTokens& tokens) const;

 private:
  std::vector<Expert> experts_;
};

}  // namespace kt
