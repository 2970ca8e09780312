#include "ops/dense_attention.h"

#include <algorithm>
#include <cmath>

#include "runtime/buffer.h"

namespace kt {
namespace {

// Enough for threads to end together, and to make a barrier's cost small.
constexpr int kTasksPerThread = 8;

// Rows [first, first + count) of the step, all of one sequence. Row r is the query r % group of
// token r / group, among those that share the key-value head.
struct Piece {
  int sequence;
  int head;
  int first;
  int count;
};

class DenseAttention {
 public:
  DenseAttention(Context& context, const AttentionLayer& layer, const PackedBatch& batch,
                 Rows queries, float* out)
      : context_(context),
        layer_(layer),
        batch_(batch),
        queries_(queries),
        out_(out),
        dim_(layer.cache.value_dim),
        group_(layer.query_heads / layer.cache.heads) {}

  // Many rows at once read the cache least often. Where that leaves threads idle, they share out
  // a long context's blocks, and only then the rows.
  void run() {
    const int threads = context_.pool.threads();
    int blocks = 0;
    for (int piece_rows = kMaxAttentionRows;; piece_rows = divide_up(piece_rows, 2)) {
      blocks = cut(piece_rows);
      if (blocks >= threads || piece_rows == 1) break;
    }
    const int pieces = int(pieces_.size());
    if (threads > 1 && pieces < 2 * threads && blocks >= 2 * pieces) return run_by_blocks();
    context_.pool.run(pieces, [&](int task) { run_whole(pieces_[task]); });
  }

 private:
  int start_of(int token) const {
    return layer_.window ? std::max(0, batch_.positions[token] + 1 - layer_.window) : 0;
  }
  int length_of(int token) const {
    return (layer_.window && batch_.last_seen ? batch_.last_seen : batch_.positions)[token] + 1;
  }
  int first_block(const Piece& piece) const {
    return start_of(piece.first / group_) / kBlockTokens;
  }
  int block_count(const Piece& piece) const {
    const int length = length_of((piece.first + piece.count - 1) / group_);
    return divide_up(length, kBlockTokens) - first_block(piece);
  }
  int query_head(const Piece& piece, int r) const {
    return piece.head * group_ + (piece.first + r) % group_;
  }
  const float* query(const Piece& piece, int r) const {
    const int stride = layer_.cache.key_dim + (layer_.gated ? dim_ : 0);
    return queries_[(piece.first + r) / group_] + query_head(piece, r) * stride;
  }

  // Returns how many blocks the pieces have between them.
  int cut(int piece_rows) {
    int blocks = 0;
    pieces_.clear();
    most_rows_ = 0;
    for (int head = 0; head < layer_.cache.heads; ++head) {
      for (int s = 0; s < batch_.sequences; ++s) {
        const int last = batch_.token_starts[s + 1] * group_;
        for (int row = batch_.token_starts[s] * group_; row < last; row += piece_rows) {
          pieces_.push_back({s, head, row, std::min(piece_rows, last - row)});
          blocks += block_count(pieces_.back());
          most_rows_ = std::max(most_rows_, pieces_.back().count);
        }
      }
    }
    return blocks;
  }

  // Of one piece's partial results.
  size_t piece_floats() const { return size_t(most_rows_) * partial_floats(dim_); }

  AttentionRows rows_of(const Piece& piece) const {
    AttentionRows rows;
    rows.cache = layer_.cache;
    rows.head = piece.head;
    rows.pages = batch_.pages + batch_.page_starts[piece.sequence];
    rows.scale = layer_.scale;
    rows.count = piece.count;
    for (int r = 0; r < piece.count; ++r) {
      rows.queries[r] = query(piece, r);
      rows.starts[r] = start_of((piece.first + r) / group_);
      rows.lengths[r] = length_of((piece.first + r) / group_);
    }
    return rows;
  }

  void attend(const AttentionRows& rows, int block, float* partials) const {
    thread_local Buffer<float> scratch;
    const int floats = attention_scratch_floats(layer_.cache.key_dim);
    context_.kernels.attend(rows, block, scratch.reserve(floats), partials);
  }

  // A sink is a score that takes weight and has no value.
  void begin(const Piece& piece, float* joined) const {
    for (int r = 0; r < piece.count; ++r, joined += partial_floats(dim_)) {
      std::fill_n(joined, dim_, 0.0f);
      tail_of(joined, dim_) = layer_.sinks ? PartialTail{layer_.sinks[query_head(piece, r)], 1}
                                           : PartialTail{-INFINITY, 0};
    }
  }

  void join(const Piece& piece, float* partials, float* joined) const {
    for (int r = 0; r < piece.count; ++r) {
      const int at = r * partial_floats(dim_);
      context_.kernels.join_partial(partials + at, dim_, joined + at);
    }
  }

  void finish(const Piece& piece, float* joined) const {
    for (int r = 0; r < piece.count; ++r, joined += partial_floats(dim_)) {
      const size_t token = (piece.first + r) / group_;
      float* out = out_ + (token * layer_.query_heads + query_head(piece, r)) * dim_;
      const float total = tail_of(joined, dim_).total;
      for (int d = 0; d < dim_; ++d) out[d] = joined[d] / total;
      if (layer_.gated) {
        context_.kernels.apply_gate(query(piece, r) + layer_.cache.key_dim, dim_, out);
      }
    }
  }

  void run_whole(const Piece& piece) const {
    thread_local Buffer<float> buffer;
    float* joined = buffer.reserve(2 * piece_floats());
    float* partials = joined + piece_floats();
    const AttentionRows rows = rows_of(piece);
    begin(piece, joined);
    for (int block = 0; block < block_count(piece); ++block) {
      attend(rows, first_block(piece) + block, partials);
      join(piece, partials, joined);
    }
    finish(piece, joined);
  }

  // In waves, so that the partial results' memory does not grow with the context.
  void run_by_blocks() const {
    std::vector<int> firsts{0};  // Of each piece's blocks, among all.
    for (const Piece& piece : pieces_) firsts.push_back(firsts.back() + block_count(piece));
    const auto owner = [&](int block) {
      return int(std::ranges::upper_bound(firsts, block) - firsts.begin()) - 1;
    };
    const int wave = kTasksPerThread * context_.pool.threads(), pieces = int(pieces_.size());
    thread_local Buffer<float> buffer;
    const Rows joined{buffer.reserve((pieces + wave) * piece_floats()), piece_floats()};
    const Rows partials{joined[pieces], piece_floats()};
    for (int done = 0; done < firsts.back(); done += wave) {
      const int end = std::min(done + wave, firsts.back());
      context_.pool.run(end - done, [&](int task) {
        const int index = owner(done + task), block = done + task - firsts[index];
        attend(rows_of(pieces_[index]), first_block(pieces_[index]) + block, partials[task]);
      });
      context_.pool.run(owner(end - 1) - owner(done) + 1, [&](int task) {
        const int index = owner(done) + task, last = std::min(end, firsts[index + 1]);
        if (firsts[index] >= done) begin(pieces_[index], joined[index]);
        for (int block = std::max(done, firsts[index]); block < last; ++block) {
          join(pieces_[index], partials[block - done], joined[index]);
        }
        if (last == firsts[index + 1]) finish(pieces_[index], joined[index]);
      });
    }
  }

  Context& context_;
  const AttentionLayer& layer_;
  const PackedBatch& batch_;
  const Rows queries_;
  float* const out_;
  const int dim_, group_;
  std::vector<Piece> pieces_;
  int most_rows_ = 0;
};

}  // namespace

void attend_to_context(Context& context, const AttentionLayer& layer, const PackedBatch& batch,
                       Rows queries, float* out) {
  DenseAttention(context, layer, batch, queries, out).run();
}

}  // namespace kt
