// Tile sizes and pipeline depths for the Hopper kernels that compute gradients.
#pragma once

#include "cuda/families/hopper/backward/config.hpp"
#include "cuda/plan/backward.hpp"

namespace rapt::cuda::hopper {

BackwardConfig backward_config(const Problem& problem, const DeviceLimits& limits);
/// The second launch, for a first that does not compute dV.
BackwardConfig dv_config(const BackwardConfig& first, const Problem& problem,
                         const DeviceLimits& limits);
/// `which` is the bias whose gradient it computes, or `kNoTiledBias` for that of a captured tensor.
BiasGradientConfig bias_gradient_config(const Problem& problem, const DeviceLimits& limits,
                                        int which);

/// Overlaps prepare_backward with the main kernel, by programmatic dependent launch. Only the
/// queries of the first work tiles are prepared beforehand. A fifth of the SMs do the rest while
/// the main kernel runs, and stay ahead of it even under a narrow window.
void overlap_prepare(BackwardWork& pass, const Problem& problem, const DeviceLimits& limits);

}  // namespace rapt::cuda::hopper
