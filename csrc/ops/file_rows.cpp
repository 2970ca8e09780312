#include "ops/file_rows.h"

#include <algorithm>

#include "ops/strips.h"
#include "runtime/buffer.h"

namespace kt {
namespace {

// A thread asks for all of a task's rows before it waits for the first, which fills the queue.
constexpr int kTaskRows = 64;

void read_rows(const FileTable& table, const int64_t* ids, int count, uint8_t* out) {
  const size_t bytes = table.row_bytes();
  const WeightFile* files[kTaskRows];
  uint64_t offsets[kTaskRows];
  for (int r = 0; r < count; ++r) {
    const size_t n =
        std::ranges::upper_bound(table.first_rows, ids[r]) - table.first_rows.begin() - 1;
    files[r] = table.shards.at(n).file.get();
    offsets[r] = table.shards[n].offset + (ids[r] - table.first_rows[n]) * bytes;
    files[r]->will_read(offsets[r], bytes);
  }
  for (int r = 0; r < count; ++r)
    files[r]->read_unchecked(offsets[r], bytes, bytes, out + r * bytes);
  std::sort(files, files + count);
  std::for_each(files, std::unique(files, files + count),
                std::mem_fn(&WeightFile::check_unchanged));
}

void decode_rows(const Context& context, const Matrix& rows, float* out) {
  const FormatKernels kernels = context.kernels.for_format(rows.format, rows.columns);
  const uint8_t* strip = nullptr;
  for (int r = 0; r < rows.rows; ++r) {
    if (r % kStripRows == 0) strip = interleaved_strip(rows, r / kStripRows);
    kernels.decode_row(strip, r % kStripRows, rows.columns, out + r * rows.columns);
  }
}

}  // namespace

void look_up_rows(Context& context, const FileTable& table, const int64_t* ids, int count,
                  float* out) {
  context.pool.run(divide_up(count, kTaskRows), [&](int task) {
    const int first = task * kTaskRows, rows = std::min(kTaskRows, count - first);
    const int columns = table.shape.columns, size = rows * columns;
    thread_local Buffer<uint8_t> buffer;
    uint8_t* blocks = buffer.reserve(kTaskRows * table.row_bytes());
    float* values = out + size_t(first) * columns;
    read_rows(table, ids + first, rows, blocks);
    if (table.byte_values.empty()) {
      decode_rows(context, {blocks, table.shape.format, rows, columns, false}, values);
    } else {
      for (int i = 0; i < size; ++i) values[i] = table.byte_values[blocks[i]];
    }
    for (int i = 0; i < size; ++i) values[i] *= table.scale;
  });
}

}  // namespace kt
