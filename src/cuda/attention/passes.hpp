// The launches of forward and backward.
#pragma once

#include "cuda/attention/call.hpp"
#include "cuda/plan/attention.hpp"

namespace rapt::cuda {

void run_forward(Call& call, const Problem& problem, const AttentionChoice& choice,
                 const Operands& operands);

void run_backward(Call& call, const Problem& problem, const BackwardChoice& choice,
                  const Operands& operands, const GradientOperands& gradients);

}  // namespace rapt::cuda
