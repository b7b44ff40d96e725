// The launches of the kernels for short sequences. Each function does nothing if the choice lacks
// its kernel, and returns which sequences of a ragged batch the other kernels have to leave out.
#pragma once

#include "cuda/attention/inputs.hpp"
#include "cuda/attention/schedules.hpp"

namespace rapt::cuda {

LengthLimits run_short_forward(Call& call, const Problem& problem, const ShortChoice& choice,
                               const Operands& operands, Inputs& inputs, const RowResults& results);

/// `out`, dQ, dK and dV have layouts that the kernels can use.
LengthLimits run_short_backward(Call& call, const Problem& problem, const ShortChoice& choice,
                                const Operands& operands, Inputs& inputs, const Strided& out,
                                const GradientOperands& gradients);

}  // namespace rapt::cuda
