// Tile sizes and pipeline depths for the Hopper kernels.
#pragma once

#include "cuda/plan/attention.hpp"

namespace rapt::cuda::hopper {

inline constexpr int kMaxHeadDim = 256;

ForwardConfig forward_config(const Problem& problem, const DeviceLimits& limits);
BackwardConfig backward_config(const Problem& problem, const DeviceLimits& limits);
BiasGradientConfig bias_gradient_config(const Problem& problem, const DeviceLimits& limits,
                                        int which);

}  // namespace rapt::cuda::hopper
