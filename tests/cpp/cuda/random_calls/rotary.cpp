// Random calls of `rotary`.
#include <rapt/rotary.hpp>

#include "draw.hpp"

namespace random_calls {

void draw_rotary(Draw& draw) {
  const Count size = draw.pick({7, 64, 80, 128, 1024});
  const rapt::Extents tokens{draw.pick({1, 3}), draw.between(1, draw.on_cpu() ? 20 : 5000)};
  const rapt::Extents table{tokens[1] + 5, size / draw.pick({2, 2, 4})};
  rapt::RotaryInputs in{
      .x = draw.input("x", draw.float_type(), join(tokens, {draw.pick({1, 8}), size})),
      .cos =
          draw.input("cos", draw.float_type(), draw.one_in(4) ? join({tokens[0]}, table) : table),
      .sin = {}};
  in.sin = draw.input("sin", in.cos.dtype, in.cos.shape);
  if (draw.one_in(2)) {
    in.positions = draw.integers("positions", draw.broadcast(tokens), 0, table[0] - 1);
  }
  if (draw.one_in(2)) in.norm_weight = draw.input("norm_weight", draw.float_type(), {size});
  rapt::RotaryOptions options{.device = draw.device(), .interleaved = draw.flag("interleaved", 3)};
  if (draw.one_in(3)) options.eps = draw.note("eps", 1e-5);
  const rapt::View y = draw.output_like("y", in.x);
  draw.call("rotary forward", 0,
            [&](const rapt::Context& context) { rapt::rotary(in, y, options, context); });

  rapt::RotaryGradients grads{.dy = draw.input("dy", y.dtype, y.shape),
                              .dx = draw.output_like("dx", y)};
  if (in.norm_weight && !draw.one_in(4)) {
    grads.dnorm_weight = draw.output_like("dnorm_weight", *in.norm_weight);
  }
  draw.call(
      "rotary backward", rapt::rotary_backward_workspace_bytes(in, options),
      [&](const rapt::Context& context) { rapt::rotary_backward(in, grads, options, context); });
}

}  // namespace random_calls
