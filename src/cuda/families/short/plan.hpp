// Chooses the kernels for sequences whose keys all fit one tile, and divides their work.
#pragma once

#include <optional>

#include "core/problem.hpp"
#include "cuda/families/short/config.hpp"
#include "cuda/runtime/limits.hpp"

namespace rapt::cuda::short_keys {

template <class Config>
struct ShortPass {
  Config kernel;
  Schedule schedule;  ///< Without its pointers.
  StaticSchedule grid;
  int prefetching_blocks = 0;  ///< As in the kernel's parameters.
};

/// A pass that is empty here is left to the general kernels.
struct ShortChoice {
  std::optional<ShortPass<ForwardConfig>> forward;
  std::optional<ShortPass<BackwardConfig>> backward;
  /// In a varlen batch: the sequences that these kernels take. The general kernels do the rest.
  std::optional<LengthLimits> only;
  /// Forward fills `saved` for these sequences, since backward may be one that reads it.
  bool saves = true;
};

ShortChoice choose_short(const Problem& problem, const DeviceLimits& limits);

}  // namespace rapt::cuda::short_keys
