// From the views of one call to `Operands`.
#include "core/axes.hpp"
#include "core/check.hpp"
#include "core/signature.hpp"
#include "rules/lse.hpp"
#include "score/options.hpp"

namespace rapt {
namespace {

constexpr auto kHead = &Strided::head;
constexpr auto kRow = &Strided::row;
constexpr auto kColumn = &Strided::column;

/// Checks that an optional tensor has the presence, shape and type of `like`, and says whether it
/// is there. Most are not, so that case costs no call.
[[gnu::always_inline]] inline bool matches(const char* name, const std::optional<View>& view,
                                           const std::optional<View>& like) {
  check_presence(name, view.has_value(), like.has_value());
  if (!view || !like) return false;
  check_like(name, *view, like->shape, like->dtype);
  return true;
}

[[gnu::always_inline]] inline Strided matching(const char* name, const std::optional<View>& view,
                                               const std::optional<View>& like, Axes axes,
                                               Access access = Access::read) {
  return matches(name, view, like) && view ? strided_of(name, *view, axes, access) : Strided{};
}

/// A gradient that must be given exactly if the plan `wanted` it.
[[gnu::always_inline]] inline Strided planned_gradient(const char* name,
                                                       const std::optional<View>& view, bool wanted,
                                                       const std::optional<View>& like, Axes axes) {
  check_presence(name, view.has_value(), wanted);
  return wanted ? matching(name, view, like, axes, Access::write) : Strided{};
}

Strided descale(const char* name, const std::optional<View>& view,
                const std::optional<View>& like) {
  return matches(name, view, like) ? descale_of(name, view) : Strided{};
}

/// Reads the tensors whose rows are those of one side, in the caller's layout.
struct SideReader {
  bool heads_first;

  Strided operator()(const char* name, const View& view, const View& like, Access access) const {
    check_like(name, view, like.shape, like.dtype);
    return heads_first ? strided_of(name, view, {kHead, kRow, kColumn}, access)
                       : strided_of(name, view, {kRow, kHead, kColumn}, access);
  }
};

Strided per_row(const char* name, const std::optional<View>& view, const Extents& shape,
                Access access) {
  if (!view) return {};
  check_like(name, *view, shape, DType::float32);
  return strided_of(name, *view, {kHead, kRow}, access);
}

/// The LSE's columns, if it has an axis for them, are its terms.
Strided lse_of(const std::optional<View>& view, Extents shape, Access access) {
  if (!view || view->shape.rank() <= shape.rank()) return per_row("lse", view, shape, access);
  shape.push_back(kLseTerms);
  check_like("lse", *view, shape, DType::float32);
  return strided_of("lse", *view, {kHead, kRow, kColumn}, access);
}

void read_lengths(const AttentionInputs& in, const AttentionInputs& planned, BatchLayout& batch) {
  const auto read = [](Strided& target, const char* name, const std::optional<View>& view,
                       const std::optional<View>& like) {
    if (view || like) target = matching(name, view, like, {});
  };
  read(batch.q.offsets, "cu_seqlens_q", in.cu_seqlens_q, planned.cu_seqlens_q);
  read(batch.k.offsets, "cu_seqlens_k", in.cu_seqlens_k, planned.cu_seqlens_k);
  read(batch.q.used, "seqlens_q", in.seqlens_q, planned.seqlens_q);
  read(batch.k.used, "seqlens_k", in.seqlens_k, planned.seqlens_k);
  read(batch.q_offsets, "q_offset", in.q_offsets, planned.q_offsets);
}

MaskBits mask_bits(const std::optional<PackedMask>& mask, const Signature& signature) {
  const std::optional<PackedMask>& planned = signature.planned.packed_mask;
  check_presence("a packed mask", mask.has_value(), planned.has_value());
  MaskBits bits{.shape = signature.problem.mask.value_or(Shape{})};
  if (!mask || !planned) return bits;
  check_shape("mask", mask->shape, planned->shape);
  check_buffer("the packed mask's buffer", mask->buffer, bits.bytes());
  bits.data = mask->buffer.data;
  return bits;
}

}  // namespace

Operands Signature::operands(const AttentionInputs& inputs, const AttentionOutputs& outputs,
                             bool writes_outputs) const {
  const SideReader queries{query_heads_first};
  const SideReader keys{key_heads_first};
  const Access result = writes_outputs ? Access::write : Access::read;
  const Paging paging = problem.paging.value_or(Paging{});
  const bool widens = writes_outputs && !problem.training && outputs.out.dtype == DType::float32;
  Operands operands{
      .batch = batch,
      .q = queries("q", inputs.q, planned.q, Access::read),
      .k = keys("k", inputs.k, planned.k, Access::read),
      .v = keys("v", inputs.v, planned.v, Access::read),
      .pages = {matching("page_table", inputs.page_table, planned.page_table, {kColumn}),
                paging.pool, paging.page_size},
      .descale = {descale("q_descale", inputs.q_descale, planned.q_descale),
                  descale("k_descale", inputs.k_descale, planned.k_descale),
                  descale("v_descale", inputs.v_descale, planned.v_descale)},
      .mask = matching("mask", inputs.mask, planned.mask, {kHead, kRow, kColumn}),
      .mask_bits = mask_bits(inputs.packed_mask, *this),
      .bias = {matching("bias", inputs.bias, planned.bias, {kHead, kRow, kColumn}),
               matching("bias[1]", inputs.second_bias, planned.second_bias,
                        {kHead, kRow, kColumn})},
      .sinks = matching("sinks", inputs.sinks, planned.sinks, {kHead}),
      .out = queries("out", outputs.out, widens ? View{nullptr, DType::float32, out.shape} : out,
                     result),
      .lse = lse_of(outputs.lse, lse_shape, result),
      .saved = problem.training ? outputs.saved.data : nullptr};
  read_lengths(inputs, planned, operands.batch);
  for (std::size_t i = 0; i < score::kCaptures.size(); ++i) {
    const score::Capture& row = score::kCaptures.at(i);
    operands.captured.at(i) = matching(row.name, inputs.*row.tensor, planned.*row.tensor, {kHead});
  }
  if (problem.dropout) {
    operands.dropout_key =
        matching("dropout_key", inputs.dropout_key, planned.dropout_key, {}).at<u64>(0);
  }
  return operands;
}

GradientOperands Signature::operands(const AttentionGradients& gradients) const {
  check_training(problem.training);
  const auto dbias = [](const char* name, const std::optional<View>& view,
                        const std::optional<BiasSpec>& spec, const std::optional<View>& bias) {
    return planned_gradient(name, view, spec && spec->gradient, bias, {kHead, kRow, kColumn});
  };
  const SideReader queries{query_heads_first};
  const SideReader keys{key_heads_first};
  GradientOperands operands{
      .dout = queries("dout", gradients.dout, out, Access::read),
      .dlse = per_row("dlse", gradients.dlse, lse_shape, Access::read),
      .dq = queries("dq", gradients.dq, planned.q, Access::write),
      .dk = keys("dk", gradients.dk, planned.k, Access::write),
      .dv = keys("dv", gradients.dv, planned.v, Access::write),
      .dbias = {dbias("dbias", gradients.dbias, problem.bias[0], planned.bias),
                dbias("dsecond_bias", gradients.dsecond_bias, problem.bias[1],
                      planned.second_bias)},
      .dsinks = gradients.dsinks
                    ? matching("dsinks", gradients.dsinks, planned.sinks, {kHead}, Access::write)
                    : Strided{}};
  for (int i = 0; i < std::ssize(score::kCaptures); ++i) {
    const score::Capture& row = score::kCaptures.at(i);
    operands.dcaptured.at(i) =
        planned_gradient(row.gradient_name, gradients.*row.gradient, problem.differentiates(i),
                         planned.*row.tensor, {kHead});
  }
  return operands;
}

}  // namespace rapt
