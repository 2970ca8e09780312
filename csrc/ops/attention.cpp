#include "ops/attention.h"

#include <algorithm>

#include "runtime/buffer.h"

namespace kt {
namespace {

int qkv_width(const AttentionLayer& layer) {
  return (layer.query_heads + 2 * layer.cache.heads) * layer.cache.head_dim;
}

void rotate_and_store(Context& context, const AttentionLayer& layer, const PackedBatch& batch,
                      float* qkv) {
  const KernelTable& kernels = context.kernels;
  const int dim = layer.cache.head_dim, width = qkv_width(layer);
  // Tasks of a page's worth of tokens, as neighbouring tokens' keys share cache lines.
  context.pool.run(divide_up(batch.tokens, kPageTokens), [&](int task) {
    for (int t = task * kPageTokens; t < std::min(batch.tokens, (task + 1) * kPageTokens); ++t) {
      for (int head = 0; head < layer.query_heads + layer.cache.heads; ++head) {
        float* vector = qkv + size_t(t) * width + head * dim;
        const bool is_key = head >= layer.query_heads;
        const Norm& norm = is_key ? layer.key_norm : layer.query_norm;
        if (norm.weight) kernels.rms_norm(vector, norm.weight, norm.epsilon, 1, dim, vector);
        kernels.rotate(vector, layer.angles + size_t(batch.positions[t]) * dim, dim);
        if (is_key) {
          kernels.store_kv(layer.cache, head - layer.query_heads, batch.slots[t], vector,
                           vector + layer.cache.heads * dim);
        }
      }
    }
  });
}

// Rows [first, last) of a sequence, where row r is head r % group of token r / group.
struct Piece {
  int sequence;
  int first;
  int last;
};

}  // namespace

void attention(Context& context, const AttentionLayer& layer, const PackedBatch& batch, float* qkv,
               float* out) {
  PhaseTimer timer(context);
  rotate_and_store(context, layer, batch, qkv);

  const int dim = layer.cache.head_dim, group = layer.query_heads / layer.cache.heads;
  int piece_rows = kMaxAttentionRows;
  while (piece_rows > 1 && batch.tokens * layer.query_heads < piece_rows * context.pool.threads()) {
    piece_rows /= 2;
  }
  std::vector<Piece> pieces;
  for (int s = 0; s < batch.sequences; ++s) {
    const int last = batch.token_starts[s + 1] * group;
    for (int row = batch.token_starts[s] * group; row < last; row += piece_rows) {
      pieces.push_back({s, row, std::min(last, row + piece_rows)});
    }
  }

  context.pool.run(int(pieces.size()) * layer.cache.heads, [&](int task) {
    const Piece& piece = pieces[task % pieces.size()];
    AttentionRows rows{};
    rows.cache = layer.cache;
    rows.head = int(task / pieces.size());
    rows.pages = batch.pages + batch.page_starts[piece.sequence];
    rows.scale = layer.scale;
    for (int row = piece.first; row < piece.last; ++row, ++rows.count) {
      const size_t token = row / group, head = rows.head * group + row % group;
      rows.queries[rows.count] = qkv + token * qkv_width(layer) + head * dim;
      rows.outs[rows.count] = out + (token * layer.query_heads + head) * dim;
      rows.lengths[rows.count] = batch.positions[token] + 1;
    }
    thread_local Buffer<float> scores;
    rows.score_stride = divide_up(rows.lengths[rows.count - 1], 1024) * 1024 + 16;
    rows.scores = scores.reserve(kMaxAttentionRows * rows.score_stride);
    context.kernels.attend(rows);
  });
  timer.finished(kAttention);
}

}  // namespace kt
