// Random softmaxes and norms.
#include <rapt/rows.hpp>

#include "draw.hpp"

namespace random_calls {
namespace {

rapt::View draw_x(Draw& draw) {
  const Count widest = draw.on_cpu() ? draw.pick({40, 3000}) : draw.pick({40, 3000, 70000, 600000});
  const Count width = draw.one_in(2) ? draw.between(1, widest) : 8 * draw.between(1, widest / 8);
  const rapt::Extents shape{
      draw.pick({1, 3}),
      draw.between(1, draw.pick({4, 40})) * (draw.on_cpu() ? 1 : draw.pick({1, 256})), width};
  return draw.input("x", draw.float_type(), shape);
}

}  // namespace

void draw_softmax(Draw& draw) {
  rapt::SoftmaxInputs in{.x = draw_x(draw)};
  if (draw.one_in(2))
    in.mask = draw.input("mask", rapt::DType::boolean, draw.broadcast(in.x.shape));
  const rapt::SoftmaxOptions options{.device = draw.device(),
                                     .scale = draw.note("scale", draw.pick<double>({1, 0.3, -2})),
                                     .causal = draw.flag("causal", 3),
                                     .training = draw.flag("training", 2)};
  const rapt::SoftmaxPlan plan(in, options);
  const rapt::View y = draw.output_like("y", in.x);
  draw.call("softmax forward", plan.forward_workspace_bytes(),
            [&](const rapt::Context& context) { plan.forward(in, y, context); });
  if (!options.training) return;

  const rapt::SoftmaxGradients grads{.dy = draw.input("dy", y.dtype, y.shape),
                                     .dx = draw.output_like("dx", y)};
  draw.call("softmax backward", plan.backward_workspace_bytes(),
            [&](const rapt::Context& context) { plan.backward(y, grads, context); });
}

void draw_norm(Draw& draw) {
  rapt::NormInputs in{.x = draw_x(draw)};
  if (!draw.one_in(4)) in.weight = draw.input("weight", draw.float_type(), {in.x.shape[-1]});
  if (draw.one_in(2)) in.bias = draw.input("bias", draw.float_type(), {in.x.shape[-1]});
  const rapt::DType narrow = in.x.dtype == rapt::DType::float32 ? draw.float_type() : in.x.dtype;
  const auto stream_type = [&] { return draw.one_in(2) ? narrow : rapt::DType::float32; };
  if (draw.one_in(3)) in.residual = draw.input("residual", stream_type(), in.x.shape);
  rapt::Extents samples = in.x.shape;
  for (Count axis = draw.pick({0, 1, 1, 2}); axis < 2; ++axis) samples[static_cast<int>(axis)] = 1;
  if (draw.one_in(3)) in.scale = draw.input("scale", draw.float_type(), samples);
  if (draw.one_in(3)) in.shift = draw.input("shift", draw.float_type(), samples);
  rapt::NormOptions options{.device = draw.device(),
                            .kind = draw.flag("rms", 2) ? rapt::Norm::rms : rapt::Norm::layer,
                            .training = draw.flag("training", 2)};
  options.weight_gradient = options.training && in.weight && !draw.one_in(4);
  options.bias_gradient = options.training && in.bias && !draw.one_in(4);
  options.from_output = options.training && !in.scale && !in.shift && draw.flag("from_output", 3);
  if (draw.one_in(3)) options.output_type = stream_type();
  options.sum_gradient = options.training && in.residual && !draw.one_in(4);
  options.residual_gradient = options.training && in.residual && draw.one_in(2);
  options.scale_gradient = options.training && in.scale && !draw.one_in(4);
  options.shift_gradient = options.training && in.shift && !draw.one_in(4);
  const rapt::NormPlan plan(in, options);
  rapt::NormOutputs out{.y = draw.output("y", options.output_type.value_or(in.x.dtype), in.x.shape),
                        .saved = draw.buffer("saved", plan.saved_bytes())};
  const bool is_mixed = in.residual && in.residual->dtype != in.x.dtype;
  const rapt::DType sum_type = is_mixed ? rapt::DType::float32 : in.x.dtype;
  if (in.residual) out.sum = draw.output("sum", sum_type, in.x.shape);
  draw.call("norm forward", plan.forward_workspace_bytes(),
            [&](const rapt::Context& context) { plan.forward(in, out, context); });
  if (!options.training) return;

  rapt::NormGradients grads{.dy = draw.input("dy", out.y.dtype, in.x.shape),
                            .dx = draw.output_like("dx", in.x)};
  if (options.weight_gradient) grads.dweight = draw.output_like("dweight", *in.weight);
  if (options.bias_gradient) grads.dbias = draw.output_like("dbias", *in.bias);
  if (options.sum_gradient) grads.dsum = draw.input("dsum", sum_type, in.x.shape);
  if (options.residual_gradient) grads.dresidual = draw.output_like("dresidual", *in.residual);
  if (options.scale_gradient) grads.dscale = draw.output_like("dscale", *in.scale);
  if (options.shift_gradient) grads.dshift = draw.output_like("dshift", *in.shift);
  draw.call("norm backward", plan.backward_workspace_bytes(),
            [&](const rapt::Context& context) { plan.backward(in, out, grads, context); });
}

}  // namespace random_calls
