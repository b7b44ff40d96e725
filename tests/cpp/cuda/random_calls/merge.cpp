// Random merges of partial results.
#include "draw.hpp"

// tools/compare also builds this file against commits that have no such header.
#if __has_include(<rapt/merge.hpp>)
#include <rapt/merge.hpp>
#include <rapt/shapes.hpp>

namespace random_calls {

void draw_merge(Draw& draw) {
  const bool heads_first = draw.flag("bhsd", 3);
  const rapt::MergeOptions options{draw.device(),
                                   heads_first ? rapt::Layout::bhsd : rapt::Layout::bshd};
  const auto batch = draw.pick<rapt::Extents>({{}, {3}, {2, 2}});
  const Count rows = draw.between(1, draw.on_cpu() ? 20 : 3000);
  const Count heads = draw.pick({1, 4});
  const Count size = draw.pick({7, 64, 136});
  const rapt::Extents lse_shape = join(batch, {heads, rows});
  const rapt::Extents shape =
      heads_first && batch.rank() > 0 ? join(lse_shape, {size}) : join(batch, {rows, heads, size});
  const auto draw_lse_shape = [&] { return draw.one_in(3) ? lse_shape : join(lse_shape, {3}); };

  const Count partials = draw.pick({1, 2, 2, 3, 8, 9, 20});
  std::vector<rapt::View> outs;
  std::vector<rapt::View> lses;
  std::vector<rapt::Buffer> residuals;
  const auto residual_of = [&](const rapt::View& out, const std::string& name) {
    const bool has_one = out.dtype != rapt::DType::float32 && draw.one_in(2);
    return has_one ? draw.buffer(name, rapt::residual_bytes(shape)) : rapt::Buffer{};
  };
  for (Count i = 0; i < partials; ++i) {
    outs.push_back(draw.input("out" + std::to_string(i), draw.float_type(), shape));
    lses.push_back(draw.input("lse" + std::to_string(i), rapt::DType::float32, draw_lse_shape()));
    residuals.push_back(residual_of(outs.back(), "residual" + std::to_string(i)));
  }
  rapt::MergeOutputs merged{draw.output("out", draw.float_type(), shape),
                            draw.output("lse", rapt::DType::float32, draw_lse_shape())};
  merged.residual = residual_of(merged.out, "residual");
  const std::size_t workspace_bytes = rapt::merge_workspace_bytes(partials, options.device);
  draw.call("merge forward", workspace_bytes, [&](const rapt::Context& context) {
    rapt::merge({outs, lses, residuals}, merged, options, context);
  });

  std::vector<rapt::View> douts;
  std::vector<rapt::View> dlses;
  for (Count i = 0; i < partials; ++i) {
    douts.push_back(draw.output_like("dout" + std::to_string(i), outs[i]));
    dlses.push_back(draw.output_like("dlse" + std::to_string(i), lses[i]));
  }
  rapt::MergeGradients gradients{draw.input("dout", merged.out.dtype, shape), {}, douts, dlses};
  if (draw.one_in(2)) gradients.dlse = draw.input("dlse", rapt::DType::float32, merged.lse.shape);
  draw.call("merge backward", workspace_bytes, [&](const rapt::Context& context) {
    rapt::merge_backward({outs, lses, residuals}, gradients, options, context);
  });
}

}  // namespace random_calls
#else
void random_calls::draw_merge(Draw& /*draw*/) {}
#endif
