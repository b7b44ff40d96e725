// Attention for Python. A call arrives as two tuples, laid out as in rapt/_call.py.
#include <nanobind/stl/string.h>

#include <algorithm>
#include <array>
#include <utility>

#include <rapt/attention.hpp>

#include "exchange.hpp"
#include "module.hpp"
#include "plans.hpp"
#include "route.hpp"
#include "status.hpp"

namespace rapt::python {
namespace {

enum TensorSlot : std::uint8_t {
  kQ,
  kK,
  kV,
  kBias,
  kSecondBias,
  kSinks,
  kMask,
  kAlibiSlopes,
  kDropoutKey,
  kCuSeqlensQ,
  kCuSeqlensK,
  kSeqlensQ,
  kSeqlensK,
  kQOffsets,
  kPageTable,
  kQDescale,
  kKDescale,
  kVDescale,
  kTensorSlots
};

enum OptionSlot : std::uint8_t {
  kLayout,
  kSwapStrides,
  kCausal,
  kWindowLeft,
  kWindowRight,
  kQOffset,
  kScale,
  kSoftcap,
  kDropoutP,
  kDeterministic,
  kPackedMaskShape,
  kOrigin,
  kOptionSlots
};

using Tensors = std::array<nb::handle, kTensorSlots>;
using Options = std::array<nb::handle, kOptionSlots>;

Layout layout_of(nb::handle layout) {
  if (nb::isinstance<nb::str>(layout)) {
    if (PyUnicode_CompareWithASCIIString(layout.ptr(), "bshd") == 0) return Layout::bshd;
    if (PyUnicode_CompareWithASCIIString(layout.ptr(), "bhsd") == 0) return Layout::bhsd;
  }
  throw Error(Error::Kind::value,
              std::string("layout must be 'bshd' or 'bhsd', but is ") + nb::repr(layout).c_str());
}

AttentionInputs read_inputs(const Call& call, const Tensors& tensors, nb::handle packed_shape) {
  const auto optional = [&](TensorSlot slot, const char* name) {
    return call.optional_view(tensors[slot], name);
  };
  std::optional<PackedMask> packed;
  if (!packed_shape.is_none()) {
    packed = PackedMask{.buffer = call.buffer(tensors[kMask], "mask")};
    for (const nb::handle size : packed_shape)
      packed->shape.push_back(nb::cast<std::int64_t>(size));
  }
  return {.q = call.view(tensors[kQ], "q"),
          .k = call.view(tensors[kK], "k"),
          .v = call.view(tensors[kV], "v"),
          .mask = packed ? std::nullopt : optional(kMask, "mask"),
          .packed_mask = packed,
          .bias = optional(kBias, "bias"),
          .second_bias = optional(kSecondBias, "bias[1]"),
          .alibi_slopes = optional(kAlibiSlopes, "alibi_slopes"),
          .sinks = optional(kSinks, "sinks"),
          .dropout_key = optional(kDropoutKey, "dropout_key"),
          .cu_seqlens_q = optional(kCuSeqlensQ, "cu_seqlens_q"),
          .cu_seqlens_k = optional(kCuSeqlensK, "cu_seqlens_k"),
          .seqlens_q = optional(kSeqlensQ, "seqlens_q"),
          .seqlens_k = optional(kSeqlensK, "seqlens_k"),
          .q_offsets = optional(kQOffsets, "q_offset"),
          .page_table = optional(kPageTable, "page_table"),
          .q_descale = optional(kQDescale, "q_descale"),
          .k_descale = optional(kKDescale, "k_descale"),
          .v_descale = optional(kVDescale, "v_descale")};
}

bool needs_gradient(const nb::tuple& needs, std::size_t slot) {
  return slot < needs.size() && nb::cast<bool>(needs[slot]);
}

/// Undoes `expand`, so that a GPU packs or copies only what a mask or a bias holds. An axis stays
/// if its size is wrong, for the plan to refuse, or if it limits the lengths of packed sequences.
void drop_repeats(View& view, const AttentionInputs& inputs, Layout layout) {
  const Extents& q = inputs.q.shape;
  const Extents& k = inputs.k.shape;
  const auto& offsets = inputs.cu_seqlens_q;
  if (view.strides.rank() < 4 || q.rank() < 3 || k.rank() < 3) return;
  const auto drop = [&](int axis, std::int64_t size) {
    if (view.strides[axis] == 0 && view.shape[axis] == size && size > 1) view.shape[axis] = 1;
  };
  const bool heads_first = layout == Layout::bhsd;
  for (int axis = 0; axis < q.rank() - 3; ++axis) drop(axis, q[axis]);
  if (offsets) drop(0, offsets->shape[0] - 1);
  drop(-3, q[heads_first && !offsets ? -3 : -2]);
  if (!offsets) drop(-2, q[heads_first ? -2 : -3]);
  if (const auto& table = inputs.page_table) {
    if (table->shape.rank() > 0) drop(-1, table->shape[-1] * k[-3]);
  } else if (!inputs.cu_seqlens_k) {
    drop(-1, k[heads_first ? -2 : -3]);
  }
}

void drop_repeats(AttentionInputs& inputs, Layout layout, const nb::tuple& needs) {
  if (inputs.mask) drop_repeats(*inputs.mask, inputs, layout);
  if (inputs.bias && !needs_gradient(needs, kBias)) drop_repeats(*inputs.bias, inputs, layout);
  if (inputs.second_bias && !needs_gradient(needs, kSecondBias)) {
    drop_repeats(*inputs.second_bias, inputs, layout);
  }
}

Origin origin_of(nb::handle origin) {
  if (origin.is_none()) return {};
  const auto part = [&](int index) { return scalar<std::int64_t>(origin[index], "origin"); };
  return {.sequence = part(0), .head = part(1), .row = part(2), .column = part(3)};
}

AttentionOptions read_options(Device device, const Options& options, const nb::tuple& needs) {
  return {.device = device,
          .layout = layout_of(options[kLayout]),
          .causal = scalar<bool>(options[kCausal], "causal"),
          .window = {optional_scalar<std::int64_t>(options[kWindowLeft], "window[0]"),
                     optional_scalar<std::int64_t>(options[kWindowRight], "window[1]")},
          .q_offset = optional_scalar<std::int64_t>(options[kQOffset], "q_offset"),
          .scale = optional_scalar<double>(options[kScale], "scale"),
          .softcap = optional_scalar<double>(options[kSoftcap], "softcap"),
          .dropout_p = scalar<double>(options[kDropoutP], "dropout_p"),
          .deterministic = scalar<bool>(options[kDeterministic], "deterministic"),
          .training = !needs.empty(),
          .bias_gradient = needs_gradient(needs, kBias),
          .second_bias_gradient = needs_gradient(needs, kSecondBias),
          .origin = origin_of(options[kOrigin])};
}

AttentionInputs read_compact_inputs(const Call& call, const Tensors& tensors,
                                    const Options& options, const nb::tuple& needs) {
  AttentionInputs inputs = read_inputs(call, tensors, options[kPackedMaskShape]);
  drop_repeats(inputs, layout_of(options[kLayout]), needs);
  return inputs;
}

/// A call that has been read and planned. `needs` says which of the first six tensors need a
/// gradient, and is empty in inference.
struct Planned {
  Planned(const nb::tuple& tensors, const nb::tuple& options, const nb::tuple& needs)
      : Planned(unpack<kTensorSlots>(tensors), unpack<kOptionSlots>(options), needs) {}
  Planned(const Tensors& tensors, const Options& options, const nb::tuple& needs)
      : call(tensors[kQ], "q"),
        inputs(read_compact_inputs(call, tensors, options, needs)),
        plan(plan_for(inputs, read_options(call.device(), options, needs))),
        swap_strides(nb::cast<bool>(options[kSwapStrides])) {}

  /// The output, or the gradient of q, k or v.
  [[nodiscard]] Allocated allocate_rows(Extents shape) const {
    if (!swap_strides) return call.allocate(plan.out_dtype(), shape);
    std::swap(shape[-2], shape[-3]);
    Extents strides = contiguous_strides(shape);
    std::swap(shape[-2], shape[-3]);
    std::swap(strides[-2], strides[-3]);
    return call.allocate(plan.out_dtype(), shape, strides);
  }

  template <class Work>
  void run(std::size_t workspace_bytes, const Work& work) const {
    const bool reads_lengths = inputs.cu_seqlens_q || inputs.cu_seqlens_k || inputs.seqlens_q ||
                               inputs.seqlens_k || inputs.q_offsets || inputs.page_table;
    std::int32_t* const status = reads_lengths ? watch_status(call.device()) : nullptr;
    call.run(workspace_bytes, [&](Context context) {
      context.status = status;
      work(context);
    });
  }

  Call call;
  AttentionInputs inputs;
  AttentionPlan plan;
  bool swap_strides;
};

/// The output, the LSE and the saved buffer. The last two may be None.
std::array<nb::object, 3> run_forward(const Planned& planned, bool return_lse,
                                      std::optional<std::size_t> least_saved_bytes) {
  const auto& [call, inputs, plan, swap_strides] = planned;
  Allocated out = planned.allocate_rows(plan.out_shape());
  Allocated lse = return_lse ? call.allocate(DType::float32, plan.lse_shape()) : Allocated{};
  Allocated saved =
      least_saved_bytes
          ? call.allocate_bytes(std::max({plan.saved_bytes(), *least_saved_bytes, std::size_t{1}}))
          : Allocated{};
  const AttentionOutputs outputs{out.view, view_if_present(lse), saved.buffer()};

  planned.run(plan.forward_workspace_bytes(inputs, outputs), [&](const Context& context) {
    planned.plan.forward(planned.inputs, outputs, context);
  });
  return {std::move(out.tensor), std::move(lse.tensor), std::move(saved.tensor)};
}

nb::tuple forward(const nb::tuple& tensors, const nb::tuple& options, const nb::tuple& needs,
                  bool return_lse, std::size_t least_saved_bytes) {
  const auto [out, lse, saved] =
      run_forward(Planned(tensors, options, needs), return_lse,
                  needs.empty() ? std::nullopt : std::optional(least_saved_bytes));
  return nb::make_tuple(out, lse, saved);
}

/// The items of a tuple of this length, or as many Nones for None. Unset for anything else.
template <std::size_t kCount>
std::optional<std::array<nb::handle, kCount>> parts_of(nb::handle object) {
  if (nb::isinstance<nb::tuple>(object) && nb::len(object) == kCount) {
    return unpack<kCount>(nb::borrow<nb::tuple>(object));
  }
  if (!object.is_none()) return std::nullopt;
  std::array<nb::handle, kCount> nones;
  nones.fill(object);
  return nones;
}

/// `rapt.attention`, from the arguments of `flatten`, for a call that needs nothing from PyTorch
/// but memory: no gradient, cast or dispatch. Any other gets None, and takes the way through
/// Python, which costs a microsecond more.
nb::object attend(const nb::tuple& arguments, nb::handle wants_lse) {
  const auto [q, k, v, layout, causal, window, q_offset, scale, mask, bias, alibi_slopes, softcap,
              sinks, dropout_p, dropout_key, cu_seqlens_q, cu_seqlens_k, seqlens_q, seqlens_k,
              page_table, descale, deterministic] = unpack<22>(arguments);
  const auto sides = parts_of<2>(window);
  const auto scales = parts_of<3>(descale);
  const nb::handle none = Py_None;
  if (!sides || !scales || !(q_offset.is_none() || nb::isinstance<nb::int_>(q_offset))) {
    return nb::none();
  }
  const Tensors tensors{q,
                        k,
                        v,
                        bias,
                        none,
                        sinks,
                        mask,
                        alibi_slopes,
                        dropout_key,
                        cu_seqlens_q,
                        cu_seqlens_k,
                        seqlens_q,
                        seqlens_k,
                        none,
                        page_table,
                        (*scales)[0],
                        (*scales)[1],
                        (*scales)[2]};
  if (direct_route(tensors).value_or(true) || is_autocasting()) return nb::none();
  const nb::handle repeatable =
      deterministic.is_none() ? nb::handle(nb::bool_(is_deterministic())) : deterministic;
  const Options options{layout, Py_False, causal,    (*sides)[0], (*sides)[1], q_offset,
                        scale,  softcap,  dropout_p, repeatable,  none,        none};
  const bool return_lse = static_cast<bool>(nb::bool_(wants_lse));
  const auto [out, lse, saved] =
      run_forward(Planned(tensors, options, nb::tuple()), return_lse, {});
  return return_lse ? nb::make_tuple(out, lse) : out;
}

nb::tuple backward(const nb::tuple& tensors, const nb::tuple& options, const nb::tuple& needs,
                   nb::handle out, nb::handle lse, nb::handle saved, nb::handle dout,
                   nb::handle dlse) {
  const Planned planned(tensors, options, needs);
  const auto& [call, inputs, plan, swap_strides] = planned;

  const auto allocate_if_needed = [&](TensorSlot slot, const std::optional<View>& input) {
    return input && needs_gradient(needs, slot) ? planned.call.allocate(input->dtype, input->shape)
                                                : Allocated{};
  };
  const Allocated dq = planned.allocate_rows(inputs.q.shape);
  const Allocated dk = planned.allocate_rows(inputs.k.shape);
  const Allocated dv = planned.allocate_rows(inputs.v.shape);
  const Allocated dbias = allocate_if_needed(kBias, inputs.bias);
  const Allocated dsecond_bias = allocate_if_needed(kSecondBias, inputs.second_bias);
  const Allocated dsinks = allocate_if_needed(kSinks, inputs.sinks);

  const AttentionOutputs outputs{call.view(out, "out"), call.optional_view(lse, "lse"),
                                 saved.is_none() ? Buffer{} : call.buffer(saved, "saved")};
  const AttentionGradients gradients{.dout = call.view(dout, "dout"),
                                     .dlse = call.optional_view(dlse, "dlse"),
                                     .dq = dq.view,
                                     .dk = dk.view,
                                     .dv = dv.view,
                                     .dbias = view_if_present(dbias),
                                     .dsecond_bias = view_if_present(dsecond_bias),
                                     .dsinks = view_if_present(dsinks)};

  planned.run(plan.backward_workspace_bytes(inputs, outputs, gradients),
              [&](const Context& context) {
                planned.plan.backward(planned.inputs, outputs, gradients, context);
              });
  return nb::make_tuple(dq.tensor, dk.tensor, dv.tensor, dbias.tensor, dsecond_bias.tensor,
                        dsinks.tensor);
}

std::string explain(const nb::tuple& tensors, const nb::tuple& options, const nb::tuple& needs) {
  return Planned(tensors, options, needs).plan.explain();
}

nb::object pack(nb::handle mask) {
  const Call call(mask, "mask");
  const View view = call.view(mask, "mask");
  const Allocated bits = call.allocate_bytes(packed_mask_bytes(view.shape));
  call.run(0,
           [&](const Context& context) { pack_mask(view, bits.buffer(), call.device(), context); });
  return bits.tensor;
}

}  // namespace

void bind_attention(nb::module_& module) {
  const auto or_none = nb::arg().none();
  module.def("forward", &forward);
  module.def("attend", &attend, nb::arg(), or_none);
  module.def("backward", &backward, nb::arg(), nb::arg(), nb::arg(), or_none, or_none, or_none,
             or_none, or_none);
  module.def("explain", &explain);
  module.def("pack_mask", &pack, or_none);
}

}  // namespace rapt::python
