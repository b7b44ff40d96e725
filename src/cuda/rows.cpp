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

    const RowsConfig& main = plan.main;
    const i64 groups = plan.groups.blocks();
    ColumnSumsParams of_all{.groups = static_cast<int>(plan.samples * groups), .width = rule.width};
    ColumnSumsParams of_each{.groups = static_cast<int>(groups),
                             .width = rule.width,
                             .samples = static_cast<u32>(plan.samples)};
    int all_count = 0;
    int each_count = 0;
    const auto add = [&](ColumnSumsParams::Gradient& gradient, const RowTensor& result) {
      const std::size_t offset = plan.partial_bytes + (all_count + each_count - 1) * plan.sum_bytes;
      auto* sums = reinterpret_cast<float*>(workspace + offset);
      gradient = {sums, result};
      return sums;
    };
    if (main.weight_gradient)
      params.weight_sums = add(of_all.gradients[all_count++], gradients.weight);
    if (main.bias_gradient) params.bias_sums = add(of_all.gradients[all_count++], gradients.bias);
    if (main.scale_gradient)
      params.scale_sums = add(of_each.gradients[each_count++], gradients.scale);
    if (main.shift_gradient)
      params.shift_sums = add(of_each.gradients[each_count++], gradients.shift);

    const auto launch = [&](const RowsConfig& planned, i64 sample_groups) {
      params.sample_groups = static_cast<u32>(sample_groups);
      call.launch(fit_to_layout(planned, rule, operands), params,
                  {.blocks = static_cast<unsigned>(plan.samples * sample_groups * plan.segments),
                   .cluster = static_cast<unsigned>(planned.tiling.cluster)});
    };
    if (plan.reduce) launch(*plan.reduce, main.by_sample() ? rule.sample_rows : rule.rows);
    launch(main, groups);
    const i64 ctas_each = ceil_div(rule.width, ColumnSumsConfig::kColumns);
    call.launch(kColumnSums, of_all, all_count * ctas_each);
    call.launch(kSampleSums, of_each, each_count * plan.samples * ctas_each);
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
