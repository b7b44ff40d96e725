// Shares the rows of softmax and the norms among threads.
#include "cpu/rows.hpp"

#include <algorithm>
#include <functional>

#include "cpu/row_tasks.hpp"
#include "cpu/scratch.hpp"
#include "cpu/staged_rows.hpp"

namespace rapt::cpu {
namespace {

class CpuRows final : public RowBackend {
 public:
  explicit CpuRows(const RowProblem& problem) : problem_(problem) {}

  [[nodiscard]] std::size_t forward_workspace_bytes() const override { return 0; }
  [[nodiscard]] std::size_t backward_workspace_bytes() const override { return 0; }

  [[nodiscard]] std::string explain() const override {
    return "cpu (" + std::string(name_of(active_isa())) + "): a row at a time, through the cache";
  }

  void forward(const RowOperands& operands, const Context& context) const override {
    run(operands, context, task_rows(problem_.rule, 1), nullptr, row_kernels().forward);
  }

  void backward(const RowOperands& operands, const ParameterGradients& gradients,
                const Context& context) const override {
    const RowKernels kernels = row_kernels();
    if (!problem_.weight_gradient && !problem_.bias_gradient && !problem_.scale_gradient &&
        !problem_.shift_gradient) {
      return run(operands, context, task_rows(problem_.rule, 1), nullptr, kernels.backward);
    }
    // Each task sums over its own rows. Tasks do not depend on the number of threads, and are added
    // up in order, so the gradients repeat bit for bit.
    constexpr int kMinRows = 32;
    const i64 rows = task_rows(problem_.rule, kMinRows);
    const i64 tasks_each = ceil_div(sample_rows(), rows);
    const Scratch sums(2 * problem_.rule.samples * tasks_each, padded_width_);
    run(operands, context, rows, &sums, kernels.backward);
    add_up(sums, tasks_each, operands, gradients);
  }

 private:
  [[nodiscard]] i64 sample_rows() const {
    return problem_.is_modulated() ? problem_.rule.sample_rows : problem_.rule.rows;
  }

  /// A parameter's row for one sample, as floats. They all equal `absent` if there is no such
  /// tensor.
  float* convert(const RowTensor& from, i64 sample, float* to, float absent) const {
    if (from.data == nullptr) {
      std::fill_n(to, padded_width_, absent);
    } else {
      row_kernels().load_floats(elements_of(from, sample, problem_.rule.width), to);
    }
    return to;
  }

  /// The parameters' gradients, from each task's sums of dy * normalised and of dy.
  void add_up(const Scratch& sums, i64 tasks_each, const RowOperands& operands,
              const ParameterGradients& gradients) const {
    const int width = problem_.rule.width;
    const auto store = [&](const float* from, const RowTensor& to, i64 sample) {
      if (to.data != nullptr) row_kernels().store_floats(from, elements_of(to, sample, width));
    };
    const Scratch rows(7, padded_width_);
    const float* weight = convert(operands.weight, 0, rows[0], 1);
    const float* bias = convert(operands.bias, 0, rows[1], 0);
    float* dweight = convert({}, 0, rows[2], 0);
    float* dbias = convert({}, 0, rows[3], 0);
    for (i64 sample = 0; sample < problem_.rule.samples; ++sample) {
      const auto total_of = [&](int kind) {
        float* total = convert({}, 0, rows[4 + kind], 0);
        for (i64 task = sample * tasks_each; task < (sample + 1) * tasks_each; ++task) {
          std::transform(total, total + width, sums[2 * task + kind], total, std::plus{});
        }
        return total;
      };
      float* by_normalised = total_of(0);
      const float* alone = total_of(1);
      const float* scale = convert(operands.scale, sample, rows[6], 0);
      for (int column = 0; column < width; ++column) {
        dweight[column] += by_normalised[column] * (1 + scale[column]);
        dbias[column] += alone[column] * (1 + scale[column]);
        by_normalised[column] =
            by_normalised[column] * weight[column] + alone[column] * bias[column];
      }
      store(by_normalised, gradients.scale, sample);
      store(alone, gradients.shift, sample);
    }
    store(dweight, gradients.weight, 0);
    store(dbias, gradients.bias, 0);
  }

  /// Gives `task` a weight and a bias that take in its sample's scale and shift.
  void modulate(RowTask& task, i64 sample, float* weight, float* bias) const {
    convert(task.operands.scale, sample, weight, 0);
    convert(task.operands.shift, sample, bias, 0);
    for (int column = 0; column < problem_.rule.width; ++column) {
      const float factor = 1 + weight[column];
      weight[column] = task.weight[column] * factor;
      bias[column] += task.bias[column] * factor;
    }
    task.weight = weight;
    task.bias = bias;
  }

  /// A task's rows belong to one sample. `sums`, if given, has two rows for each task.
  void run(const RowOperands& operands, const Context& context, i64 rows_each, const Scratch* sums,
           void (*kernel)(const RowTask&)) const {
    const RowRule& rule = problem_.rule;
    const bool is_norm = problem_.operation != RowOperation::softmax;
    const Scratch parameters(is_norm ? 2 : 0, padded_width_);
    const float* weight = is_norm ? convert(operands.weight, 0, parameters[0], 1) : nullptr;
    const float* bias = is_norm ? convert(operands.bias, 0, parameters[1], 0) : nullptr;

    const int threads = row_threads(rule, context);
    const bool is_staged = problem_.residual || problem_.output;
    const i64 slices = is_staged ? 10 : problem_.is_modulated() ? 6 : 4;
    const Scratch scratch(slices * threads, padded_width_);
    const i64 tasks_each = ceil_div(sample_rows(), rows_each);
    parallel_for(rule.samples * tasks_each, threads, [&](i64 index, int thread) {
      const auto cleared = [&](int kind) {
        return sums == nullptr ? nullptr : convert({}, 0, (*sums)[2 * index + kind], 0);
      };
      const auto own = [&](int slice) { return scratch[slices * thread + slice]; };
      const i64 sample = index / tasks_each;
      const i64 begin = sample * sample_rows() + index % tasks_each * rows_each;
      RowTask task{.problem = problem_,
                   .operands = operands,
                   .begin = begin,
                   .end = std::min(begin + rows_each, (sample + 1) * sample_rows()),
                   .scratch = {own(0), own(1), own(2), own(3)},
                   .weight = weight,
                   .bias = bias,
                   .weight_sums = cleared(0),
                   .bias_sums = cleared(1)};
      if (problem_.is_modulated()) modulate(task, sample, own(4), own(5));
      is_staged ? run_staged(task, {own(6), own(7), own(8), own(9)}, kernel) : kernel(task);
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
