// What the choices of tiles for the Hopper kernels have in common.
#pragma once

#include <algorithm>
#include <cmath>
#include <initializer_list>
#include <string>

#include "cuda/kernels/hopper/config.hpp"
#include "cuda/plan/band.hpp"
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

/// Deepens one ring as far as `most`, while the whole still fits.
template <class Config>
void deepen(Config& config, int Config::*stages, int most, const DeviceLimits& limits) {
  while (config.*stages < most) {
    ++(config.*stages);
    if (!fits(config, limits)) {
      --(config.*stages);
      return;
    }
  }
}

template <class Config>
Config for_problem(const Problem& problem, int tiled_bias) {
  return {.scores = score_options(problem, tiled_bias),
          .head_dim = padded_columns(problem.head_dim),
          .value_dim = padded_columns(problem.value_dim)};
}

/// Options that need registers beyond those of the fragments.
inline bool is_heavy(const ScoreOptions& scores) {
  return scores.dropout || !scores.program.is_identity() ||
         std::ranges::any_of(scores.bias, [](const BiasOption& bias) {
           return bias.access == BiasAccess::per_key || bias.access == BiasAccess::strided;
         });
}

struct Candidate {
  int consumers;
  double
      warpgroup_time;  ///< For 64 rows of the side that they divide, as measured on long sequences.
};

/// More consumers are faster, but make larger tiles, and so fewer and less full ones.
/// `idle_cost` is that of a consumer without rows, relative to a busy one. A tile takes the
/// warpgroups of `group` query heads, for each of the `heads`. Only forward `has_last_wave`.
inline int best_consumers(std::initializer_list<Candidate> candidates, const Problem& problem,
                          const Side& side, int heads, double idle_cost, const DeviceLimits& limits,
                          int group = 1, bool has_last_wave = false) {
  // A sequence's bits depend on its tiles, which must then not depend on the rest of the batch.
  if (problem.deterministic)
    return std::ranges::min(candidates, {}, &Candidate::warpgroup_time).consumers;
  const int warpgroups = std::max(ceil_div(mean_rows(problem, side), kWarpgroupRows), 1);
  const bool even = !problem.varlen() && !problem.mask && !is_banded(problem);
  const auto time_of = [&](const Candidate& candidate) {
    const double all_warpgroups = 1.0 * warpgroups * group;
    // Where lengths vary, a sequence's last tile is half empty on average.
    const double tiles =
        side.packed
            ? std::max((all_warpgroups + (candidate.consumers - 1) / 2.0) / candidate.consumers,
                       1.0)
            : std::ceil(all_warpgroups / candidate.consumers);
    const double work_tiles = tiles * heads * problem.sequences();
    const double waves = work_tiles / limits.multiprocessors;
    double rounds = even ? std::ceil(waves) : std::max(waves, 1.0);
    if (has_last_wave && !problem.varlen() && (!problem.mask || waves < 2))
      rounds = rounds_of(problem, static_cast<i64>(work_tiles), limits.multiprocessors);
    const double busy = all_warpgroups / tiles;
    return rounds * candidate.warpgroup_time * (busy + idle_cost * (candidate.consumers - busy));
  };
  return std::ranges::min(candidates, {}, time_of).consumers;
}

}  // namespace rapt::cuda::hopper
