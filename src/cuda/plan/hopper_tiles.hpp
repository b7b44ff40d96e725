// What the tile-size heuristics of the Hopper kernels have in common.
#pragma once

#include <algorithm>
#include <cmath>
#include <initializer_list>
#include <string>

#include "cuda/kernels/hopper/config.hpp"
#include "cuda/plan/last_wave.hpp"
#include "cuda/plan/scores.hpp"
#include "cuda/plan/work.hpp"

namespace rapt::cuda::hopper {

/// wgmma exists on compute capability 9.0 alone, and the tiles count on all its shared memory.
inline bool runs_on(const DeviceLimits& limits) {
  return limits.architecture == 90 && limits.shared_bytes >= 227 * 1024 && !limits.portable_only;
}

inline std::string title() {
  return "Hopper kernels (wgmma, TMA), since the GPU has compute capability 9.0";
}

/// Whether one warpgroup has the registers for 64 rows of a result, and for the options.
inline bool fits_one_warpgroup(const Problem& problem) {
  return widest_head(problem) <= (option_count(problem) >= 3 ? 224 : 256);
}

template <class Config>
bool fits(const Config& config, const DeviceLimits& limits) {
  return config.shared_bytes() <= limits.shared_bytes_each(config.groups.blocks_per_sm());
}

/// Adds stages to one pipeline, up to `most`, while shared memory has room.
template <class Config>
void deepen(Config& config, int Config::*stages, int most, const DeviceLimits& limits) {
  Config deeper = config;
  while (++(deeper.*stages) <= most && fits(deeper, limits)) config = deeper;
}

template <class Config>
Config for_problem(const Problem& problem, int tiled_bias) {
  return {.scores = score_options(problem, tiled_bias),
          .head_dim = padded_columns(problem.head_dim),
          .value_dim = padded_columns(problem.value_dim)};
}

/// Whether there are options that need registers beyond those of the fragments.
inline bool is_heavy(const ScoreOptions& scores) {
  return scores.dropout || !scores.program.is_identity() ||
         std::ranges::any_of(scores.bias, [](const BiasOption& bias) {
           return bias.access == BiasAccess::per_key || bias.access == BiasAccess::strided;
         });
}

struct Candidate {
  int consumers;
  double warpgroup_time;  ///< The relative time for 64 rows, as measured on long sequences.
};

/// More consumers are faster, but make larger work tiles, and so fewer and less full ones.
/// `idle_cost` is the time of a consumer without rows, relative to a busy one. For each of `heads`,
/// work tiles pack the rows of `group` query heads. Only forward `has_last_wave`, which it may
/// split.
inline int best_consumers(std::initializer_list<Candidate> candidates, const Problem& problem,
                          const Side& side, int heads, double idle_cost, const DeviceLimits& limits,
                          int group = 1, bool has_last_wave = false) {
  // A sequence's bits depend on its tiles, which must then not depend on the rest of the batch.
  if (problem.deterministic)
    return std::ranges::min(candidates, {}, &Candidate::warpgroup_time).consumers;
  const int warpgroups = std::max(ceil_div(mean_rows(problem, side), kWarpgroupRows), 1);
  const bool equal_work_tiles = !problem.varlen() && !problem.mask && !is_banded(problem);
  const auto time_of = [&](const Candidate& candidate) {
    const double all_warpgroups = 1.0 * warpgroups * group;
    // Where lengths vary, a sequence's last tile is half empty on average.
    const double tiles =
        side.packed
            ? std::max((all_warpgroups + (candidate.consumers - 1) / 2.0) / candidate.consumers,
                       1.0)
            : std::ceil(all_warpgroups / candidate.consumers);
    const double work_tiles = tiles * heads * problem.sequences();
    const double per_sm = work_tiles / limits.multiprocessors;
    double waves = equal_work_tiles ? std::ceil(per_sm) : std::max(per_sm, 1.0);
    if (has_last_wave && !problem.varlen() && (!problem.mask || per_sm < 2))
      waves = SplitKvModel(problem, static_cast<i64>(work_tiles), limits.multiprocessors).waves();
    // Splits can fill the GPU, if the sequences turn out long enough for that to matter.
    if (has_last_wave && may_split_varlen(problem, limits)) waves = std::max(per_sm, 0.25);
    const double busy = all_warpgroups / tiles;
    return waves * candidate.warpgroup_time * (busy + idle_cost * (candidate.consumers - busy));
  };
  return std::ranges::min(candidates, {}, time_of).consumers;
}

}  // namespace rapt::cuda::hopper
