// `rotary` on the CPU. A thread takes a few heads of one token at a time, in float32 and in its
// cache, where the kernels of RMS norm run on them.
#include <algorithm>
#include <functional>

#include "core/check.hpp"
#include "core/rotary_backend.hpp"
#include "cpu/row_tasks.hpp"
#include "cpu/scratch.hpp"

namespace rapt::cpu {
namespace {

constexpr int kBlockRows = 16;

void check_positions(const RotaryTables& tables, i64 tokens) {
  for (i64 token = 0; token < tokens; ++token) {
    const auto [sequence, index, position] = tables.place_of(token);
    if (!tables.holds(position)) {
      fail(Error::Kind::lengths, "positions puts token ", index, " of sequence ", sequence, " at ",
           position, ", outside the ", tables.length, " positions of cos");
    }
  }
}

template <bool kInterleaved>
void rotate(float* __restrict head, const float* cos, const float* sin, int pairs, float sign) {
  for (int pair = 0; pair < pairs; ++pair) {
    const int first = kInterleaved ? 2 * pair : pair;
    const int second = first + (kInterleaved ? 1 : pairs);
    const float a = head[first];
    const float b = head[second];
    head[first] = rotated(a, b, cos[pair], sign * sin[pair], false);
    head[second] = rotated(b, a, cos[pair], sign * sin[pair], true);
  }
}

/// One thread's work on a run of rows.
class Worker {
 public:
  /// Rows of scratch memory: three blocks, the angles, and those of the norm's kernels.
  static constexpr int kScratchRows = 3 * kBlockRows + 2 + 4;

  /// `parameters` has the weight and then zeros, and `sums`, if given, two rows.
  Worker(const RotaryCall& call, float* scratch, const float* parameters, float* sums)
      : call_(call), scratch_(scratch), parameters_(parameters), sums_(sums) {
    norm_.operation = RowOperation::rms_norm;
    norm_.rule = call.problem.rule;
  }

  void run(i64 begin, i64 end) {
    const i64 heads = call_.tables.heads;
    for (i64 row = begin; row < end; row += count_) {
      count_ = static_cast<int>(std::min<i64>({kBlockRows, end - row, heads - row % heads}));
      if (row == begin || row % heads == 0) load_angles(row / heads);
      run_block(row);
    }
  }

 private:
  void run_block(i64 first) {
    const RowOperands& operands = call_.operands;
    float* const x = row(0);
    float* const dy = row(kBlockRows);
    float* const result = call_.problem.normalises ? row(2 * kBlockRows) : x;
    load(operands.values, first, x);
    if (call_.problem.normalises) run_norm(kernels_.forward, x, nullptr, result);
    if (call_.problem.norm_backward) {
      load(operands.dy, first, dy);
      rotate_block(dy);
      run_norm(kernels_.backward, x, dy, result);
    } else {
      rotate_block(result);
    }
    for (int i = 0; i < count_; ++i) {
      kernels_.store_floats(result + i * pitch_, elements_of(operands.result, first + i, width_));
    }
  }

  void load_angles(i64 token) {
    const RotaryTables& tables = call_.tables;
    const TokenPlace place = tables.place_of(token);
    const auto load_table = [&](const SequenceTensor& table, float* to) {
      const i64 offset = table.offset(place.sequence, place.position);
      kernels_.load_floats(elements_at(table, offset, tables.pairs), to);
    };
    load_table(tables.cos, cos_);
    load_table(tables.sin, sin_);
  }

  void load(const RowTensor& tensor, i64 first, float* block) const {
    for (int i = 0; i < count_; ++i) {
      kernels_.load_floats(elements_of(tensor, first + i, width_), block + i * pitch_);
    }
  }

  void rotate_block(float* block) const {
    const auto turn = call_.problem.interleaved ? rotate<true> : rotate<false>;
    for (int i = 0; i < count_; ++i) {
      turn(block + i * pitch_, cos_, sin_, call_.tables.pairs, call_.tables.sign);
    }
  }

  void run_norm(void (*kernel)(const RowTask&), float* x, float* dy, float* result) {
    for (auto [tensor, data] :
         {std::pair{&blocks_.values, x}, {&blocks_.dy, dy}, {&blocks_.result, result}}) {
      tensor->data = data;
      tensor->column = 1;
      tensor->rows.strides[0] = data == nullptr ? 0 : pitch_;
    }
    blocks_.statistics = statistics_;
    float* const spare = row(3 * kBlockRows + 2);
    kernel({.problem = norm_,
            .operands = blocks_,
            .begin = 0,
            .end = count_,
            .scratch = {spare, spare + pitch_, spare + 2 * pitch_, spare + 3 * pitch_},
            .weight = parameters_,
            .bias = parameters_ + pitch_,
            .weight_sums = sums_,
            .bias_sums = sums_ == nullptr ? nullptr : sums_ + pitch_});
  }

  [[nodiscard]] float* row(int index) const { return scratch_ + index * pitch_; }

  const RotaryCall& call_;
  float* scratch_;
  const float* parameters_;
  float* sums_;
  RowKernels kernels_ = row_kernels();
  int width_ = call_.problem.rule.width;
  i64 pitch_ = round_up(width_, kLine);
  float* cos_ = row(3 * kBlockRows);
  float* sin_ = row(3 * kBlockRows + 1);
  int count_ = 0;  ///< The rows of the current block.
  RowProblem norm_;
  RowOperands blocks_;
  RowStatistics statistics_[kBlockRows];
};

}  // namespace

void rotary(const RotaryCall& call, const Context& context) {
  const RowRule& rule = call.problem.rule;
  if (rule.rows > 0) check_positions(call.tables, rule.rows / call.tables.heads);

  const i64 pitch = round_up(rule.width, kLine);
  const Scratch parameters(2, pitch);
  std::fill_n(parameters[0], pitch, 1.0F);
  std::fill_n(parameters[1], pitch, 0.0F);
  if (call.problem.weight) {
    row_kernels().load_floats(elements_of(call.operands.weight, 0, rule.width), parameters[0]);
  }

  // Tasks do not depend on the number of threads, and their sums are added up in order.
  const i64 rows_each = task_rows(rule, 4 * kBlockRows);
  const i64 tasks = ceil_div(rule.rows, rows_each);
  const bool sums_columns = call.problem.weight_gradient;
  const Scratch sums(sums_columns ? tasks + 1 : 0, 2 * pitch);
  if (sums_columns) std::fill_n(sums[0], (tasks + 1) * 2 * pitch, 0.0F);

  const int threads = row_threads(rule, context);
  const Scratch scratch(threads, Worker::kScratchRows * pitch);
  parallel_for(tasks, threads, [&](i64 task, int thread) {
    Worker(call, scratch[thread], parameters[0], sums_columns ? sums[task] : nullptr)
        .run(task * rows_each, std::min((task + 1) * rows_each, rule.rows));
  });
  if (!sums_columns) return;
  float* const total = sums[tasks];
  for (i64 task = 0; task < tasks; ++task) {
    std::transform(total, total + pitch, sums[task], total, std::plus{});
  }
  row_kernels().store_floats(total, elements_of(call.dweight, 0, rule.width));
}

}  // namespace rapt::cpu
