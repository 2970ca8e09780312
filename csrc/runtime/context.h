// What every operation runs on: one level's kernels and the thread pool.
#pragma once

#include <mutex>
#include <string>

#include "runtime/levels.h"
#include "runtime/pool.h"

namespace kt {

struct Context {
  Context(const std::string& level, std::vector<int> cpus)
      : kernels(kernels_at(level)), pool(std::move(cpus)) {}

  const KernelTable& kernels;
  Pool pool;
  // Held by whichever thread is leading the pool.
  std::mutex leader;
};

constexpr int divide_up(int value, int divisor) { return (value + divisor - 1) / divisor; }

// Calls body(row) for each row, in tasks large enough to be worth handing to another thread.
template <class Body>
void for_each_row(Context& context, int rows, int row_width, const Body& body) {
  const int task_rows = divide_up(16384, row_width);
  context.pool.run(divide_up(rows, task_rows), [&](int task) {
    for (int row = task * task_rows; row < std::min(rows, (task + 1) * task_rows); ++row) body(row);
  });
}

}  // namespace kt
