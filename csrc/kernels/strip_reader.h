// Walks the blocks of a strip, and meanwhile prefetches the strip that comes next.
#pragma once

#include <utility>

#include "formats/block.h"
#include "kernels/strip_product.h"

namespace kt {
namespace {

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
        next_(product.next_strip) {}

  KT_INLINE Block block(int index, int first_row) const {
    return {strip_ + index * kBlockBytes, first_row};
  }

  // Prefetches as much of the next strip as one of kParts, in one of kPasses over a block. Callers
  // spread these over the work on a block, as a burst would fill the miss queue and stall.
  template <unsigned kParts, unsigned kPasses>
  KT_INLINE void prefetch_part(size_t block, size_t pass, unsigned part) const {
    constexpr size_t kTurns = kParts * kPasses, kBytes = (kBlockBytes + kTurns - 1) / kTurns;
    const size_t run_turns = (blocks * kTurns + kPrefetchRuns - 1) / kPrefetchRuns;
    const size_t passes = block * kPasses + pass, turn = passes * kParts + part;
    // If a pass takes whole rounds of the runs, a constant `part` is only a displacement.
    const auto [round, run] =
        kParts % kPrefetchRuns ? std::pair{turn / kPrefetchRuns, turn % kPrefetchRuns}
                               : std::pair{passes * (kParts / kPrefetchRuns) + part / kPrefetchRuns,
                                           size_t{part % kPrefetchRuns}};
    const uint8_t* from = next_ + (run * run_turns + round) * kBytes;
    KT_UNROLL
    for (size_t at = 0; at < kBytes; at += 64) prefetch_line(from + at);
  }

  template <unsigned kParts>
  KT_INLINE void prefetch_part(size_t block, unsigned part) const {
    prefetch_part<kParts, 1>(block, 0, part);
  }

  const int blocks;

 private:
  const uint8_t* strip_;
  const uint8_t* next_;
};

}  // namespace
}  // namespace kt
