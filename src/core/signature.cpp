// From shapes, types and options to a `Problem`.
#include "core/signature.hpp"

#include <algorithm>
#include <limits>

#include <rapt/shapes.hpp>

#include "core/axes.hpp"

namespace rapt {
namespace {

void describe_types(const AttentionInputs& in, Problem& problem) {
  check_type("q", in.q, kFloatsOrFp8);
  const bool fp8_cache = in.k.dtype == DType::float8_e4m3;
  if (fp8_cache && in.q.dtype == DType::float32) {
    bad_type("q has dtype float32, but with float8_e4m3 keys it must be float16, bfloat16 or ",
             "float8_e4m3");
  }
  if (!fp8_cache) check_same_type("k", in.k, "q", in.q);
  check_same_type("v", in.v, fp8_cache ? "k" : "q", in.k);
  problem.type = scalar_of(in.q.dtype);
  problem.kv_type = scalar_of(in.k.dtype);
  problem.has_descale = in.q_descale || in.k_descale || in.v_descale;
  if (problem.has_descale && !fp8_cache) {
    bad_type("descale is given, but k has dtype ", in.k.dtype,
             "; only calls with float8_e4m3 keys and values are scaled");
  }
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
  check_v_matches_k(in.v.shape, in.k.shape);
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
    problem.paging = paging_of(*in.page_table, k, batch);
    problem.k.rows = problem.paging->pages * problem.paging->page_size;
  }
  return batch;
}

std::optional<KeyChoice> key_choice(const AttentionInputs& in, std::int64_t block,
                                    const Problem& problem) {
  if (block < 1 || block > kMaxRows) {
    bad_value("index_block is ", block, ", but must be from 1 to ", kMaxRows);
  }
  if (!in.key_indices) {
    if (block != 1) bad_value("index_block is ", block, ", but key_indices is not given");
    return std::nullopt;
  }
  const Extents& shape = in.key_indices->shape;
  check_extents("key_indices", shape);
  Extents queries = leading(in.q.shape, in.q.shape.rank() - 3);
  queries.push_back(problem.q.rows);
  if (shape.rank() != queries.rank() + 2 || leading(shape, queries.rank()) != queries ||
      (shape[-2] != 1 && shape[-2] != problem.kv_heads)) {
    bad_value("key_indices has shape ", shape, ", but must be ",
              problem.q.packed ? "(T, Hk or 1, n)" : "(..., Sq, Hk or 1, n) in either layout",
              ", with the queries' ", queries, " first, and Hk = ", problem.kv_heads);
  }
  if (shape[-1] > kMaxRows / block) {
    bad_value("key_indices has ", shape[-1], " entries of ", block,
              " keys for each query, but a query may choose at most ", kMaxRows, " keys");
  }
  return KeyChoice{static_cast<int>(shape[-1]), static_cast<int>(block), shape[-2] == 1};
}

/// Rows of a packed tensor that lie in no sequence are zeroed along with the nearest sequence, so
/// there has to be one.
void check_rows_have_a_sequence(const Problem& problem) {
  for (const auto& [name, side] : {std::pair{"q", problem.q}, std::pair{"k", problem.k}}) {
    if (side.packed && side.rows > 0 && problem.sequences() == 0) {
      bad_value("cu_seqlens_", name, " holds no sequence, but ", name, " has ", side.rows,
                " rows; it needs at least two offsets");
    }
  }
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
                    Signature& signature) {
  const Problem& problem = signature.problem;
  BatchLayout& layout = signature.batch;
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

/// Unlike other masks, it does not broadcast over queries or keys.
void describe_sparse_mask(const PackedMask& mask, Signature& signature) {
  Problem& problem = signature.problem;
  problem.sparse_mask = mask.sparse;
  const auto fit = [&](const char* name, int extent, const Side& side, SideLayout& layout) {
    if (side.packed) layout.limit = min(layout.limit, extent);
    if (side.packed || extent == side.rows) return;
    bad_value("mask is a block mask for ", extent, name, ", but the call has ", side.rows);
  };
  fit(" queries", problem.mask->rows, problem.q, signature.batch.q);
  fit(" keys", problem.mask->columns, problem.k, signature.batch.k);
}

/// Checks that a captured tensor is (H) or (..., H).
Shape fit_to_heads(const char* name, const Extents& shape, Extents full, const Problem& problem) {
  const Extents heads{problem.heads};
  if (shape == heads) return {.heads = problem.heads};
  full.push_back(problem.heads);
  if (shape != full) bad_value(name, " has shape ", shape, ", but must be ", heads, " or ", full);
  return {problem.outer, problem.inner, problem.heads};
}

/// Checks a tensor's shape against its row. Returns the extents of a mask, a bias or a captured
/// tensor, which the back ends need.
Shape check_axes(const Operand& row, const Extents& shape, const Extents& batch_axes,
                 Signature& signature) {
  using enum Operand::Axes;
  const Problem& problem = signature.problem;
  if (row.axes == scores) return fit_to_scores(row.label, shape, batch_axes, signature);
  if (row.axes == captured) return fit_to_heads(row.label, shape, batch_axes, problem);
  if (row.axes == heads) check_shape(row.label, shape, {problem.heads});
  if (row.axes == kv_heads) check_per_kv_head(row.label, shape, batch_axes, problem.kv_heads);
  if (row.axes == batch) check_per_sequence(row.label, shape, batch_axes);
  if (row.axes == single && std::ranges::count(shape, 1) != shape.rank()) {
    bad_value(row.label, " has shape ", shape, ", but must hold one value");
  }
  return {};  // `describe_heads` has checked the other kinds, which define the problem.
}

void describe_operands(const Extents& batch, Signature& signature) {
  const AttentionInputs& in = signature.planned;
  Problem& problem = signature.problem;
  if (in.mask && in.packed_mask) bad_value("mask is given both plain and packed; give one");
  if (in.mask) check_mask_type(*in.mask);
  if (in.second_bias && !in.bias)
    bad_value("bias[1] is given, but it needs a first bias beside it");

  PerOperand<std::optional<BiasSpec>> specs;
  for (std::size_t index = 0; index < kOperands.size(); ++index) {
    const Operand& row = kOperands.at(index);
    const View* const view = row.input.in(in);
    const bool gradient =
        row.gradient.request.exists() && row.gradient.request.of(signature.options);
    if (gradient && (view == nullptr || !problem.training)) {
      bad_value("the gradient of ", row.label, " is asked for, but that needs ",
                view != nullptr ? "training" : "the tensor itself");
    }
    if (view == nullptr || signature.ignores(index)) continue;
    if (view->dtype == DType::boolean &&
        (index == row_of("bias") || index == row_of("second_bias"))) {
      bad_type(row.label,
               " has dtype bool, but must be a float tensor; pass a boolean one as mask");
    }
    check_type(row.label, *view, row.types);
    specs.at(index) = {check_axes(row, view->shape, batch, signature), scalar_of(view->dtype),
                       gradient};
  }

  problem.bias = {specs[row_of("bias")], specs[row_of("second_bias")]};
  problem.captured = captured_items(specs);
  problem.has_sinks = in.sinks.has_value();
  problem.mask_is_packed = in.packed_mask.has_value();
  if (in.mask) problem.mask = specs[row_of("mask")]->shape;
  if (in.packed_mask) problem.mask = fit_to_scores("mask", in.packed_mask->shape, batch, signature);
  if (in.packed_mask && in.packed_mask->sparse) describe_sparse_mask(*in.packed_mask, signature);
}

}  // namespace

Shape score_shape(const char* name, const Extents& shape) {
  if (shape.rank() != 4 && shape.rank() != 5) {
    bad_value(name, " has shape ", shape, ", but must be (..., H, Sq, Sk) with one or two batch ",
              "axes; give size 1 to an axis that it shares");
  }
  check_extents(name, shape);
  return {shape.rank() == 5 ? axis_size(name, shape, 0) : 1, axis_size(name, shape, -4),
          axis_size(name, shape, -3), axis_size(name, shape, -2), axis_size(name, shape, -1)};
}

void check_mask_type(const View& mask) {
  if (mask.dtype != DType::boolean) {
    bad_type("mask has dtype ", mask.dtype,
             ", but must be bool, with True to attend; pass an additive mask as bias");
  }
}

void describe_tables(const AttentionInputs& in, const AttentionOptions& options, Problem& problem) {
  for (int table = 0; table < kMaxTables; ++table) {
    const std::optional<View>& view = in.score_tensors.at(table);
    if (!view) continue;
    const Operand& row = kOperands.at(kFirstTable + table);
    const bool gradient = options.score_tensor_gradients.at(table);
    check_type(row.label, *view, gradient ? kFloats : row.types);
    double elements = 1;
    for (const std::int64_t size : view->shape) elements *= static_cast<double>(max<i64>(size, 0));
    if (elements == 0 || elements > std::numeric_limits<int>::max()) {
      bad_value(row.label, " has shape ", view->shape,
                ", but must have from 1 to 2^31 - 1 elements");
    }
    problem.tables.at(table) = {view->shape, scalar_of(view->dtype), gradient,
                                static_cast<int>(elements)};
  }
}

Signature::Signature(const AttentionInputs& inputs, const AttentionOptions& given)
    : options(given), planned(inputs) {
  problem.device = options.device;
  problem.deterministic = options.deterministic;
  problem.training = options.training;
  problem.keeps_residual = options.keeps_residual && inputs.q.dtype != DType::float32;
  problem.max_scores = options.return_max_scores;
  describe_types(inputs, problem);
  const Extents batch_axes = describe_heads(inputs, options.layout, problem);
  check_rows_have_a_sequence(problem);
  problem.chosen = key_choice(inputs, options.index_block, problem);
  describe_tables(inputs, options, problem);
  score::describe(inputs, options, problem);
  describe_positions(inputs, options, problem);
  problem.dropout = dropout_rule(inputs, options);
  describe_operands(batch_axes, *this);
  if (options.training) check_trainable(problem);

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
  out = {.dtype = dtype_of(problem.out_type()),
         .shape = attention_out_shape(inputs.q.shape, inputs.v.shape)};
  lse_shape = attention_lse_shape(inputs.q.shape, query_heads_first);
}

}  // namespace rapt
