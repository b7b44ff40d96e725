// Shares the rows of the cross-entropy loss among threads.
#include "cpu/cross_entropy.hpp"

#include <algorithm>
#include <cmath>
#include <vector>

#include "core/check.hpp"
#include "core/cross_entropy_backend.hpp"
#include "cpu/row_tasks.hpp"
#include "cpu/scratch.hpp"

namespace rapt::cpu {
namespace {

void check_targets(const LossCall& call) {
  const LossRule& rule = call.rule;
  for (i64 row = 0; row < call.rows; ++row) {
    if (rule.target_of(row).kind == Target::Kind::bad) {
      fail(Error::Kind::lengths, "target is ", rule.label_of(row), " in row ", row,
           ", but must be one of the ", rule.classes, " classes, or ignore_index, ",
           rule.ignore_index);
    }
  }
}

struct Worker {
  const LossCall& call;
  LossRow memory;
  const LossRule& rule = call.rule;
  RowKernels rows = row_kernels();
  LossKernels kernels = dispatch([]<Isa isa> { return loss_kernels_for<isa>(); });

  [[nodiscard]] LossTerms forward(i64 row) const {
    const Target target = rule.target_of(row);
    float loss = 0;
    if (target.kind == Target::Kind::counted) {
      rows.load_floats(elements_of(call.logits, row, rule.classes), memory.logits);
      const ClassSums sums = kernels.sum_classes(memory);
      loss = rule.finish_row(row, target, memory.logits[target.index], sums, std::log(sums.sum));
    }
    if (!rule.reduces) rule.loss_at(row) = loss;
    return {loss, target.weight};
  }

  void backward(i64 row) const {
    const Target target = rule.target_of(row);
    if (target.kind == Target::Kind::counted) {
      rows.load_floats(elements_of(call.logits, row, rule.classes), memory.logits);
      kernels.differentiate(memory, rule.gradient_of(row, target), target.index);
    } else {
      std::fill_n(memory.logits, rule.classes, 0.0F);
    }
    rows.store_floats(memory.logits, elements_of(call.dlogits, row, rule.classes));
  }
};

}  // namespace

void cross_entropy(const LossCall& call, const Context& context) {
  check_targets(call);
  const LossRule& rule = call.rule;
  const Scratch weights(rule.smoothing != 0 && rule.weight.data != nullptr ? 1 : 0, rule.classes);
  if (weights[0] != nullptr) {
    row_kernels().load_floats(elements_of(rule.weight, 0, rule.classes), weights[0]);
  }

  const RowRule sizes{.rows = call.rows, .width = rule.classes};
  const i64 rows_each = task_rows(sizes, 1);
  std::vector<LossTotal> totals(ceil_div(call.rows, rows_each));
  const int threads = row_threads(sizes, context);
  const Scratch logits(threads, rule.classes);
  const Scratch slopes(threads, call.backward && rule.softcap != 0 ? rule.classes : 0);
  parallel_for(std::ssize(totals), threads, [&](i64 task, int thread) {
    const Worker worker{call, {rule, logits[thread], slopes[thread], weights[0]}};
    LossTotal total;
    for (i64 row = task * rows_each; row < std::min((task + 1) * rows_each, call.rows); ++row) {
      call.backward ? worker.backward(row) : total.add(worker.forward(row));
    }
    totals[task] = total;
  });
  if (call.backward || !rule.reduces) return;
  LossTotal total;
  for (const LossTotal& of_task : totals) total.add(of_task);
  rule.finish(total);
}

}  // namespace rapt::cpu
