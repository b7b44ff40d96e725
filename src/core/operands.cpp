// From the views of one call to `Operands`.
#include "core/axes.hpp"
#include "core/check.hpp"
#include "core/operand_table.hpp"
#include "core/signature.hpp"
#include "rules/lse.hpp"

namespace rapt {
namespace {

constexpr auto kHead = &Strided::head;
constexpr auto kRow = &Strided::row;
constexpr auto kColumn = &Strided::column;

/// Checks that `view` has the shape and type of `like`, and returns its canonical form.
Strided read(const char* name, const View& view, const View& like, Operand::Axes axes,
             const Signature& signature, Access access) {
  using enum Operand::Axes;
  check_like(name, view, like.shape, like.dtype);
  if (axes == heads || axes == captured || axes == kv_heads) return per_head(name, view, access);
  if (axes == pages) return strided_of(name, view, {kColumn}, access);
  if (axes != queries && axes != keys && axes != scores) return strided_of(name, view, {}, access);
  const bool heads_first =
      axes == scores || (axes == queries ? signature.query_heads_first : signature.key_heads_first);
  return heads_first ? strided_of(name, view, {kHead, kRow, kColumn}, access)
                     : strided_of(name, view, {kRow, kHead, kColumn}, access);
}

/// Reads the inputs of a call by their rows. Most are absent, and inlining makes that case cheap.
struct InputReader {
  const Signature& signature;
  const AttentionInputs& inputs;

  [[gnu::always_inline]] Strided operator()(OperandIndex index) const {
    const Operand& row = kOperands[index.value];
    const View* const view = row.input.in(inputs);
    const View* const like = row.input.in(signature.planned);
    check_presence(row.label, view != nullptr, like != nullptr);
    if (view == nullptr || like == nullptr) return {};
    return read(row.label, *view, *like, row.axes, signature, Access::read);
  }
};

/// A gradient must be given if the plan was asked for it. One that needs no request may be.
struct GradientReader {
  const Signature& signature;
  const AttentionGradients& gradients;

  [[gnu::always_inline]] Strided operator()(OperandIndex index) const {
    const Operand& row = kOperands[index.value];
    const auto& [name, member, request] = row.gradient;
    if (!member.exists()) return {};
    const View* const view = member.in(gradients);
    const View* const like = row.input.in(signature.planned);
    const bool wanted = request != nullptr ? signature.options.*request : view != nullptr;
    check_presence(name, view != nullptr, wanted && like != nullptr);
    if (view == nullptr || like == nullptr) return {};
    return read(name, *view, *like, row.axes, signature, Access::write);
  }
};

template <class Reader>
void read_captured(const Reader& reader, std::array<Strided, kMaxCaptured>& captured) {
  static_assert(OperandIndex(kOperands.size()).captured() <= kMaxCaptured);
  std::size_t next = 0;
  for_each_operand([&](const Operand& row, std::size_t index) {
    if (row.axes == Operand::Axes::captured) captured[next++] = reader(OperandIndex(index));
  });
}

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
  const InputReader input{*this, inputs};
  const Access access = writes_outputs ? Access::write : Access::read;
  const Paging paging = problem.paging.value_or(Paging{});
  const bool widens = writes_outputs && !problem.training && outputs.out.dtype == DType::float32;
  Operands operands{
      .batch = batch,
      .q = input("q"),
      .k = input("k"),
      .v = input("v"),
      .pages = {input("page_table"), paging.pool, paging.page_size},
      .descale = {input("q_descale"), input("k_descale"), input("v_descale")},
      .mask = input("mask"),
      .mask_bits = mask_bits(inputs.packed_mask, *this),
      .bias = {input("bias"), input("second_bias")},
      .sinks = input("sinks"),
      .dropout_key = problem.dropout ? input("dropout_key").at<u64>(0) : nullptr,
      .out = read("out", outputs.out, widens ? View{nullptr, DType::float32, out.shape} : out,
                  Operand::Axes::queries, *this, access),
      .lse = lse_of(outputs.lse, lse_shape, access),
      .saved = problem.training ? outputs.saved.data : nullptr};
  operands.batch.q.offsets = input("cu_seqlens_q");
  operands.batch.k.offsets = input("cu_seqlens_k");
  operands.batch.q.used = input("seqlens_q");
  operands.batch.k.used = input("seqlens_k");
  operands.batch.q_offsets = input("q_offsets");
  read_captured(input, operands.captured);
  return operands;
}

GradientOperands Signature::operands(const AttentionGradients& gradients) const {
  check_training(problem.training);
  const GradientReader gradient_of{*this, gradients};
  GradientOperands operands{
      .dout = read("dout", gradients.dout, out, Operand::Axes::queries, *this, Access::read),
      .dlse = per_row("dlse", gradients.dlse, lse_shape, Access::read),
      .dq = gradient_of("q"),
      .dk = gradient_of("k"),
      .dv = gradient_of("v"),
      .dbias = {gradient_of("bias"), gradient_of("second_bias")},
      .dsinks = gradient_of("sinks")};
  read_captured(gradient_of, operands.dcaptured);
  return operands;
}

}  // namespace rapt
