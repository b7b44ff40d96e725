// Launches softmax and the norms as plan/rows.hpp lays them out.
#include "cuda/plan/rows.hpp"

#include "cuda/launch/call.hpp"

namespace rapt::cuda {
namespace {

/// Plans one direction, and loads its kernels for contiguous tensors.
RowsPlan plan_and_load(const RowProblem& problem, Direction direction) {
  const int device = problem.device.index;
  RowsPlan plan = plan_rows(problem, direction, limits_of(device));
  load_kernels(device, kernels_of(plan));

  // A cluster cannot straddle GPCs, so fewer may be resident than the plan counts on.
  const RowTiling& tiling = plan.main.tiling;
  if (tiling.cluster > 1 && tiling.stages > 0) {
    schedule_rows(plan, problem.rule,
                  resident_clusters(device, spec_of(plan.main), tiling.cluster));
  }
  return plan;
}

class GpuRows final : public RowBackend {
 public:
  explicit GpuRows(const RowProblem& problem)
      : problem_(problem), forward_(plan_and_load(problem, Direction::forward)) {
    if (problem.training) backward_ = plan_and_load(problem, Direction::backward);
  }

  [[nodiscard]] std::size_t forward_workspace_bytes() const override {
    return forward_.workspace_bytes();
  }

  [[nodiscard]] std::size_t backward_workspace_bytes() const override {
    return backward_ ? backward_->workspace_bytes() : 0;
  }

  [[nodiscard]] std::string explain() const override {
    const std::string forward = "forward: " + describe(forward_);
    return backward_ ? forward + "\nbackward: " + describe(*backward_) : forward;
  }

  void forward(const RowOperands& operands, const Context& context) const override {
    run(forward_, operands, {}, context);
  }

  void backward(const RowOperands& operands, const ParameterGradients& gradients,
                const Context& context) const override {
    if (backward_) run(*backward_, operands, gradients, context);
  }

 private:
  void run(const RowsPlan& plan, const RowOperands& operands, const ParameterGradients& gradients,
           const Context& context) const {
    Call call(problem_.device.index, context);
    const RowRule& rule = problem_.rule;
    auto* workspace = static_cast<std::byte*>(context.workspace.data);
    RowsParams params{.rule = rule,
                      .operands = operands,
                      .order = problem_.mask_order,
                      .groups = plan.groups,
                      .segments = plan.segments,
                      .partials = workspace};

    ColumnSumsParams sums{.groups = static_cast<int>(plan.groups.blocks()), .width = rule.width};
    int count = 0;
    const auto add_gradient = [&](const RowTensor& gradient) {
      auto* rows =
          reinterpret_cast<float*>(workspace + plan.partial_bytes + count * plan.sum_bytes);
      sums.gradients[count++] = {rows, gradient.data, gradient.column, gradient.type};
      return rows;
    };
    if (plan.main.weight_gradient) params.weight_sums = add_gradient(gradients.weight);
    if (plan.main.bias_gradient) params.bias_sums = add_gradient(gradients.bias);

    const auto launch = [&](const RowsConfig& planned, i64 groups) {
      call.launch(fit_to_layout(planned, rule, operands), params,
                  {.blocks = static_cast<unsigned>(groups * plan.segments),
                   .cluster = static_cast<unsigned>(planned.tiling.cluster)});
    };
    if (plan.reduce) launch(*plan.reduce, rule.rows);
    launch(plan.main, plan.groups.blocks());
    call.launch(kColumnSums, sums, count * ceil_div(rule.width, ColumnSumsConfig::kColumns));
  }

  RowProblem problem_;
  RowsPlan forward_;
  std::optional<RowsPlan> backward_;
};

}  // namespace

std::unique_ptr<RowBackend> plan_rows(const RowProblem& problem) {
  return std::make_unique<GpuRows>(problem);
}

}  // namespace rapt::cuda
