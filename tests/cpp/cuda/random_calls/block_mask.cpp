// Random calls of `build_block_mask`.
#include <algorithm>

#include <rapt/block_mask.hpp>

#include "draw.hpp"

namespace random_calls {
namespace {

using rapt::Extents;

rapt::BlockList draw_list(Draw& draw, const rapt::BlockMask& mask, const std::string& prefix) {
  const auto blocks = [](Count length, Count side) { return (length + side - 1) / side; };
  const Extents& shape = mask.shape;
  const Count sequences = shape[0] * (shape.rank() == 5 ? shape[1] : 1);
  const Count key_blocks = blocks(shape[-1], mask.block_size.keys);
  const Count width = std::min(key_blocks, draw.pick({1, 4, 50}));
  const Extents rows =
      join(draw.broadcast({sequences, shape[-3]}), {blocks(shape[-2], mask.block_size.queries)});
  return {draw.integers(prefix + "kv_num_blocks", rows, 0, width),
          draw.integers(prefix + "kv_indices", join(rows, {width}), 0, key_blocks - 1)};
}

}  // namespace

rapt::PackedMask draw_block_mask(Draw& draw, const Extents& shape) {
  rapt::BlockMask mask{.device = draw.device(), .shape = shape};
  if (!draw.one_in(3)) {
    mask.block_size = {draw.note("block_queries", draw.pick({5, 48, 64, 64, 128, 128, 256})),
                       draw.note("block_keys", draw.pick({20, 64, 64, 128, 128}))};
    mask.blocks = draw_list(draw, mask, "");
    if (draw.one_in(2)) mask.full_blocks = draw_list(draw, mask, "full_");
  }
  if (!mask.blocks || draw.one_in(3)) {
    using namespace rapt::mod;
    const Count tokens = std::max<Count>({shape[-2], shape[-1], 1});
    mask.tensors[0] = draw.input("documents", draw.integer_type(), {tokens},
                                 [](Count token) { return token / 100; });
    mask.function = compile((load(0, {query()}) == load(0, {key()})) | (key() < head()));
  }

  const rapt::BlockMaskSizes sizes = rapt::block_mask_sizes(mask);
  mask.reusable = draw.flag("reusable", 3);
  rapt::PackedMask built;
  for (int build = 0; build <= int{mask.reusable}; ++build) {
    const rapt::Buffer buffer = draw.buffer("block_mask" + std::to_string(build), sizes.most);
    draw.call("build_block_mask", sizes.workspace, [&](const rapt::Context& context) {
      built = rapt::build_block_mask(mask, buffer, context);
    });
    mask.previous = buffer;
  }
  return built;
}

}  // namespace random_calls
