#include "arguments.hpp"

#include <algorithm>
#include <optional>
#include <string>

namespace rapt::python {
namespace {

Layout layout_of(nb::handle layout) {
  if (nb::isinstance<nb::str>(layout)) {
    if (PyUnicode_CompareWithASCIIString(layout.ptr(), "bshd") == 0) return Layout::bshd;
    if (PyUnicode_CompareWithASCIIString(layout.ptr(), "bhsd") == 0) return Layout::bhsd;
  }
  throw Error(Error::Kind::value,
              std::string("layout must be 'bshd' or 'bhsd', but is ") + nb::repr(layout).c_str());
}

AttentionInputs view_inputs(const Call& call, const Tensors& tensors, nb::handle packed_shape) {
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

Origin origin_of(nb::handle origin) {
  if (origin.is_none()) return {};
  const auto part = [&](int index) { return scalar<std::int64_t>(origin[index], "origin"); };
  return {.sequence = part(0), .head = part(1), .row = part(2), .column = part(3)};
}

}  // namespace

Needs::Needs(const nb::tuple& needs) {
  const std::size_t count = std::min(needs.size(), needed_.size());
  training_ = count > 0;
  for (std::size_t i = 0; i < count; ++i) needed_[i] = nb::cast<bool>(item_of(needs, i));
}

AttentionInputs read_inputs(const Call& call, const Tensors& tensors, const Options& options,
                            const Needs& needs) {
  AttentionInputs inputs = view_inputs(call, tensors, options[kPackedMaskShape]);
  const auto compact = [&](std::optional<View>& view) {
    if (view) drop_repeats(*view, inputs, layout_of(options[kLayout]));
  };
  compact(inputs.mask);
  if (!needs[kDbias]) compact(inputs.bias);
  if (!needs[kDsecondBias]) compact(inputs.second_bias);
  return inputs;
}

AttentionOptions read_options(Device device, const Options& options, const Needs& needs) {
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
          .training = needs.training(),
          .bias_gradient = needs[kDbias],
          .second_bias_gradient = needs[kDsecondBias],
          .alibi_gradient = needs[kDalibiSlopes],
          .origin = origin_of(options[kOrigin])};
}

}  // namespace rapt::python
