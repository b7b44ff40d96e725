// Validates `attention_weights`, as an attention call whose values are its keys.
#include <rapt/weights.hpp>

#include "core/axes.hpp"
#include "core/signature.hpp"
#include "core/weights_backend.hpp"

namespace rapt {
namespace {

AttentionInputs with_keys_as_values(AttentionInputs inputs) {
  if (inputs.page_table)
    bad_value("page_table is given, but attention_weights takes no paged keys");
  if (inputs.key_indices) {
    fail(Error::Kind::unsupported, "key_indices is given, but no fused kernel writes its weights");
  }
  check_type("q", inputs.q, kFloats);
  check_type("k", inputs.k, kFloats);
  inputs.v = inputs.k;
  return inputs;
}

AttentionOptions for_inference(AttentionOptions options) {
  options.training = options.return_max_scores = options.keeps_residual = false;
  for (const Operand& row : kOperands) {
    if (row.gradient.request.exists()) row.gradient.request.of(options) = false;
  }
  return options;
}

/// Checks the weights' shape, and lets it limit the lengths of packed sequences.
Shape fit_weights(const Extents& shape, Signature& signature) {
  const Problem& problem = signature.problem;
  const Shape found = score_shape("weights", shape);
  Extents wanted = signature.planned.q.shape.rank() == 5 ? Extents{problem.outer} : Extents{};
  wanted.push_back(problem.inner);
  wanted.push_back(found.heads == 1 ? 1 : problem.heads);
  wanted.push_back(problem.q.packed ? found.rows : problem.q.rows);
  wanted.push_back(problem.k.packed ? found.columns : problem.k.rows);
  check_shape("weights", shape, wanted);
  signature.batch.q.limit = min(signature.batch.q.limit, found.rows);
  signature.batch.k.limit = min(signature.batch.k.limit, found.columns);
  return found;
}

/// Calls `use` with the `WeightsCall`, unless there are no weights to write.
void with_call(const AttentionInputs& given, const View& weights, const AttentionOptions& options,
               const auto& use) {
  const AttentionInputs inputs = with_keys_as_values(given);
  Signature signature(inputs, for_inference(options));
  check_type("weights", weights, {inputs.q.dtype, DType::float32});
  const Shape shape = fit_weights(weights.shape, signature);
  WeightsCall call{signature.problem,
                   signature.operands(inputs, {.out = inputs.q}, /*writes_outputs=*/false),
                   strided_of("weights", weights, {kHead, kRow, kColumn}, Access::write), shape};
  call.operands.v = call.operands.out = {};
  if (shape.elements() > 0) use(call);
}

}  // namespace

std::size_t attention_weights_workspace_bytes(const AttentionInputs& inputs, const View& weights,
                                              const AttentionOptions& options) {
  std::size_t bytes = 0;
  with_call(inputs, weights, options, [&](const WeightsCall& call) {
    if (options.device.kind != Device::Kind::cpu) bytes = cuda::weights_workspace_bytes(call);
  });
  return bytes;
}

void attention_weights(const AttentionInputs& inputs, const View& weights,
                       const AttentionOptions& options, const Context& context) {
  check_context(context);
  with_call(inputs, weights, options, [&](const WeightsCall& call) {
    if (options.device.kind == Device::Kind::cpu) return cpu::attention_weights(call, context);
    cuda::attention_weights(call, context);
  });
}

}  // namespace rapt
