// What surrounds the families' launches: staged tensors, `saved`, and float32's two schemes.

#include <algorithm>

#include "cuda/attention/float32_output.hpp"
#include "cuda/attention/plan.hpp"
#include "cuda/attention/saved.hpp"

namespace rapt::cuda {
namespace {

/// Queues the wide-range scheme's forward pass, to run if only dO needs that scheme. Returns its
/// results, which are in the workspace.
RowResults repeat_forward(const ForwardCall& backward, const Scheme& scheme) {
  const auto& [call, problem, operands, all_inputs, results] = backward;
  Inputs inputs = all_inputs.only_for(TooWide::kOnlyDout);
  Shape shape = Shapes(problem).out;
  shape.columns = padded_columns(shape.columns);
  ForwardCall forward{call, problem, operands, inputs};
  forward.results.out = contiguous(call.take<float>(shape.elements()), shape, Scalar::float32);
  const Saved saved(problem);
  saved.locate(call.take<std::byte>(static_cast<i64>(saved.bytes())), forward.results);
  for (const ForwardOffer& offer : scheme.forward) offer.launch(forward);
  return forward.results;
}

}  // namespace

void run_forward(Call& call, const Problem& problem, const Schemes& schemes,
                 const Operands& operands) {
  Inputs inputs(call, problem, operands, {});
  ForwardCall forward{call, problem, operands, inputs, {.lse = operands.lse}};
  StagedOutputs outputs(call);
  std::optional<Float32Output> float32_output;
  const Shape shape = Shapes(problem).out;
  if (operands.out.type == problem.out_type()) {
    forward.results.out = outputs.add(operands.out, shape);
  } else {
    float32_output.emplace(call, problem.out_type(), operands.out, shape, forward.results);
  }
  if (std::ranges::any_of(schemes.front().backward, &BackwardOffer::reads_saved)) {
    Saved(problem).locate(operands.saved, forward.results);
  }
  inputs.for_each_scheme(schemes, [&](const Scheme& scheme) {
    const bool other = operands.lse.present && !scheme.forward_with_lse.empty();
    for (const auto& offer : other ? scheme.forward_with_lse : scheme.forward) {
      offer.launch(forward);
    }
  });
  outputs.copy_back();
  if (float32_output) float32_output->write();
}

void run_backward(Call& call, const Problem& problem, const Schemes& schemes,
                  const Operands& operands, const GradientOperands& gradients) {
  Inputs inputs(call, problem, operands, gradients.dout);
  const Shapes shapes(problem);
  const RowResults results{.out = staged_input(call, operands.out, shapes.out),
                           .lse = operands.lse};
  BackwardCall backward{{call, problem, operands, inputs, results}, gradients};
  StagedOutputs outputs(call);
  backward.gradients.dq = outputs.add(gradients.dq, shapes.q);
  backward.gradients.dk = outputs.add(gradients.dk, shapes.k);
  backward.gradients.dv = outputs.add(gradients.dv, shapes.v);
  Saved(problem).locate(operands.saved, backward.results);
  inputs.for_each_scheme(schemes, [&](const Scheme& scheme) {
    // Forward could not know of dO. If it took the other scheme, its scores were rounded
    // differently, and these kernels need statistics of their own. Without `saved`, the given LSE
    // has to do, as these keys may be just some of a row's.
    if (&scheme != schemes.data() && (operands.saved != nullptr || call.is_dry_run())) {
      backward.repeated = repeat_forward(backward, scheme);
    }
    for (const BackwardOffer& offer : scheme.backward) offer.launch(backward);
  });
  outputs.copy_back();
}

}  // namespace rapt::cuda
