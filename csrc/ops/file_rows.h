// Scattered rows of a table that stays in its files.
#pragma once

#include "experts/reader.h"
#include "runtime/context.h"

namespace kt {

struct FileTable {
  // Each shard has the rows from its first up to the next one's.
  std::vector<Extent> shards;
  std::vector<int64_t> first_rows;
  Matrix shape;
  // What each byte stands for, if the table has a byte for each value. Its format is then unused.
  std::vector<float> byte_values;
  float scale;

  size_t row_bytes() const { return byte_values.empty() ? shape.row_bytes() : shape.columns; }
};

// Row r of `out` is the table's row ids[r], as floats.
void look_up_rows(Context& context, const FileTable& table, const int64_t* ids, int count,
                  float* out);

}  // namespace kt
