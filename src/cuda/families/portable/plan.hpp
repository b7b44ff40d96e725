// Tile sizes for the portable kernels.
#pragma once

#include "core/problem.hpp"
#include "cuda/families/portable/config.hpp"
#include "cuda/runtime/limits.hpp"

namespace rapt::cuda::portable {

ForwardConfig forward_config(const Problem& problem, const DeviceLimits& limits, int terms);
BackwardConfig backward_config(const Problem& problem, const DeviceLimits& limits, int terms);
/// The second launch, for a first that does not compute dV.
BackwardConfig dv_config(BackwardConfig config, const DeviceLimits& limits);
BiasGradientConfig bias_gradient_config(const Problem& problem, int terms);

}  // namespace rapt::cuda::portable
