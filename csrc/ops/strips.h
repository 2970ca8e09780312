// Interleaving rows into strips (formats/layout.h), and running a kernel on one strip.
#pragma once

#include <algorithm>
#include <functional>
#include <vector>

#include "runtime/context.h"

namespace kt {

// The most tokens in one strip product, so that their sums stay in L1.
constexpr int kMaxStripTokens = 128;

struct alignas(64) StripSums {
  float values[kMaxStripTokens * kStripRows];
};

// A stride for rows of `bytes` that is an odd number of cache lines, so rows share no cache set.
constexpr size_t spread_stride(size_t bytes) { return bytes | 64; }

// How many strips ahead a job of `strips` should prefetch. The next one alone arrives too late if
// strips are short. But a thread meets that many cold, and reads as many past its share for
// nothing.
inline int prefetch_distance(const Context& context, const Matrix& matrix, size_t strips) {
  const size_t wanted = (16 << 10) / matrix.strip_bytes() + 1;
  return int(
      std::clamp<size_t>(strips / context.pool.threads() / 16, 1, std::min<size_t>(wanted, 4)));
}

// Fills a matrix of this shape: write(first, end) makes those of its strips.
struct StripWriter {
  Matrix shape;
  std::function<void(int, int)> write;
};

// `source` holds rows as a file does.
StripWriter from_rows(const Matrix& source, uint8_t* strips);

// Each node is the first to touch the rows that it will compute, which puts them in its memory.
// Given many matrices, threads work far apart, and so each clears other huge pages.
void write_strips(Context& context, const std::vector<StripWriter>& writers);

void interleave_strip(const Matrix& source, int index, uint8_t* to);

// One strip of `matrix`, interleaved. For rows as a file holds them, this is a copy that lasts
// until the thread's next call.
const uint8_t* interleaved_strip(const Matrix& matrix, int index);

}  // namespace kt
