// Evens out the end of the Hopper forward pass, where blocks would run out of items at different
// times: see `LastWave`.
#pragma once

#include "cuda/plan/work.hpp"

namespace rapt::cuda {

/// How long `blocks` take for so many items with the best tail, in units of the longest item.
double rounds_of(const Problem& problem, i64 items, int blocks);

/// Chooses the tail of `work`, and adds the items and blocks that its parts need.
LastWave plan_last_wave(const Problem& problem, const DeviceLimits& limits, Grid grid,
                        TiledWork& work);

}  // namespace rapt::cuda
