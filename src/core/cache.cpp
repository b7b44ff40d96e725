// Validates `append_kv`, once for every back end.
#include "core/backend.hpp"

#include <cstdint>

#include <rapt/cache.hpp>

#include "core/axes.hpp"

namespace rapt {
namespace {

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
  check_same_type("v", in.v, "k", in.k);
  if (out.k_cache.dtype != in.k.dtype && out.k_cache.dtype != DType::float8_e4m3) {
    bad_type("k has dtype ", in.k.dtype, ", but k_cache has ", out.k_cache.dtype,
             "; only a float8_e4m3 cache may differ from its new keys");
  }
  check_same_type("v_cache", out.v_cache, "k_cache", out.k_cache);
  if ((in.k_descale || in.v_descale) && out.k_cache.dtype != DType::float8_e4m3) {
    bad_type("descale is given, but k_cache has dtype ", out.k_cache.dtype,
             "; only a float8_e4m3 cache is scaled");
  }
}

/// Fills in all that concerns the keys, the values and their caches, and returns the batch axis.
Extents describe_cache(const AppendInputs& in, const AppendOutputs& out, Append& append) {
  check_types(in, out);
  const Tokens k("k", in.k, "cu_seqlens", in.cu_seqlens);
  const Tokens v("v", in.v, "cu_seqlens", in.cu_seqlens);
  check_v_matches_k(in.v.shape, in.k.shape);
  append.sequences = axis_size("k", k.batch, 0);
  append.keys = k.side;

  const Heads cache = cache_of("k_cache", out.k_cache, in.page_table.has_value());
  append.capacity = cache.rows;
  if (in.page_table) {
    const Paging paging = paging_of(*in.page_table, cache, k.batch);
    append.capacity = paging.pages * paging.page_size;
    append.pages = {strided_of("page_table", *in.page_table, {kColumn}, Access::read), paging.pool,
                    paging.page_size};
  }
  const auto transfer = [&](const Tokens& tokens, const char* name, const View& view,
                            const char* descale_name, const std::optional<View>& descale) {
    const Heads& axes = tokens.axes;
    const i64 first = in.page_table ? cache.batch[0] : append.sequences;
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
  append.v = transfer(v, "v_cache", out.v_cache, "v_descale", in.v_descale);
  return k.batch;
}

/// `output` is an updated copy of `input`. In place, one thread would overwrite what another reads.
void check_updated_copy(const char* name, const View& output, const View& input) {
  check_like(name, output, input.shape, input.dtype);
  if (output.data == input.data && output.data != nullptr) {
    bad_value(name, " is the input of that name, but needs memory of its own");
  }
}

Rotary rotary_of(const AppendInputs& in, const AppendOptions& options, const Extents& batch) {
  if (!in.rotary_cos || !in.rotary_sin) {
    if (in.rotary_cos || in.rotary_sin || in.rotary_positions || in.q) {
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

}  // namespace

void append_kv(const AppendInputs& inputs, const AppendOutputs& outputs,
               const AppendOptions& options, const Context& context) {
  Append append;
  const Extents batch = describe_cache(inputs, outputs, append);
  append.lengths = per_sequence("seqlens_k", inputs.seqlens_k, batch);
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

}  // namespace rapt
