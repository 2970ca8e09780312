#include "runtime/levels.h"

#include <stdexcept>

#include "isa/detect.h"

namespace kt {

std::vector<std::string> usable_levels() {
  std::vector<std::string> names;
  for (const Level& level : kLevels) {
    if (level.usable()) names.push_back(level.name);
  }
  return names;
}

const KernelTable& kernels_at(const std::string& name) {
  for (const Level& level : kLevels) {
    if (name == level.name && level.usable()) return *level.table;
  }
  throw std::invalid_argument("this CPU cannot run the level " + name);
}

}  // namespace kt
