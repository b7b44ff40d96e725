// `cross_entropy` for Python. Tensors and options arrive in the order of the tables in
// rapt/_cross_entropy.py.
#include <rapt/cross_entropy.hpp>

#include "module.hpp"
#include "tally.hpp"

namespace rapt::python {
namespace {

CrossEntropyInputs inputs_of(const Call& call, const TensorArgument& logits, nb::handle target,
                             nb::handle weight) {
  return {call.view(logits, "logits"), call.view(target, "target"),
          call.optional_view(weight, "weight")};
}

CrossEntropyOptions options_of(const Call& call, const nb::tuple& scalars) {
  const auto [reduction, ignore_index, label_smoothing, softcap, z_loss] = unpack<5>(scalars);
  const auto number = scalar<std::int64_t>(reduction, "reduction");
  if (number < 0 || number > 2) bad_value("reduction is ", number, ", but must be 0, 1 or 2");
  CrossEntropyOptions options{.device = call.device(),
                              .reduction = static_cast<Reduction>(number),
                              .ignore_index = scalar<std::int64_t>(ignore_index, "ignore_index"),
                              .label_smoothing = scalar<double>(label_smoothing, "label_smoothing"),
                              .z_loss = scalar<double>(z_loss, "z_loss")};
  if (!softcap.is_none()) options.softcap = scalar<double>(softcap, "softcap");
  return options;
}

nb::tuple forward(const nb::tuple& tensors, const nb::tuple& scalars, bool training) {
  const auto [logits, target, weight] = unpack<3, TensorArgument>(tensors);
  const Call call(logits, "logits");
  const CrossEntropyInputs inputs = inputs_of(call, logits, target, weight);
  const CrossEntropyOptions options = options_of(call, scalars);
  const Extents shape = options.reduction == Reduction::none ? inputs.target.shape : Extents{};
  const Allocated saved =
      training ? call.allocate_bytes(cross_entropy_saved_bytes(inputs)) : Allocated{};
  const Allocated loss = call.allocate(DType::float32, shape, contiguous_strides(shape));
  const CrossEntropyOutputs outputs{*loss.view, saved.buffer()};
  warm([&](Device gpu) { cross_entropy(inputs, outputs, on_device(options, gpu)); });
  const Tally tally("cross_entropy_forward", call);
  call.run(cross_entropy_workspace_bytes(inputs, options),
           [&](const Context& context) { cross_entropy(inputs, outputs, options, context); });
  return nb::make_tuple(loss.tensor, saved.tensor);
}

nb::object backward(const nb::tuple& tensors, const nb::tuple& scalars) {
  const auto [logits, target, weight, saved, dloss] = unpack<5, TensorArgument>(tensors);
  const Call call(logits, "logits");
  const CrossEntropyInputs inputs = inputs_of(call, logits, target, weight);
  const CrossEntropyOptions options = options_of(call, scalars);
  const Buffer buffer = call.buffer(saved, "saved");
  const Allocated dlogits = call.allocate_like(inputs.logits);
  const CrossEntropyGradients gradients{call.view(dloss, "dloss"), *dlogits.view};
  warm([&](Device gpu) {
    cross_entropy_backward(inputs, buffer, gradients, on_device(options, gpu));
  });
  const Tally tally("cross_entropy_backward", call);
  call.run(0, [&](const Context& context) {
    cross_entropy_backward(inputs, buffer, gradients, options, context);
  });
  return dlogits.tensor;
}

}  // namespace

void bind_cross_entropy(nb::module_& module) {
  module.def("cross_entropy_forward", &forward);
  module.def("cross_entropy_backward", &backward);
}

}  // namespace rapt::python
