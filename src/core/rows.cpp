// Validates softmax and the norms, once for every back end.
#include <rapt/rows.hpp>

#include <cmath>
#include <string_view>
#include <utility>

#include "core/check.hpp"
#include "core/row_backend.hpp"

namespace rapt {
namespace {

using OptionalView = std::optional<View>;

/// The problem that any operation on `x` starts from.
template <class Options>
RowProblem problem_of(const View& x, const Options& options) {
  check_extents("x", x.shape);
  check_type("x", x, kFloats);
  if (x.shape.rank() == 0) bad_value("x has shape (), but needs at least one axis");
  if (x.shape[-1] > kMaxRowWidth) {
    bad_value("x has shape ", x.shape, ", but its last axis may be at most ", kMaxRowWidth);
  }
  RowProblem problem;
  problem.device = options.device;
  problem.type = scalar_of(x.dtype);
  problem.training = options.training;
  problem.rule.width = static_cast<int>(x.shape[-1]);
  problem.rule.rows = 1;
  for (int axis = 0; axis + 1 < x.shape.rank(); ++axis) problem.rule.rows *= x.shape[axis];
  return problem;
}

/// An order of x's rows in which the axes that the mask is broadcast along vary fastest.
RowMap mask_order(const Extents& mask, const Extents& shape) {
  RowMap order;
  for (const bool broadcast_axes : {true, false}) {
    i64 rows = 1;
    for (int axis = -2; axis >= -shape.rank(); --axis) {
      const bool is_broadcast = -axis > mask.rank() || mask[axis] == 1;
      if (is_broadcast == broadcast_axes) order.add_axis(shape[axis], rows);
      rows *= shape[axis];
    }
  }
  return order;
}

RowProblem softmax_problem(const SoftmaxInputs& inputs, const SoftmaxOptions& options) {
  const Extents& shape = inputs.x.shape;
  RowProblem problem = problem_of(inputs.x, options);
  problem.rule.scale = static_cast<float>(options.scale);
  if (!std::isfinite(problem.rule.scale)) {
    bad_value("scale is ", options.scale, ", but must be finite in float32");
  }
  if (options.causal) {
    if (shape.rank() < 2) {
      bad_value("x has shape ", shape, ", but causal needs an axis of queries and one of keys");
    }
    problem.rule.causal_rows = shape[-2];
  }
  if (const OptionalView& mask = inputs.mask) {
    if (mask->dtype != DType::boolean) {
      bad_type("mask has dtype ", mask->dtype,
               ", but must be bool, with True where a column counts");
    }
    if (!broadcasts(mask->shape, shape)) {
      bad_value("mask has shape ", mask->shape, ", but must broadcast to that of x, ", shape);
    }
    problem.has_mask = true;
    problem.mask_order = mask_order(mask->shape, shape);
  }
  return problem;
}

std::optional<Scalar> parameter_type(std::string_view name, const OptionalView& parameter,
                                     bool gradient, const RowProblem& problem) {
  if (gradient && !(parameter && problem.training)) {
    bad_value(name, "_gradient is set, but needs a ", name, " and training");
  }
  if (!parameter) return std::nullopt;
  check_like(name, *parameter, {problem.rule.width}, kFloats);
  return scalar_of(parameter->dtype);
}

RowProblem norm_problem(const NormInputs& inputs, const NormOptions& options) {
  RowProblem problem = problem_of(inputs.x, options);
  problem.operation = options.kind == Norm::rms ? RowOperation::rms_norm : RowOperation::layer_norm;
  problem.rule.eps = static_cast<float>(options.eps);
  if (!std::isfinite(problem.rule.eps) || options.eps < 0) {
    bad_value("eps is ", options.eps, ", but must be finite and not negative");
  }
  problem.weight = parameter_type("weight", inputs.weight, options.weight_gradient, problem);
  problem.bias = parameter_type("bias", inputs.bias, options.bias_gradient, problem);
  problem.weight_gradient = options.weight_gradient;
  problem.bias_gradient = options.bias_gradient;
  problem.from_output = options.from_output;
  return problem;
}

}  // namespace

struct RowPlan::State {
  RowProblem problem;
  View x;  ///< Of this and the next three, only shapes, types and presence count.
  OptionalView mask{};
  OptionalView weight{};
  OptionalView bias{};
  std::unique_ptr<const RowBackend> backend =
      problem.device.kind == Device::Kind::cpu ? cpu::plan_rows(problem) : cuda::plan_rows(problem);

  /// Checks `view` against the one that was planned, and broadcasts it to the rows of x.
  [[nodiscard]] RowTensor tensor(std::string_view name, const View& view, const View& planned,
                                 Access access) const {
    check_like(name, view, planned.shape, planned.dtype);
    const Extents strides = checked_strides(name, view, access);
    const auto stride = [&](int axis) { return -axis <= strides.rank() ? strides[axis] : 0; };
    RowTensor result{
        .data = view.data, .rows = {}, .column = stride(-1), .type = scalar_of(view.dtype)};
    for (int axis = -2; axis >= -x.shape.rank(); --axis) {
      result.rows.add_axis(x.shape[axis], stride(axis));
    }
    return result;
  }

  [[nodiscard]] RowTensor tensor(std::string_view name, const OptionalView& view,
                                 const OptionalView& planned, Access access) const {
    check_presence(name, view.has_value(), planned.has_value());
    return view ? tensor(name, *view, *planned, access) : RowTensor{};
  }

  [[nodiscard]] RowTensor like_x(std::string_view name, const View& view, Access access) const {
    return tensor(name, view, x, access);
  }

  void forward(const RowOperands& operands, const Context& context) const {
    check_context(context, backend->forward_workspace_bytes());
    if (problem.rule.width > 0) backend->forward(operands, context);
  }

  void backward(const RowOperands& operands, const ParameterGradients& gradients,
                const Context& context) const {
    check_training(problem.training);
    check_context(context, backend->backward_workspace_bytes());
    if (problem.rule.width > 0) backend->backward(operands, gradients, context);
  }
};

RowPlan::RowPlan(std::shared_ptr<const State> state) : state_(std::move(state)) {}

std::size_t RowPlan::forward_workspace_bytes() const {
  return state_->backend->forward_workspace_bytes();
}

std::size_t RowPlan::backward_workspace_bytes() const {
  return state_->problem.training ? state_->backend->backward_workspace_bytes() : 0;
}

std::string RowPlan::explain() const { return state_->backend->explain(); }

SoftmaxPlan::SoftmaxPlan(const SoftmaxInputs& inputs, const SoftmaxOptions& options)
    : RowPlan(
          std::make_shared<const State>(softmax_problem(inputs, options), inputs.x, inputs.mask)) {}

void SoftmaxPlan::forward(const SoftmaxInputs& inputs, const View& y,
                          const Context& context) const {
  const State& plan = state();
  plan.forward({.values = plan.like_x("x", inputs.x, Access::read),
                .result = plan.like_x("y", y, Access::write),
                .mask = plan.tensor("mask", inputs.mask, plan.mask, Access::read)},
               context);
}

void SoftmaxPlan::backward(const View& y, const SoftmaxGradients& gradients,
                           const Context& context) const {
  const State& plan = state();
  plan.backward({.values = plan.like_x("y", y, Access::read),
                 .dy = plan.like_x("dy", gradients.dy, Access::read),
                 .result = plan.like_x("dx", gradients.dx, Access::write)},
                {}, context);
}

NormPlan::NormPlan(const NormInputs& inputs, const NormOptions& options)
    : RowPlan(std::make_shared<const State>(norm_problem(inputs, options), inputs.x,
                                            /*mask=*/std::nullopt, inputs.weight, inputs.bias)) {}

std::size_t NormPlan::saved_bytes() const {
  const RowProblem& problem = state().problem;
  return problem.training ? problem.rule.rows * sizeof(RowStatistics) : 0;
}

void NormPlan::forward(const NormInputs& inputs, const NormOutputs& outputs,
                       const Context& context) const {
  const State& plan = state();
  check_buffer("saved", outputs.saved, saved_bytes());
  void* saved = plan.problem.training ? outputs.saved.data : nullptr;
  plan.forward({.values = plan.like_x("x", inputs.x, Access::read),
                .result = plan.like_x("y", outputs.y, Access::write),
                .weight = plan.tensor("weight", inputs.weight, plan.weight, Access::read),
                .bias = plan.tensor("bias", inputs.bias, plan.bias, Access::read),
                .statistics = static_cast<RowStatistics*>(saved)},
               context);
}

void NormPlan::backward(const NormInputs& inputs, const NormOutputs& outputs,
                        const NormGradients& gradients, const Context& context) const {
  const State& plan = state();
  const RowProblem& problem = plan.problem;
  check_buffer("saved", outputs.saved, saved_bytes());
  const auto gradient = [&](const char* name, const OptionalView& view, const OptionalView& of,
                            bool wanted) {
    return plan.tensor(name, view, wanted ? of : std::nullopt, Access::write);
  };
  plan.backward(
      {.values = problem.from_output ? plan.like_x("y", outputs.y, Access::read)
                                     : plan.like_x("x", inputs.x, Access::read),
       .dy = plan.like_x("dy", gradients.dy, Access::read),
       .result = plan.like_x("dx", gradients.dx, Access::write),
       .weight = plan.tensor("weight", inputs.weight, plan.weight, Access::read),
       .bias = plan.tensor("bias", inputs.bias, plan.bias, Access::read),
       .statistics = static_cast<RowStatistics*>(outputs.saved.data)},
      {.weight = gradient("dweight", gradients.dweight, plan.weight, problem.weight_gradient),
       .bias = gradient("dbias", gradients.dbias, plan.bias, problem.bias_gradient)},
      context);
}

}  // namespace rapt
