// Compiled once per level, with that level's flags, into the table named by KT_TABLE.
#include "kernels/attention.h"
#include "kernels/delta.h"
#include "kernels/listed_attention.h"
#include "kernels/strip_reader.h"

namespace kt {

FormatKernels KT_FOR_FORMAT(Format format, int columns);

namespace {

uint32_t read_memory(const uint8_t* data, size_t bytes) {
  Words all{};
  for (size_t line = 0; line + 64 <= bytes; line += 64) {
    constexpr size_t kRun = 4096, kWindow = kPrefetchRuns * kRun;
    const size_t turn = line % kWindow / 64;
    prefetch_line(data + (line / kWindow + 1) * kWindow + turn % kPrefetchRuns * kRun +
                  turn / kPrefetchRuns * 64);
    KT_UNROLL
    for (size_t at = 0; at < 64; at += sizeof(Words)) all ^= load<Words>(data + line + at);
  }
  return fold_lanes(all, [](Words a, Words b) { return a ^ b; });
}

}  // namespace

extern const KernelTable KT_TABLE = {
    .for_format = KT_FOR_FORMAT,
    .swiglu = swiglu,
    .activate = activate,
    .apply_gate = apply_gate,
    .convolve = convolve,
    .delta_chunk = delta_chunk,
    .add_weighted = add_weighted,
    .add_scaled = add_scaled,
    .rms_norm = rms_norm,
    .exponentiate = exponentiate,
    .weigh_logits = weigh_logits,
    .rotate = rotate,
    .store_kv = store_kv,
    .attend = attend,
    .join_partial = join_partial,
    .store_vector = store_vector,
    .load_vector = load_vector,
    .attend_to_list = attend_to_list,
    .sum_index_scores = sum_index_scores,
    .peak_index_scores = peak_index_scores,
    .read_memory = read_memory,
};

}  // namespace kt
