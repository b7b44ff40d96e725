// Validates `append_kv`, once for every back end.
#include "core/backend.hpp"

#include <cstdint>
#include <utility>

#include <rapt/cache.hpp>

#include "core/axes.hpp"

namespace rapt {
namespace {

/// Whether a view that may be left out is there.
bool is_given(const View& view) { return view.data != nullptr || view.shape.rank() > 0; }

Strided rows_of(const char* name, const View& view, Access access) {
  return strided_of(name, view, {kRow, kHead, kColumn}, access);
}

Strided per_sequence(const char* name, const View& view, const Extents& batch) {
  check_type(name, view, kIntegers);
  check_per_sequence(name, view.shape, batch);
  return strided_of(name, view, {}, Access::read);
}

/// A tensor of new tokens, and how its rows divide into sequences.
struct Tokens {
  Tokens(const char* name, const View& view, const char* offsets_name,
         const std::optional<View>& offsets)
      : axes(heads_of(name, view, Layout::bshd, offsets_name, offsets.has_value())),
        batch(batch_of(axes, offsets_name, offsets)),
        tensor(rows_of(name, view, Access::read)),
        side{.rows = axes.rows} {
    if (batch.rank() != 1) {
      bad_value(name, " has shape ", view.shape, ", but must be (B, S, H, D), or (T, H, D) with ",
                offsets_name);
    }
    if (i64{axes.heads} * axes.dim > kMaxRows / 4) {
      bad_value(name, " has shape ", view.shape, ", but a token may have at most ", kMaxRows / 4,
                " elements");
    }
    if (offsets) side.offsets = strided_of(offsets_name, *offsets, {}, Access::read);
  }

  Heads axes;
  Extents batch;
  Strided tensor;
  SideLayout side;
};

void check_types(const AppendInputs& in, const AppendOutputs& out) {
  check_type("k", in.k, kFloatsOrFp8);
  if (is_given(in.v) != is_given(out.v_cache)) {
    bad_value(is_given(in.v) ? "v_cache" : "v", " is missing, but v and v_cache go together");
  }
  if (is_given(in.v)) {
    check_same_type("v", in.v, "k", in.k);
    check_same_type("v_cache", out.v_cache, "k_cache", out.k_cache);
  }
  if (out.k_cache.dtype != in.k.dtype && out.k_cache.dtype != DType::float8_e4m3) {
    bad_type("k has dtype ", in.k.dtype, ", but k_cache has ", out.k_cache.dtype,
             "; only a float8_e4m3 cache may differ from its new keys");
  }
  if ((in.k_descale || in.v_descale) && out.k_cache.dtype != DType::float8_e4m3) {
    bad_type("descale is given, but k_cache has dtype ", out.k_cache.dtype,
             "; only a float8_e4m3 cache is scaled");
  }
}

/// Fills in all that concerns the keys, the values and their caches, and returns the batch axis.
Extents describe_cache(const AppendInputs& in, const AppendOutputs& out, Append& append) {
  check_types(in, out);
  const Tokens k("k", in.k, "cu_seqlens", in.cu_seqlens);
  append.sequences = axis_size("k", k.batch, 0);
  append.keys = k.side;

  const bool pooled = in.page_table || in.slots;
  const Heads cache = cache_of("k_cache", out.k_cache, in.page_table.has_value());
  append.capacity = cache.rows;
  if (in.slots) {
    if (cache.batch[0] * cache.rows > kMaxRows) {
      bad_value("k_cache has shape ", out.k_cache.shape, ", but may have at most ", kMaxRows,
                " slots");
    }
    append.capacity = static_cast<int>(cache.batch[0]) * cache.rows;
    append.pages.page_size = max(cache.rows, 1);
  }
  if (in.page_table) {
    const Paging paging = paging_of(*in.page_table, cache, k.batch);
    append.capacity = paging.pages * paging.page_size;
    append.pages = {strided_of("page_table", *in.page_table, {kColumn}, Access::read), paging.pool,
                    paging.page_size};
  }
  const auto transfer = [&](const Tokens& tokens, const char* name, const View& view,
                            const char* descale_name, const std::optional<View>& descale) {
    const Heads& axes = tokens.axes;
    const i64 first = pooled ? cache.batch[0] : append.sequences;
    check_shape(name, view.shape, {first, cache.rows, axes.heads, axes.dim});
    if (descale) {
      check_type(descale_name, *descale, DType::float32);
      check_per_kv_head(descale_name, descale->shape, tokens.batch, axes.heads);
    }
    return Transfer{tokens.tensor, rows_of(name, view, Access::write),
                    descale ? per_head(descale_name, *descale, Access::read) : Strided{},
                    axes.heads, axes.dim};
  };
  append.k = transfer(k, "k_cache", out.k_cache, "k_descale", in.k_descale);
  if (is_given(in.v)) {
    const Tokens v("v", in.v, "cu_seqlens", in.cu_seqlens);
    check_v_matches_k(in.v.shape, in.k.shape);
    append.v = transfer(v, "v_cache", out.v_cache, "v_descale", in.v_descale);
  }
  return k.batch;
}

/// `output` is an updated copy of `input`. In place, one thread would overwrite what another reads.
void check_updated_copy(const char* name, const View& output, const View& input) {
  check_like(name, output, input.shape, input.dtype);
  if (output.data == input.data && output.data != nullptr) {
    bad_value(name, " is the input of that name, but needs memory of its own");
  }
}

Strided token_positions_of(const AppendInputs& in, const AppendOptions& options) {
  if (!in.token_positions) {
    if (in.slots) bad_value("token_positions is missing, but a rotation with slots needs it");
    return {};
  }
  if (in.rotary_positions || !options.queries_advance) {
    bad_value(in.rotary_positions ? "rotary_positions is given" : "queries_advance is false",
              ", but token_positions already gives each token its position");
  }
  const auto rows = [](const View& x) { return leading(x.shape, max(x.shape.rank() - 2, 0)); };
  check_like("token_positions", *in.token_positions, rows(in.k), kIntegers);
  if (in.q && rows(*in.q) != rows(in.k)) {
    bad_value("q has shape ", in.q->shape, ", but with token_positions it needs the rows of k, ",
              rows(in.k));
  }
  return strided_of("token_positions", *in.token_positions, {kRow}, Access::read);
}

Rotary rotary_of(const AppendInputs& in, const AppendOptions& options, const Extents& batch) {
  if (!in.rotary_cos || !in.rotary_sin) {
    if (in.rotary_cos || in.rotary_sin || in.rotary_positions || in.token_positions || in.q) {
      bad_value(in.rotary_cos ? "rotary_sin" : "rotary_cos",
                " is missing, but a rotary embedding needs both rotary_cos and rotary_sin");
    }
    return {};
  }
  const View& cos = *in.rotary_cos;
  check_type("rotary_cos", cos, kFloats);
  check_extents("rotary_cos", cos.shape);
  if (cos.shape.rank() != 2 || cos.shape[1] > in.k.shape[-1] / 2) {
    bad_value("rotary_cos has shape ", cos.shape, ", but must be (positions, R) with R at most ",
              in.k.shape[-1] / 2, ", half of k's head size");
  }
  check_like("rotary_sin", *in.rotary_sin, cos.shape, cos.dtype);
  return {.cos = strided_of("rotary_cos", cos, {kRow, kColumn}, Access::read),
          .sin = strided_of("rotary_sin", *in.rotary_sin, {kRow, kColumn}, Access::read),
          .starts = in.rotary_positions
                        ? per_sequence("rotary_positions", *in.rotary_positions, batch)
                        : Strided{},
          .by_token = token_positions_of(in, options),
          .positions = axis_size("rotary_cos", cos.shape, 0),
          .pairs = axis_size("rotary_cos", cos.shape, 1),
          .interleaved = options.rotary_interleaved,
          .queries_advance = options.queries_advance};
}

void describe_queries(const AppendInputs& in, const AppendOutputs& out, const Extents& batch,
                      Append& append) {
  if (!in.q || !out.q) {
    if (in.q) bad_value("q is given, but no output for the rotated queries");
    if (out.q || in.cu_seqlens_q) {
      bad_value(out.q ? "an output for rotated queries" : "cu_seqlens_q", " is given, but no q");
    }
    return;
  }
  check_same_type("q", *in.q, "k", in.k);
  const Tokens q("q", *in.q, "cu_seqlens_q", in.cu_seqlens_q);
  if (q.batch != batch) {
    bad_value(in.cu_seqlens_q ? "cu_seqlens_q" : "q", " has a batch of shape ", q.batch,
              ", but the new keys have ", batch, "; they must be equal");
  }
  if (q.axes.dim != append.k.dim) {
    bad_value("q has head size ", q.axes.dim, ", but k has ", append.k.dim);
  }
  check_updated_copy("the output q", *out.q, *in.q);
  append.queries = q.side;
  append.queries.starts_at_zero = true;
  append.q = {
      q.tensor, rows_of("the output q", *out.q, Access::write), {}, q.axes.heads, q.axes.dim};
}

/// Whether it can be copied in vectors of `Append::kWide` elements.
bool vectorises(const Transfer& transfer) {
  const auto aligned = [](const Strided& tensor) {
    const int bytes = min(16, bytes_of(tensor.type) * Append::kWide);
    return tensor.column == 1 && (tensor.inner | tensor.row | tensor.head) % Append::kWide == 0 &&
           reinterpret_cast<std::uintptr_t>(tensor.data) % bytes == 0;
  };
  return transfer.heads == 0 ||
         (transfer.dim % Append::kWide == 0 && aligned(transfer.from) && aligned(transfer.to));
}

/// Makes each of the T tokens of a call with slots a sequence of one row.
void split_into_tokens(AppendInputs& in, AppendOutputs& out) {
  for (const auto& [name, given] : {std::pair{"seqlens_k", is_given(in.seqlens_k) || out.seqlens_k},
                                    {"page_table", in.page_table.has_value()},
                                    {"cu_seqlens", in.cu_seqlens.has_value()},
                                    {"cu_seqlens_q", in.cu_seqlens_q.has_value()},
                                    {"rotary_positions", in.rotary_positions.has_value()}}) {
    if (given) bad_value(name, " is given, but does not go with slots");
  }
  const Extents tokens = in.slots.value_or(View{}).shape;
  if (tokens.rank() != 1) bad_value("slots has shape ", tokens, ", but must be (T)");
  const auto split = [&](const char* name, View& view, int rank) {
    if (view.shape.rank() != rank || view.shape[0] != tokens[0]) {
      bad_value(name, " has shape ", view.shape, ", but with ", tokens[0], " slots it must be (",
                tokens[0], rank == 1 ? ")" : ", H, D)");
    }
    check_extents(name, view.shape);
    const Extents strides = checked_strides(name, view, Access::read);
    view = rank == 1 ? View{view.data, view.dtype, {tokens[0], 1}, {strides[0], 0}}
                     : View{view.data,
                            view.dtype,
                            {tokens[0], 1, view.shape[1], view.shape[2]},
                            {strides[0], 0, strides[1], strides[2]}};
  };
  split("k", in.k, 3);
  if (is_given(in.v)) split("v", in.v, 3);
  if (in.q) split("q", *in.q, 3);
  if (out.q) split("the output q", *out.q, 3);
  if (in.token_positions) split("token_positions", *in.token_positions, 1);
}

void check_and_append(const AppendInputs& inputs, const AppendOutputs& outputs,
                      const AppendOptions& options, const Context& context) {
  Append append;
  const Extents batch = describe_cache(inputs, outputs, append);
  if (inputs.slots) {
    append.slots = per_sequence("slots", *inputs.slots, batch);
  } else {
    if (!is_given(inputs.seqlens_k))
      bad_value("seqlens_k is missing, but append_kv needs it or slots");
    append.lengths = per_sequence("seqlens_k", inputs.seqlens_k, batch);
  }
  if (outputs.seqlens_k) {
    check_updated_copy("the output seqlens_k", *outputs.seqlens_k, inputs.seqlens_k);
    append.new_lengths = strided_of("the output seqlens_k", *outputs.seqlens_k, {}, Access::write);
  }
  append.rotary = rotary_of(inputs, options, batch);
  describe_queries(inputs, outputs, batch, append);
  check_context(context);
  if (vectorises(append.k) && vectorises(append.v) && vectorises(append.q) &&
      append.rotary.pairs % Append::kWide == 0) {
    append.width = Append::kWide;
  }

  if (append.sequences == 0) return;
  if (options.device.kind == Device::Kind::cpu) {
    cpu::append_kv(append, context);
  } else {
    cuda::append_kv(append, options.device.index, context);
  }
}

}  // namespace

void append_kv(const AppendInputs& inputs, const AppendOutputs& outputs,
               const AppendOptions& options, const Context& context) {
  if (!inputs.slots) return check_and_append(inputs, outputs, options, context);
  AppendInputs in = inputs;
  AppendOutputs out = outputs;
  split_into_tokens(in, out);
  check_and_append(in, out, options, context);
}

}  // namespace rapt
