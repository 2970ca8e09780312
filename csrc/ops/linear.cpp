#include "ops/linear.h"

#include <algorithm>
#include <stdexcept>

#include "ops/outliers.h"
#include "ops/prepared_inputs.h"

namespace kt {
namespace {

// Adds up a token's one or two rows of sums, and the bias, for `rows` outputs.
void write_token(const float* sums, bool is_split, int rows, const float* bias, float* out) {
  float totals[kStripRows];
  for (int r = 0; r < kStripRows; ++r) totals[r] = sums[r];
  if (is_split) {
    for (int r = 0; r < kStripRows; ++r) totals[r] += sums[kStripRows + r];
  }
  if (rows == kStripRows && !bias) {
    std::memcpy(out, totals, sizeof totals);
  } else {
    for (int r = 0; r < rows; ++r) out[r] = bias ? totals[r] + bias[r] : totals[r];
  }
}

// Whether its inputs are rounded to bytes in blocks wide enough for outliers to do harm.
bool has_coarse_inputs(const Matrix& matrix) {
  return matrix.layout().block_columns >= 128 && matrix.format != Format::FP8_128;
}

}  // namespace

void linear(Context& context, std::span<const Matrix> matrices, const float* bias, const float* x,
            int tokens, float* out) {
  PhaseTimer timer(context);
  thread_local PreparedInputs leader_inputs;
  PreparedInputs& inputs = leader_inputs;
  thread_local OutlierSplit leader_split;
  OutlierSplit& split = leader_split;
  const bool coarse = std::ranges::any_of(matrices, has_coarse_inputs);
  const float* rows = split.split(context, x, tokens, matrices[0].columns, coarse);
  inputs.prepare(context, matrices, rows, split.first_row(tokens));
  const int block_tokens = split.first_row(tokens) > tokens ? kMaxStripTokens / 2 : kMaxStripTokens;

  int strips = 0, width = 0;
  for (const Matrix& matrix : matrices) {
    strips += matrix.strips();
    width += matrix.rows;
  }
  const int token_blocks = divide_up(tokens, block_tokens);
  const int task_strips = std::clamp(strips * token_blocks / (16 * context.pool.threads()), 1, 16);
  const int block_tasks = divide_up(strips, task_strips);
  const int distance = prefetch_distance(context, matrices[0], strips);

  context.pool.run(token_blocks * block_tasks, [&](int task) {
    const int token = task / block_tasks * block_tokens;
    const int end = std::min(token + block_tokens, tokens), row = split.first_row(token);
    const int first = task % block_tasks * task_strips;
    StripSums sums;
    size_t index = 0;
    int strips_before = 0, rows_before = 0;
    for (int overall = first; overall < std::min(strips, first + task_strips); ++overall) {
      for (; overall - strips_before >= matrices[index].strips(); ++index) {
        strips_before += matrices[index].strips();
        rows_before += matrices[index].rows;
      }
      const Matrix& matrix = matrices[index];
      const int strip = overall - strips_before, column = rows_before + strip * kStripRows;
      inputs.multiply(index, matrix, strip, matrix.strip(strip + distance),
                      inputs.rows + row * inputs.stride, split.first_row(end) - row, sums);
      for (int t = token; t < end; ++t) {
        write_token(sums.values + (split.first_row(t) - row) * kStripRows,
                    split.first_row(t + 1) - split.first_row(t) > 1,
                    std::min(kStripRows, matrix.rows - strip * kStripRows),
                    bias ? bias + column : nullptr, out + size_t(t) * width + column);
      }
    }
  });
  timer.finished(kLinears);
}

void linear_by_heads(Context& context, const Matrix& matrix, int heads, int tokens, Rows x,
                     int x_step, Rows out, int out_step) {
  const FormatKernels kernels = context.kernels.for_format(matrix.format, matrix.columns);
  const size_t stride = spread_stride(kernels.input_bytes(matrix.columns));
  const int strips = matrix.strips() / heads, blocks = divide_up(tokens, kMaxStripTokens);
  // With few heads, each one's strips are shared out too.
  const int parts = std::min(strips, divide_up(2 * context.pool.threads(), heads * blocks));
  context.pool.run(heads * parts * blocks, [&](int task) {
    const int head = task / blocks / parts, part = task / blocks % parts;
    const int first = task % blocks * kMaxStripTokens;
    const int count = std::min(kMaxStripTokens, tokens - first);
    thread_local Buffer<uint8_t> buffer;
    uint8_t* inputs = buffer.reserve((kMaxStripTokens + kInputPaddingRows) * stride);
    for (int t = 0; t < count; ++t) {
      kernels.prepare(x[first + t] + head * x_step, 0, matrix.columns, matrix.columns,
                      inputs + t * stride);
    }
    StripSums sums;
    for (int s = part * strips / parts; s < (part + 1) * strips / parts; ++s) {
      const int strip = head * strips + s;
      kernels.multiply({matrix.strip(strip), matrix.strip(strip + 1), matrix.columns, inputs,
                        stride, count, sums.values});
      for (int t = 0; t < count; ++t) {
        std::copy_n(sums.values + t * kStripRows, kStripRows,
                    out[first + t] + head * out_step + s * kStripRows);
      }
    }
  });
}

void embed(Context& context, const Matrix& table, const int32_t* ids, int tokens, float scale,
           float* out) {
  const FormatKernels kernels = context.kernels.for_format(table.format, table.columns);
  for_each_row(context, tokens, table.columns, [&](int t) {
    if (ids[t] < 0 || ids[t] >= table.rows) throw std::out_of_range("token id outside the table");
    float* row = out + size_t(t) * table.columns;
    kernels.decode_row(table.strip(ids[t] / kStripRows), ids[t] % kStripRows, table.columns, row);
    for (int c = 0; c < table.columns; ++c) row[c] *= scale;
  });
}

}  // namespace kt
