// Forward mode on a GPU, as one more forward pass that `run_forward` can run.
#pragma once

#include "core/tangent_backend.hpp"
#include "cuda/attention/plan.hpp"

namespace rapt::cuda {

/// A pure function, whose result borrows `problem` and `tangents`. Null `tangents` stand for ones
/// that are laid out like their tensors.
Schemes tangent_schemes(const TangentProblem& problem, const DeviceLimits& limits,
                        const Operands* tangents = nullptr);

}  // namespace rapt::cuda
