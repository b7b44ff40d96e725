// Launches softmax and the norms as plan/rows.hpp lays them out.
#include "cuda/rows.hpp"

#include <array>
#include <vector>

#include "core/row_backend.hpp"
#include "cuda/launch/call.hpp"
#include "cuda/plan/rows.hpp"

namespace rapt::cuda {
namespace {

constexpr ColumnSumsConfig kColumnSums{.warps = 8};

/// The kernels of one direction, loaded for contiguous tensors.
class Launcher {
 public:
  Launcher(const RowProblem& problem, const RowsPlan& plan)
      : device_(problem.device.index),
        rule_(problem.rule),
        order_(problem.mask_order),
        plan_(plan) {
    load_kernels(device_, kernels_of(plan_));

    // A cluster cannot straddle GPCs, so fewer may be resident than the plan counts on.
    const RowTiling& tiling = plan_.main.tiling;
    if (tiling.cluster > 1 && tiling.stages > 0) {
      const int resident = resident_clusters(device_, spec_of(plan_.main), tiling.cluster);
      schedule_rows(plan_, rule_, resident);
    }
  }

  [[nodiscard]] const RowsPlan& plan() const { return plan_; }

  void run(const RowOperands& operands, const ParameterGradients& gradients,
           const Context& context) const {
    Call call(device_, context);
    auto* workspace = static_cast<std::byte*>(context.workspace.data);
    RowsParams params{.rule = rule_,
                      .operands = operands,
                      .order = order_,
                      .groups = plan_.groups,
                      .segments = plan_.segments,
                      .partials = workspace};

    ColumnSumsParams sums{
        .gradients = {}, .groups = static_cast<int>(plan_.groups.blocks()), .width = rule_.width};
    int count = 0;
    const auto add_gradient = [&](const RowTensor& gradient) {
      auto* rows =
          reinterpret_cast<float*>(workspace + plan_.partial_bytes + count * plan_.sum_bytes);
      sums.gradients[count++] = {
          .sums = rows, .result = gradient.data, .stride = gradient.column, .type = gradient.type};
      return rows;
    };
    if (plan_.main.weight_gradient) params.weight_sums = add_gradient(gradients.weight);
    if (plan_.main.bias_gradient) params.bias_sums = add_gradient(gradients.bias);

    if (plan_.reduce) launch(call, *plan_.reduce, params, rule_.rows);
    launch(call, plan_.main, params, plan_.groups.blocks());
    if (count > 0) {
      const int blocks = count * ceil_div(rule_.width, ColumnSumsConfig::kColumns);
      call.launch(kColumnSums, sums, blocks);
    }
  }

 private:
  void launch(Call& call, const RowsConfig& planned, const RowsParams& params, i64 groups) const {
    const RowsConfig config = fit_to_layout(planned, rule_, params.operands);
    call.launch(config, params,
                {.blocks = static_cast<unsigned>(groups * plan_.segments),
                 .cluster = static_cast<unsigned>(config.tiling.cluster)});
  }

  int device_;
  RowRule rule_;
  RowMap order_;
  RowsPlan plan_;
};

class GpuRows final : public RowBackend {
 public:
  GpuRows(const RowProblem& problem, const DeviceLimits& limits)
      : forward_(problem, plan_rows(problem, Direction::forward, limits)) {
    if (problem.training) {
      backward_.emplace(problem, plan_rows(problem, Direction::backward, limits));
    }
  }

  [[nodiscard]] std::size_t forward_workspace_bytes() const override {
    return forward_.plan().workspace_bytes();
  }

  [[nodiscard]] std::size_t backward_workspace_bytes() const override {
    return backward_ ? backward_->plan().workspace_bytes() : 0;
  }

  [[nodiscard]] std::string explain() const override {
    const std::string forward = "forward: " + describe(forward_.plan());
    return backward_ ? forward + "\nbackward: " + describe(backward_->plan()) : forward;
  }

  void forward(const RowOperands& operands, const Context& context) const override {
    forward_.run(operands, {}, context);
  }

  void backward(const RowOperands& operands, const ParameterGradients& gradients,
                const Context& context) const override {
    if (backward_) backward_->run(operands, gradients, context);
  }

 private:
  Launcher forward_;
  std::optional<Launcher> backward_;
};

}  // namespace

KernelSpec spec_of(const RowsConfig& config) {
  static_assert(std::has_unique_object_representations_v<RowsConfig>);
  constexpr std::array<std::array<const char*, 2>, 4> kFiles{{
      {"cuda/kernels/rows/softmax_forward.cu", "rapt_softmax_forward"},
      {"cuda/kernels/rows/softmax_backward.cu", "rapt_softmax_backward"},
      {"cuda/kernels/rows/norm_forward.cu", "rapt_norm_forward"},
      {"cuda/kernels/rows/norm_backward.cu", "rapt_norm_backward"},
  }};
  const auto [source, entry] = kFiles.at(static_cast<std::size_t>(config.kernel));
  return {source, entry, std::as_bytes(std::span(&config, 1)), config.threads(),
          config.shared_bytes()};
}

std::vector<KernelSpec> kernels_of(const RowsPlan& plan) {
  std::vector specs{spec_of(plan.main)};
  if (plan.reduce) specs.push_back(spec_of(*plan.reduce));
  if (plan.main.sums_columns()) specs.push_back(spec_of(kColumnSums));
  return specs;
}

std::unique_ptr<RowBackend> plan_rows(const RowProblem& problem) {
  return std::make_unique<GpuRows>(problem, limits_of(problem.device.index));
}

}  // namespace rapt::cuda
