// `merge` for Python. A call's tensors are the partial outputs, then their LSEs, then in backward
// `dout` and perhaps `dlse`.
#include <rapt/merge.hpp>

#include <string>
#include <vector>

#include <rapt/shapes.hpp>

#include "module.hpp"

namespace rapt::python {
namespace {

struct MergeCall {
  MergeCall(const nb::tuple& tensors, std::size_t count, bool heads_first)
      : call(nb::handle(tensors[0]), "outs[0]"),
        options{call.device(), heads_first ? Layout::bhsd : Layout::bshd} {
    for (std::size_t i = 0; i < count; ++i) {
      const std::string index = '[' + std::to_string(i) + ']';
      outs.push_back(call.view(item_of(tensors, i), ("outs" + index).c_str()));
      lses.push_back(call.view(item_of(tensors, count + i), ("lses" + index).c_str()));
    }
  }

  /// `pass` is `merge` or `merge_backward`.
  void run(const auto& pass, const auto& results) const {
    warm([&](Device gpu) { pass({outs, lses}, results, on_device(options, gpu), {}); });
    call.run(merge_workspace_bytes(outs.size(), options.device), [&](const Context& context) {
      pass({outs, lses}, results, options, context);
    });
  }

  Call call;
  MergeOptions options;
  std::vector<View> outs;
  std::vector<View> lses;
};

nb::tuple forward(const nb::tuple& tensors, bool heads_first) {
  const MergeCall merging(tensors, tensors.size() / 2, heads_first);
  const View& first = merging.outs.at(0);
  // `merge` refuses outputs of fewer axes.
  const Extents lse_shape =
      first.shape.rank() < 3 ? Extents{0} : attention_lse_shape(first.shape, heads_first);
  const Allocated out = merging.call.allocate_like(first);
  const Allocated lse = merging.call.allocate_lse(lse_shape, /*terms=*/3);
  merging.run(merge, MergeOutputs{*out.view, *lse.view});
  return nb::make_tuple(out.tensor, lse.tensor);
}

void into_first(const nb::tuple& tensors) {
  const MergeCall merging(tensors, tensors.size() / 2, false);
  merging.run(merge, MergeOutputs{merging.outs.at(0), merging.lses.at(0)});
}

nb::list backward(const nb::tuple& tensors, bool heads_first) {
  const std::size_t count = (tensors.size() - 1) / 2;
  const MergeCall merging(tensors, count, heads_first);
  const Call& call = merging.call;
  nb::list results;
  const auto gradients_of = [&](std::vector<View> views) {
    for (View& view : views) {
      const Allocated gradient = call.allocate_like(view);
      results.append(gradient.tensor);
      view = *gradient.view;
    }
    return views;
  };
  const std::vector<View> douts = gradients_of(merging.outs);
  const std::vector<View> dlses = gradients_of(merging.lses);
  MergeGradients gradients{call.view(item_of(tensors, 2 * count), "dout"), {}, douts, dlses};
  if (tensors.size() % 2 == 0) gradients.dlse = call.view(item_of(tensors, 2 * count + 1), "dlse");
  merging.run(merge_backward, gradients);
  return results;
}

}  // namespace

void bind_merge(nb::module_& module) {
  module.def("merge_forward", &forward);
  module.def("merge_into_first", &into_first);
  module.def("merge_backward", &backward);
}

}  // namespace rapt::python
