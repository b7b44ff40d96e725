// Tile sizes and pipeline depths for the Hopper kernels that make gradients.
#pragma once

#include "core/problem.hpp"
#include "cuda/families/hopper/backward/config.hpp"
#include "cuda/plan/backward.hpp"

namespace rapt::cuda::hopper {

BackwardConfig backward_config(const Problem& problem, const DeviceLimits& limits);
/// The second launch, for a first that does not make dV.
BackwardConfig dv_config(const BackwardConfig& first, const Problem& problem,
                         const DeviceLimits& limits);
/// `which` is the bias whose gradient it makes, or `kNoTiledBias` for that of a captured tensor.
BiasGradientConfig bias_gradient_config(const Problem& problem, const DeviceLimits& limits,
                                        int which);

/// Leaves all but the tiles of the first items to be prepared beside the main kernel, by a fifth of
/// the blocks. They keep ahead of it even under a narrow window.
void overlap_prepare(BackwardWork& choice, const Problem& problem, const DeviceLimits& limits);

}  // namespace rapt::cuda::hopper
