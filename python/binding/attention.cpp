// Attention for Python: reads a call, plans it, allocates its results and runs it.
//
// A call arrives as three tuples: the tensors in the order of the operand table, the scalar options
// in the order of `kOptions`, and `needs`, which says for each differentiable tensor whether it
// needs a gradient. `needs` is empty in inference.
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <deque>
#include <optional>
#include <utility>

#include <rapt/attention.hpp>
#include <rapt/serving.hpp>
#include <rapt/shapes.hpp>
#include <rapt/weights.hpp>

#include "core/operand_table.hpp"
#include "core/tangent_backend.hpp"
#include "module.hpp"
#include "overlap.hpp"
#include "tally.hpp"

namespace rapt::python {
namespace {

struct CallOptions : AttentionOptions {
  /// The results have the shape of `layout`, but the memory order of the other layout.
  bool swap_strides = false;
  nb::handle packed_mask_shape;  ///< Unless it is None, `mask` holds the bytes of a packed mask.
  std::optional<BlockSize> sparse_mask;
  /// v holds the first columns of k. Backward gives the sum of their gradients as dk, and no dv.
  bool values_are_keys = false;
};

Layout layout_of(nb::handle layout) {
  if (nb::isinstance<nb::str>(layout)) {
    if (PyUnicode_CompareWithASCIIString(layout.ptr(), "bshd") == 0) return Layout::bshd;
    if (PyUnicode_CompareWithASCIIString(layout.ptr(), "bhsd") == 0) return Layout::bhsd;
  }
  bad_value("layout must be 'bshd' or 'bhsd', but is ", nb::repr(layout).c_str());
}

Origin origin_of(nb::handle origin) {
  if (origin.is_none()) return {};
  const auto part = [&](int index) { return scalar<std::int64_t>(origin[index], "origin"); };
  return {.sequence = part(0), .head = part(1), .row = part(2), .column = part(3)};
}

std::optional<BlockSize> block_size_of(nb::handle size) {
  if (size.is_none()) return {};
  return {{scalar<std::int64_t>(size[0], "mask"), scalar<std::int64_t>(size[1], "mask")}};
}

template <class T>
void read(nb::handle value, const char* name, T& target) {
  target = scalar<T>(value, name);
}

template <class T>
void read(nb::handle value, const char* name, std::optional<T>& target) {
  if (!value.is_none()) target = scalar<T>(value, name);
}

template <class T>
void read_given(nb::handle value, T& target) {
  if (!value.is_none()) target = nb::cast<T>(value);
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
    {"str? score_mod=None", [](auto x, auto& to) { read_given(x, to.score_mod.code); }},
    {"float[]? score_numbers=None", [](auto x, auto& to) { read_given(x, to.score_mod.numbers); }},
    {"int[]? sparse_mask=None", [](auto x, auto& to) { to.sparse_mask = block_size_of(x); }},
    {"bool? return_max_scores=None", [](auto x, auto& to) {
       if (!x.is_none()) read(x, "return_max_scores", to.return_max_scores);
     }},
    {"bool? keeps_residual=None", [](auto x, auto& to) { read_given(x, to.keeps_residual); }},
    {"int? index_block=None", [](auto x, auto& to) {
       if (!x.is_none()) read(x, "index_block", to.index_block);
     }},
    {"bool? values_are_keys=None", [](auto x, auto& to) { read_given(x, to.values_are_keys); }},
});

/// Undoes `Tensor.expand`, so that a GPU packs or copies only what a mask or a bias holds. An axis
/// stays if its size is wrong, for the plan to refuse, or if it limits the lengths of packed
/// sequences.
View unexpanded(View view, const AttentionInputs& inputs, Layout layout) {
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

/// The first columns of `keys`, as many as v has.
View first_columns(View keys, const View& v) {
  const int rank = keys.shape.rank();
  if (rank == 0 || v.shape.rank() != rank) return v;  // The plan refuses it.
  keys.shape[-1] = std::min(keys.shape[-1], v.shape[-1]);
  check_like("v", v, keys.shape, keys.dtype);
  return keys;
}

AttentionPlan plan_for(const AttentionInputs& inputs, const AttentionOptions& options) {
  if (!warm_targets().empty()) return make_plan<AttentionPlan>(inputs, options);
  // The GIL guards it. It is never destroyed, since a daemon thread may outlive the statics.
  static auto& cache = *new AttentionPlanCache;
  if (const AttentionPlan* plan = cache.find(inputs, options)) return *plan;
  return cache.insert(make_plan<AttentionPlan>(inputs, options));
}

PerOperand<TensorArgument> tensors_of(const nb::tuple& tuple) {
  return unpack<kOperands.size(), TensorArgument>(tuple);
}

/// A call that has been read. Its tuples of tensors and of `needs` may be short, and that of
/// options may be long.
struct Arguments {
  Arguments(const PerOperand<TensorArgument>& tensors, const nb::tuple& scalars,
            const nb::tuple& needs)
      : call(tensors[0], kOperands[0].label) {
    options.device = call.device();
#pragma GCC unroll 32
    for (std::size_t i = 0; i < kOptions.size(); ++i)
      kOptions[i].read(item_of(scalars, i), options);

    const std::size_t need_count = needs.size();
    options.training = need_count > 0;
    std::size_t next_need = 0;
    for_each_operand([&](const Operand& row, std::size_t index) {
      if (!row.gradient.view.exists() || next_need == need_count) return;
      needs_gradient[index] = nb::cast<bool>(item_of(needs, next_need++));
      if (row.gradient.request.exists()) row.gradient.request.of(options) = needs_gradient[index];
    });

    const bool is_packed = !options.packed_mask_shape.is_none();
    if (is_packed) {
      inputs.packed_mask =
          PackedMask{call.buffer(tensors[row_of("mask")], "mask"), {}, options.sparse_mask};
      for (const nb::handle size : options.packed_mask_shape) {
        inputs.packed_mask->shape.push_back(nb::cast<std::int64_t>(size));
      }
    }
    for_each_operand([&](const Operand& row, std::size_t index) {
      const bool is_absent = tensors[index].is_none() && !row.input.is_required();
      if (is_absent || (index == row_of("mask") && is_packed)) return;
      row.input.set(inputs, call.view(tensors[index], row.label));
    });
    for_each_operand([&](const Operand& row, std::size_t index) {
      if (row.axes != Operand::Axes::scores || needs_gradient[index]) return;
      if (const View* view = row.input.in(inputs)) {
        row.input.set(inputs, unexpanded(*view, inputs, options.layout));
      }
    });
    if (options.values_are_keys) {
      if (!inputs.key_indices) bad_value("values_are_keys is set, but key_indices is not given");
      inputs.v = first_columns(inputs.k, inputs.v);  // A compiler may have made v a copy.
    }
  }

  /// The output, or the gradient of q, k or v.
  [[nodiscard]] Allocated allocate_rows(DType dtype, const Extents& shape) const {
    Extents memory_order = shape;
    if (options.swap_strides) std::swap(memory_order[-2], memory_order[-3]);
    Extents strides = contiguous_strides(memory_order);
    if (options.swap_strides) std::swap(strides[-2], strides[-3]);
    return call.allocate(dtype, shape, strides);
  }

  /// A call that torch.compile has `traced` gets the size that its fake operator reported.
  [[nodiscard]] std::size_t saved_bytes(const auto& plan, bool traced) const {
    // An empty buffer would have no address, and backward would take it for none.
    const std::int64_t least =
        traced ? most_saved_bytes(plan.out_shape(), inputs.q.dtype == DType::float32) : 1;
    return std::max(plan.saved_bytes(), static_cast<std::size_t>(least));
  }

  /// The caller's own tensor for the output.
  [[nodiscard]] Allocated checked_out(const auto& plan, nb::handle tensor) const {
    const View out = call.view(tensor, "out");
    check_like("out", out, plan.out_shape(), plan.out_dtype());
    check_elements_apart("out", out);
    for_each_operand([&](const Operand& row, std::size_t /*index*/) {
      if (const View* input = row.input.in(inputs)) check_apart("out", out, row.label, *input);
    });
    if (inputs.packed_mask) {
      const auto [data, bytes] = inputs.packed_mask->buffer;
      check_apart("out", out, "mask", {data, DType::boolean, {static_cast<i64>(bytes)}, {1}});
    }
    return {nb::borrow(tensor), out};
  }

  /// Allocates the outputs and calls `run(outputs)`. Returns the output, the LSE, the saved buffer,
  /// the residual and the rows' maxima. All but the first may be None.
  nb::tuple with_outputs(const auto& plan, int lse_terms, bool traced, bool float32_out,
                         const auto& run, nb::handle given_out = {}) const {
    const Allocated out =
        given_out.is_valid()
            ? checked_out(plan, given_out)
            : allocate_rows(float32_out ? DType::float32 : plan.out_dtype(), plan.out_shape());
    const Allocated lse =
        lse_terms > 0 ? call.allocate_lse(plan.lse_shape(), lse_terms) : Allocated{};
    const Allocated saved =
        options.training ? call.allocate_bytes(saved_bytes(plan, traced)) : Allocated{};
    const Allocated maxima =
        options.return_max_scores ? call.allocate_lse(plan.lse_shape(), 1) : Allocated{};
    const Allocated residual =
        options.keeps_residual ? call.allocate_residual(*out.view) : Allocated{};
    run(AttentionOutputs{*out.view, lse.view, saved.buffer(), residual.buffer(), maxima.view});
    return nb::make_tuple(out.tensor, lse.tensor, saved.tensor, residual.tensor, maxima.tensor);
  }

  Call call;
  CallOptions options;
  AttentionInputs inputs;
  PerOperand<bool> needs_gradient{};
};

/// A call that has been read and planned.
struct Planned : Arguments {
  using Arguments::Arguments;

  [[nodiscard]] nb::tuple forward(int lse_terms, bool traced, bool float32_out,
                                  nb::handle given_out = {}) const {
    const Tally tally("attention_forward", plan.forward_family(lse_terms > 0));
    return with_outputs(
        plan, lse_terms, traced, float32_out,
        [&](const AttentionOutputs& outputs) {
          call.run(plan.forward_workspace_bytes(inputs, outputs),
                   [&](const Context& context) { plan.forward(inputs, outputs, context); });
        },
        given_out);
  }

  /// One gradient, or None, for each differentiable tensor.
  [[nodiscard]] nb::tuple backward(const nb::tuple& results) const {
    const Tally tally("attention_backward", plan.backward_family());
    const auto [out, lse, saved, dout, dlse, residual] = unpack<6>(results);
    const AttentionOutputs outputs{
        call.view(out, "out"), call.optional_view(lse, "lse"),
        saved.is_none() ? Buffer{} : call.buffer(saved, "saved"),
        residual.is_none() ? Buffer{} : call.buffer(residual, "residual")};
    AttentionGradients gradients{call.view(dout, "dout"), call.optional_view(dlse, "dlse")};
    nb::list tensors;
    for_each_operand([&](const Operand& row, std::size_t index) {
      if (!row.gradient.view.exists()) return;
      const View* input = row.input.in(inputs);
      const bool required = row.gradient.view.is_required();
      if (input == nullptr || !(required || needs_gradient[index]))
        return tensors.append(nb::none());
      if (index == row_of("v") && options.values_are_keys) {
        gradients.dv = first_columns(gradients.dk, inputs.v);
        return tensors.append(nb::none());
      }
      const Allocated gradient =
          required ? allocate_rows(input->dtype, input->shape) : call.allocate_like(*input);
      row.gradient.view.set(gradients, *gradient.view);
      tensors.append(gradient.tensor);
    });
    call.run(plan.backward_workspace_bytes(inputs, outputs, gradients),
             [&](const Context& context) { plan.backward(inputs, outputs, gradients, context); });
    return nb::tuple(tensors);
  }

  AttentionPlan plan = plan_for(inputs, options);
};

AttentionTangentPlan plan_for(const AttentionInputs& inputs, const AttentionTangents& tangents,
                              const AttentionOptions& options) {
  constexpr std::size_t kCapacity = 16;
  static auto& cache = *new std::deque<AttentionTangentPlan>;  // Kept as the one above is.
  warm([&](Device gpu) {
    const AttentionTangentPlan fills_the_kernel_cache(inputs, tangents, on_device(options, gpu));
  });
  for (const AttentionTangentPlan& plan : cache) {
    if (plan.matches(inputs, tangents, options)) return plan;
  }
  const AttentionTangentPlan plan = [&] {
    const nb::gil_scoped_release unlocked;
    return AttentionTangentPlan(inputs, tangents, options);
  }();
  if (cache.size() == kCapacity) cache.pop_back();
  return cache.emplace_front(plan);
}

/// The tensors of the call are followed by a tangent, or None, for each differentiable one. The
/// results of forward are followed by the tangents of the output and of the LSE.
nb::object forward_with_tangents(const nb::tuple& tensors, const nb::tuple& options,
                                 const nb::tuple& needs, int lse_terms, bool traced) {
  Arguments given(tensors_of(tensors), options, needs);
  const Call& call = given.call;
  AttentionInputs& inputs = given.inputs;
  AttentionTangents tangents;
  std::size_t next = kOperands.size();
  for (const auto& [index, member] : kTangentOperands) {
    const Operand& row = kOperands.at(index);
    member.of(tangents) = call.optional_view(item_of(tensors, next++), "a tangent");
    // A tangent need not repeat where its bias does.
    if (member.of(tangents) && row.axes == Operand::Axes::scores)
      row.input.set(inputs, call.view(item_of(tensors, index), row.label));
  }

  const AttentionTangentPlan plan = plan_for(inputs, tangents, given.options);
  const Tally tally("attention_tangent", plan.family());
  const Allocated out = given.allocate_rows(plan.out_dtype(), plan.out_shape());
  const Allocated lse = lse_terms > 0 ? call.allocate_lse(plan.lse_shape(), 1) : Allocated{};
  tangents.out = *out.view;
  tangents.lse = lse.view;
  const auto run = [&](const AttentionOutputs& outputs) {
    call.run(plan.workspace_bytes(inputs, outputs, tangents),
             [&](const Context& context) { plan.forward(inputs, outputs, tangents, context); });
  };
  return given.with_outputs(plan, lse_terms, traced, false, run) +
         nb::make_tuple(out.tensor, lse.tensor);
}

/// `direct_route`, and if autograd need not record the call, `forward` in the same step. In place
/// of true, if only q, k and v require gradients, it gives the number of tensors up to the last
/// given.
nb::object try_forward(const nb::tuple& tuple, const nb::tuple& options, int lse_terms) {
  const auto tensors = tensors_of(tuple);
  const std::optional<bool> recorded = direct_route(tensors);
  if (!recorded) return nb::none();
  if (!*recorded) return Planned(tensors, options, nb::tuple()).forward(lse_terms, false, false);
  std::size_t count = row_of("v") + 1;
  for (std::size_t index = count; index < tensors.size(); ++index) {
    if (requires_grad(tensors[index])) return nb::bool_(true);
    if (!tensors[index].is_none()) count = index + 1;
  }
  return nb::int_(count);
}

/// The head axis of `sizes` says whether the heads are averaged. The call's v is ignored.
nb::object weights_of(const nb::tuple& tensors, const nb::tuple& options, nb::handle sizes,
                      bool float32) {
  const Arguments given(tensors_of(tensors), options, nb::tuple());
  const Tally tally("attention_weights", given.call);
  const AttentionInputs& inputs = given.inputs;
  Extents shape;
  for (const nb::handle size : sizes) shape.push_back(scalar<std::int64_t>(size, "max_seqlen"));
  const Allocated result = given.call.allocate(float32 ? DType::float32 : inputs.q.dtype, shape,
                                               contiguous_strides(shape));
  const View& weights = *result.view;
  const AttentionOptions& own = given.options;
  warm([&](Device gpu) { attention_weights(inputs, weights, on_device(own, gpu)); });
  given.call.run(attention_weights_workspace_bytes(inputs, weights, own),
                 [&](const Context& context) { attention_weights(inputs, weights, own, context); });
  return result.tensor;
}

nb::object pack(const nb::tuple& tensors, const nb::tuple& /*options*/) {
  const TensorArgument mask = item_of(tensors, 0);
  const Call call(mask, "mask");
  const Tally tally("pack_mask", call);
  const View view = call.view(mask, "mask");
  const Allocated bits = call.allocate_bytes(packed_mask_bytes(view.shape));
  warm([&](Device gpu) { pack_mask(view, bits.buffer(), gpu); });
  call.run(0,
           [&](const Context& context) { pack_mask(view, bits.buffer(), call.device(), context); });
  return bits.tensor;
}

/// Gives Python the two tables, as `OPERANDS` and `OPTIONS`.
void bind_tables(nb::module_& module) {
  using enum Operand::Axes;
  nb::list operands;
  for (const Operand& row : kOperands) {
    // What forward saves depends on whether a captured tensor gets a gradient.
    const bool request_in_forward = row.axes == captured;
    // These need not have every batch axis, or they index a pool that has none.
    const bool blocks_vmap = row.axes == heads || row.axes == captured || row.axes == kv_heads ||
                             row.axes == pages || row.axes == any;
    operands.append(nb::make_tuple(row.name, row.input.is_required(), row.gradient.view.exists(),
                                   request_in_forward, !blocks_vmap));
  }
  nb::list options;
  for (const Option& row : kOptions) options.append(row.declaration);
  module.attr("OPERANDS") = operands;
  module.attr("OPTIONS") = options;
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
  module.def("forward_with_tangents", &forward_with_tangents);
  module.def("forward_into", [](Tuple tensors, Tuple options, int lse_terms, nb::handle out) {
    return Planned(tensors_of(tensors), options, nb::tuple()).forward(lse_terms, false, false, out);
  });
  module.def("warm_serving", [](Tuple tensors, Tuple options) {
    const Arguments given(tensors_of(tensors), options, nb::tuple());
    const AttentionOptions& own = given.options;
    warm([&](Device gpu) { warm_serving(given.inputs, on_device(own, gpu)); });
    const nb::gil_scoped_release unlocked;
    warm_serving(given.inputs, own);
  });
  module.def("backward", [](Tuple tensors, Tuple options, Tuple needs, Tuple results) {
    return Planned(tensors_of(tensors), options, needs).backward(results);
  });
  module.def("explain", [](Tuple tensors, Tuple options, Tuple needs) {
    return Planned(tensors_of(tensors), options, needs).plan.explain();
  });
  module.def("saved_bytes", [](Tuple tensors, Tuple options, Tuple needs) {
    const Planned planned(tensors_of(tensors), options, needs);
    return planned.saved_bytes(planned.plan, false);
  });
  module.def("weights", &weights_of);
  module.def("pack_mask", &pack);
}

}  // namespace rapt::python
