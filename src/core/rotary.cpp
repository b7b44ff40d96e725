// Validates `rotary`, once for every back end.
#include <rapt/rotary.hpp>

#include <limits>

#include "core/axes.hpp"
#include "core/rotary_backend.hpp"
#include "core/row_tensor.hpp"

namespace rapt {
namespace {

void check_tables(const RotaryInputs& in) {
  const Extents& shape = in.x.shape;
  const Extents& table = in.cos.shape;
  check_type("cos", in.cos, kFloats);
  check_extents("cos", table);
  if (table.rank() < 2 || table[-1] > shape[-1] / 2) {
    bad_value("cos has shape ", table, ", but must be (..., positions, R) with R at most ",
              shape[-1] / 2, ", half of x's head size");
  }
  if (!broadcasts(leading_axes(table, 2), leading_axes(shape, 3))) {
    bad_value("cos has shape ", table, ", but its axes before (positions, R) must broadcast to ",
              leading_axes(shape, 3), ", those of x before (S, H, D)");
  }
  check_like("sin", in.sin, table, in.cos.dtype);
  if (in.positions) {
    check_type("positions", *in.positions, kIntegers);
    if (!broadcasts(in.positions->shape, leading_axes(shape, 2))) {
      bad_value("positions has shape ", in.positions->shape, ", but must broadcast to ",
                leading_axes(shape, 2), ", the axes of x before (H, D)");
    }
  } else if (table[-2] < shape[-3]) {
    bad_value("cos has shape ", table, ", but needs a position for each of the ", shape[-3],
              " tokens of x, whose shape ", shape, " is read as (..., S, H, D)");
  }
}

RotaryProblem problem_of(const RotaryInputs& in, const RotaryOptions& options) {
  const Extents& shape = in.x.shape;
  check_extents("x", shape);
  check_type("x", in.x, kFloats);
  if (shape.rank() < 3 || shape[-1] < 1 || shape[-1] > kMaxHeadDim) {
    bad_value("x has shape ", shape, ", but must be (..., S, H, D) with D from 1 to ", kMaxHeadDim);
  }
  check_tables(in);
  if (in.norm_weight) check_like("norm_weight", *in.norm_weight, {shape[-1]}, kFloats);
  const double eps = options.eps.value_or(std::numeric_limits<float>::epsilon());
  return {.device = options.device,
          .rule = {.rows = element_count(leading_axes(shape, 1)),
                   .width = static_cast<int>(shape[-1]),
                   .eps = non_negative("eps", eps)},
          .type = scalar_of(in.x.dtype),
          .table_type = scalar_of(in.cos.dtype),
          .weight = in.norm_weight ? std::optional(scalar_of(in.norm_weight->dtype)) : std::nullopt,
          .interleaved = options.interleaved,
          .normalises = in.norm_weight || options.eps};
}

/// Its axis of tokens or positions is the first of its last `inner_axes`.
SequenceTensor sequence_tensor(const char* name, const View& view, const View& x, int inner_axes) {
  const Extents strides = checked_strides(name, view, Access::read);
  return {row_tensor(view, strides, leading_axes(x.shape, 3), inner_axes),
          strides.rank() > 0 ? strides[-inner_axes] : 0};
}

/// All but x, y and their gradients.
RotaryCall call_of(const RotaryInputs& in, const RotaryOptions& options) {
  RotaryCall call{.problem = problem_of(in, options)};
  call.tables = {.cos = sequence_tensor("cos", in.cos, in.x, 2),
                 .sin = sequence_tensor("sin", in.sin, in.x, 2),
                 .length = in.cos.shape[-2],
                 .tokens = in.x.shape[-3],
                 .heads = in.x.shape[-2],
                 .pairs = static_cast<int>(in.cos.shape[-1])};
  if (in.positions) call.tables.positions = sequence_tensor("positions", *in.positions, in.x, 1);
  if (in.norm_weight) {
    call.operands.weight = row_tensor("norm_weight", *in.norm_weight, Access::read, {});
  }
  return call;
}

RowTensor like_x(const char* name, const View& view, const View& x, Access access) {
  check_like(name, view, x.shape, x.dtype);
  return row_tensor(name, view, access, leading_axes(x.shape, 1));
}

/// In place, one thread would overwrite the partner that another reads.
RowTensor result_of(const char* name, const View& result, const char* turned_name,
                    const View& turned) {
  if (result.data == turned.data && element_count(turned.shape) > 0 && result.data != nullptr) {
    bad_value(name, " is ", turned_name, ", but needs memory of its own");
  }
  return like_x(name, result, turned, Access::write);
}

void run(const RotaryCall& call, const Context& context) {
  check_context(context);
  if (call.problem.device.kind == Device::Kind::cpu) return cpu::rotary(call, context);
  cuda::rotary(call, context);
}

}  // namespace

void rotary(const RotaryInputs& inputs, const View& y, const RotaryOptions& options,
            const Context& context) {
  RotaryCall call = call_of(inputs, options);
  call.operands.values = like_x("x", inputs.x, inputs.x, Access::read);
  call.operands.result = result_of("y", y, "x", inputs.x);
  run(call, context);
}

std::size_t rotary_backward_workspace_bytes(const RotaryInputs& inputs,
                                            const RotaryOptions& options) {
  RotaryProblem problem = problem_of(inputs, options);
  if (!problem.weight || options.device.kind == Device::Kind::cpu) return 0;
  problem.norm_backward = problem.weight_gradient = true;
  return cuda::rotary_workspace_bytes(problem);
}

void rotary_backward(const RotaryInputs& inputs, const RotaryGradients& gradients,
                     const RotaryOptions& options, const Context& context) {
  RotaryCall call = call_of(inputs, options);
  RotaryProblem& problem = call.problem;
  call.tables.sign = -1;
  problem.norm_backward = problem.normalises;
  (problem.normalises ? call.operands.dy : call.operands.values) =
      like_x("dy", gradients.dy, inputs.x, Access::read);
  if (problem.normalises) call.operands.values = like_x("x", inputs.x, inputs.x, Access::read);
  call.operands.result = result_of("dx", gradients.dx, "dy", gradients.dy);
  if (const std::optional<View>& dweight = gradients.dnorm_weight) {
    if (!inputs.norm_weight) bad_value("dnorm_weight is given, but no norm_weight");
    check_like("dnorm_weight", *dweight, inputs.norm_weight->shape, inputs.norm_weight->dtype);
    call.dweight = row_tensor("dnorm_weight", *dweight, Access::write, {});
    problem.weight_gradient = true;
  }
  run(call, context);
}

}  // namespace rapt
