#include "ops/delta.h"

#include <algorithm>
#include <cmath>

#include "ops/states.h"
#include "runtime/buffer.h"

namespace kt {
namespace {

constexpr int kChunkTokens = 16;

void to_unit_length(float* x, int width, float scale) {
  float squares = 1e-6f;
  for (int i = 0; i < width; ++i) squares += x[i] * x[i];
  scale /= std::sqrt(squares);
  for (int i = 0; i < width; ++i) x[i] *= scale;
}

// Fills the rows of `mixed` that are sequence s's, and moves its history on.
void convolve(Context& context, const DeltaLayer& layer, const PackedBatch& batch, int s, Rows qkv,
              Rows mixed) {
  const int channels = layer.channels(), past = layer.taps - 1;
  const int first = batch.token_starts[s], count = batch.token_starts[s + 1] - first;
  const size_t size = past * channels;
  const StateSlots slots = batch.states[s];
  thread_local Buffer<float> buffer;
  float* before = buffer.reserve(size);
  if (slots.read < 0) {
    std::fill_n(before, size, 0.0f);
  } else {
    std::copy_n(layer.histories + slots.read * size, size, before);
  }
  const auto input = [&](int t) -> const float* {
    return t < 0 ? before + (t + past) * channels : qkv[first + t];
  };
  for_each_row(context, count, channels, [&](int t) {
    thread_local std::vector<const float*> rows;
    rows.clear();
    for (int at = t - past; at <= t; ++at) rows.push_back(input(at));
    float* row = mixed[first + t];
    context.kernels.convolve(rows.data(), layer.filter, layer.taps, channels, row);
    for (int head = 0; head < 2 * layer.key_heads; ++head) {
      const float scale = head < layer.key_heads ? 1 / std::sqrt(float(layer.key_dim)) : 1;
      to_unit_length(row + head * layer.key_dim, layer.key_dim, scale);
    }
  });
  const auto keep = [&](int slot, int after) {
    for (int i = 0; i < past; ++i) {
      std::copy_n(input(after - past + i), channels, layer.histories + slot * size + i * channels);
    }
  };
  if (slots.snapshot >= 0) keep(slots.snapshot, slots.snapshot_after);
  keep(slots.write, count);
}

float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

// Of one head's key channels. `decays` has room for twice as many.
void channel_decays(Context& context, const DeltaLayer& layer, int head, const float* a,
                    float* decays) {
  const int dim = layer.key_dim, first = head * dim;
  float* gates = decays + dim;
  for (int i = 0; i < dim; ++i) {
    gates[i] = -layer.rates[head] * (a[first + i] + layer.rate_biases[first + i]);
  }
  std::fill_n(decays, dim, layer.least_log_decay);
  context.kernels.apply_gate(gates, dim, decays);
  context.kernels.weigh_logits(decays, 0, 1, dim, decays);
}

// Takes the tokens [first, last) into one head's state, and writes their outputs.
void run_chunk(Context& context, const DeltaLayer& layer, const DeltaInputs& inputs, Rows mixed,
               int head, int first, int last, float* state, float* out) {
  const int heads = layer.value_heads, dim = layer.value_dim, key_dim = layer.key_dim;
  const int keys = layer.key_heads * key_dim;
  const int key_head =
      layer.tiled_heads ? head % layer.key_heads : head / (heads / layer.key_heads);
  thread_local Buffer<float> buffer;
  float* scratch = buffer.reserve((32 + kChunkTokens + 1) * key_dim);
  DeltaToken tokens[kChunkTokens];
  for (int t = first; t < last; ++t) {
    const float b = inputs.b[t][head], a = inputs.a[t][head];
    const float decay = std::exp(layer.rates[head] * softplus(a + layer.rate_biases[head]));
    float* decays = layer.least_log_decay ? scratch + (32 + t - first) * key_dim : nullptr;
    if (decays) channel_decays(context, layer, head, inputs.a[t], decays);
    const float* query = mixed[t] + key_head * key_dim;
    tokens[t - first] = {.query = query,
                         .key = query + keys,
                         .value = mixed[t] + 2 * keys + head * dim,
                         .decay = decay,
                         .strength = 1 / (1 + std::exp(-b)),
                         .row_decays = decays,
                         .out = out + (size_t(t) * heads + head) * dim};
  }
  context.kernels.delta_chunk({state, key_dim, dim, tokens, last - first, scratch});
  for (int t = first; t < last; ++t) {
    float* row = tokens[t - first].out;
    context.kernels.rms_norm(row, layer.norm.weight, layer.norm.epsilon, 1, dim, row);
    const float* gate = inputs.z[t] + head * dim;
    layer.sigmoid_gate ? context.kernels.apply_gate(gate, dim, row)
                       : context.kernels.swiglu(gate, row, 0, 1, dim, row, 0);
  }
}

}  // namespace

void convolve(Context& context, const float* filter, int taps, int channels, float* histories,
              const PackedBatch& batch, Rows x, Rows out) {
  // A layer without queries or keys has nothing to scale afterwards.
  DeltaLayer layer{};
  layer.value_heads = 1, layer.value_dim = channels;
  layer.taps = taps, layer.filter = filter, layer.histories = histories;
  for (int s = 0; s < batch.sequences; ++s) convolve(context, layer, batch, s, x, out);
}

void delta_net(Context& context, const DeltaLayer& layer, const PackedBatch& batch,
               const DeltaInputs& inputs, float* out) {
  PhaseTimer timer(context);
  const size_t channels = layer.channels(), heads = layer.value_heads, dim = layer.value_dim;
  thread_local Buffer<float> buffer;
  const Rows mixed{buffer.reserve(batch.tokens * channels), channels};
  for (int s = 0; s < batch.sequences; ++s) convolve(context, layer, batch, s, inputs.qkv, mixed);

  const size_t size = layer.key_dim * dim;
  for_each_state(context, batch, int(heads), [&](size_t s, size_t head) {
    const StateSlots slots = batch.states[s];
    const auto state_in = [&](int slot) { return layer.states + (slot * heads + head) * size; };
    float* state = state_in(slots.write);
    if (slots.read < 0) {
      std::fill_n(state, size, 0.0f);
    } else if (slots.read != slots.write) {
      std::copy_n(state_in(slots.read), size, state);
    }
    const int end = batch.token_starts[s + 1];
    const int saved_at = slots.snapshot < 0 ? -1 : batch.token_starts[s] + slots.snapshot_after;
    for (int first = batch.token_starts[s], last; first < end; first = last) {
      last = std::min({first + kChunkTokens, end, first < saved_at ? saved_at : end});
      run_chunk(context, layer, inputs, mixed, int(head), first, last, state, out);
      if (last == saved_at) std::copy_n(state, size, state_in(slots.snapshot));
    }
  });
  timer.finished(kAttention);
}

}  // namespace kt
