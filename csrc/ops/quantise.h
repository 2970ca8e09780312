// Quantising weights while they load, for those who ask for it.
#pragma once

#include "runtime/context.h"

namespace kt {

// Writes `source` as strips of `target`: INT4_256, INT4_32S, INT8_128 or Q8_0.
void quantise(Context& context, const Matrix& source, const Matrix& target, uint8_t* strips);

}  // namespace kt
