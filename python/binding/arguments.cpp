#include "arguments.hpp"

#include <cstddef>
#include <cstdint>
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

Origin origin_of(nb::handle origin) {
  if (origin.is_none()) return {};
  const auto part = [&](int index) { return scalar<std::int64_t>(origin[index], "origin"); };
  return {.sequence = part(0), .head = part(1), .row = part(2), .column = part(3)};
}

template <class T>
void read(nb::handle value, const char* name, T& target) {
  target = scalar<T>(value, name);
}

template <class T>
void read(nb::handle value, const char* name, std::optional<T>& target) {
  if (!value.is_none()) target = scalar<T>(value, name);
}

/// A scalar option: its declaration in the operator schemas, and how to read its value. Exported
/// programs store calls of those operators, so a new row goes last and has the default None.
struct Option {
  const char* declaration;
  void (*read)(nb::handle value, CallOptions& options);
};

constexpr auto kOptions = std::to_array<Option>({
    {"str layout", [](auto x, auto& to) { to.layout = layout_of(x); }},
    {"bool swap_strides", [](auto x, auto& to) { read(x, "swap_strides", to.swap_strides); }},
    {"bool causal", [](auto x, auto& to) { read(x, "causal", to.causal); }},
    {"SymInt? window_left", [](auto x, auto& to) { read(x, "window[0]", to.window.left); }},
    {"SymInt? window_right", [](auto x, auto& to) { read(x, "window[1]", to.window.right); }},
    {"SymInt? q_offset", [](auto x, auto& to) { read(x, "q_offset", to.q_offset); }},
    {"float? scale", [](auto x, auto& to) { read(x, "scale", to.scale); }},
    {"float? softcap", [](auto x, auto& to) { read(x, "softcap", to.softcap); }},
    {"float dropout_p", [](auto x, auto& to) { read(x, "dropout_p", to.dropout_p); }},
    {"bool deterministic", [](auto x, auto& to) { read(x, "deterministic", to.deterministic); }},
    {"SymInt[]? packed_mask_shape", [](auto x, auto& to) { to.packed_mask_shape = x; }},
    {"SymInt[]? origin=None", [](auto x, auto& to) { to.origin = origin_of(x); }},
});

/// Undoes `expand`, so that a GPU packs or copies only what a mask or a bias holds. An axis stays
/// if its size is wrong, for the plan to refuse, or if it limits the lengths of packed sequences.
View without_repeats(View view, const AttentionInputs& inputs, Layout layout) {
  const Extents& q = inputs.q.shape;
  const Extents& k = inputs.k.shape;
  const auto& offsets = inputs.cu_seqlens_q;
  if (view.strides.rank() < 4 || q.rank() < 3 || k.rank() < 3) return view;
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
  return view;
}

}  // namespace

Arguments::Arguments(const Tensors& tensors, const nb::tuple& scalars, const nb::tuple& needs)
    : call(tensors[0], kOperands[0].label) {
  options.device = call.device();
#pragma GCC unroll 32
  for (std::size_t i = 0; i < kOptions.size(); ++i) kOptions[i].read(item_of(scalars, i), options);

  const std::size_t need_count = needs.size();
  options.training = need_count > 0;
  std::size_t next_need = 0;
  for_each_operand([&](const Operand& row, std::size_t index) {
    if (!row.gradient.view.exists() || next_need == need_count) return;
    needs_gradient[index] = nb::cast<bool>(item_of(needs, next_need++));
    if (row.gradient.request != nullptr) options.*row.gradient.request = needs_gradient[index];
  });

  constexpr std::size_t kMask = OperandIndex("mask").value;
  const bool is_packed = !options.packed_mask_shape.is_none();
  if (is_packed) {
    PackedMask& packed =
        inputs.packed_mask.emplace(PackedMask{call.buffer(tensors[kMask], "mask")});
    for (const nb::handle size : options.packed_mask_shape) {
      packed.shape.push_back(nb::cast<std::int64_t>(size));
    }
  }
  for_each_operand([&](const Operand& row, std::size_t index) {
    const bool is_absent = tensors[index].is_none() && !row.input.is_required();
    if (is_absent || (index == kMask && is_packed)) return;
    row.input.set(inputs, call.view(tensors[index], row.label));
  });
  for_each_operand([&](const Operand& row, std::size_t index) {
    if (row.axes != Operand::Axes::scores || needs_gradient[index]) return;
    if (const View* view = row.input.in(inputs)) {
      row.input.set(inputs, without_repeats(*view, inputs, options.layout));
    }
  });
}

void bind_tables(nb::module_& module) {
  using enum Operand::Axes;
  nb::list operands;
  for (const Operand& row : kOperands) {
    // What forward saves depends on whether a captured tensor gets a gradient.
    const bool request_in_forward = row.axes == captured;
    // These need not have every batch axis, or they index a pool that has none.
    const bool blocks_vmap =
        row.axes == heads || row.axes == captured || row.axes == kv_heads || row.axes == pages;
    operands.append(nb::make_tuple(row.name, row.input.is_required(), row.gradient.view.exists(),
                                   request_in_forward, !blocks_vmap));
  }
  nb::list options;
  for (const Option& row : kOptions) options.append(row.declaration);
  module.attr("OPERANDS") = operands;
  module.attr("OPTIONS") = options;
}

}  // namespace rapt::python
