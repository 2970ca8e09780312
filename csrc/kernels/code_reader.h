// Reads a block's scales and codes group by group, through its codebook if it has one.
#pragma once

#include <type_traits>

#include "formats/block.h"

namespace kt {
namespace {

template <class Source>
class CodeReader {
 public:
  static constexpr Shape kShape = Source::kShape;

  KT_INLINE explicit CodeReader(const Source& source) : source_(source) {}

  // Calls body(g) for each group.
  template <class Body>
  KT_INLINE void for_each_group(const Body& body) const {
    KT_UNROLL
    for (int g = 0; g < kShape.groups; ++g) body(g);
  }

  KT_INLINE Ints scale(int group) const {
    if constexpr (kShape.groups == 1) {
      return Ints{} + 1;
    } else {
      return source_.scale(group);
    }
  }

  // The scale as `add_group_dots` takes it.
  KT_INLINE Ints multiplier(int group) const {
    if constexpr (kScalesInPairs && kShape.groups > 1)
      return Ints(scales_of(source_, group, group));
    return scale(group);
  }

  // All loads come before any store, so the compiler can share the work that words have in common.
  KT_INLINE void read(int group, Words (&codes)[kShape.group_words]) const {
    Source source = source_;
    // With 16 registers, loading a word again is cheaper than keeping it for a later group.
    if constexpr (kLanes < 16 && kShape.groups > 1) {
      static_cast<Block&>(source) = {afresh(source.data + 4 * source.first_row), 0};
    }
    Words unpacked[kShape.group_words];
    KT_UNROLL
    for (int w = 0; w < kShape.group_words; ++w) unpacked[w] = source.codes(group, w);
    KT_UNROLL
    for (int w = 0; w < kShape.group_words; ++w) codes[w] = unpacked[w];
  }

 private:
  const Source source_;
};

template <class Source>
  requires requires { Source::kCodebook; }
class CodeReader<Source> {
 public:
  static constexpr Shape kShape = Source::kShape;

  // Indices that are read back one by one are all worked out first. A load that came straight after
  // their store would wait for it, and that doubles the time.
  KT_INLINE explicit CodeReader(const Source& source) : source_(source) {
    KT_UNROLL
    for (int g = 0; g < kShape.groups; ++g) {
      scales_[g] = source.scale(g);
      if constexpr (!kPacked) {
        KT_UNROLL
        for (int run = 0; run < kRuns; ++run) store(indices_[g][run], source.index(g, run));
      }
    }
  }

  // Unrolled beyond 32 columns, the look-ups outgrow a core's cache of decoded instructions.
  template <class Body>
  KT_INLINE void for_each_group(const Body& body) const {
    constexpr unsigned kTogether = 32 / kShape.group_columns;
    KT_NO_UNROLL
    for (unsigned turn = 0; turn < kShape.groups / kTogether; ++turn) {
      KT_UNROLL
      for (unsigned g = 0; g < kTogether; ++g) body(turn * kTogether + g);
    }
  }

  KT_INLINE Ints scale(int group) const { return scales_[group]; }

  KT_INLINE Ints multiplier(int group) const {
    return kScalesInPairs ? Ints(pair_of(scales_[group], scales_[group])) : scales_[group];
  }

  KT_INLINE void read(int group, Words (&codes)[kShape.group_words]) const {
    Words unpacked[kShape.group_words];
    KT_UNROLL
    for (int run = 0; run < kRuns; ++run) {
      Words values[Book::kRunWords];
      look_up_run(group, run, values);
      KT_UNROLL
      for (int w = 0; w < Book::kRunWords; ++w) {
        const int word = run * Book::kRunWords + w;
        unpacked[word] = source_.codes(group, word, values[w]);
      }
    }
    KT_UNROLL
    for (int w = 0; w < kShape.group_words; ++w) codes[w] = unpacked[w];
  }

 private:
  using Book = std::remove_reference_t<decltype(Source::kCodebook)>;
  static constexpr int kRuns = kShape.group_words / Book::kRunWords;
  static constexpr bool kPacked = Book::kEntries <= kMostGatheredEntries;

  KT_INLINE void look_up_run(int group, int run, Words* values) const {
    if constexpr (kPacked) {
      const Words entry = gather(Source::kCodebook.packed, source_.index(group, run));
      const Words nibbles = (entry | entry << 12) & 0x0F0F0F0F;
      KT_UNROLL
      for (int w = 0; w < Book::kRunWords; ++w) {
        values[w] = look_up(Source::kCodebook.by_nibble[w], nibbles);
      }
    } else {
      load_entries(Source::kCodebook.values, indices_[group][run], values);
    }
  }

  const Source source_;
  Ints scales_[kShape.groups];
  alignas(Ints) uint32_t indices_[kShape.groups][kRuns][kLanes];
};

}  // namespace
}  // namespace kt
