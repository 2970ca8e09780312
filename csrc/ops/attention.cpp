#include "ops/attention.h"

#include <algorithm>

#include "ops/dense_attention.h"
#include "ops/linear.h"
#include "ops/selection.h"
#include "runtime/buffer.h"

namespace kt {
namespace {

// Tasks of a page's worth of tokens, as neighbouring tokens' keys share cache lines.
template <class Body>
void for_each_token(Context& context, int tokens, const Body& body) {
  context.pool.run(divide_up(tokens, kPageTokens), [&](int task) {
    for (int t = task * kPageTokens; t < std::min(tokens, (task + 1) * kPageTokens); ++t) body(t);
  });
}

void rotate(Context& context, Rotary rotary, int position, float* vector) {
  context.kernels.rotate(vector, rotary.angles + size_t(position) * rotary.width, rotary.width);
}

void store(Context& context, const KvPages& cache, const Selection& selection, int head, int slot,
           const float* key, const float* value) {
  if (selection.chosen) return store_for_selection(context, cache, head, slot, key, value);
  context.kernels.store_kv(cache, head, slot, key, value);
}

void attend(Context& context, const AttentionLayer& layer, const PackedBatch& batch,
            const Selection& selection, Rows queries, float* out) {
  if (selection.chosen) return attend_to_selection(context, layer, batch, selection, queries, out);
  attend_to_context(context, layer, batch, queries, out);
}

}  // namespace

void attention(Context& context, const AttentionLayer& layer, const PackedBatch& batch,
               const Selection& selection, float* qkv, float* out) {
  PhaseTimer timer(context);
  const KernelTable& kernels = context.kernels;
  const int dim = layer.cache.key_dim, head_stride = layer.gated ? 2 * dim : dim;
  const int first_key = layer.query_heads * head_stride, keys = layer.cache.heads * dim;
  const Rows rows{qkv, size_t(first_key + 2 * keys)};
  for_each_token(context, batch.tokens, [&](int t) {
    const auto prepare = [&](float* vector, const Norm& norm) {
      if (norm.weight) kernels.rms_norm(vector, norm.weight, norm.epsilon, 1, dim, vector);
      rotate(context, layer.rotary, batch.angle_rows[t], vector);
    };
    for (int head = 0; head < layer.query_heads; ++head) {
      prepare(rows[t] + head * head_stride, layer.query_norm);
    }
    for (int head = 0; head < layer.cache.heads; ++head) {
      float* key = rows[t] + first_key + head * dim;
      prepare(key, layer.key_norm);
      if (const Norm& norm = layer.value_norm; norm.weight) {
        kernels.rms_norm(key + keys, norm.weight, norm.epsilon, 1, dim, key + keys);
      }
      store(context, layer.cache, selection, head, batch.slots[t], key, key + keys);
    }
  });
  attend(context, layer, batch, selection, rows, out);
  timer.finished(kAttention);
}

void latent_attention(Context& context, const LatentLayer& layer, const PackedBatch& batch,
                      const Selection& selection, Rows queries, Rows latents, float* out) {
  PhaseTimer timer(context);
  const int rank = layer.cache.value_dim, width = layer.cache.key_dim, heads = layer.heads;
  const int plain = layer.key_up.columns, head_width = plain + layer.rotary.width;
  thread_local Buffer<float> absorbed_buffer, mixed_buffer;
  const size_t vectors = size_t(batch.tokens) * heads;
  const Rows absorbed{absorbed_buffer.reserve(vectors * width), size_t(heads) * width};
  const Rows mixed{mixed_buffer.reserve(vectors * rank), size_t(heads) * rank};

  linear_by_heads(context, layer.key_up, heads, batch.tokens, queries, head_width, absorbed, width);
  for_each_token(context, batch.tokens, [&](int t) {
    for (int head = 0; head < heads; ++head) {
      float* turning = absorbed[t] + head * width + rank;
      std::copy_n(queries[t] + head * head_width + plain, layer.rotary.width, turning);
      rotate(context, layer.rotary, batch.positions[t], turning);
    }
    float* key = latents[t];
    context.kernels.rms_norm(key, layer.norm.weight, layer.norm.epsilon, 1, rank, key);
    rotate(context, layer.rotary, batch.positions[t], key + rank);
    store(context, layer.cache, selection, 0, batch.slots[t], key, key);
  });
  AttentionLayer shared_head{};
  shared_head.cache = layer.cache;
  shared_head.query_heads = heads;
  shared_head.scale = layer.scale;
  attend(context, shared_head, batch, selection, absorbed, mixed.data);
  linear_by_heads(context, layer.value_up, heads, batch.tokens, mixed, rank,
                  {out, size_t(layer.value_up.rows)}, layer.value_up.rows / heads);
  timer.finished(kAttention);
}

}  // namespace kt
