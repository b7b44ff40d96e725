// Attention for Python: plans a call, allocates its results and runs it.
#include <nanobind/stl/string.h>

#include <algorithm>
#include <optional>
#include <utility>

#include <rapt/attention.hpp>

#include "arguments.hpp"
#include "exchange.hpp"
#include "module.hpp"
#include "plans.hpp"
#include "route.hpp"
#include "system.hpp"

namespace rapt::python {
namespace {

/// A call that has been read and planned.
struct Planned {
  Planned(const nb::tuple& tensors, const nb::tuple& options, const nb::tuple& needs)
      : Planned(unpack<kTensorSlots, TensorArgument>(tensors), unpack<kOptionSlots>(options),
                Needs(needs)) {}
  Planned(const Tensors& tensors, const Options& options, const Needs& needs)
      : call(tensors[kQ], "q"),
        inputs(read_inputs(call, tensors, options, needs)),
        plan(plan_for(inputs, read_options(call.device(), options, needs))),
        swap_strides(nb::cast<bool>(options[kSwapStrides])) {}

  /// The output, or the gradient of q, k or v.
  [[nodiscard]] Allocated allocate_rows(Extents shape, bool float32 = false) const {
    const DType dtype = float32 ? DType::float32 : plan.out_dtype();
    if (!swap_strides) return call.allocate(dtype, shape);
    std::swap(shape[-2], shape[-3]);
    Extents strides = contiguous_strides(shape);
    std::swap(shape[-2], shape[-3]);
    std::swap(strides[-2], strides[-3]);
    return call.allocate(dtype, shape, strides);
  }

  /// With three `terms`, each is a contiguous tensor of the usual shape.
  [[nodiscard]] Allocated allocate_lse(int terms) const {
    if (terms == 0) return {};
    Extents shape = plan.lse_shape();
    if (terms == 1) return call.allocate(DType::float32, shape);
    Extents strides = contiguous_strides(shape);
    strides.push_back(shape[0] * strides[0]);
    shape.push_back(terms);
    return call.allocate(DType::float32, shape, strides);
  }

  /// An empty buffer would have no address, and backward would take it for none.
  [[nodiscard]] std::size_t saved_bytes() const {
    return std::max<std::size_t>(plan.saved_bytes(), 1);
  }

  Call call;
  AttentionInputs inputs;
  AttentionPlan plan;
  bool swap_strides;
};

/// The output, the LSE and the saved buffer. The last two may be None.
nb::tuple run_forward(const Planned& planned, int lse_terms,
                      std::optional<std::size_t> least_saved_bytes, bool float32_out = false) {
  const auto& [call, inputs, plan, swap_strides] = planned;
  const Allocated out = planned.allocate_rows(plan.out_shape(), float32_out);
  const Allocated lse = planned.allocate_lse(lse_terms);
  const Allocated saved =
      least_saved_bytes ? call.allocate_bytes(std::max(planned.saved_bytes(), *least_saved_bytes))
                        : Allocated{};
  const AttentionOutputs outputs{out.view, view_if_present(lse), saved.buffer()};

  call.run(plan.forward_workspace_bytes(inputs, outputs),
           [&](const Context& context) { planned.plan.forward(planned.inputs, outputs, context); });
  return nb::make_tuple(out.tensor, lse.tensor, saved.tensor);
}

nb::tuple forward(const nb::tuple& tensors, const nb::tuple& options, const nb::tuple& needs,
                  int lse_terms, std::size_t least_saved_bytes, bool float32_out) {
  return run_forward(Planned(tensors, options, needs), lse_terms,
                     needs.empty() ? std::nullopt : std::optional(least_saved_bytes), float32_out);
}

/// `direct_route`, and if that says False, `forward` in the same step.
nb::object try_forward(const nb::tuple& flat_tensors, const nb::tuple& options, int lse_terms) {
  const auto tensors = unpack<kTensorSlots, TensorArgument>(flat_tensors);
  const std::optional<bool> recorded = direct_route(tensors);
  if (!recorded) return nb::none();
  if (*recorded) return nb::bool_(true);
  return run_forward(Planned(tensors, unpack<kOptionSlots>(options), Needs()), lse_terms, {});
}

nb::tuple backward(const nb::tuple& tensors, const nb::tuple& options, const nb::tuple& needs,
                   nb::handle out, nb::handle lse, nb::handle saved, nb::handle dout,
                   nb::handle dlse) {
  const Planned planned(tensors, options, needs);
  const auto& [call, inputs, plan, swap_strides] = planned;

  const Needs needed(needs);
  const auto allocate_if_needed = [&](GradientSlot slot, const std::optional<View>& input) {
    return input && needed[slot] ? planned.call.allocate(input->dtype, input->shape) : Allocated{};
  };
  const Allocated dq = planned.allocate_rows(inputs.q.shape);
  const Allocated dk = planned.allocate_rows(inputs.k.shape);
  const Allocated dv = planned.allocate_rows(inputs.v.shape);
  const Allocated dbias = allocate_if_needed(kDbias, inputs.bias);
  const Allocated dsecond_bias = allocate_if_needed(kDsecondBias, inputs.second_bias);
  const Allocated dsinks = allocate_if_needed(kDsinks, inputs.sinks);
  const Allocated dslopes = allocate_if_needed(kDalibiSlopes, inputs.alibi_slopes);

  const AttentionOutputs outputs{call.view(out, "out"), call.optional_view(lse, "lse"),
                                 saved.is_none() ? Buffer{} : call.buffer(saved, "saved")};
  const AttentionGradients gradients{.dout = call.view(dout, "dout"),
                                     .dlse = call.optional_view(dlse, "dlse"),
                                     .dq = dq.view,
                                     .dk = dk.view,
                                     .dv = dv.view,
                                     .dbias = view_if_present(dbias),
                                     .dsecond_bias = view_if_present(dsecond_bias),
                                     .dsinks = view_if_present(dsinks),
                                     .dalibi_slopes = view_if_present(dslopes)};

  call.run(plan.backward_workspace_bytes(inputs, outputs, gradients), [&](const Context& context) {
    planned.plan.backward(planned.inputs, outputs, gradients, context);
  });
  return nb::make_tuple(dq.tensor, dk.tensor, dv.tensor, dbias.tensor, dsecond_bias.tensor,
                        dsinks.tensor, dslopes.tensor);
}

std::string explain(const nb::tuple& tensors, const nb::tuple& options, const nb::tuple& needs) {
  return Planned(tensors, options, needs).plan.explain();
}

std::size_t saved_bytes(const nb::tuple& tensors, const nb::tuple& options,
                        const nb::tuple& needs) {
  return Planned(tensors, options, needs).saved_bytes();
}

nb::object pack(nb::handle mask) {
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
  const auto or_none = nb::arg().none();
  module.def("forward", &forward);
  module.def("try_forward", &try_forward);
  module.def("backward", &backward, nb::arg(), nb::arg(), nb::arg(), or_none, or_none, or_none,
             or_none, or_none);
  module.def("explain", &explain);
  module.def("saved_bytes", &saved_bytes);
  module.def("pack_mask", &pack, or_none);
}

}  // namespace rapt::python
