// Whether a problem has few enough queries for the decode kernel, and how that kernel then runs.
#pragma once

#include <optional>
#include <vector>

#include "core/problem.hpp"
#include "cuda/families/decode/config.hpp"
#include "cuda/runtime/limits.hpp"

namespace rapt::cuda::decode {

struct DecodeChoice {
  Config kernel;
  StreamKSchedule schedule;
  int blocks = 0;

  std::optional<CombineConfig> combine;
  int combine_blocks = 0;
  int tasks_per_warp = 1;
};

/// Empty if the kernel does not take the problem. In deterministic mode there may be two launches,
/// for sequences of different lengths. With `shares_rows` the kernels take the values from the
/// first columns of the keys, which only those for latent heads can.
std::vector<DecodeChoice> choose_decode(const Problem& problem, const DeviceLimits& limits,
                                        bool shares_rows = false);

}  // namespace rapt::cuda::decode
