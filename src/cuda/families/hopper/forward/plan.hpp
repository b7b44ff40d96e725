// Tile sizes and pipeline depths for the Hopper forward kernel.
#pragma once

#include <optional>

#include "core/problem.hpp"
#include "cuda/families/hopper/forward/config.hpp"
#include "cuda/runtime/limits.hpp"

namespace rapt::cuda::hopper {

/// Empty for the few problems with fp8 queries that the kernel leaves.
/// Its `value_dim` may be a part of the output's, which then takes a launch for each part.
/// Unless it `takes_all` the sequences, another kernel has some.
std::optional<ForwardConfig> forward_config(const Problem& problem, const DeviceLimits& limits,
                                            bool takes_all);

KeyOrder key_order(const Problem& problem);

}  // namespace rapt::cuda::hopper
