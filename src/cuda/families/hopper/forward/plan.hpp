// Tile sizes and pipeline depths for the Hopper forward kernel.
#pragma once

#include <optional>

#include "core/problem.hpp"
#include "cuda/families/hopper/forward/config.hpp"
#include "cuda/runtime/limits.hpp"

namespace rapt::cuda::hopper {

/// Empty for the few problems with fp8 queries that the kernel does not take. If its `value_dim` is
/// half the output's, the kernel is launched twice. `takes_all` is false if the short-sequence or
/// the decode kernel takes some of the sequences.
std::optional<ForwardConfig> forward_config(const Problem& problem, const DeviceLimits& limits,
                                            bool takes_all);

KeyOrder key_order(const Problem& problem);

}  // namespace rapt::cuda::hopper
