#include "ops/linear.h"

#include <algorithm>
#include <stdexcept>

#include "ops/prepared_inputs.h"

namespace kt {
namespace {

// Copies the sums of `rows` rows into `out`, adding the bias.
void write_strip(const StripSums& sums, int tokens, int rows, const float* bias, float* out,
                 size_t out_stride) {
  for (int t = 0; t < tokens; ++t, out += out_stride) {
    const float* row = sums.values + t * kStripRows;
    if (rows == kStripRows && !bias) {
      std::memcpy(out, row, sizeof(float) * kStripRows);
    } else {
      for (int r = 0; r < rows; ++r) out[r] = bias ? row[r] + bias[r] : row[r];
    }
  }
}

}  // namespace

void linear(Context& context, std::span<const Matrix> matrices, const float* bias, const float* x,
            int tokens, float* out) {
  PhaseTimer timer(context);
  thread_local PreparedInputs leader_inputs;
  PreparedInputs& inputs = leader_inputs;
  inputs.prepare(context, matrices, x, tokens);

  int strips = 0, width = 0;
  for (const Matrix& matrix : matrices) {
    strips += matrix.strips();
    width += matrix.rows;
  }
  const int token_blocks = divide_up(tokens, kMaxStripTokens);
  const int task_strips = std::clamp(strips * token_blocks / (16 * context.pool.threads()), 1, 16);
  const int block_tasks = divide_up(strips, task_strips);

  context.pool.run(token_blocks * block_tasks, [&](int task) {
    const int token = task / block_tasks * kMaxStripTokens;
    const int count = std::min(kMaxStripTokens, tokens - token);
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
      inputs.multiply(index, matrix, strip, matrix.strip(strip + 1),
                      inputs.rows + token * inputs.stride, count, sums);
      write_strip(sums, count, std::min(kStripRows, matrix.rows - strip * kStripRows),
                  bias ? bias + column : nullptr, out + size_t(token) * width + column, width);
    }
  });
  timer.finished(kLinears);
}

void embed(Context& context, const Matrix& table, const int32_t* ids, int tokens, float scale,
           float* out) {
  const FormatKernels kernels = context.kernels.for_format(table.format, table.columns);
  for_each_row(context, tokens, table.columns, [&](int t) {
    if (ids[t] < 0 || ids[t] >= table.rows) throw std::out_of_range("token id outside the table");
    float* row = out + size_t(t) * table.columns;
    kernels.decode_row(interleaved_strip(table, ids[t] / kStripRows), ids[t] % kStripRows,
                       table.columns, row);
    for (int c = 0; c < table.columns; ++c) row[c] *= scale;
  });
}

}  // namespace kt
