#include "ops/packed_int4.h"

#include <stdexcept>

#include "ops/four_words.h"

namespace kt {
namespace {

constexpr size_t kFieldBytes = 4 * kStripRows;

// The bits of `mask` in `high` trade with those `distance` above them in `low`.
inline void trade_bits(FourWords& low, FourWords& high, int distance, uint32_t mask) {
  const FourWords moved = (low >> distance ^ high) & mask;
  high ^= moved;
  low ^= moved << distance;
}

// From columns 0 to 7 in a word's nibbles, to columns 0, 4, 1, 5, 2, 6, 3 and 7.
inline FourWords paired(FourWords words) {
  trade_bits(words, words, 8, 0x0000FF00);
  trade_bits(words, words, 4, 0x00F000F0);
  return words;
}

// Sixteen columns of a strip. Each square of 8 by 8 nibbles is transposed in one lane.
inline void write_awq_fields(const uint8_t* from, size_t stride, uint8_t* to) {
  using TwoHalves = uint64_t __attribute__((vector_size(16)));
  FourWords squares[8];
#pragma GCC unroll 8
  for (int nibble = 0; nibble < 8; ++nibble) {
    const uint8_t* column = from + (nibble / 2 + nibble % 2 * 4) * stride;
    uint64_t first, second;
    std::memcpy(&first, column, 8);
    std::memcpy(&second, column + 8 * stride, 8);
    squares[nibble] = FourWords(TwoHalves{first, second});
  }
#pragma GCC unroll 3
  for (int step = 4; step; step /= 2) {
    const uint32_t mask = step == 4 ? 0x0000FFFF : step == 2 ? 0x00FF00FF : 0x0F0F0F0F;
#pragma GCC unroll 8
    for (int n = 0; n < 8; ++n) {
      if (!(n & step)) trade_bits(squares[n], squares[n + step], 4 * step, mask);
    }
  }
  store_transposed(to, 32, squares[0], squares[4], squares[1], squares[5]);
  store_transposed(to + 16, 32, squares[2], squares[6], squares[3], squares[7]);
}

// Writes the four fields of 32 columns.
template <Int4Packing kPacking>
inline void write_fields(const uint8_t* data, size_t stride, size_t row, size_t column,
                         uint8_t* to) {
  if constexpr (kPacking == Int4Packing::kRows) {
    interleave_four_words(data + row * stride + column / 2, stride, to, paired);
  } else if constexpr (kPacking == Int4Packing::kColumns) {
    for (size_t at = 0; at < 4 * kFieldBytes; at += sizeof(FourWords)) {
      const uint8_t* field = data + (column / 8 + at / kFieldBytes) * stride + 4 * row;
      store_four(to + at, paired(load_four(field + at % kFieldBytes)));
    }
  } else {
    write_awq_fields(data + column * stride + row / 2, stride, to);
    write_awq_fields(data + (column + 16) * stride + row / 2, stride, to + 2 * kFieldBytes);
  }
}

template <Int4Packing kPacking>
StripWriter writer(const Matrix& shape, size_t stride, const uint8_t* heads, uint8_t* strips) {
  const size_t width = shape.layout().block_columns, size = shape.layout().block_bytes;
  const size_t head_bytes = size - width / 2, strip_bytes = shape.strip_bytes();
  const auto write_part = [=](size_t strip, size_t block, size_t column) {
    const size_t row = strip * kStripRows;
    uint8_t* to = strips + strip * strip_bytes + block * kStripRows * size;
    if (column == 0) {
      std::memcpy(to, heads + (block * shape.rows + row) * head_bytes, kStripRows * head_bytes);
    }
    write_fields<kPacking>(shape.data, stride, row, block * width + column,
                           to + kStripRows * (head_bytes + column / 2));
  };
  return {shape, [=](int first, int end) {
            // The file is read in the order in which it lies.
            const int together = kPacking == Int4Packing::kRows ? 1 : end - first;
            for (; first < end; first += together) {
              for (size_t block = 0; block < shape.columns / width; ++block) {
                for (size_t column = 0; column < width; column += 32) {
                  for (int n = 0; n < together; ++n) write_part(first + n, block, column);
                }
              }
            }
          }};
}

}  // namespace

StripWriter from_packed_int4(const Matrix& shape, Int4Packing packing, size_t stride,
                             const uint8_t* heads, uint8_t* strips) {
  if (shape.rows % kStripRows || shape.format < Format::INT4_32S ||
      shape.format > Format::INT4_128) {
    throw std::invalid_argument("packed codes need whole strips of an INT4 format");
  }
  const auto make = packing == Int4Packing::kRows  ? writer<Int4Packing::kRows>
                    : packing == Int4Packing::kAwq ? writer<Int4Packing::kAwq>
                                                   : writer<Int4Packing::kColumns>;
  return make(shape, stride, heads, strips);
}

}  // namespace kt
