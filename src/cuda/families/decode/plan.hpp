// Whether a problem has few enough queries for the decode kernel, and how that kernel then runs.
#pragma once

#include <optional>

#include "core/problem.hpp"
#include "cuda/families/decode/config.hpp"
#include "cuda/runtime/limits.hpp"

namespace rapt::cuda {

struct DecodeChoice {
  decode::Config kernel;
  decode::Division division;
  int blocks = 0;

  std::optional<decode::MergeConfig> merge;
  int merge_blocks = 0;
  int cuts_per_warp = 1;

  /// Whether no other attention kernel has to run.
  [[nodiscard]] bool takes_all() const { return division.most_queries == 0; }
};

std::optional<DecodeChoice> choose_decode(const Problem& problem, const DeviceLimits& limits);

}  // namespace rapt::cuda
