// Shares the rows of softmax and the norms among threads.
#include "cpu/rows.hpp"

#include <algorithm>
#include <functional>

#include "cpu/parallel.hpp"
#include "cpu/scratch.hpp"

namespace rapt::cpu {
namespace {

/// An element costs about as much as this many multiply-adds of a GEMM.
constexpr double kOperationsPerElement = 8;

class CpuRows final : public RowBackend {
 public:
  explicit CpuRows(const RowProblem& problem) : problem_(problem) {}

  [[nodiscard]] std::size_t forward_workspace_bytes() const override { return 0; }
  [[nodiscard]] std::size_t backward_workspace_bytes() const override { return 0; }

  [[nodiscard]] std::string explain() const override {
    return "cpu (" + std::string(name_of(active_isa())) + "): a row at a time, through the cache";
  }

  void forward(const RowOperands& operands, const Context& context) const override {
    run(operands, context, task_rows(1), nullptr, row_kernels().forward);
  }

  void backward(const RowOperands& operands, const ParameterGradients& gradients,
                const Context& context) const override {
    const RowKernels kernels = row_kernels();
    if (!problem_.weight_gradient && !problem_.bias_gradient) {
      return run(operands, context, task_rows(1), nullptr, kernels.backward);
    }
    // Each task sums over its own rows. Tasks do not depend on the number of threads, and are added
    // up in order, so the gradients repeat bit for bit.
    constexpr int kMinRows = 32;
    const i64 rows = task_rows(kMinRows);
    const i64 tasks = ceil_div(problem_.rule.rows, rows);
    const Scratch sums(2 * (tasks + 1), padded_width_);
    run(operands, context, rows, &sums, kernels.backward);
    const auto add_up = [&](int parameter, const RowTensor& gradient) {
      float* total = sums[2 * tasks + parameter];
      std::fill_n(total, padded_width_, 0.0F);
      for (i64 task = 0; task < tasks; ++task) {
        std::transform(total, total + padded_width_, sums[2 * task + parameter], total,
                       std::plus{});
      }
      kernels.store_floats(total, elements_of(gradient));
    };
    if (problem_.weight_gradient) add_up(0, gradients.weight);
    if (problem_.bias_gradient) add_up(1, gradients.bias);
  }

 private:
  [[nodiscard]] Elements elements_of(const RowTensor& parameter) const {
    return {parameter.data, parameter.type, parameter.column, problem_.rule.width};
  }

  [[nodiscard]] i64 task_rows(int least) const {
    constexpr int kMostTasks = 256;
    constexpr int kLeastElements = 8192;
    return std::max<i64>(
        {least, ceil_div(problem_.rule.rows, kMostTasks), kLeastElements / problem_.rule.width});
  }

  /// `sums`, if given, has two rows for each task.
  void run(const RowOperands& operands, const Context& context, i64 rows_each, const Scratch* sums,
           void (*kernel)(const RowTask&)) const {
    const RowRule& rule = problem_.rule;
    const bool is_norm = problem_.operation != RowOperation::softmax;
    const Scratch parameters(is_norm ? 2 : 0, padded_width_);
    const auto convert = [&](int slice, const RowTensor& from, float absent) -> const float* {
      if (!is_norm) return nullptr;
      if (from.data == nullptr) {
        std::fill_n(parameters[slice], padded_width_, absent);
      } else {
        row_kernels().load_floats(elements_of(from), parameters[slice]);
      }
      return parameters[slice];
    };
    const float* weight = convert(0, operands.weight, 1);
    const float* bias = convert(1, operands.bias, 0);

    const int threads =
        thread_count(context, kOperationsPerElement * static_cast<double>(rule.rows) * rule.width);
    const Scratch scratch(i64{4} * threads, padded_width_);
    parallel_for(ceil_div(rule.rows, rows_each), threads, [&](i64 index, int thread) {
      const auto cleared = [&](int parameter) -> float* {
        if (sums == nullptr) return nullptr;
        std::fill_n((*sums)[2 * index + parameter], padded_width_, 0.0F);
        return (*sums)[2 * index + parameter];
      };
      const i64 own = i64{4} * thread;
      kernel({.problem = problem_,
              .operands = operands,
              .begin = index * rows_each,
              .end = std::min((index + 1) * rows_each, rule.rows),
              .scratch = {scratch[own], scratch[own + 1], scratch[own + 2], scratch[own + 3]},
              .weight = weight,
              .bias = bias,
              .weight_sums = cleared(0),
              .bias_sums = cleared(1)});
    });
  }

  RowProblem problem_;
  int padded_width_ = round_up(problem_.rule.width, kLine);
};

}  // namespace

RowKernels row_kernels() {
  return dispatch([]<Isa isa> { return row_kernels_for<isa>(); });
}

std::unique_ptr<RowBackend> plan_rows(const RowProblem& problem) {
  return std::make_unique<CpuRows>(problem);
}

}  // namespace rapt::cpu
