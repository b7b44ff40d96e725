// Balances the last wave of the Hopper forward kernel, by split-KV or by sorting: see `LastWave`.
#pragma once

#include "cuda/plan/work.hpp"

namespace rapt::cuda {

/// How long `blocks` CTAs take for `count` work tiles at best, in units of the longest work tile.
double rounds_of(const Problem& problem, i64 count, int blocks);

/// Chooses the last wave of `work`, and adds the work tiles and CTAs that its splits need.
LastWave plan_last_wave(const Problem& problem, const DeviceLimits& limits, Grid grid,
                        TiledWork& work);

}  // namespace rapt::cuda
