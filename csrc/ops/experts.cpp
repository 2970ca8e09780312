#include "ops/experts.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "ops/prepared_inputs.h"

namespace kt {
namespace {

// Bounds the workspace, and keeps a down task's sums in L2.
constexpr int kMaxPassTokens = 2048;
constexpr int kSpanStrips = kSpanColumns / kStripRows;

// Up to kMaxStripTokens consecutive assignments of one expert.
struct Run {
  const Experts::Expert* expert;
  const float* biases;
  int first;
  int count;
};

// One pass over some tokens. An *assignment* is a token's choice of an expert; assignments are
// sorted by expert. The first job computes each assignment's inner activations and prepares them as
// inputs of `down`. The second splits `down` by output rows, so each output is summed by one thread
// in a fixed order.
class Pass {
 public:
  void run(Context& context, const std::vector<Experts::Expert>& experts,
           std::span<const float* const> biases, Activation activation, bool adds,
           const RoutedTokens& tokens) {
    PhaseTimer timer(context);
    context_ = &context;
    tokens_ = tokens;
    activation_ = activation;
    adds_ = adds;
    hidden_ = experts[0][Experts::kGate].columns;
    inner_ = experts[0][Experts::kGate].rows;
    sort_assignments(experts, biases);
    if (runs_.empty()) {
      if (!adds) std::fill_n(tokens.out, size_t(tokens.count) * hidden_, 0.0f);
      return;
    }
    inputs_.prepare(context, std::span(experts[0]).first(2), tokens.x, tokens.count);
    down_ = context.kernels.for_format(experts[0][Experts::kDown].format, inner_);
    inner_stride_ = spread_stride(down_.input_bytes(inner_));
    inner_rows_ =
        inner_buffer_.reserve((assigned_tokens_.size() + kInputPaddingRows) * inner_stride_);
    timer.finished(kExpertInputs);
    run_gate_and_up();
    timer.finished(kGateAndUp);
    run_down();
    timer.finished(kDown);
  }

 private:
  void sort_assignments(const std::vector<Experts::Expert>& experts,
                        std::span<const float* const> biases) {
    const int slots = tokens_.count * tokens_.top_k;
    const auto is_placed = [&](int64_t id) { return id >= 0 && experts[id][Experts::kGate].data; };
    cursors_.assign(experts.size(), 0);
    for (int slot = 0; slot < slots; ++slot) {
      const int64_t id = tokens_.ids[slot];
      if (id >= int64_t(experts.size())) throw std::out_of_range("expert id outside the layer");
      if (is_placed(id)) ++cursors_[id];
    }
    runs_.clear();
    int assignments = 0;
    for (size_t id = 0; id < experts.size(); ++id) {
      const int count = std::exchange(cursors_[id], assignments);
      if (count == 0) continue;
      // Even runs of whole tiles, so that no short run is left to unpack the weights again.
      const int step = divide_up(divide_up(count, divide_up(count, kMaxStripTokens)), 16) * 16;
      for (int done = 0; done < count; done += step) {
        runs_.push_back({&experts[id], biases.empty() ? nullptr : biases[id], assignments + done,
                         std::min(step, count - done)});
      }
      assignments += count;
    }
    assigned_tokens_.resize(assignments);
    assigned_weights_.resize(assignments);
    for (int slot = 0; slot < slots; ++slot) {
      if (!is_placed(tokens_.ids[slot])) continue;
      const int assignment = cursors_[tokens_.ids[slot]]++;
      assigned_tokens_[assignment] = slot / tokens_.top_k;
      assigned_weights_[assignment] = tokens_.weights[slot];
    }
  }

  // The inputs of a run's tokens as consecutive rows, copied unless they already are.
  const uint8_t* gather_inputs(const Run& run) const {
    const int32_t* tokens = &assigned_tokens_[run.first];
    bool consecutive = true;
    for (int i = 1; i < run.count; ++i) consecutive &= tokens[i] == tokens[0] + i;
    if (consecutive) return inputs_.rows + tokens[0] * inputs_.stride;
    thread_local Buffer<uint8_t> buffer;
    thread_local std::pair<uint64_t, int> held{0, 0};
    uint8_t* rows = buffer.reserve((kMaxStripTokens + kInputPaddingRows) * inputs_.stride);
    if (held != std::pair{number_, run.first}) {
      for (int i = 0; i < run.count; ++i) {
        std::memcpy(rows + i * inputs_.stride, inputs_.rows + tokens[i] * inputs_.stride,
                    inputs_.stride);
      }
      held = {number_, run.first};
    }
    return rows;
  }

  // A span of 256 activations is prepared as a whole. With few spans each is shared by several
  // tasks, and whichever finishes last prepares it.
  void run_gate_and_up() {
    static std::atomic<uint64_t> passes{0};
    number_ = ++passes;
    const int run_spans = divide_up(inner_, kSpanColumns);
    const int spans = int(runs_.size()) * run_spans;
    const Matrix& gate = (*runs_[0].expert)[Experts::kGate];
    distance_ = prefetch_distance(*context_, gate, 2 * runs_.size() * gate.strips());
    int parts = 1;
    const int nodes = context_->pool.nodes();
    while (parts < kSpanStrips &&
           (spans * parts < 24 * context_->pool.threads() || run_spans * parts % nodes))
      parts *= 2;
    // Each node has its own part of every expert's rows, and the tasks for those come together.
    const int run_tasks = run_spans * parts, node_tasks = divide_up(run_tasks, nodes);
    float* shared = nullptr;
    if (parts > 1) {
      shared = shared_activations_.reserve(assigned_tokens_.size() * run_spans * kSpanColumns);
      unfinished_parts_.assign(spans, {parts});
    }
    context_->pool.run(nodes * int(runs_.size()) * node_tasks, [&](int turn) {
      const int group = turn / node_tasks, runs = int(runs_.size());
      const int place = group / runs * node_tasks + turn % node_tasks;
      if (place >= run_tasks) return;
      const int task = group % runs * run_tasks + place;
      const int span = task / parts, column = span % run_spans * kSpanColumns;
      const Run& run = runs_[span / run_spans];
      thread_local Buffer<float> own;
      float* activations = shared ? shared + size_t(run.first) * run_spans * kSpanColumns +
                                        size_t(run.count) * column
                                  : own.reserve(kMaxStripTokens * kSpanColumns);
      const int task_strips = kSpanStrips / parts;
      activate(run, column / kStripRows + task % parts * task_strips, task_strips, activations);
      if (shared && std::atomic_ref(unfinished_parts_[span].count).fetch_sub(1) != 1) return;
      for (int i = 0; i < run.count; ++i) {
        down_.prepare(activations + i * kSpanColumns, column,
                      std::min(kSpanColumns, inner_ - column), inner_,
                      inner_rows_ + (run.first + i) * inner_stride_);
      }
    });
  }

  // `activations` is the span that holds these strips, as [run.count][256].
  void activate(const Run& run, int first_strip, int strips, float* activations) const {
    const Matrix& gate = (*run.expert)[Experts::kGate];
    const Matrix& up = (*run.expert)[Experts::kUp];
    const uint8_t* rows = gather_inputs(run);
    StripSums gates, ups;
    // Strips of gate and up take turns, and then come those of the next run.
    const auto after = [&](int strip, int projection) {
      const int turn = 2 * strip + projection + distance_;
      const bool is_past = turn / 2 >= gate.strips() && &run != &runs_.back();
      return (*(&run + is_past)->expert)[turn % 2].strip(turn / 2 - is_past * gate.strips());
    };
    for (int s = first_strip; s < std::min(first_strip + strips, gate.strips()); ++s) {
      inputs_.multiply(Experts::kGate, gate, s, after(s, Experts::kGate), rows, run.count, gates);
      inputs_.multiply(Experts::kUp, up, s, after(s, Experts::kUp), rows, run.count, ups);
      float* out = activations + s % kSpanStrips * kStripRows;
      const int row = s * kStripRows;
      const float* gate_bias = run.biases ? run.biases + row : nullptr;
      const float* up_bias = run.biases ? gate_bias + inner_ : nullptr;
      context_->kernels.activate(activation_, gates.values, gate_bias, ups.values, up_bias,
                                 run.count, std::min(kStripRows, inner_ - row), out, kSpanColumns);
    }
  }

  void run_down() {
    const int strips = divide_up(hidden_, kStripRows);
    distance_ =
        prefetch_distance(*context_, (*runs_[0].expert)[Experts::kDown], runs_.size() * strips);
    // Every task reads all the inner activations, so many assignments call for wide tasks.
    const bool crowded = assigned_tokens_.size() >= 8 * runs_.size();
    const int threads = context_->pool.threads();
    const int task_strips =
        std::clamp(crowded ? divide_up(strips, 3 * threads) : strips / (8 * threads), 1, 8);
    context_->pool.run(divide_up(strips, task_strips), [&](int task) {
      const int first = task * task_strips, count = std::min(task_strips, strips - first);
      const size_t strip_floats = size_t(tokens_.count) * kStripRows;
      thread_local Buffer<float> buffer;
      float* totals = buffer.reserve(count * strip_floats);
      std::fill_n(totals, count * strip_floats, 0.0f);
      const auto for_each_output = [&](const auto& copy) {
        for (int t = 0; t < tokens_.count; ++t) {
          for (int s = 0; s < count; ++s) {
            const int row = (first + s) * kStripRows;
            copy(totals + s * strip_floats + t * kStripRows,
                 tokens_.out + size_t(t) * hidden_ + row, std::min(kStripRows, hidden_ - row));
          }
        }
      };
      if (adds_) for_each_output([](float* sums, float* out, int n) { std::copy_n(out, n, sums); });
      for (const Run& run : runs_) add_down(run, first, count, totals);
      for_each_output([](float* sums, float* out, int n) { std::copy_n(sums, n, out); });
    });
  }

  // `totals` is [strips][tokens][16].
  void add_down(const Run& run, int first, int strips, float* totals) const {
    const Matrix& down = (*run.expert)[Experts::kDown];
    // These strips of every run in turn, and then those of the next task.
    const auto after = [&](int s) {
      const Run* later = &run;
      int start = first;
      for (s += distance_; s >= strips; s -= strips) {
        if (later++ == &runs_.back()) later = runs_.data(), start += strips;
      }
      return (*later->expert)[Experts::kDown].strip(start + s);
    };
    StripSums sums;
    for (int s = 0; s < strips; ++s) {
      down_.multiply({down.strip(first + s), after(s), inner_,
                      inner_rows_ + run.first * inner_stride_, inner_stride_, run.count,
                      sums.values});
      const int row = (first + s) * kStripRows;
      for (int i = 0; run.biases && i < run.count; ++i) {
        context_->kernels.add_scaled(run.biases + 2 * inner_ + row, 1,
                                     std::min(kStripRows, hidden_ - row),
                                     sums.values + i * kStripRows);
      }
      context_->kernels.add_weighted(sums.values, &assigned_tokens_[run.first],
                                     &assigned_weights_[run.first], run.count,
                                     totals + size_t(s) * tokens_.count * kStripRows);
    }
  }

  struct alignas(64) Countdown {
    int count;
  };

  Context* context_ = nullptr;
  RoutedTokens tokens_{};
  Activation activation_{};
  bool adds_ = false;
  int hidden_ = 0, inner_ = 0;
  int distance_ = 1;     // Of the current job's prefetches, in strips.
  uint64_t number_ = 0;  // Unique in the process; tells threads that their gathered rows are stale.

  std::vector<int> cursors_;
  std::vector<Run> runs_;
  std::vector<int32_t> assigned_tokens_;
  std::vector<float> assigned_weights_;

  PreparedInputs inputs_;
  Buffer<float> shared_activations_;
  std::vector<Countdown> unfinished_parts_;

  FormatKernels down_{};
  Buffer<uint8_t> inner_buffer_;
  uint8_t* inner_rows_ = nullptr;
  size_t inner_stride_ = 0;
};

}  // namespace

Experts::Experts(const Expert& shape, Offsets offsets, int count, std::vector<const float*> biases,
                 Activation activation)
    : shape_(shape),
      offsets_(offsets),
      experts_(count, shape),
      biases_(std::move(biases)),
      activation_(activation),
      picks_(count) {
  if (experts_.empty()) throw std::invalid_argument("a layer needs at least one expert");
  const int hidden = shape[kGate].columns, inner = shape[kGate].rows;
  if (shape[kUp].rows != inner || shape[kUp].columns != hidden || shape[kDown].rows != hidden ||
      shape[kDown].columns != inner) {
    throw std::invalid_argument("an expert's matrices do not fit one another");
  }
}

void Experts::copy_biases(int expert, uint8_t* data) const {
  if (biases_.empty()) return;
  const size_t count = 2 * shape_[kGate].rows + shape_[kDown].rows;
  std::memcpy(data + offsets_[3], biases_[expert], count * sizeof(float));
}

void Experts::place(int expert, const uint8_t* data) {
  for (Projection projection : {kGate, kUp, kDown}) {
    experts_.at(expert)[projection].data = data ? data + offsets_[projection] : nullptr;
  }
}

void Experts::run_placed(Context& context, const RoutedTokens& tokens, bool adds) {
  thread_local Pass pass;
  const size_t hidden = experts_[0][kGate].columns;
  for (size_t t = 0; t < size_t(tokens.count); t += kMaxPassTokens) {
    pass.run(
        context, experts_, biases_, activation_, adds,
        {tokens.x + t * hidden, tokens.ids + t * tokens.top_k, tokens.weights + t * tokens.top_k,
         tokens.out + t * hidden, std::min(kMaxPassTokens, tokens.count - int(t)), tokens.top_k});
  }
  for (const int64_t id : std::span(tokens.ids, size_t(tokens.count) * tokens.top_k)) {
    if (id < 0 || !experts_[id][kGate].data) continue;
    picks_[id].store(picks_[id].load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
  }
}

}  // namespace kt
