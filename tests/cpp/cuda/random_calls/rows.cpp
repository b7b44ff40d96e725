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
  rapt::NormOptions options{.device = draw.device(),
                            .kind = draw.flag("rms", 2) ? rapt::Norm::rms : rapt::Norm::layer,
                            .training = draw.flag("training", 2)};
  options.weight_gradient = options.training && in.weight && !draw.one_in(4);
  options.bias_gradient = options.training && in.bias && !draw.one_in(4);
  options.from_output = options.training && draw.flag("from_output", 3);
  const rapt::NormPlan plan(in, options);
  const rapt::NormOutputs out{.y = draw.output_like("y", in.x),
                              .saved = draw.buffer("saved", plan.saved_bytes())};
  draw.call("norm forward", plan.forward_workspace_bytes(),
            [&](const rapt::Context& context) { plan.forward(in, out, context); });
  if (!options.training) return;

  rapt::NormGradients grads{.dy = draw.input("dy", in.x.dtype, in.x.shape),
                            .dx = draw.output_like("dx", in.x)};
  if (options.weight_gradient) grads.dweight = draw.output_like("dweight", *in.weight);
  if (options.bias_gradient) grads.dbias = draw.output_like("dbias", *in.bias);
  draw.call("norm backward", plan.backward_workspace_bytes(),
            [&](const rapt::Context& context) { plan.backward(in, out, grads, context); });
}

}  // namespace random_calls
