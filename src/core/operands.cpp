// From the views of one call to `Operands`.
#include <cmath>

#include "core/axes.hpp"
#include "core/signature.hpp"
#include "rules/lse.hpp"

namespace rapt {
namespace {

using enum Operand::Axes;

/// Checks that `view` has the shape and type of `like`, and converts it.
Strided read(const char* name, const View& view, const View& like, Operand::Axes axes,
             const Signature& signature, Access access) {
  check_like(name, view, like.shape, like.dtype);
  if (axes == any) return {.data = view.data, .present = true};  // `read_tables` does the rest.
  if (axes == heads || axes == captured || axes == kv_heads) return per_head(name, view, access);
  if (axes == pages) return strided_of(name, view, {kColumn}, access);
  if (axes == lists) return strided_of(name, view, {kRow, kHead, kColumn}, access);
  if (axes != queries && axes != keys && axes != scores) return strided_of(name, view, {}, access);
  const bool heads_first =
      axes == scores || (axes == queries ? signature.query_heads_first : signature.key_heads_first);
  return heads_first ? strided_of(name, view, {kHead, kRow, kColumn}, access)
                     : strided_of(name, view, {kRow, kHead, kColumn}, access);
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
  if (!mask) return bits;
  check_presence("a block mask", mask->sparse.has_value(), planned->sparse.has_value());
  check_shape("mask", mask->shape, planned->shape);
  check_buffer("the packed mask's buffer", mask->buffer,
               mask->sparse ? SparseMask{bits}.heap_at() * SparseMask::kUnitBytes : bits.bytes());
  bits.data = mask->buffer.data;
  return bits;
}

std::array<void*, kMaxTables> table_gradients(const AttentionGradients& gradients) {
  std::array<void*, kMaxTables> addresses{};
  for (int table = 0; table < kMaxTables; ++table) {
    const std::optional<View>& view = gradients.dscore_tensors.at(table);
    if (!view) continue;
    check_contiguous(kOperands.at(kFirstTable + table).gradient.name, *view, Access::write);
    addresses.at(table) = view->data;
  }
  return addresses;
}

}  // namespace

void check_contiguous(std::string_view name, const View& view, Access access) {
  const View packed{view.data, view.dtype, view.shape};
  if (checked_strides(name, view, access) != checked_strides(name, packed, access)) {
    bad_value(name, " has strides ", view.strides, ", but must be contiguous");
  }
}

/// Kernels find an element of a table by an int32 offset.
void read_tables(const AttentionInputs& inputs, const Problem& problem, Operands& operands) {
  for (int table = 0; problem.program.is_custom && table < kMaxTables; ++table) {
    const std::optional<View>& view = inputs.score_tensors.at(table);
    if (!view) continue;
    const char* const name = kOperands.at(kFirstTable + table).label;
    const Extents strides = checked_strides(name, *view, Access::read);
    double span = 0;
    for (int axis = 0; axis < strides.rank(); ++axis) {
      span +=
          std::abs(static_cast<double>(strides[axis])) * static_cast<double>(view->shape[axis] - 1);
    }
    if (span >= 0x1p31)
      bad_value(name, " has strides ", strides, ", but may span at most 2^31 elements");
    operands.tables.at(table) = view->data;
    for (const auto [own, axis, word] : problem.table_strides) {
      if (own == table) operands.scalars.words[word] = static_cast<u32>(strides[axis]);
    }
  }
}

Operands Signature::operands(const AttentionInputs& inputs, const AttentionOutputs& outputs,
                             bool writes_outputs) const {
  PerOperand<Strided> in;
  for_each_operand([&](const Operand& row, std::size_t index) {
    if (ignores(index)) return;
    const View* const view = row.input.in(inputs);
    const View* const like = row.input.in(planned);
    check_presence(row.label, view != nullptr, like != nullptr);
    if (view != nullptr) in[index] = read(row.label, *view, *like, row.axes, *this, Access::read);
  });

  const Access access = writes_outputs ? Access::write : Access::read;
  const Paging paging = problem.paging.value_or(Paging{});
  const bool float32_out = writes_outputs && !problem.training && !problem.keeps_residual &&
                           outputs.out.dtype == DType::float32;
  Operands operands{
      .batch = batch,
      .q = in[row_of("q")],
      .k = in[row_of("k")],
      .v = in[row_of("v")],
      .pages = {in[row_of("page_table")], paging.pool, paging.page_size},
      .key_indices = in[row_of("key_indices")],
      .descale = {in[row_of("q_descale")], in[row_of("k_descale")], in[row_of("v_descale")]},
      .mask = in[row_of("mask")],
      .mask_bits = mask_bits(inputs.packed_mask, *this),
      .bias = {in[row_of("bias")], in[row_of("second_bias")]},
      .captured = captured_items(in),
      .scalars = problem.score,
      .sinks = in[row_of("sinks")],
      .dropout_key = static_cast<const u64*>(in[row_of("dropout_key")].data),
      .out = read("out", outputs.out, float32_out ? View{nullptr, DType::float32, out.shape} : out,
                  queries, *this, access),
      .lse = lse_of(outputs.lse, lse_shape, access),
      .saved = problem.training ? outputs.saved.data : nullptr};
  if (writes_outputs) {
    check_presence("max_scores", outputs.max_scores.has_value(), problem.max_scores);
    operands.max_scores = per_row("max_scores", outputs.max_scores, lse_shape, access);
  }
  if (problem.keeps_residual) {
    const View bytes = residual_view("residual", outputs.residual, out.shape);
    operands.residual = read("residual", bytes, bytes, queries, *this, access);
  }
  operands.batch.q.offsets = in[row_of("cu_seqlens_q")];
  operands.batch.k.offsets = in[row_of("cu_seqlens_k")];
  operands.batch.q.used = in[row_of("seqlens_q")];
  operands.batch.k.used = in[row_of("seqlens_k")];
  operands.batch.q_offsets = in[row_of("q_offsets")];
  read_tables(inputs, problem, operands);
  return operands;
}

GradientOperands Signature::operands(const AttentionGradients& gradients) const {
  check_training(problem.training);
  PerOperand<Strided> gradient;
  for_each_operand([&](const Operand& row, std::size_t index) {
    const auto& [name, member, request] = row.gradient;
    if (!member.exists()) return;
    const View* const view = member.in(gradients);
    const View* const like = row.input.in(planned);
    // A gradient must be given if the plan was asked for it. One that needs no request may be.
    const bool wanted = request.exists() ? request.of(options) : view != nullptr;
    check_presence(name, view != nullptr, wanted && like != nullptr);
    if (view != nullptr) gradient[index] = read(name, *view, *like, row.axes, *this, Access::write);
  });
  return {.dout = read("dout", gradients.dout, out, queries, *this, Access::read),
          .dlse = per_row("dlse", gradients.dlse, lse_shape, Access::read),
          .dq = gradient[row_of("q")],
          .dk = gradient[row_of("k")],
          .dv = gradient[row_of("v")],
          .dbias = {gradient[row_of("bias")], gradient[row_of("second_bias")]},
          .dcaptured = captured_items(gradient),
          .dsinks = gradient[row_of("sinks")],
          .dtables = table_gradients(gradients)};
}

}  // namespace rapt
