// Tile sizes and pipeline depths for the Hopper kernels.
#pragma once

#include "cuda/plan/attention.hpp"

namespace rapt::cuda::hopper {

inline constexpr int kMaxHeadDim = 256;

ForwardConfig forward_config(const Problem& problem, const DeviceLimits& limits);
/// `dv_only` asks for the second launch, which is needed if the first does not make dV.
BackwardConfig backward_config(const Problem& problem, const DeviceLimits& limits, bool dv_only);
BiasGradientConfig bias_gradient_config(const Problem& problem, const DeviceLimits& limits,
                                        int which);

}  // namespace rapt::cuda::hopper
