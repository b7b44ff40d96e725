// Random calls of `append_kv`.
#include <rapt/cache.hpp>

#include "draw.hpp"

namespace random_calls {

using rapt::DType;
using rapt::Extents;

namespace {

void draw_append_by_slots(Draw& draw) {
  const Count tokens = draw.between(1, 40);
  const Count size = draw.pick({6, 64});
  const DType type = draw.float_type();
  rapt::AppendInputs in{.k = draw.input("k", type, {tokens, 2, size}),
                        .slots = draw.integers("slots", {tokens}, -1, 63)};
  const rapt::AppendOutputs out{.k_cache = draw.output("k_cache", type, {4, 16, 2, size})};
  if (draw.one_in(2)) {
    in.rotary_cos = draw.input("rotary_cos", type, {50, size / 2});
    in.rotary_sin = draw.input("rotary_sin", type, {50, size / 2});
    in.token_positions = draw.integers("token_positions", {tokens}, 0, 49);
  }
  const rapt::AppendOptions options{.device = draw.device()};
  draw.call("append_kv", 0,
            [&](const rapt::Context& context) { rapt::append_kv(in, out, options, context); });
}

}  // namespace

void draw_append(Draw& draw) {
  if (draw.one_in(5)) return draw_append_by_slots(draw);
  const Count sequences = draw.between(1, draw.on_cpu() ? 3 : 100);
  const Count tokens = draw.pick({1, 1, 5, 70});
  const Count heads = draw.pick({1, 2, 8});
  const Count size = draw.pick({6, 64, 72, 128});
  const Count value_size = draw.one_in(4) ? draw.pick({7, 64}) : size;
  const Count page_size = draw.pick({1, 16, 64});
  const Count capacity = 128;
  const DType type = draw.one_in(8) ? DType::float8_e4m3 : draw.float_type();
  const DType cache_type = draw.one_in(3) ? DType::float8_e4m3 : type;

  const bool packed = draw.one_in(3);
  const Extents rows = packed ? Extents{sequences * tokens / 2 + 1} : Extents{sequences, tokens};
  const auto offsets = [&](const char* name) {
    return draw.offsets(name, sequences, rows[0], tokens);
  };
  rapt::AppendInputs in{.k = draw.input("k", type, join(rows, {heads, size})),
                        .v = draw.input("v", type, join(rows, {heads, value_size})),
                        .seqlens_k = draw.integers("seqlens_k", {sequences}, 0, capacity - tokens)};
  if (packed) in.cu_seqlens = offsets("cu_seqlens");
  if (cache_type == DType::float8_e4m3 && draw.one_in(2)) {
    in.k_descale = draw.descale("k_descale", {sequences, heads});
    in.v_descale = draw.descale("v_descale", {sequences, heads});
  }

  Extents cache{sequences, capacity};
  if (draw.one_in(2)) {
    in.page_table = draw.page_table({sequences, capacity / page_size});
    cache = {sequences * capacity / page_size, page_size};
  }
  rapt::AppendOutputs out{
      .k_cache = draw.output("k_cache", cache_type, join(cache, {heads, size})),
      .v_cache = draw.output("v_cache", cache_type, join(cache, {heads, value_size}))};
  if (draw.one_in(2)) out.seqlens_k = draw.output_like("new_seqlens_k", in.seqlens_k);

  rapt::AppendOptions options{.device = draw.device()};
  if (draw.one_in(2)) {
    const Extents table{capacity, size / draw.pick({2, 4})};
    in.rotary_cos = draw.input("rotary_cos", draw.float_type(), table);
    in.rotary_sin = draw.input("rotary_sin", in.rotary_cos->dtype, table);
    if (draw.one_in(3)) {
      in.rotary_positions = draw.integers("rotary_positions", {sequences}, 0, capacity - tokens);
    }
    options.rotary_interleaved = draw.flag("rotary_interleaved", 2);
  }
  if (in.rotary_cos && draw.one_in(2)) {
    in.q = draw.input("q", type, join(rows, {2 * heads, size}));
    if (packed) in.cu_seqlens_q = offsets("cu_seqlens_q");
    out.q = draw.output_like("rotated_q", *in.q);
    options.queries_advance = draw.note("queries_advance", draw.one_in(2));
  }
  draw.call("append_kv", 0,
            [&](const rapt::Context& context) { rapt::append_kv(in, out, options, context); });
}

}  // namespace random_calls
