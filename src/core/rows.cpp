// Validates softmax and the norms, once for every back end.
#include <rapt/rows.hpp>

#include <cmath>
#include <string_view>
#include <utility>

#include "core/check.hpp"
#include "core/row_backend.hpp"
#include "core/row_tensor.hpp"

namespace rapt {
namespace {

using OptionalView = std::optional<View>;

template <class T>
std::optional<T> only_if(bool condition, const std::optional<T>& value) {
  return condition ? value : std::nullopt;
}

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

/// The type of an optional input of a norm.
std::optional<Scalar> optional_type(std::string_view name, const OptionalView& view, bool gradient,
                                    const Extents& shape, const RowProblem& problem) {
  if (gradient && !(view && problem.training)) {
    bad_value(name, "_gradient is set, but needs a ", name, " and training");
  }
  if (!view) return std::nullopt;
  check_like(name, *view, shape, kFloats);
  return scalar_of(view->dtype);
}

/// The residual and the type of y.
void add_stream(RowProblem& problem, const NormInputs& inputs, const NormOptions& options) {
  problem.residual = optional_type("residual", inputs.residual, options.residual_gradient,
                                   inputs.x.shape, problem);
  if (options.sum_gradient && !(inputs.residual && problem.training)) {
    bad_value("sum_gradient is set, but needs a residual and training");
  }
  problem.sum_gradient = options.sum_gradient;
  problem.residual_gradient = options.residual_gradient;

  const DType output = options.output_type.value_or(inputs.x.dtype);
  check_type("y", {.dtype = output}, kFloats);
  if (output != inputs.x.dtype) problem.output = scalar_of(output);
  DType narrow = inputs.x.dtype;
  for (const auto& [name, dtype] :
       {std::pair{"residual", inputs.residual.value_or(inputs.x).dtype}, {"y", output}}) {
    if (narrow == DType::float32) narrow = dtype;
    if (dtype != narrow && dtype != DType::float32) {
      bad_type(name, " has dtype ", dtype, ", but must be ", narrow,
               " or float32: x, residual and y cannot mix the two 16-bit types");
    }
  }
}

/// The scale and the shift.
void add_modulation(RowProblem& problem, const NormInputs& inputs, const NormOptions& options) {
  const Extents& full = inputs.x.shape;
  Extents shape = full;
  if (const OptionalView& given = inputs.scale ? inputs.scale : inputs.shift) {
    const char* name = inputs.scale ? "scale" : "shift";
    RowRule& rule = problem.rule;
    rule.sample_rows = 1;
    if (given->shape.rank() == full.rank()) {
      int axis = full.rank() - 2;
      for (; axis >= 0 && given->shape[axis] == 1; --axis) {
        rule.sample_rows *= std::exchange(shape[axis], 1);
      }
      for (; axis >= 0; --axis) rule.samples *= shape[axis];
    }
    if (given->shape != shape) {
      bad_value(
          name, " has shape ", given->shape, ", but must have that of x, ", full,
          ", with 1s in place of the axes within a sample, as (B, 1, width) for (B, S, width)");
    }
    if (options.from_output) bad_value("from_output is set, but cannot be combined with ", name);
  }
  problem.scale = optional_type("scale", inputs.scale, options.scale_gradient, shape, problem);
  problem.shift = optional_type("shift", inputs.shift, options.shift_gradient, shape, problem);
  problem.scale_gradient = options.scale_gradient;
  problem.shift_gradient = options.shift_gradient;
}

RowProblem norm_problem(const NormInputs& inputs, const NormOptions& options) {
  RowProblem problem = problem_of(inputs.x, options);
  problem.operation = options.kind == Norm::rms ? RowOperation::rms_norm : RowOperation::layer_norm;
  problem.rule.eps = non_negative("eps", options.eps);
  const Extents row{problem.rule.width};
  problem.weight = optional_type("weight", inputs.weight, options.weight_gradient, row, problem);
  problem.bias = optional_type("bias", inputs.bias, options.bias_gradient, row, problem);
  problem.weight_gradient = options.weight_gradient;
  problem.bias_gradient = options.bias_gradient;
  problem.from_output = options.from_output;
  add_stream(problem, inputs, options);
  add_modulation(problem, inputs, options);
  return problem;
}

}  // namespace

struct RowPlan::State {
  RowProblem problem;
  View x;  ///< Of this and the other views, only shapes, types and presence count.
  OptionalView mask{};
  OptionalView weight{};
  OptionalView bias{};
  OptionalView scale{};
  OptionalView shift{};
  std::unique_ptr<const RowBackend> backend =
      problem.device.kind == Device::Kind::cpu ? cpu::plan_rows(problem) : cuda::plan_rows(problem);

  /// Checks `view` against the one that was planned, and broadcasts it to the rows of `full`.
  static RowTensor tensor(std::string_view name, const View& view, const View& planned,
                          Access access, const Extents& full) {
    check_like(name, view, planned.shape, planned.dtype);
    return row_tensor(name, view, access, leading_axes(full, 1));
  }

  [[nodiscard]] RowTensor tensor(std::string_view name, const OptionalView& view,
                                 const OptionalView& planned, Access access) const {
    check_presence(name, view.has_value(), planned.has_value());
    return view ? tensor(name, *view, *planned, access, x.shape) : RowTensor{};
  }

  /// A scale, a shift or a gradient of one.
  static RowTensor by_sample(std::string_view name, const OptionalView& view,
                             const OptionalView& planned, Access access) {
    check_presence(name, view.has_value(), planned.has_value());
    return view ? tensor(name, *view, *planned, access, planned->shape) : RowTensor{};
  }

  [[nodiscard]] RowTensor like_x(std::string_view name, const View& view, Access access) const {
    return tensor(name, view, x, access, x.shape);
  }

  /// With the shape of x. It must be absent if `type` is.
  [[nodiscard]] RowTensor shaped_as_x(std::string_view name, const OptionalView& view,
                                      std::optional<Scalar> type, Access access) const {
    check_presence(name, view.has_value(), type.has_value());
    if (!view) return {};
    return tensor(name, *view, {.dtype = dtype_of(*type), .shape = x.shape}, access, x.shape);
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
                                            /*mask=*/std::nullopt, inputs.weight, inputs.bias,
                                            inputs.scale, inputs.shift)) {}

std::size_t NormPlan::saved_bytes() const {
  const RowProblem& problem = state().problem;
  return problem.training ? problem.rule.rows * sizeof(RowStatistics) : 0;
}

void NormPlan::forward(const NormInputs& inputs, const NormOutputs& outputs,
                       const Context& context) const {
  const State& plan = state();
  const RowProblem& problem = plan.problem;
  check_buffer("saved", outputs.saved, saved_bytes());
  void* saved = problem.training ? outputs.saved.data : nullptr;
  const auto sum_type = only_if<Scalar>(problem.residual.has_value(), problem.sum_type());
  plan.forward(
      {.values = plan.like_x("x", inputs.x, Access::read),
       .result = plan.shaped_as_x("y", outputs.y, problem.output_type(), Access::write),
       .weight = plan.tensor("weight", inputs.weight, plan.weight, Access::read),
       .bias = plan.tensor("bias", inputs.bias, plan.bias, Access::read),
       .statistics = static_cast<RowStatistics*>(saved),
       .addend = plan.shaped_as_x("residual", inputs.residual, problem.residual, Access::read),
       .sum = plan.shaped_as_x("sum", outputs.sum, sum_type, Access::write),
       .scale = State::by_sample("scale", inputs.scale, plan.scale, Access::read),
       .shift = State::by_sample("shift", inputs.shift, plan.shift, Access::read)},
      context);
}

void NormPlan::backward(const NormInputs& inputs, const NormOutputs& outputs,
                        const NormGradients& gradients, const Context& context) const {
  const State& plan = state();
  const RowProblem& problem = plan.problem;
  check_buffer("saved", outputs.saved, saved_bytes());
  const auto values = [&] {
    if (problem.from_output) {
      return plan.shaped_as_x("y", outputs.y, problem.output_type(), Access::read);
    }
    return problem.residual ? plan.shaped_as_x("sum", outputs.sum, problem.sum_type(), Access::read)
                            : plan.like_x("x", inputs.x, Access::read);
  };
  const auto dsum_type = only_if<Scalar>(problem.sum_gradient, problem.sum_type());
  const auto dresidual_type = only_if(problem.residual_gradient, problem.residual);
  plan.backward(
      {.values = values(),
       .dy = plan.shaped_as_x("dy", gradients.dy, problem.output_type(), Access::read),
       .result = plan.like_x("dx", gradients.dx, Access::write),
       .weight = plan.tensor("weight", inputs.weight, plan.weight, Access::read),
       .bias = plan.tensor("bias", inputs.bias, plan.bias, Access::read),
       .statistics = static_cast<RowStatistics*>(outputs.saved.data),
       .addend = plan.shaped_as_x("dsum", gradients.dsum, dsum_type, Access::read),
       .sum = plan.shaped_as_x("dresidual", gradients.dresidual, dresidual_type, Access::write),
       .scale = State::by_sample("scale", inputs.scale, plan.scale, Access::read)},
      {.weight = plan.tensor("dweight", gradients.dweight,
                             only_if(problem.weight_gradient, plan.weight), Access::write),
       .bias = plan.tensor("dbias", gradients.dbias, only_if(problem.bias_gradient, plan.bias),
                           Access::write),
       .scale = State::by_sample("dscale", gradients.dscale,
                                 only_if(problem.scale_gradient, plan.scale), Access::write),
       .shift = State::by_sample("dshift", gradients.dshift,
                                 only_if(problem.shift_gradient, plan.shift), Access::write)},
      context);
}

}  // namespace rapt
