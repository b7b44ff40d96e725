// Attention for Python: plans a call, allocates its results and runs it.
#include <nanobind/stl/string.h>

#include <algorithm>
#include <optional>
#include <utility>

#include <rapt/attention.hpp>
#include <rapt/shapes.hpp>

#include "arguments.hpp"
#include "exchange.hpp"
#include "module.hpp"
#include "plans.hpp"
#include "route.hpp"
#include "system.hpp"

namespace rapt::python {
namespace {

AttentionPlan plan_for(const AttentionInputs& inputs, const AttentionOptions& options) {
  if (!warm_targets().empty()) return make_plan<AttentionPlan>(inputs, options);
  // The GIL guards it. It is never destroyed, since a daemon thread may outlive the statics.
  static auto& cache = *new AttentionPlanCache;
  if (const AttentionPlan* plan = cache.find(inputs, options)) return *plan;
  return cache.insert(make_plan<AttentionPlan>(inputs, options));
}

Tensors tensors_of(const nb::tuple& tuple) {
  return unpack<kOperands.size(), TensorArgument>(tuple);
}

/// A call that has been read and planned.
struct Planned : Arguments {
  Planned(const Tensors& tensors, const nb::tuple& scalars, const nb::tuple& needs)
      : Arguments(tensors, scalars, needs), plan(plan_for(inputs, options)) {}

  /// The output, or the gradient of q, k or v.
  [[nodiscard]] Allocated allocate_rows(DType dtype, Extents shape) const {
    if (!options.swap_strides) return call.allocate(dtype, shape);
    std::swap(shape[-2], shape[-3]);
    Extents strides = contiguous_strides(shape);
    std::swap(shape[-2], shape[-3]);
    std::swap(strides[-2], strides[-3]);
    return call.allocate(dtype, shape, strides);
  }

  /// With three `terms`, each term is a contiguous tensor of the LSE's shape.
  [[nodiscard]] Allocated allocate_lse(int terms) const {
    if (terms == 0) return {};
    Extents shape = plan.lse_shape();
    if (terms == 1) return call.allocate(DType::float32, shape);
    Extents strides = contiguous_strides(shape);
    strides.push_back(shape[0] * strides[0]);
    shape.push_back(terms);
    return call.allocate(DType::float32, shape, strides);
  }

  /// A `traced` call gets the size that a compiler worked out from the shapes.
  [[nodiscard]] std::size_t saved_bytes(bool traced = false) const {
    // An empty buffer would have no address, and backward would take it for none.
    const std::int64_t least =
        traced ? most_saved_bytes(plan.out_shape(), inputs.q.dtype == DType::float32) : 1;
    return std::max(plan.saved_bytes(), static_cast<std::size_t>(least));
  }

  /// The output, the LSE and the saved buffer. The last two may be None.
  [[nodiscard]] nb::tuple forward(int lse_terms, bool traced, bool float32_out) const {
    const Allocated out =
        allocate_rows(float32_out ? DType::float32 : plan.out_dtype(), plan.out_shape());
    const Allocated lse = allocate_lse(lse_terms);
    const Allocated saved =
        options.training ? call.allocate_bytes(saved_bytes(traced)) : Allocated{};
    const AttentionOutputs outputs{out.view, view_if_present(lse), saved.buffer()};
    call.run(plan.forward_workspace_bytes(inputs, outputs),
             [&](const Context& context) { plan.forward(inputs, outputs, context); });
    return nb::make_tuple(out.tensor, lse.tensor, saved.tensor);
  }

  /// One gradient, or None, for each differentiable tensor.
  [[nodiscard]] nb::tuple backward(const nb::tuple& results) const {
    const auto [out, lse, saved, dout, dlse] = unpack<5>(results);
    const AttentionOutputs outputs{call.view(out, "out"), call.optional_view(lse, "lse"),
                                   saved.is_none() ? Buffer{} : call.buffer(saved, "saved")};
    AttentionGradients gradients{call.view(dout, "dout"), call.optional_view(dlse, "dlse")};
    nb::list tensors;
    for_each_operand([&](const Operand& row, std::size_t index) {
      if (!row.gradient.view.exists()) return;
      const View* input = row.input.in(inputs);
      const bool required = row.gradient.view.is_required();
      if (input == nullptr || !(required || needs_gradient[index]))
        return tensors.append(nb::none());
      const Allocated gradient = required ? allocate_rows(input->dtype, input->shape)
                                          : call.allocate(input->dtype, input->shape);
      row.gradient.view.set(gradients, gradient.view);
      tensors.append(gradient.tensor);
    });
    call.run(plan.backward_workspace_bytes(inputs, outputs, gradients),
             [&](const Context& context) { plan.backward(inputs, outputs, gradients, context); });
    return nb::tuple(tensors);
  }

  AttentionPlan plan;
};

/// `direct_route`, and if that says False, `forward` in the same step.
nb::object try_forward(const nb::tuple& tuple, const nb::tuple& options, int lse_terms) {
  const Tensors tensors = tensors_of(tuple);
  const std::optional<bool> recorded = direct_route(tensors);
  if (!recorded) return nb::none();
  if (*recorded) return nb::bool_(true);
  return Planned(tensors, options, nb::tuple()).forward(lse_terms, false, false);
}

nb::object pack(const nb::tuple& tensors, const nb::tuple& /*options*/) {
  const TensorArgument mask = item_of(tensors, 0);
  const Call call(mask, "mask");
  const View view = call.view(mask, "mask");
  const Allocated bits = call.allocate_bytes(packed_mask_bytes(view.shape));
  warm([&](Device gpu) { pack_mask(view, bits.buffer(), gpu); });
  call.run(0,
           [&](const Context& context) { pack_mask(view, bits.buffer(), call.device(), context); });
  return bits.tensor;
}

}  // namespace

void bind_attention(nb::module_& module) {
  using Tuple = const nb::tuple&;
  bind_tables(module);
  module.def("try_forward", &try_forward);
  module.def("forward", [](Tuple tensors, Tuple options, Tuple needs, int lse_terms, bool traced,
                           bool float32_out) {
    return Planned(tensors_of(tensors), options, needs).forward(lse_terms, traced, float32_out);
  });
  module.def("backward", [](Tuple tensors, Tuple options, Tuple needs, Tuple results) {
    return Planned(tensors_of(tensors), options, needs).backward(results);
  });
  module.def("explain", [](Tuple tensors, Tuple options, Tuple needs) {
    return Planned(tensors_of(tensors), options, needs).plan.explain();
  });
  module.def("saved_bytes", [](Tuple tensors, Tuple options, Tuple needs) {
    return Planned(tensors_of(tensors), options, needs).saved_bytes();
  });
  module.def("pack_mask", &pack);
}

}  // namespace rapt::python
