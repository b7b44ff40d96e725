// Validates a call of forward mode, and runs it on a back end.
#include <rapt/tangent.hpp>

#include <algorithm>
#include <string>

#include "core/signature.hpp"
#include "core/tangent_backend.hpp"

namespace rapt {
namespace {

std::string name_of(const TangentOperand& tangent) {
  return std::string("the tangent of ") + kOperands.at(tangent.row).label;
}

/// The options under which the score program holds the derivatives that these tangents need.
AttentionOptions differentiating(const AttentionInputs& inputs, const AttentionTangents& tangents,
                                 AttentionOptions options) {
  if (inputs.page_table) bad_value("page_table is given, but a paged cache has no tangents");
  if (inputs.k.dtype == DType::float8_e4m3) {
    bad_type("k has dtype float8_e4m3, but fp8 has no tangents");
  }
  if (inputs.key_indices) {
    fail(Error::Kind::unsupported, "key_indices is given, but no fused kernel has its tangents");
  }
  options.training = true;
  for (const TangentOperand& tangent : kTangentOperands) {
    const Operand& row = kOperands.at(tangent.row);
    const bool given = tangent.view.of(tangents).has_value();
    if (given && row.input.in(inputs) == nullptr) {
      bad_value(name_of(tangent), " is given, but ", row.label, " is not");
    }
    if (row.gradient.request.exists()) row.gradient.request.of(options) = given;
  }
  return options;
}

}  // namespace

struct AttentionTangentPlan::State {
  State(const AttentionInputs& inputs, const AttentionTangents& tangents,
        const AttentionOptions& options)
      : planned(tangents),
        primal(inputs, options),
        signature(inputs, differentiating(inputs, tangents, options)) {
    signature.problem.training = options.training;
    const TangentProblem problem{signature.problem, tangents.q.has_value(), tangents.k.has_value(),
                                 tangents.v.has_value()};
    backend = options.device.kind == Device::Kind::cpu ? cpu::plan_tangent(problem)
                                                       : cuda::plan_tangent(problem);
    if (!backend->writes_outputs()) forward.emplace(inputs, options);
  }

  /// The tangents, converted as the tensors that they belong to are.
  [[nodiscard]] Operands operands_of(const AttentionTangents& tangents, AttentionInputs inputs,
                                     AttentionOutputs outputs) const {
    for (const TangentOperand& tangent : kTangentOperands) {
      const std::optional<View>& view = tangent.view.of(tangents);
      if (!view && !tangent.view.of(planned)) continue;
      const std::string name = name_of(tangent);
      check_presence(name, view.has_value(), tangent.view.of(planned).has_value());
      const Operand& row = kOperands.at(tangent.row);
      const View& like = *row.input.in(signature.planned);
      check_like(name, *view, like.shape, like.dtype);
      checked_strides(name, *view, Access::read);
      if (row.axes == Operand::Axes::any) check_contiguous(name, *view, Access::read);
      row.input.set(inputs, *view);
    }
    const auto check_result = [](const char* name, const View& view, const View& like) {
      check_like(name, view, like.shape, like.dtype);
      checked_strides(name, view, Access::write);
    };
    check_result("the tangent of out", outputs.out = tangents.out, signature.out);
    outputs.lse = tangents.lse;
    if (outputs.lse) {
      check_result("the tangent of lse", *tangents.lse,
                   {nullptr, DType::float32, signature.lse_shape});
    }
    Operands operands = signature.operands(inputs, outputs, /*writes_outputs=*/true);
    if (!tangents.q) operands.q = {};
    if (!tangents.k) operands.k = {};
    if (!tangents.v) operands.v = {};
    if (!tangents.bias) operands.bias[0] = {};
    if (!tangents.second_bias) operands.bias[1] = {};
    if (!tangents.sinks) operands.sinks = {};
    return operands;
  }

  AttentionTangents planned;  ///< Only presence counts.
  Signature primal;           ///< With the caller's options.
  Signature signature;
  std::unique_ptr<const TangentBackend> backend;
  std::optional<AttentionPlan> forward;  ///< Unless the back end writes the outputs.
};

AttentionTangentPlan::AttentionTangentPlan(const AttentionInputs& inputs,
                                           const AttentionTangents& tangents,
                                           const AttentionOptions& options)
    : state_(std::make_shared<const State>(inputs, tangents, options)) {}

Extents AttentionTangentPlan::out_shape() const { return state_->primal.out.shape; }

DType AttentionTangentPlan::out_dtype() const { return state_->primal.out.dtype; }

Extents AttentionTangentPlan::lse_shape() const { return state_->primal.lse_shape; }

std::size_t AttentionTangentPlan::saved_bytes() const {
  return state_->primal.problem.training ? state_->backend->saved_bytes() : 0;
}

std::size_t AttentionTangentPlan::workspace_bytes(const AttentionInputs& inputs,
                                                  const AttentionOutputs& outputs,
                                                  const AttentionTangents& tangents) const {
  const Operands operands = state_->signature.operands(inputs, outputs, /*writes_outputs=*/true);
  return std::max(
      state_->backend->workspace_bytes(operands, state_->operands_of(tangents, inputs, outputs)),
      state_->forward ? state_->forward->forward_workspace_bytes(inputs, outputs) : 0);
}

std::string AttentionTangentPlan::explain() const {
  const std::string own = state_->backend->explain();
  return state_->forward ? state_->forward->explain() + "\nand then, for the tangents: " + own
                         : own;
}

std::string_view AttentionTangentPlan::family() const { return state_->backend->family(); }

bool AttentionTangentPlan::matches(const AttentionInputs& inputs, const AttentionTangents& tangents,
                                   const AttentionOptions& options) const {
  const auto is_same = [&](const TangentOperand& tangent) {
    return tangent.view.of(tangents).has_value() == tangent.view.of(state_->planned).has_value();
  };
  return std::ranges::all_of(kTangentOperands, is_same) && state_->primal.matches(inputs, options);
}

void AttentionTangentPlan::forward(const AttentionInputs& inputs, const AttentionOutputs& outputs,
                                   const AttentionTangents& tangents,
                                   const Context& context) const {
  const Operands operands = state_->signature.operands(inputs, outputs, /*writes_outputs=*/true);
  const Operands tangent_operands = state_->operands_of(tangents, inputs, outputs);
  check_buffer("saved", outputs.saved, saved_bytes());
  check_context(context, state_->backend->workspace_bytes(operands, tangent_operands));
  if (state_->forward) state_->forward->forward(inputs, outputs, context);
  state_->backend->run(operands, tangent_operands, context);
}

}  // namespace rapt
