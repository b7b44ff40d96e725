// Random calls of `cross_entropy`.
#include <rapt/cross_entropy.hpp>

#include "draw.hpp"

namespace random_calls {

void draw_cross_entropy(Draw& draw) {
  using enum rapt::Reduction;
  const Count classes = draw.between(1, draw.pick({40, 3000, draw.on_cpu() ? 9000 : 300000}));
  const rapt::Extents rows{draw.pick({1, 3}),
                           draw.between(1, draw.on_cpu() ? 9 : draw.pick({40, 50000}))};
  rapt::CrossEntropyInputs in{
      .logits = draw.input("logits", draw.float_type(), join(rows, {classes})),
      .target = draw.integers("target", rows, -1, classes - 1)};
  if (draw.one_in(3)) in.weight = draw.input("weight", draw.float_type(), {classes});
  rapt::CrossEntropyOptions options{.device = draw.device(),
                                    .reduction = draw.pick<rapt::Reduction>({none, sum, mean}),
                                    .ignore_index = -1};
  if (draw.one_in(3)) options.label_smoothing = draw.note("label_smoothing", 0.1);
  if (draw.one_in(3)) options.softcap = draw.note("softcap", 30.0);
  if (draw.one_in(3)) options.z_loss = draw.note("z_loss", 1e-4);

  const bool training = draw.flag("training", 2);
  rapt::CrossEntropyOutputs out{
      .loss = draw.output("loss", rapt::DType::float32,
                          options.reduction == none ? rows : rapt::Extents{})};
  if (training) out.saved = draw.buffer("saved", rapt::cross_entropy_saved_bytes(in));
  draw.call("cross_entropy forward", rapt::cross_entropy_workspace_bytes(in, options),
            [&](const rapt::Context& context) { rapt::cross_entropy(in, out, options, context); });
  if (!training) return;

  const rapt::CrossEntropyGradients grads{
      .dloss = draw.input("dloss", out.loss.dtype, out.loss.shape),
      .dlogits = draw.output_like("dlogits", in.logits)};
  draw.call("cross_entropy backward", 0, [&](const rapt::Context& context) {
    rapt::cross_entropy_backward(in, out.saved, grads, options, context);
  });
}

}  // namespace random_calls
