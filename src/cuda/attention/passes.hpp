// The launches of forward and backward.
#pragma once

#include "cuda/attention/staging.hpp"
#include "cuda/plan/attention.hpp"

namespace rapt::cuda {

void run_forward(Call& call, const Problem& problem, const AttentionChoice& choice,
                 const Operands& operands);

/// The choice was made for training.
void run_backward(Call& call, const Problem& problem, const AttentionChoice& choice,
                  const Operands& operands, const GradientOperands& gradients);

void sum_parts(Call& call, const SumPartsParams& params);

}  // namespace rapt::cuda
