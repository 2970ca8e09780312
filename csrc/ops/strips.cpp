#include "ops/strips.h"

#include <algorithm>
#include <cstring>

#include "ops/four_words.h"
#include "runtime/buffer.h"
#include "runtime/numa.h"

namespace kt {

void interleave_strip(const Matrix& source, int index, uint8_t* to) {
  const int rows = std::min(kStripRows, source.rows - index * kStripRows);
  const size_t row_bytes = source.row_bytes();
  const Layout& layout = source.layout();
  // Blocks made only of words need no separate handling, so a row is then one long block.
  const size_t block_bytes =
      layout.block_bytes % 4 ? layout.block_bytes : row_bytes - layout.row_factor_bytes;
  if (rows < kStripRows) std::memset(to, 0, source.strip_bytes());
  const uint8_t* from = source.strip(index);
  const auto copy_field = [&](size_t offset, size_t size) {
    for (int r = 0; r < rows; ++r) {
      std::memcpy(to + kStripRows * offset + r * size, from + r * row_bytes + offset, size);
    }
  };
  if (layout.row_factor_bytes) copy_field(0, sizeof(float));
  for (size_t block = layout.row_factor_bytes; block < row_bytes; block += block_bytes) {
    const size_t end = block + block_bytes;
    size_t at = block + layout.lead_bytes;
    // With a constant size, a copy is one instruction and no call.
    if (layout.lead_bytes == 1) copy_field(block, 1);
    if (layout.lead_bytes == 2) copy_field(block, 2);
    for (; rows == kStripRows && at + 16 <= end; at += 16) {
      // Sixteen short rows side by side are more than the hardware's prefetcher follows.
      const uint8_t* ahead = from + kStripRows * (row_bytes + at);
      for (int line = 0; line < 4; ++line) __builtin_prefetch(ahead + 64 * line, 0, 2);
      interleave_four_words(from + at, row_bytes, to + kStripRows * at,
                            [](FourWords words) { return words; });
    }
    for (; at + 4 <= end; at += 4) copy_field(at, 4);
    if (at < end) copy_field(at, end - at);
  }
}

StripWriter from_rows(const Matrix& source, uint8_t* strips) {
  return {source, [=](int first, int end) {
            for (int index = first; index < end; ++index) {
              interleave_strip(source, index, strips + index * source.strip_bytes());
            }
          }};
}

void write_strips(Context& context, const std::vector<StripWriter>& writers) {
  struct Piece {
    const StripWriter* writer;
    int first, end;
  };
  size_t total = 0;
  for (const auto& [shape, _] : writers) total += shape.strips() * shape.strip_bytes();
  const size_t piece_bytes = std::clamp<size_t>(total / 4 / context.pool.threads(), 1, 1 << 20);
  // Every node gets as many pieces, which the pool then gives to its own threads.
  const int64_t nodes = context.pool.nodes();
  std::vector<Piece> pieces;
  for (int node = 0; node < nodes; ++node) {
    for (const StripWriter& writer : writers) {
      const int64_t strips = writer.shape.strips();
      const int64_t step = piece_bytes / writer.shape.strip_bytes() + 1;
      const int64_t cuts = divide_up(strips, nodes * step);
      const auto edge = [&](int64_t cut) { return int(strips * cut / (nodes * cuts)); };
      for (int64_t cut = node * cuts; cut < (node + 1) * cuts; ++cut) {
        pieces.push_back({&writer, edge(cut), edge(cut + 1)});
      }
    }
  }
  context.pool.run(
      int(pieces.size()),
      [&](int task) {
        const LocalMemory local(context.binds_memory);
        pieces[task].writer->write(pieces[task].first, pieces[task].end);
      },
      Reach::kOwnNode);
}

const uint8_t* interleaved_strip(const Matrix& matrix, int index) {
  if (matrix.interleaved) return matrix.strip(index);
  thread_local Buffer<uint8_t> buffer;
  uint8_t* copy = buffer.reserve(matrix.strip_bytes());
  interleave_strip(matrix, index, copy);
  return copy;
}

}  // namespace kt
