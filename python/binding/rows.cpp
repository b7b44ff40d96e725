// Softmax and the norms for Python. Tensors and options arrive in the order of the tables in
// rapt/_rows.py.
#include <nanobind/stl/array.h>

#include <rapt/rows.hpp>

#include "module.hpp"
#include "tally.hpp"

namespace rapt::python {
namespace {

SoftmaxOptions softmax_options(const Call& call, const nb::tuple& options, bool training) {
  const auto [scale, causal] = unpack<2>(options);
  return {.device = call.device(),
          .scale = scalar<double>(scale, "scale"),
          .causal = scalar<bool>(causal, "causal"),
          .training = training};
}

nb::object softmax_forward(const nb::tuple& tensors, const nb::tuple& options) {
  const auto [x, mask] = unpack<2, TensorArgument>(tensors);
  const Call call(x, "x");
  const SoftmaxInputs inputs{call.view(x, "x"), call.optional_view(mask, "mask")};
  const auto plan = make_plan<SoftmaxPlan>(inputs, softmax_options(call, options, false));
  const Tally tally("softmax_forward", call);
  const Allocated y = call.allocate_like(inputs.x);
  call.run(plan.forward_workspace_bytes(),
           [&](const Context& context) { plan.forward(inputs, *y.view, context); });
  return y.tensor;
}

nb::object softmax_backward(const nb::tuple& tensors, const nb::tuple& options) {
  const auto [y, dy] = unpack<2, TensorArgument>(tensors);
  const Call call(y, "y");
  const View output = call.view(y, "y");
  const auto plan =
      make_plan<SoftmaxPlan>(SoftmaxInputs{output}, softmax_options(call, options, true));
  const Tally tally("softmax_backward", call);
  const Allocated dx = call.allocate_like(output);
  const SoftmaxGradients gradients{call.view(dy, "dy"), *dx.view};
  call.run(plan.backward_workspace_bytes(),
           [&](const Context& context) { plan.backward(output, gradients, context); });
  return dx.tensor;
}

NormInputs norm_inputs(const Call& call, nb::handle x, nb::handle weight, nb::handle bias) {
  return {call.view(x, "input"), call.optional_view(weight, "weight"),
          call.optional_view(bias, "bias")};
}

nb::tuple norm_forward(const nb::tuple& tensors, const nb::tuple& options, bool training) {
  const auto [x, weight, bias] = unpack<3>(tensors);
  const auto [centred, eps] = unpack<2>(options);
  const Call call(x, "input");
  const NormInputs inputs = norm_inputs(call, x, weight, bias);
  const auto plan = make_plan<NormPlan>(
      inputs, NormOptions{.device = call.device(),
                          .kind = nb::cast<bool>(centred) ? Norm::layer : Norm::rms,
                          .eps = scalar<double>(eps, "eps"),
                          .training = training,
                          .weight_gradient = training && inputs.weight,
                          .bias_gradient = training && inputs.bias});
  const Allocated y = call.allocate_like(inputs.x);
  const Allocated saved = training ? call.allocate_bytes(plan.saved_bytes()) : Allocated{};
  const Tally tally("norm_forward", call);
  call.run(plan.forward_workspace_bytes(), [&](const Context& context) {
    plan.forward(inputs, {*y.view, saved.buffer()}, context);
  });
  return nb::make_tuple(y.tensor, saved.tensor);
}

/// `values` is the input, or with `from_output` the output.
nb::tuple norm_backward(const nb::tuple& tensors, const std::array<bool, 4>& options) {
  const auto [values, weight, bias, saved, dy] = unpack<5>(tensors);
  const auto [centred, from_output, weight_gradient, bias_gradient] = options;
  const Call call(values, "input");
  const NormInputs inputs = norm_inputs(call, values, weight, bias);
  const auto plan =
      make_plan<NormPlan>(inputs, NormOptions{.device = call.device(),
                                              .kind = centred ? Norm::layer : Norm::rms,
                                              .training = true,
                                              .weight_gradient = weight_gradient,
                                              .bias_gradient = bias_gradient,
                                              .from_output = from_output});
  const NormOutputs outputs{inputs.x, call.buffer(saved, "saved")};
  const Allocated dx = call.allocate_like(inputs.x);
  const Allocated dweight = weight_gradient ? call.allocate_like(inputs.weight) : Allocated{};
  const Allocated dbias = bias_gradient ? call.allocate_like(inputs.bias) : Allocated{};
  const NormGradients gradients{call.view(dy, "dy"), *dx.view, dweight.view, dbias.view};
  const Tally tally("norm_backward", call);
  call.run(plan.backward_workspace_bytes(),
           [&](const Context& context) { plan.backward(inputs, outputs, gradients, context); });
  return nb::make_tuple(dx.tensor, dweight.tensor, dbias.tensor);
}

}  // namespace

void bind_rows(nb::module_& module) {
  module.def("softmax_forward", &softmax_forward);
  module.def("softmax_backward", &softmax_backward);
  module.def("norm_forward", &norm_forward);
  module.def("norm_backward", &norm_backward);
}

}  // namespace rapt::python
