// The launches of forward and backward.
#pragma once

#include "cuda/attention/inputs.hpp"
#include "cuda/attention/plan.hpp"

namespace rapt::cuda {

void run_forward(Call& call, const Problem& problem, const AttentionChoice& choice,
                 const Operands& operands);

/// Queues the forward kernel of the wide-range set, to run if only dO needs that set. Returns its
/// results, which are in the workspace.
RowResults repeat_forward(Call& call, const Problem& problem, const ForwardChoice& forward,
                          const Operands& operands, const Inputs& all_inputs);

/// The choice was made for training.
void run_backward(Call& call, const Problem& problem, const AttentionChoice& choice,
                  const Operands& operands, const GradientOperands& gradients);

void sum_parts(Call& call, const SumPartsParams& params);

}  // namespace rapt::cuda
