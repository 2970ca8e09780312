// Keeps a few huge inputs from coarsening the bytes that all the others are rounded to.
//
// The outputs of a norm often have such columns. A token that does becomes two rows, one with its
// large values and one with the rest, each rounded on its own scale; their products are added.
#pragma once

#include <cmath>
#include <vector>

#include "runtime/buffer.h"
#include "runtime/context.h"

namespace kt {

class OutlierSplit {
 public:
  // Returns the rows. Token t has those from first_row(t) up to first_row(t + 1).
  const float* split(Context& context, const float* x, int tokens, int columns, bool wanted) {
    limits_.assign(tokens, 0.0f);
    if (wanted) {
      for_each_row(context, tokens, columns,
                   [&](int t) { limits_[t] = limit_of(x + size_t(t) * columns, columns); });
    }
    starts_.assign(1, 0);
    for (float limit : limits_) starts_.push_back(starts_.back() + (limit > 0 ? 2 : 1));
    if (starts_.back() == tokens) return x;
    float* rows = buffer_.reserve(size_t(starts_.back()) * columns);
    for_each_row(context, tokens, columns, [&](int t) {
      const float *from = x + size_t(t) * columns, limit = limits_[t];
      float* to = rows + size_t(starts_[t]) * columns;
      if (!(limit > 0)) return void(std::memcpy(to, from, sizeof(float) * columns));
      for (int c = 0; c < columns; ++c) {
        const float value = from[c], small = std::abs(value) <= limit ? value : 0.0f;
        to[c] = small;
        to[columns + c] = value - small;
      }
    });
    return rows;
  }

  int first_row(int token) const { return starts_[token]; }

 private:
  // The magnitude at which to split the row, or 0. `columns` is a multiple of 16.
  static float limit_of(const float* x, int columns) {
    float squares[16] = {}, peaks[16] = {}, total = 0, peak = 0;
    for (int c = 0; c < columns; c += 16) {
      for (int i = 0; i < 16; ++i) {
        const float square = x[c + i] * x[c + i];
        squares[i] += square;
        peaks[i] = square > peaks[i] ? square : peaks[i];
      }
    }
    for (int i = 0; i < 16; ++i) {
      total += squares[i];
      peak = std::max(peak, peaks[i]);
    }
    // Normally distributed values stay under half of eight times their root mean square.
    const float mean = total / float(columns);
    return peak > 8 * 8 * mean ? 2 * std::sqrt(mean) : 0;
  }

  std::vector<float> limits_;
  std::vector<int> starts_;
  Buffer<float> buffer_;
};

}  // namespace kt
