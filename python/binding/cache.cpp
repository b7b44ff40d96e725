// `append_kv` for Python. Its tensors and options arrive in the order of rapt/_cache.py's table.
#include <rapt/cache.hpp>

#include "module.hpp"
#include "tally.hpp"

namespace rapt::python {
namespace {

nb::tuple append(const nb::tuple& tensors, const nb::tuple& scalars) {
  const auto [rotary_interleaved, queries_advance] = unpack<2>(scalars);
  const auto [k_cache, v_cache, k, v, seqlens_k, page_table, cu_seqlens, k_descale, v_descale, cos,
              sin, positions, q, cu_seqlens_q, slots, token_positions] = unpack<16>(tensors);
  const Call call(k_cache, "k_cache");
  const Tally tally("append_kv", call);
  const std::optional<View> old_lengths = call.optional_view(seqlens_k, "seqlens_k");
  const AppendInputs inputs{
      .k = call.view(k, "k"),
      .v = call.optional_view(v, "v").value_or(View{}),
      .seqlens_k = old_lengths.value_or(View{}),
      .cu_seqlens = call.optional_view(cu_seqlens, "cu_seqlens"),
      .page_table = call.optional_view(page_table, "page_table"),
      .k_descale = call.optional_view(k_descale, "k_descale"),
      .v_descale = call.optional_view(v_descale, "v_descale"),
      .rotary_cos = call.optional_view(cos, "rotary_cos"),
      .rotary_sin = call.optional_view(sin, "rotary_sin"),
      .rotary_positions = call.optional_view(positions, "rotary_positions"),
      .q = call.optional_view(q, "q"),
      .cu_seqlens_q = call.optional_view(cu_seqlens_q, "cu_seqlens_q"),
      .slots = call.optional_view(slots, "slots"),
      .token_positions = call.optional_view(token_positions, "token_positions")};
  const AppendOptions options{
      .device = call.device(),
      .rotary_interleaved = scalar<bool>(rotary_interleaved, "rotary_interleaved"),
      .queries_advance = scalar<bool>(queries_advance, "queries_advance")};

  const Allocated lengths = call.allocate_like(old_lengths);
  const Allocated rotated = call.allocate_like(inputs.q);
  const AppendOutputs outputs{call.view(k_cache, "k_cache"),
                              call.optional_view(v_cache, "v_cache").value_or(View{}), lengths.view,
                              rotated.view};
  warm([&](Device gpu) { append_kv(inputs, outputs, on_device(options, gpu)); });
  call.run(0, [&](const Context& context) { append_kv(inputs, outputs, options, context); });
  return nb::make_tuple(lengths.tensor, rotated.tensor);
}

}  // namespace

void bind_cache(nb::module_& module) { module.def("append_kv", &append); }

}  // namespace rapt::python
