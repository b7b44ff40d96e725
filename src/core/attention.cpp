#include <rapt/attention.hpp>

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include <rapt/shapes.hpp>

#include "core/backend.hpp"
#include "core/check.hpp"
#include "core/operand_table.hpp"
#include "core/signature.hpp"

namespace rapt {
namespace {

constexpr std::size_t kCachedPlans = 16;

static_assert(packed_mask_size(std::array<i64, 4>{2, 3, 70, 129}) ==
              MaskBits{.shape = {1, 2, 3, 70, 129}}.bytes());

std::unique_ptr<Backend> plan_backend(const Problem& problem) {
  const bool on_cpu = problem.device.kind == Device::Kind::cpu;
  return on_cpu ? cpu::plan_attention(problem) : cuda::plan_attention(problem);
}

}  // namespace

struct AttentionPlan::State {
  State(const AttentionInputs& inputs, const AttentionOptions& options)
      : signature(inputs, options), backend(plan_backend(signature.problem)) {}

  Signature signature;
  std::unique_ptr<const Backend> backend;
};

AttentionPlan::AttentionPlan(const AttentionInputs& inputs, const AttentionOptions& options)
    : state_(std::make_shared<const State>(inputs, options)) {}

Extents AttentionPlan::out_shape() const { return state_->signature.out.shape; }

DType AttentionPlan::out_dtype() const { return state_->signature.out.dtype; }

Extents AttentionPlan::lse_shape() const { return state_->signature.lse_shape; }

std::size_t AttentionPlan::saved_bytes() const {
  return state_->signature.problem.training ? state_->backend->saved_bytes() : 0;
}

std::size_t AttentionPlan::forward_workspace_bytes() const {
  return state_->backend->forward_workspace_bytes(nullptr);
}

std::size_t AttentionPlan::backward_workspace_bytes() const {
  if (!state_->signature.problem.training) return 0;
  return state_->backend->backward_workspace_bytes(nullptr, nullptr);
}

std::size_t AttentionPlan::forward_workspace_bytes(const AttentionInputs& inputs,
                                                   const AttentionOutputs& outputs) const {
  const Operands operands = state_->signature.operands(inputs, outputs, /*writes_outputs=*/true);
  return state_->backend->forward_workspace_bytes(&operands);
}

std::size_t AttentionPlan::backward_workspace_bytes(const AttentionInputs& inputs,
                                                    const AttentionOutputs& outputs,
                                                    const AttentionGradients& gradients) const {
  const GradientOperands gradient_operands = state_->signature.operands(gradients);
  const Operands operands = state_->signature.operands(inputs, outputs, /*writes_outputs=*/false);
  return state_->backend->backward_workspace_bytes(&operands, &gradient_operands);
}

std::string AttentionPlan::explain() const { return state_->backend->explain(); }

bool AttentionPlan::matches(const AttentionInputs& inputs, const AttentionOptions& options) const {
  // The two zeros are equal, but as a scale they give gradients of different signs.
  const auto sign = [](const AttentionOptions& of) { return std::signbit(of.scale.value_or(0)); };
  const Signature& signature = state_->signature;
  const AttentionInputs& planned = signature.planned;
  bool same = options == signature.options && sign(options) == sign(signature.options);
  for_each_operand([&](const Operand& row, std::size_t /*index*/) {
    const View* const a = row.input.in(inputs);
    const View* const b = row.input.in(planned);
    same = same &&
           (a == nullptr || b == nullptr ? a == b : a->dtype == b->dtype && a->shape == b->shape);
  });
  const auto& a = inputs.packed_mask;
  const auto& b = planned.packed_mask;
  return same && (a && b ? a->shape == b->shape : !a && !b);
}

void AttentionPlan::forward(const AttentionInputs& inputs, const AttentionOutputs& outputs,
                            const Context& context) const {
  const Backend& backend = *state_->backend;
  const Operands operands = state_->signature.operands(inputs, outputs, /*writes_outputs=*/true);
  check_context(context);
  check_buffer("saved", outputs.saved, saved_bytes());
  check_buffer("workspace", context.workspace, backend.forward_workspace_bytes(&operands));
  backend.forward(operands, context);
}

void AttentionPlan::backward(const AttentionInputs& inputs, const AttentionOutputs& outputs,
                             const AttentionGradients& gradients, const Context& context) const {
  const Backend& backend = *state_->backend;
  const GradientOperands gradient_operands = state_->signature.operands(gradients);
  const Operands operands = state_->signature.operands(inputs, outputs, /*writes_outputs=*/false);
  check_context(context);
  if (outputs.saved.data != nullptr) {
    check_buffer("saved", outputs.saved, saved_bytes());
  } else if (!outputs.lse && saved_bytes() > 0) {
    bad_value("saved and lse are both missing, but backward needs one of them");
  }
  check_buffer("workspace", context.workspace,
               backend.backward_workspace_bytes(&operands, &gradient_operands));
  backend.backward(operands, gradient_operands, context);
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
  if (plans_.size() == kCachedPlans) plans_.pop_back();
  return *plans_.insert(plans_.begin(), std::move(plan));
}

std::size_t packed_mask_bytes(const Extents& shape) {
  return MaskBits{.shape = score_shape("mask", shape)}.bytes();
}

PackedMask pack_mask(const View& mask, Buffer buffer, Device device, const Context& context) {
  check_mask_type(mask);
  const MaskBits bits{buffer.data, score_shape("mask", mask.shape)};
  const Strided source =
      strided_of("mask", mask, {&Strided::head, &Strided::row, &Strided::column}, Access::read);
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
