// Tile sizes and pipeline depths for the Hopper kernels.
#pragma once

#include "cuda/plan/attention.hpp"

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

/// Whether the usual forward kernel takes a problem. It leaves a few with fp8 queries.
bool takes_forward(const Problem& problem, const DeviceLimits& limits, int planes);
/// Whether it then sums q . k in fp8's 14 bits. The output does not show that, but the LSE would.
bool rounds_scores(const Problem& problem, const DeviceLimits& limits);
/// Its launches, each of which makes some columns of the output.
int column_blocks(const Problem& problem);
ForwardConfig forward_config(const Problem& problem, const DeviceLimits& limits);
/// For two planes. Empty if the kernel does not take these head sizes.
std::optional<Float32ForwardConfig> float32_forward_config(const Problem& problem,
                                                           const DeviceLimits& limits);
WideConfig wide_config(const Problem& problem, const DeviceLimits& limits,
                       WideConfig::Result result);

}  // namespace rapt::cuda::hopper
