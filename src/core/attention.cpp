#include <rapt/attention.hpp>

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include <rapt/shapes.hpp>

#include "core/axes.hpp"
#include "core/backend.hpp"
#include "core/signature.hpp"

namespace rapt {

// The public formula for the size of a packed mask agrees with the layout that kernels read.
static_assert(packed_mask_size(std::array<i64, 4>{2, 3, 70, 129}) ==
              MaskBits{.shape = {1, 2, 3, 70, 129}}.bytes());

struct AttentionPlan::State : Signature {
  using Signature::Signature;

  std::unique_ptr<const Backend> backend = problem.device.kind == Device::Kind::cpu
                                               ? cpu::plan_attention(problem)
                                               : cuda::plan_attention(problem);
};

AttentionPlan::AttentionPlan(const AttentionInputs& inputs, const AttentionOptions& options)
    : state_(std::make_shared<const State>(inputs, options)) {}

Extents AttentionPlan::out_shape() const { return state_->out.shape; }

DType AttentionPlan::out_dtype() const { return state_->out.dtype; }

Extents AttentionPlan::lse_shape() const { return state_->lse_shape; }

std::size_t AttentionPlan::saved_bytes() const {
  return state_->problem.training ? state_->backend->saved_bytes() : 0;
}

std::size_t AttentionPlan::forward_workspace_bytes() const {
  return state_->backend->forward_workspace_bytes(nullptr);
}

std::size_t AttentionPlan::backward_workspace_bytes() const {
  return state_->problem.training ? state_->backend->backward_workspace_bytes(nullptr, nullptr) : 0;
}

std::size_t AttentionPlan::forward_workspace_bytes(const AttentionInputs& inputs,
                                                   const AttentionOutputs& outputs) const {
  const Operands operands = state_->operands(inputs, outputs, /*writes_outputs=*/true);
  return state_->backend->forward_workspace_bytes(&operands);
}

std::size_t AttentionPlan::backward_workspace_bytes(const AttentionInputs& inputs,
                                                    const AttentionOutputs& outputs,
                                                    const AttentionGradients& gradients) const {
  const GradientOperands gradient_operands = state_->operands(gradients);
  const Operands operands = state_->operands(inputs, outputs, /*writes_outputs=*/false);
  return state_->backend->backward_workspace_bytes(&operands, &gradient_operands);
}

std::string AttentionPlan::explain() const { return state_->backend->explain(); }

std::string_view AttentionPlan::forward_family(bool with_lse) const {
  return state_->backend->forward_family(with_lse);
}

std::string_view AttentionPlan::backward_family() const {
  return state_->problem.training ? state_->backend->backward_family() : "";
}

bool Signature::matches(const AttentionInputs& inputs, const AttentionOptions& given) const {
  // 0.0 and -0.0 compare equal, but as a scale they give gradients of different signs.
  const auto sign = [](const AttentionOptions& of) { return std::signbit(of.scale.value_or(0)); };
  bool same = given == options && sign(given) == sign(options);
  for_each_operand([&](const Operand& row, std::size_t /*index*/) {
    const View* const a = row.input.in(inputs);
    const View* const b = row.input.in(planned);
    same = same &&
           (a == nullptr || b == nullptr ? a == b : a->dtype == b->dtype && a->shape == b->shape);
  });
  const auto& a = inputs.packed_mask;
  const auto& b = planned.packed_mask;
  return same && (a && b ? a->shape == b->shape && a->sparse == b->sparse : !a && !b);
}

bool AttentionPlan::matches(const AttentionInputs& inputs, const AttentionOptions& options) const {
  return state_->matches(inputs, options);
}

void AttentionPlan::forward(const AttentionInputs& inputs, const AttentionOutputs& outputs,
                            const Context& context) const {
  const Operands operands = state_->operands(inputs, outputs, /*writes_outputs=*/true);
  check_buffer("saved", outputs.saved, saved_bytes());
  check_context(context, state_->backend->forward_workspace_bytes(&operands));
  state_->backend->forward(operands, context);
}

void AttentionPlan::backward(const AttentionInputs& inputs, const AttentionOutputs& outputs,
                             const AttentionGradients& gradients, const Context& context) const {
  const GradientOperands gradient_operands = state_->operands(gradients);
  const Operands operands = state_->operands(inputs, outputs, /*writes_outputs=*/false);
  const Problem& problem = state_->problem;
  if (sums_key_gradients(problem, gradient_operands) && !values_are_keys(problem, operands)) {
    bad_value("dv is a view of the first columns of dk, but v is not that view of k");
  }
  if (outputs.saved.data != nullptr) {
    check_buffer("saved", outputs.saved, saved_bytes());
  } else if (!outputs.lse && saved_bytes() > 0) {
    bad_value("saved and lse are both missing, but backward needs one of them");
  }
  check_context(context, state_->backend->backward_workspace_bytes(&operands, &gradient_operands));
  state_->backend->backward(operands, gradient_operands, context);
}

const AttentionPlan* AttentionPlanCache::find(const AttentionInputs& inputs,
                                              const AttentionOptions& options) {
  const auto found = std::ranges::find_if(
      plans_, [&](const AttentionPlan& plan) { return plan.matches(inputs, options); });
  if (found == plans_.end()) return nullptr;
  std::rotate(plans_.begin(), found, found + 1);
  return &plans_.front();
}

const AttentionPlan& AttentionPlanCache::insert(AttentionPlan plan) {
  constexpr std::size_t kCapacity = 16;
  if (plans_.size() == kCapacity) plans_.pop_back();
  return *plans_.insert(plans_.begin(), std::move(plan));
}

std::size_t packed_mask_bytes(const Extents& shape) {
  return MaskBits{.shape = score_shape("mask", shape)}.bytes();
}

PackedMask pack_mask(const View& mask, Buffer buffer, Device device, const Context& context) {
  check_mask_type(mask);
  const MaskBits bits{buffer.data, score_shape("mask", mask.shape)};
  const Strided source = strided_of("mask", mask, {kHead, kRow, kColumn}, Access::read);
  check_buffer("buffer", buffer, bits.bytes());
  check_context(context);
  if (device.kind == Device::Kind::cpu) {
    cpu::pack_mask(source, bits, context);
  } else {
    cuda::pack_mask(source, bits, device.index, context);
  }
  return {buffer, mask.shape};
}

}  // namespace rapt
