// Strips of the INT4 formats (formats/repacked.h), straight from the words of a safetensors file.
#pragma once

#include "ops/strips.h"

namespace kt {

// How a file packs eight codes in a word.
enum class Int4Packing {
  kRows,     // [rows][columns / 8], as compressed-tensors does
  kColumns,  // [columns / 8][rows], as GPTQ does
  kAwq,      // [columns][rows / 8], where the nibbles are rows 0, 2, 4, 6, 1, 3, 5 and 7
};

// `shape` has whole strips. Its data is the word of its first code, in an array whose first index
// steps by `stride` bytes. `heads` is [blocks][rows]: what comes before each block's codes.
StripWriter from_packed_int4(const Matrix& shape, Int4Packing packing, size_t stride,
                             const uint8_t* heads, uint8_t* strips);

}  // namespace kt
