// `merge` for Python. A call's tensors are the partial outputs, their LSEs, perhaps their
// residuals, and then in backward `dout` and perhaps `dlse`.
#include <rapt/merge.hpp>

#include <string>
#include <vector>

#include <rapt/shapes.hpp>

#include "module.hpp"
#include "tally.hpp"

namespace rapt::python {
namespace {

struct MergeCall {
  MergeCall(const nb::tuple& tensors, std::size_t count, bool heads_first, bool has_residuals)
      : call(nb::handle(tensors[0]), "outs[0]"),
        options{call.device(), heads_first ? Layout::bhsd : Layout::bshd} {
    for (std::size_t i = 0; i < count; ++i) {
      const std::string index = '[' + std::to_string(i) + ']';
      outs.push_back(call.view(item_of(tensors, i), ("outs" + index).c_str()));
      lses.push_back(call.view(item_of(tensors, count + i), ("lses" + index).c_str()));
      if (has_residuals)
        residuals.push_back(call.buffer(item_of(tensors, 2 * count + i), "residuals"));
    }
  }

  /// `pass` is `merge` or `merge_backward`.
  void run(const auto& pass, const auto& results) const {
    warm([&](Device gpu) { pass({outs, lses, residuals}, results, on_device(options, gpu), {}); });
    call.run(merge_workspace_bytes(outs.size(), options.device), [&](const Context& context) {
      pass({outs, lses, residuals}, results, options, context);
    });
  }

  Call call;
  MergeOptions options;
  std::vector<View> outs;
  std::vector<View> lses;
  std::vector<Buffer> residuals;
};

nb::tuple forward(const nb::tuple& tensors, bool heads_first, bool has_residuals,
                  bool float32_out) {
  const MergeCall merging(tensors, tensors.size() / (has_residuals ? 3 : 2), heads_first,
                          has_residuals);
  View first = merging.outs.at(0);
  if (float32_out) first.dtype = DType::float32;
  // `merge` refuses outputs of fewer axes.
  const Extents lse_shape =
      first.shape.rank() < 3 ? Extents{0} : attention_lse_shape(first.shape, heads_first);
  const Allocated out = merging.call.allocate_like(first);
  const Allocated lse = merging.call.allocate_lse(lse_shape, /*terms=*/3);
  const Allocated residual = has_residuals && first.shape.rank() >= 3
                                 ? merging.call.allocate_residual(first)
                                 : Allocated{};
  const Tally tally("merge_forward", merging.call);
  merging.run(merge, MergeOutputs{*out.view, *lse.view, residual.buffer()});
  return nb::make_tuple(out.tensor, lse.tensor, residual.tensor);
}

void into_first(const nb::tuple& tensors) {
  const MergeCall merging(tensors, tensors.size() / 2, false, false);
  const Tally tally("merge_forward", merging.call);
  merging.run(merge, MergeOutputs{merging.outs.at(0), merging.lses.at(0)});
}

nb::list backward(const nb::tuple& tensors, bool heads_first, bool has_residuals) {
  const std::size_t each = has_residuals ? 3 : 2;
  const std::size_t count = (tensors.size() - 1) / each;
  const std::size_t dout = each * count;
  const MergeCall merging(tensors, count, heads_first, has_residuals);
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
  MergeGradients gradients{call.view(item_of(tensors, dout), "dout"), {}, douts, dlses};
  if (tensors.size() > dout + 1) gradients.dlse = call.view(item_of(tensors, dout + 1), "dlse");
  const Tally tally("merge_backward", call);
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
