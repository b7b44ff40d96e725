// From shapes, types and options to a `Problem`.
#include "core/signature.hpp"

#include <cmath>
#include <limits>

#include "core/axes.hpp"
#include "core/check.hpp"
#include "score/options.hpp"

namespace rapt {
namespace {

void describe_types(const AttentionInputs& in, Problem& problem) {
  check_float_or_fp8("q", in.q);
  const bool fp8_cache = in.k.dtype == DType::float8_e4m3;
  if (fp8_cache && in.q.dtype == DType::float32) {
    bad_type("q has dtype float32, but with float8_e4m3 keys it must be float16, bfloat16 or ",
             "float8_e4m3");
  }
  if (!fp8_cache) check_same_type("k", in.k, "q", in.q);
  check_same_type("v", in.v, fp8_cache ? "k" : "q", in.k);
  problem.type = scalar_of(in.q.dtype);
  problem.kv_type = scalar_of(in.k.dtype);
}

/// Fills in the extents of q, k and v, and returns the batch axes.
Extents describe_heads(const AttentionInputs& in, Layout layout, Problem& problem) {
  const bool q_packed = in.cu_seqlens_q.has_value();
  const bool k_packed = in.cu_seqlens_k.has_value();
  if (in.page_table && k_packed) {
    bad_value("cu_seqlens_k is given with page_table, but paged keys are not packed; give their ",
              "lengths as seqlens_k");
  }
  const auto keys_of = [&](const char* name, const View& view) {
    return in.page_table ? cache_of(name, view, /*paged=*/true)
                         : heads_of(name, view, layout, "cu_seqlens_k", k_packed);
  };
  const Heads q = heads_of("q", in.q, layout, "cu_seqlens_q", q_packed);
  const Heads k = keys_of("k", in.k);
  const Heads v = keys_of("v", in.v);
  if (k.dim != q.dim) bad_value("k has head size ", k.dim, ", but q has ", q.dim);
  check_all_but_last("v", in.v, "k", in.k);
  if (q.heads % k.heads != 0) {
    bad_value("k has ", k.heads, " heads, which must divide q's ", q.heads, " (q has shape ",
              in.q.shape, ", k ", in.k.shape, ", and layout is ",
              layout == Layout::bshd ? "\"bshd\")" : "\"bhsd\")");
  }

  const Extents batch = batch_of(q, "cu_seqlens_q", in.cu_seqlens_q);
  const Extents k_batch = in.page_table ? batch : batch_of(k, "cu_seqlens_k", in.cu_seqlens_k);
  const char* q_source = q_packed ? "cu_seqlens_q" : "q";
  if (k_batch != batch) {
    bad_value(k_packed ? "cu_seqlens_k" : "k", " has a batch of shape ", k_batch, ", but ",
              q_source, " has ", batch, "; they must be equal");
  }
  const i64 outer = batch.rank() == 2 ? batch[0] : 1;
  if (max<i64>(outer, 1) * max<i64>(batch[-1], 1) > kMaxRows) {
    bad_value(q_source, " has a batch of shape ", batch, ", but may hold at most ", kMaxRows,
              " sequences");
  }

  problem.outer = static_cast<int>(outer);
  problem.inner = static_cast<int>(batch[-1]);
  problem.heads = q.heads;
  problem.kv_heads = k.heads;
  problem.head_dim = q.dim;
  problem.value_dim = v.dim;
  problem.q = {q.rows, q_packed, in.seqlens_q.has_value()};
  problem.k = {k.rows, k_packed, in.seqlens_k.has_value()};
  if (in.page_table) {
    const Paging paging = paging_of(*in.page_table, k, batch);
    problem.paging = paging;
    problem.k.rows = paging.pages * paging.page_size;
  }
  return batch;
}

/// Unused rows are cleared by the sequence beside them, so there has to be one.
void check_rows_have_a_sequence(const Problem& problem) {
  for (const auto& [name, side] : {std::pair{"q", problem.q}, std::pair{"k", problem.k}}) {
    if (side.packed && side.rows > 0 && problem.sequences() == 0) {
      bad_value("cu_seqlens_", name, " holds no sequence, but ", name, " has ", side.rows,
                " rows; it needs at least two offsets");
    }
  }
}

void describe_descale(const AttentionInputs& in, const Extents& batch, Problem& problem) {
  problem.has_descale = in.q_descale || in.k_descale || in.v_descale;
  if (problem.has_descale && problem.kv_type != Scalar::float8_e4m3) {
    bad_type("descale is given, but k has dtype ", in.k.dtype,
             "; only calls with float8_e4m3 keys and values are scaled");
  }
  check_descale("q_descale", in.q_descale, batch, problem.kv_heads);
  check_descale("k_descale", in.k_descale, batch, problem.kv_heads);
  check_descale("v_descale", in.v_descale, batch, problem.kv_heads);
}

void check_trainable(const Problem& problem) {
  if (problem.paging) {
    bad_value("page_table is given in a call that needs gradients, but a paged cache has no ",
              "backward pass");
  }
  if (problem.kv_type == Scalar::float8_e4m3) {
    bad_type(
        "k has dtype float8_e4m3 in a call that needs gradients, but fp8 has no backward pass");
  }
}

i64 window_side(const char* side, std::optional<std::int64_t> reach) {
  if (reach.value_or(0) < 0) {
    bad_value("window has ", side, " side ", *reach,
              ", but a side must be at least 0, or None to leave it open");
  }
  return min<i64>(reach.value_or(Band::kOpen), Band::kOpen);
}

void describe_positions(const AttentionInputs& in, const AttentionOptions& options,
                        Problem& problem) {
  if (options.q_offset && in.q_offsets) {
    bad_value("q_offset is given both as the number ", *options.q_offset,
              " and as a tensor; give one");
  }
  problem.has_q_offsets = in.q_offsets.has_value();
  problem.band = {window_side("left", options.window.left),
                  window_side("right", options.window.right)};
  if (options.causal) problem.band.right = 0;

  const bool uses_positions = problem.band.left != Band::kOpen ||
                              problem.band.right != Band::kOpen ||
                              problem.program.reads_positions();
  const bool square =
      !problem.q.packed && !problem.k.packed && !problem.paging && problem.q.rows == problem.k.rows;
  if (uses_positions && square && problem.q.rows > 1 && in.seqlens_k && !in.seqlens_q &&
      !options.q_offset && !in.q_offsets) {
    bad_value("seqlens_k is given for ", problem.q.rows, " queries and as many keys, which would ",
              "align the last query, padding included, with the last used key; for a right-padded ",
              "batch give seqlens_q too, and otherwise give q_offset");
  }
}

u32 origin_index(const char* name, std::int64_t value, int step) {
  constexpr std::int64_t kLargest = std::numeric_limits<int>::max();
  if (value < 0 || value > kLargest) {
    bad_value("origin.", name, " is ", value, ", but must be from 0 to ", kLargest);
  }
  if (value % step != 0) {
    bad_value("origin.", name, " is ", value, ", but must be a multiple of ", step);
  }
  return static_cast<u32>(value / step);
}

std::optional<DropoutRule> dropout_rule(const AttentionInputs& in,
                                        const AttentionOptions& options) {
  const double p = options.dropout_p;
  if (!(p >= 0 && p <= 1)) bad_value("dropout_p is ", p, ", but must be from 0 to 1");
  if (p == 0) return std::nullopt;
  if (!in.dropout_key) bad_value("dropout_key is missing, but dropout_p is ", p, " and needs one");
  const View& key = *in.dropout_key;
  check_type("dropout_key", key, DType::int64);
  if (!std::ranges::all_of(key.shape, [](std::int64_t extent) { return extent == 1; })) {
    bad_value("dropout_key has shape ", key.shape, ", but must hold one value");
  }
  DropoutRule rule = DropoutRule::with_rate(p);
  rule.first_sequence = origin_index("sequence", options.origin.sequence, 1);
  rule.first_head = origin_index("head", options.origin.head, 1);
  rule.first_block_row = origin_index("row", options.origin.row, kBlockSide);
  rule.first_block_column = origin_index("column", options.origin.column, kBlockSide);
  return rule;
}

/// Checks that a mask or a bias broadcasts to the scores. On a packed side it may have any extent,
/// which then limits the length of a sequence.
Shape fit_to_scores(const char* name, const Extents& shape, const Extents& batch,
                    const Problem& problem, BatchLayout& layout) {
  Extents scores = batch;
  for (const int extent : {problem.heads, problem.q.rows, problem.k.rows}) scores.push_back(extent);
  if (shape.rank() != scores.rank()) {
    bad_value(name, " has shape ", shape, ", but needs all ", scores.rank(),
              " axes of the scores, ", batch.rank() == 1 ? "(B, H, Sq, Sk)" : "(B, N, H, Sq, Sk)",
              "; give size 1 to an axis that it shares");
  }
  const Shape result = score_shape(name, shape);
  if (problem.q.packed) {
    scores[-2] = result.rows;
    if (result.rows != 1) layout.q.limit = min(layout.q.limit, result.rows);
  }
  if (problem.k.packed) {
    scores[-1] = result.columns;
    if (result.columns != 1) layout.k.limit = min(layout.k.limit, result.columns);
  }
  if (!broadcasts(shape, scores)) {
    bad_value(name, " has shape ", shape, ", but each axis must be 1 or that of the scores, ",
              scores);
  }
  return result;
}

void describe_mask(const AttentionInputs& in, const Extents& batch, Problem& problem,
                   BatchLayout& layout) {
  if (in.mask && in.packed_mask) bad_value("mask is given both plain and packed; give one");
  if (in.mask) {
    check_mask_type(*in.mask);
    problem.mask = fit_to_scores("mask", in.mask->shape, batch, problem, layout);
  } else if (in.packed_mask) {
    problem.mask = fit_to_scores("mask", in.packed_mask->shape, batch, problem, layout);
    problem.mask_is_packed = true;
  }
}

void check_gradient_request(const char* name, bool asked, const std::optional<View>& input,
                            const AttentionOptions& options) {
  if (asked && !(input && options.training)) {
    bad_value("the gradient of ", name, " is asked for, but that needs ",
              input ? "training" : "the tensor itself");
  }
}

void describe_biases(const AttentionInputs& in, const AttentionOptions& options,
                     const Extents& batch, Problem& problem, BatchLayout& layout) {
  const auto describe = [&](const char* name, const std::optional<View>& bias,
                            bool gradient) -> std::optional<BiasSpec> {
    check_gradient_request(name, gradient, bias, options);
    if (!bias) return std::nullopt;
    if (bias->dtype == DType::boolean) {
      bad_type(name, " has dtype bool, but must be a float tensor; pass a boolean one as mask");
    }
    check_float(name, *bias);
    return BiasSpec{fit_to_scores(name, bias->shape, batch, problem, layout),
                    scalar_of(bias->dtype), gradient};
  };
  if (in.second_bias && !in.bias)
    bad_value("bias[1] is given, but it needs a first bias beside it");
  problem.bias = {describe("bias", in.bias, options.bias_gradient),
                  describe("bias[1]", in.second_bias, options.second_bias_gradient)};
}

void describe_per_head(const AttentionInputs& in, const AttentionOptions& options,
                       const Extents& batch, Problem& problem) {
  const Extents heads{problem.heads};
  Extents each = batch;
  each.push_back(problem.heads);
  for (std::size_t i = 0; i < score::kCaptures.size(); ++i) {
    const score::Capture& capture = score::kCaptures.at(i);
    const std::optional<View>& tensor = in.*capture.tensor;
    check_gradient_request(capture.name, options.*capture.wants_gradient, tensor, options);
    if (!tensor) continue;
    check_float(capture.name, *tensor);
    if (tensor->shape != heads && tensor->shape != each) {
      bad_value(capture.name, " has shape ", tensor->shape, ", but must be ", heads, " or ", each);
    }
    const Shape shape = tensor->shape == heads ? Shape{.heads = problem.heads}
                                               : Shape{problem.outer, problem.inner, problem.heads};
    problem.captured.at(i) = {shape, scalar_of(tensor->dtype), options.*capture.wants_gradient};
  }
  problem.has_sinks = in.sinks.has_value();
  if (in.sinks) {
    check_float("sinks", *in.sinks);
    check_shape("sinks", in.sinks->shape, heads);
  }
}

}  // namespace

Shape score_shape(const char* name, const Extents& shape) {
  if (shape.rank() != 4 && shape.rank() != 5) {
    bad_value(name, " has shape ", shape, ", but must be (..., H, Sq, Sk) with one or two batch ",
              "axes; give size 1 to an axis that it shares");
  }
  check_extents(name, shape);
  return {shape.rank() == 5 ? narrow(name, shape, 0) : 1, narrow(name, shape, -4),
          narrow(name, shape, -3), narrow(name, shape, -2), narrow(name, shape, -1)};
}

void check_mask_type(const View& mask) {
  if (mask.dtype != DType::boolean) {
    bad_type("mask has dtype ", mask.dtype,
             ", but must be bool, with True to attend; pass an additive mask as bias");
  }
}

Signature::Signature(const AttentionInputs& inputs, const AttentionOptions& options)
    : planned(inputs) {
  problem.device = options.device;
  problem.deterministic = options.deterministic;
  problem.training = options.training;
  describe_types(inputs, problem);
  const Extents batch_axes = describe_heads(inputs, options.layout, problem);
  check_rows_have_a_sequence(problem);
  describe_descale(inputs, batch_axes, problem);
  if (options.training) check_trainable(problem);
  check_per_sequence("seqlens_q", inputs.seqlens_q, batch_axes);
  check_per_sequence("seqlens_k", inputs.seqlens_k, batch_axes);
  check_per_sequence("q_offset", inputs.q_offsets, batch_axes);
  score::describe(inputs, options, problem);
  describe_positions(inputs, options, problem);
  problem.dropout = dropout_rule(inputs, options);
  describe_mask(inputs, batch_axes, problem, batch);
  describe_biases(inputs, options, batch_axes, problem, batch);
  describe_per_head(inputs, options, batch_axes, problem);

  batch.sequences = problem.sequences();
  batch.inner = problem.inner;
  batch.q.rows = problem.q.rows;
  batch.q.starts_at_zero = true;
  batch.k.rows = problem.k.rows;
  batch.band = problem.band;
  batch.q_offset = options.q_offset.value_or(0);
  batch.bottom_right = !options.q_offset && !inputs.q_offsets;

  query_heads_first = options.layout == Layout::bhsd && !problem.q.packed;
  key_heads_first = options.layout == Layout::bhsd && !problem.k.packed && !problem.paging;
  out = {.dtype = dtype_of(problem.out_type()), .shape = inputs.q.shape};
  out.shape[-1] = problem.value_dim;
  if (!problem.q.packed) lse_shape = batch_axes;
  lse_shape.push_back(problem.heads);
  lse_shape.push_back(problem.q.rows);
}

}  // namespace rapt
