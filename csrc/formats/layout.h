// How weight matrices lie in memory.
//
// A file stores each row as consecutive blocks. We interleave 16 rows into a *strip*: block by
// block, every field of the block is repeated for the 16 rows before the next field starts. A
// field is a 32-bit word, except that a block may begin or end with one shorter field (its scale).
// So the field of `size` bytes at `offset` in row r's block is at 16 * offset + r * size.
//
// One vector lane then belongs to one row, and four neighbouring columns share a word, which is the
// operand layout of both VNNI and AMX. The bytes are only moved, never changed.
#pragma once

#include <cstddef>
#include <cstdint>

// name, columns per block, bytes per block, bytes before the first word
#define KT_FORMATS(X)  \
  X(F32, 2, 8, 0)      \
  X(F16, 2, 4, 0)      \
  X(BF16, 2, 4, 0)     \
  X(Q8_0, 32, 34, 2)   \
  X(Q4_K, 256, 144, 0) \
  X(Q6_K, 256, 210, 0)

namespace kt {

constexpr int kStripRows = 16;

enum class Format {
#define KT_NAME(name, ...) name,
  KT_FORMATS(KT_NAME)
#undef KT_NAME
};

struct Layout {
  const char* name;
  int block_columns;
  int block_bytes;
  int lead_bytes;
};

constexpr Layout kLayouts[] = {
#define KT_LAYOUT(name, ...) {#name, __VA_ARGS__},
    KT_FORMATS(KT_LAYOUT)
#undef KT_LAYOUT
};

struct Matrix {
  const uint8_t* data;
  Format format;
  int rows;
  int columns;
  // False for rows as the file holds them. Interleaved rows are zero-padded to whole strips.
  bool interleaved;

  const Layout& layout() const { return kLayouts[int(format)]; }
  int strips() const { return (rows + kStripRows - 1) / kStripRows; }
  size_t row_bytes() const {
    return size_t(columns / layout().block_columns) * layout().block_bytes;
  }
  size_t strip_bytes() const { return kStripRows * row_bytes(); }
  const uint8_t* strip(int index) const { return data + index * strip_bytes(); }
};

}  // namespace kt
