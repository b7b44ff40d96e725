// Which Hopper kernels take a problem, and the tiles of those for float32 and for wide heads.
#pragma once

#include <optional>

#include "core/problem.hpp"
#include "cuda/kernels/hopper/config.hpp"
#include "cuda/runtime/limits.hpp"

namespace rapt::cuda::hopper {

inline constexpr int kWidestHead = 512;

/// wgmma exists on compute capability 9.0 alone, and the tiles count on all its shared memory.
inline bool runs_on(const DeviceLimits& limits) {
  return limits.architecture == 90 && limits.shared_bytes >= 227 * 1024 && !limits.portable_only;
}

enum class Kernels : u8 {
  none,
  usual,
  wide,  ///< A result of 64 rows, and the options, are too much for one warpgroup's registers.
};

/// Which of the 16-bit kernels take a problem.
Kernels kernels_for(const Problem& problem, const DeviceLimits& limits, int planes);

/// For two planes. Empty if the kernel does not take these head sizes.
std::optional<Float32ForwardConfig> float32_forward_config(const Problem& problem,
                                                           const DeviceLimits& limits);
WideConfig wide_config(const Problem& problem, const DeviceLimits& limits,
                       WideConfig::Result result);

}  // namespace rapt::cuda::hopper
