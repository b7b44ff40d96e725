// `rotary` for Python. Tensors and options arrive in the order of the tables in rapt/_rotary.py.
#include <rapt/rotary.hpp>

#include "module.hpp"
#include "tally.hpp"

namespace rapt::python {
namespace {

/// What forward and backward have in common.
struct Arguments {
  Arguments(const nb::tuple& tensors, const nb::tuple& scalars)
      : Arguments(unpack<5, TensorArgument>(tensors), unpack<2>(scalars)) {}

  Arguments(const std::array<TensorArgument, 5>& tensors, const std::array<nb::handle, 2>& scalars)
      : call(tensors[0], "x"),
        inputs{call.view(tensors[0], "x"), call.view(tensors[1], "cos"),
               call.view(tensors[2], "sin"), call.optional_view(tensors[3], "positions"),
               call.optional_view(tensors[4], "norm_weight")},
        options{call.device(), scalar<bool>(scalars[0], "interleaved")} {
    if (!scalars[1].is_none()) options.eps = scalar<double>(scalars[1], "eps");
  }

  Call call;
  RotaryInputs inputs;
  RotaryOptions options;
};

nb::object forward(const nb::tuple& tensors, const nb::tuple& scalars) {
  const Arguments given(tensors, scalars);
  const Allocated y = given.call.allocate_like(given.inputs.x);
  warm([&](Device gpu) { rotary(given.inputs, *y.view, on_device(given.options, gpu)); });
  const Tally tally("rotary_forward", given.call);
  given.call.run(
      0, [&](const Context& context) { rotary(given.inputs, *y.view, given.options, context); });
  return y.tensor;
}

nb::tuple backward(const nb::tuple& tensors, const nb::tuple& scalars) {
  const Arguments given(tensors, scalars);
  const Call& call = given.call;
  const RotaryInputs& inputs = given.inputs;
  const bool weight_gradient = scalar<bool>(unpack<3>(scalars)[2], "weight_gradient");
  const Allocated dx = call.allocate_like(inputs.x);
  const Allocated dweight = weight_gradient ? call.allocate_like(inputs.norm_weight) : Allocated{};
  const RotaryGradients gradients{call.view(unpack<6>(tensors)[5], "dy"), *dx.view, dweight.view};
  warm([&](Device gpu) { rotary_backward(inputs, gradients, on_device(given.options, gpu)); });
  const Tally tally("rotary_backward", call);
  call.run(
      weight_gradient ? rotary_backward_workspace_bytes(inputs, given.options) : 0,
      [&](const Context& context) { rotary_backward(inputs, gradients, given.options, context); });
  return nb::make_tuple(dx.tensor, dweight.tensor);
}

}  // namespace

void bind_rotary(nb::module_& module) {
  module.def("rotary_forward", &forward);
  module.def("rotary_backward", &backward);
}

}  // namespace rapt::python
