// Softmax and the norms for Python. Tensors and options arrive in the order of the tables in
// rapt/_rows.py and rapt/_norm.py.
#include <rapt/rows.hpp>

#include <vector>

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

/// The float type of a `torch.dtype`. Unset for None.
std::optional<DType> optional_type(nb::handle dtype) {
  if (dtype.is_none()) return std::nullopt;
  const std::optional<DType> found = dtype_named(dtype);
  if (found && (kFloats.bits & Types::bit_of(*found)) != 0) return found;
  reject(dtype, "out_dtype", "torch.float16, torch.bfloat16 or torch.float32");
}

/// With the shape of `like`, and no memory.
std::optional<View> shaped_as(const View& like, std::optional<DType> dtype) {
  if (!dtype) return std::nullopt;
  return View{.dtype = *dtype, .shape = like.shape};
}

bool is_alike(const View& a, const View& b) { return a.dtype == b.dtype && a.shape == b.shape; }

bool is_alike(const std::optional<View>& a, const std::optional<View>& b) {
  return a && b ? is_alike(*a, *b) : !a && !b;
}

/// A model's layers repeat their plans.
NormPlan plan_for(const NormInputs& inputs, const NormOptions& options) {
  if (!warm_targets().empty()) return make_plan<NormPlan>(inputs, options);
  struct Recent {
    NormOptions options;
    NormInputs inputs;  ///< Only shapes, types and presence count.
    NormPlan plan;
  };
  constexpr std::size_t kCapacity = 32;
  // The GIL guards it. It is never destroyed, since a daemon thread may outlive the statics.
  static auto& cache = *new std::vector<Recent>;
  for (const auto& [known_options, known, plan] : cache) {
    if (is_alike(known.x, inputs.x) && known_options == options &&
        is_alike(known.weight, inputs.weight) && is_alike(known.bias, inputs.bias) &&
        is_alike(known.residual, inputs.residual) && is_alike(known.scale, inputs.scale) &&
        is_alike(known.shift, inputs.shift)) {
      return plan;
    }
  }
  const auto plan = make_plan<NormPlan>(inputs, options);
  if (cache.size() == kCapacity) cache.clear();
  return cache.emplace_back(Recent{options, inputs, plan}).plan;
}

/// Returns y, the statistics and x + residual.
nb::tuple norm_forward(const nb::tuple& tensors, const nb::tuple& options, bool training) {
  const auto [x, weight, bias, residual, scale, shift] = unpack<6, TensorArgument>(tensors);
  const auto [centred, eps, out_dtype] = unpack<3>(options);
  const Call call(x, "input");
  const NormInputs inputs{call.view(x, "input"),
                          call.optional_view(weight, "weight"),
                          call.optional_view(bias, "bias"),
                          call.optional_view(residual, "residual"),
                          call.optional_view(scale, "scale"),
                          call.optional_view(shift, "shift")};
  const DType y_type = optional_type(out_dtype).value_or(inputs.x.dtype);
  const bool has_two_types = inputs.residual && inputs.residual->dtype != inputs.x.dtype;
  // Backward is compiled for the likeliest gradients, which are all of them.
  const NormPlan plan =
      plan_for(inputs, NormOptions{.device = call.device(),
                                   .kind = nb::cast<bool>(centred) ? Norm::layer : Norm::rms,
                                   .eps = scalar<double>(eps, "eps"),
                                   .training = training,
                                   .weight_gradient = training && inputs.weight,
                                   .bias_gradient = training && inputs.bias,
                                   .output_type = y_type,
                                   .sum_gradient = training && inputs.residual,
                                   .residual_gradient = training && has_two_types,
                                   .scale_gradient = training && inputs.scale,
                                   .shift_gradient = training && inputs.shift});
  const Allocated y = call.allocate_like(shaped_as(inputs.x, y_type));
  const Allocated sum =
      call.allocate_like(has_two_types ? shaped_as(inputs.x, DType::float32) : inputs.residual);
  const Allocated saved = training ? call.allocate_bytes(plan.saved_bytes()) : Allocated{};
  const Tally tally("norm_forward", call);
  call.run(plan.forward_workspace_bytes(), [&](const Context& context) {
    plan.forward(inputs, {*y.view, saved.buffer(), sum.view}, context);
  });
  return nb::make_tuple(y.tensor, saved.tensor, sum.tensor);
}

/// `values` is the input, the sum if there was a residual, or with `from_output` the output.
nb::tuple norm_backward(const nb::tuple& tensors, const nb::tuple& options) {
  const auto [values, weight, bias, saved, dy, dsum, scale, shift] =
      unpack<8, TensorArgument>(tensors);
  const auto [centred, from_output, weight_gradient, bias_gradient, residual_gradient,
              scale_gradient, shift_gradient, x_dtype, residual_dtype] = unpack<9>(options);
  const auto is_set = [](nb::handle flag) { return !flag.is_none() && nb::cast<bool>(flag); };
  const Call call(values, "input");
  const View read = call.view(values, "input");
  const View incoming = call.view(dy, "dy");
  const NormInputs inputs{residual_dtype.is_none()
                              ? read
                              : *shaped_as(read, optional_type(x_dtype).value_or(read.dtype)),
                          call.optional_view(weight, "weight"),
                          call.optional_view(bias, "bias"),
                          shaped_as(read, optional_type(residual_dtype)),
                          call.optional_view(scale, "scale"),
                          call.optional_view(shift, "shift")};
  const NormOptions wanted{.device = call.device(),
                           .kind = is_set(centred) ? Norm::layer : Norm::rms,
                           .training = true,
                           .weight_gradient = is_set(weight_gradient),
                           .bias_gradient = is_set(bias_gradient),
                           .from_output = is_set(from_output),
                           .output_type = incoming.dtype,
                           .sum_gradient = !dsum.is_none(),
                           .residual_gradient = is_set(residual_gradient),
                           .scale_gradient = is_set(scale_gradient),
                           .shift_gradient = is_set(shift_gradient)};
  const NormPlan plan = plan_for(inputs, wanted);
  const NormOutputs outputs{read, call.buffer(saved, "saved"), read};
  const auto gradient_of = [&](const std::optional<View>& input, bool is_wanted) {
    return is_wanted ? call.allocate_like(input) : Allocated{};
  };
  const Allocated dx = call.allocate_like(inputs.x);
  const Allocated dweight = gradient_of(inputs.weight, wanted.weight_gradient);
  const Allocated dbias = gradient_of(inputs.bias, wanted.bias_gradient);
  const Allocated dresidual = gradient_of(inputs.residual, wanted.residual_gradient);
  const Allocated dscale = gradient_of(inputs.scale, wanted.scale_gradient);
  const Allocated dshift = gradient_of(inputs.shift, wanted.shift_gradient);
  const NormGradients gradients{
      incoming,       *dx.view,    dweight.view, dbias.view, call.optional_view(dsum, "dsum"),
      dresidual.view, dscale.view, dshift.view};
  const Tally tally("norm_backward", call);
  call.run(plan.backward_workspace_bytes(),
           [&](const Context& context) { plan.backward(inputs, outputs, gradients, context); });
  return nb::make_tuple(dx.tensor, dweight.tensor, dbias.tensor, dresidual.tensor, dscale.tensor,
                        dshift.tensor);
}

}  // namespace

void bind_rows(nb::module_& module) {
  module.def("softmax_forward", &softmax_forward);
  module.def("softmax_backward", &softmax_backward);
  module.def("norm_forward", &norm_forward);
  module.def("norm_backward", &norm_backward);
}

}  // namespace rapt::python
