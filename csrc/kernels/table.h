// The kernels of one level. They work on one piece of a job, and own neither threads nor memory.
//
// Every kernel gives a token the same bits whatever other tokens share its call. That is what makes
// a request's output independent of batching and chunking.
#pragma once

#include "kernels/lists.h"
#include "kernels/strip_product.h"

namespace kt {

constexpr int kPageTokens = 16;

// Pages are [page][head], and kernels/kv_pages.h describes one.
struct KvPages {
  uint8_t* keys;
  uint8_t* values;
  int bits;
  int heads;
  int key_dim;
  int value_dim;
};

constexpr int kMaxAttentionRows = 48;
// A context is attended to in blocks that start at multiples of this. Their results are joined in
// order, so it makes no difference which thread computes which.
constexpr int kBlockTokens = 256;
constexpr int kScoreStride = kBlockTokens + 16;

// Query vectors of one sequence that share a key-value head. Row r sees the tokens from
// starts[r] up to lengths[r]. Neither falls from one row to the next.
struct AttentionRows {
  KvPages cache;
  int head;
  const int32_t* pages;
  float scale;
  int count;
  const float* queries[kMaxAttentionRows];
  int starts[kMaxAttentionRows];
  int lengths[kMaxAttentionRows];
};

// A row's *partial* result over some tokens is the sum of weight * value, and then this, where
// weight = exp(scale * query . key - peak). With no tokens `total` is 0, and the rest is garbage.
struct PartialTail {
  float peak;
  float total;  // Of the weights.
};

namespace {

constexpr int partial_floats(int value_dim) { return value_dim + 16; }
constexpr int attention_scratch_floats(int key_dim) {
  return kMaxAttentionRows * kScoreStride + 32 * (key_dim + kBlockTokens);
}

inline PartialTail& tail_of(float* partial, int value_dim) {
  return *reinterpret_cast<PartialTail*>(partial + value_dim);
}

}  // namespace

// With g = min(gate, gate_limit) and u = clamp(up, -up_limit, up_limit), it gives
// g * sigmoid(alpha * g + cubic * g^3) * (u + up_shift).
struct Activation {
  float alpha;
  float cubic;
  float gate_limit;
  float up_limit;
  float up_shift;
};

// state = decay * state; state += strength * key (value - key . state); out = query . state
struct DeltaToken {
  const float* query;
  const float* key;
  const float* value;
  float decay;
  float strength;
  const float* row_decays;  // One for each row of the state in place of `decay`, or null.
  float* out;
};

// Consecutive tokens of one head. Either all of them have row decays, or none.
struct DeltaChunk {
  float* state;  // [key_dim][value_dim]
  int key_dim;
  int value_dim;  // A multiple of 16.
  const DeltaToken* tokens;
  int count;
  float* scratch;  // [key_dim][32]
};

struct KernelTable {
  FormatKernels (*for_format)(Format format, int columns);
  // out[t * out_stride + i] = silu(gate[t * stride + i]) * up[t * stride + i], for i < width
  void (*swiglu)(const float* gate, const float* up, size_t stride, int tokens, int width,
                 float* out, size_t out_stride);
  // Tokens' gates and ups are 16 floats apart. Biases are added first, unless they are null.
  void (*activate)(Activation activation, const float* gate, const float* gate_bias,
                   const float* up, const float* up_bias, int tokens, int width, float* out,
                   size_t out_stride);
  // x *= sigmoid(gate)
  void (*apply_gate)(const float* gate, int width, float* x);
  // out = silu(sum over i of rows[i] * weights[i]), where `weights` is [taps][width]
  void (*convolve)(const float* const* rows, const float* weights, int taps, int width, float* out);
  void (*delta_chunk)(const DeltaChunk& chunk);
  // sums[targets[i]][0..16) += weights[i] * rows[i][0..16)
  void (*add_weighted)(const float* rows, const int32_t* targets, const float* weights, int count,
                       float* sums);
  // sum += scale * x
  void (*add_scaled)(const float* x, float scale, int width, float* sum);
  // out = gain * weight * x / sqrt(mean(x^2) + epsilon); `out` may be `x`.
  void (*rms_norm)(const float* x, const float* weight, float epsilon, float gain, int width,
                   float* out);
  // x = exp(x - max(x)); returns the sum.
  float (*exponentiate)(float* x, int width);
  // out = exp((logits - peak) / temperature); returns the sum.
  double (*weigh_logits)(const float* logits, float peak, float temperature, int width, float* out);
  // Rotates (x[i], x[i + width / 2]); `angles` holds width / 2 cosines, then as many sines.
  void (*rotate)(float* x, const float* angles, int width);
  void (*store_kv)(const KvPages& cache, int head, int slot, const float* key, const float* value);
  // Gives each row's partial result over one block.
  void (*attend)(const AttentionRows& rows, int block, float* scratch, float* partials);
  // Makes `joined` the result over its own tokens and those of `partial`.
  void (*join_partial)(float* partial, int value_dim, float* joined);
  // One cached vector, in the format of values.
  void (*store_vector)(const float* x, int dim, int bits, uint8_t* to);
  void (*load_vector)(const uint8_t* from, int dim, int bits, float* x);
  void (*attend_to_list)(const ListedRows& rows);
  // out[t] = sum over heads of weights[head] * relu(query . keys[t]); null weights are all 1.
  void (*sum_index_scores)(const ListedIndexKeys& list, const float* weights, float* out);
  // out[head * out_stride] = the greatest query . key
  void (*peak_index_scores)(const ListedIndexKeys& list, float* out, size_t out_stride);
  // The XOR of all 32-bit words, read as the strip kernels read: a probe of memory bandwidth.
  uint32_t (*read_memory)(const uint8_t* data, size_t bytes);
};

}  // namespace kt
