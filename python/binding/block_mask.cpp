// Block masks for Python.
//
// A call's tensors are one that gives the device, the counts and indices of both lists, and those
// of the function. Its options are the shape, the block size, and the function's code and numbers.
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include <rapt/block_mask.hpp>

#include "module.hpp"
#include "tally.hpp"

namespace rapt::python {
namespace {

constexpr std::array kListNames{"kv_num_blocks", "kv_indices", "full_kv_num_blocks",
                                "full_kv_indices"};
constexpr std::size_t kFirstTable = 1 + kListNames.size();

Extents extents_of(nb::handle sizes) {
  Extents extents;
  for (const nb::handle size : sizes)
    extents.push_back(scalar<std::int64_t>(size, "a mask's size"));
  return extents;
}

/// `view_of(tensor, name)` converts each tensor that is not None.
BlockMask read_mask(const nb::tuple& tuple, const nb::tuple& options, auto view_of) {
  const auto tensors = unpack<kFirstTable + kMaxScoreTensors>(tuple);
  const auto [shape, block_size, code, numbers] = unpack<4>(options);
  const auto list = [&](std::size_t first) -> std::optional<BlockList> {
    if (tensors.at(1 + first).is_none()) return {};
    return {{view_of(tensors.at(1 + first), kListNames.at(first)),
             view_of(tensors.at(2 + first), kListNames.at(first + 1))}};
  };
  BlockMask mask{.shape = extents_of(shape),
                 .block_size = {scalar<std::int64_t>(block_size[0], "BLOCK_SIZE"),
                                scalar<std::int64_t>(block_size[1], "BLOCK_SIZE")},
                 .blocks = list(0),
                 .full_blocks = list(2)};
  if (code.is_none()) return mask;
  mask.function = {nb::cast<std::string>(code), nb::cast<std::vector<double>>(numbers)};
  for (std::size_t i = 0; i < kMaxScoreTensors; ++i) {
    const nb::handle tensor = tensors.at(kFirstTable + i);
    if (!tensor.is_none()) mask.tensors.at(i) = view_of(tensor, "a tensor of mask_mod");
  }
  return mask;
}

/// Returns the buffer, and whether its size is a guess. That size is `guess` unless the most that
/// the mask can need is at most `limit`. The caller `will_check` a guess, or else it has to hold.
nb::tuple build(const nb::tuple& tensors, const nb::tuple& options, std::size_t limit,
                std::size_t guess, bool will_check, bool reusable, nb::handle previous) {
  const Call call(item_of(tensors, 0), "the call");
  const Tally tally("build_block_mask", call);
  BlockMask mask = read_mask(tensors, options, [&](nb::handle tensor, const char* name) {
    return call.view(tensor, name);
  });
  mask.device = call.device();
  mask.size_is_a_guess = will_check;
  mask.reusable = reusable;
  if (!previous.is_none()) mask.previous = call.buffer(previous, "previous");
  const BlockMaskSizes sizes = block_mask_sizes(mask);
  const std::size_t bytes =
      sizes.most <= limit ? sizes.most : std::clamp(guess, sizes.least, sizes.most);
  const Allocated bits = call.allocate_bytes(bytes);
  warm([&](Device gpu) { build_block_mask(on_device(mask, gpu), bits.buffer()); });
  call.run(sizes.workspace,
           [&](const Context& context) { build_block_mask(mask, bits.buffer(), context); });
  return nb::make_tuple(bits.tensor, bytes < sizes.most);
}

}  // namespace

void bind_block_mask(nb::module_& module) {
  module.def("build_block_mask", &build, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
             nb::arg(), nb::arg().none());
  module.def("most_block_mask_bytes", [](const nb::tuple& tensors, const nb::tuple& options) {
    const auto shape_only = [](nb::handle tensor, const char* /*name*/) {
      return View{nullptr, DType::int32, extents_of(tensor.attr("shape"))};
    };
    return block_mask_sizes(read_mask(tensors, options, shape_only)).most;
  });
  module.def("block_mask_bytes", [](nb::handle shape, std::uint64_t first_word) {
    return block_mask_bytes(extents_of(shape), first_word);
  });
}

}  // namespace rapt::python
