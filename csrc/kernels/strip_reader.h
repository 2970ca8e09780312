// Walks the blocks of a strip and keeps memory busy ahead of the arithmetic.
#pragma once

#include "formats/block.h"
#include "kernels/table.h"

namespace kt {
namespace {

// Hardware prefetchers stop at every 4 KB boundary and cannot know which strip comes next.
constexpr size_t kPrefetchBytes = 4096;

KT_INLINE void prefetch_line(const uint8_t* line) { __builtin_prefetch(line, 0, 2); }

template <Format kFormat>
class StripReader {
 public:
  static constexpr Layout kLayout = kLayouts[int(kFormat)];
  static constexpr size_t kBlockBytes = size_t{kStripRows} * kLayout.block_bytes;
  static constexpr int kSpanBlocks = kSpanColumns / kLayout.block_columns;

  explicit StripReader(const StripProduct& product)
      : blocks(product.columns / kLayout.block_columns),
        strip_(product.strip),
        next_(product.next_strip),
        bytes_(blocks * kBlockBytes) {}

  KT_INLINE Block block(int index, int first_row) const {
    return {strip_ + index * kBlockBytes, first_row};
  }

  // Prefetches for `bytes` of the strip that are about to be read at `offset`.
  KT_INLINE void prefetch(size_t offset, size_t bytes) const {
    const size_t ahead = offset + kPrefetchBytes;
    KT_UNROLL
    for (size_t at = ahead; at < ahead + bytes; at += 64) {
      prefetch_line(at < bytes_ ? strip_ + at : next_ + (at - bytes_));
    }
  }

  // A block's prefetches are spread over its parts, as a burst would fill the miss queue and stall.
  template <int kParts>
  KT_INLINE void prefetch_part(int block, int part) const {
    constexpr size_t kShare = (kBlockBytes / kParts + 63) / 64 * 64;
    prefetch(block * kBlockBytes + part * kShare, kShare);
  }

  const int blocks;

 private:
  const uint8_t* strip_;
  const uint8_t* next_;
  size_t bytes_;
};

}  // namespace
}  // namespace kt
