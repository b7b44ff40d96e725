// Tile sizes and pipeline depths for the Hopper kernels.
#pragma once

#include "cuda/plan/attention.hpp"

namespace rapt::cuda::hopper {

inline constexpr int kWidestHead = 512;

/// wgmma exists on compute capability 9.0 alone, and the tiles count on all its shared memory.
inline bool runs_on(const DeviceLimits& limits) {
  return limits.architecture == 90 && limits.shared_bytes >= 227 * 1024 && !limits.portable_only;
}

/// Whether a result of 64 rows, and the options, are too much for one warpgroup's registers.
bool needs_wide_kernels(const Problem& problem);

ForwardConfig forward_config(const Problem& problem, const DeviceLimits& limits);
/// For two planes. Empty if the kernel does not take these head sizes.
std::optional<Float32ForwardConfig> float32_forward_config(const Problem& problem,
                                                           const DeviceLimits& limits);
BackwardConfig backward_config(const Problem& problem, const DeviceLimits& limits);
/// The second launch, for a first that does not make dV.
BackwardConfig dv_config(BackwardConfig config, const DeviceLimits& limits);
BiasGradientConfig bias_gradient_config(const Problem& problem, const DeviceLimits& limits,
                                        int which);
WideConfig wide_config(const Problem& problem, const DeviceLimits& limits,
                       WideConfig::Result result);

}  // namespace rapt::cuda::hopper
