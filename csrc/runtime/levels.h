// Which kernel levels this machine can run.
#pragma once

#include <string>
#include <vector>

#include "kernels/table.h"

namespace kt {

// Slowest first. "emulated_amx" leads the list: it runs anywhere, and is only for tests.
std::vector<std::string> usable_levels();

// Throws std::invalid_argument unless the level is usable.
const KernelTable& kernels_at(const std::string& level);

}  // namespace kt
