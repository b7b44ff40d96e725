// A warp issues its instructions one after another, and one consumer's softmax takes longer than
// its products. So these kernels run fastest with as many consumers as the registers allow, even
// at the price of narrow tiles: four up to head size 64, three up to 128, and two beyond. Backward
// holds two results, and has one consumer fewer. Shared memory then goes to deeper rings.

#include "cuda/plan/hopper.hpp"

#include <algorithm>
#include <cmath>
#include <initializer_list>

#include "cuda/plan/scores.hpp"
#include "cuda/plan/work.hpp"

namespace rapt::cuda::hopper {
namespace {

/// Each block on a multiprocessor also takes 1 KB for the system.
template <class Config>
bool fits(const Config& config, const DeviceLimits& limits) {
  const int blocks = config.groups.blocks_per_sm();
  return (config.shared_bytes() + 1024) * blocks <= limits.shared_bytes + 1024;
}

/// Deepens one ring as far as `most`, while the whole still fits.
template <class Config>
void deepen(Config& config, int Config::*slots, int most, const DeviceLimits& limits) {
  while (config.*slots < most) {
    ++(config.*slots);
    if (!fits(config, limits)) {
      --(config.*slots);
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
bool is_heavy(const ScoreOptions& scores) {
  return scores.dropout || scores.softcap || scores.alibi ||
         std::ranges::any_of(scores.bias, [](const BiasOption& bias) {
           return bias.access == BiasAccess::per_key || bias.access == BiasAccess::strided;
         });
}

struct Candidate {
  int consumers;
  double slab_time;  ///< For 64 rows of the side that they divide, as measured on long sequences.
};

/// More consumers are faster, but make larger tiles, and so fewer and less full ones.
/// `idle_cost` is that of a consumer without rows, relative to a busy one.
int best_consumers(std::initializer_list<Candidate> candidates, const Problem& problem,
                   const Side& side, int heads, double idle_cost, const DeviceLimits& limits) {
  // A sequence's bits depend on its tiles, which must then not depend on the rest of the batch.
  if (problem.deterministic)
    return std::ranges::min(candidates, {}, &Candidate::slab_time).consumers;
  const int slabs = std::max(ceil_div(mean_rows(problem, side), kSlabRows), 1);
  const bool even = !problem.ragged() && !problem.mask && !is_banded(problem);
  const auto time_of = [&](const Candidate& candidate) {
    const int tiles = ceil_div(slabs, candidate.consumers);
    const double waves = 1.0 * tiles * heads * problem.sequences() / limits.multiprocessors;
    const double busy = 1.0 * slabs / tiles;
    return (even ? std::ceil(waves) : std::max(waves, 1.0)) * candidate.slab_time *
           (busy + idle_cost * (candidate.consumers - busy));
  };
  return std::ranges::min(candidates, {}, time_of).consumers;
}

int forward_consumers(const Problem& problem, const DeviceLimits& limits) {
  const auto best = [&](std::initializer_list<Candidate> candidates) {
    return best_consumers(candidates, problem, problem.q, problem.heads, 0.7, limits);
  };
  const int widest = widest_head(problem);
  if (widest > 128) return 2;
  if (is_one_slab(problem, problem.q)) return 1;
  if (widest > 64) return best({{2, widest > 96 ? 1.07 : 1.2}, {3, 1}});
  return best({{2, 1.2}, {3, 1.05}, {4, 1}});
}

void deepen_rings(BackwardConfig& config, const DeviceLimits& limits) {
  config.kv_slots = config.step_slots = 1;
  deepen(config, &BackwardConfig::step_slots, 3, limits);
  deepen(config, &BackwardConfig::kv_slots, 2, limits);
  deepen(config, &BackwardConfig::step_slots, 4, limits);
}

}  // namespace

bool needs_wide_kernels(const Problem& problem) {
  return widest_head(problem) > (option_count(problem) >= 3 ? 224 : 256);
}

ForwardConfig forward_config(const Problem& problem, const DeviceLimits& limits) {
  auto config = for_problem<ForwardConfig>(problem, first_matrix_bias(problem));
  const int consumers = forward_consumers(problem, limits);
  const bool heavy = is_heavy(config.scores);
  config.groups = {consumers, consumers > 2 ? 32 : 40};
  const bool room_for_128 = consumers == 2 ? config.value_dim <= (heavy ? 128 : 160)
                                           : consumers == 3 && widest_head(problem) <= 64 && !heavy;
  config.tile_keys = room_for_128 && !is_one_slab(problem, problem.k) ? 128 : 64;
  config.peeled = is_plain(config.scores) && consumers % 2 == 0 && widest_head(problem) <= 128;

  config.q_slots = 1;
  config.kv_slots = 3;
  config.bias_slots = config.bias_tile().bytes() > 0 ? 1 : 0;
  if (!fits(config, limits)) config.tile_keys = 64;
  const auto deepen_bias = [&](int most) {
    if (config.bias_slots > 0) deepen(config, &ForwardConfig::bias_slots, most, limits);
  };
  deepen_bias(2);
  deepen(config, &ForwardConfig::kv_slots, 4, limits);
  deepen(config, &ForwardConfig::q_slots, 2, limits);
  deepen(config, &ForwardConfig::kv_slots, 8, limits);
  deepen_bias(3);
  return config;
}

std::optional<Float32ForwardConfig> float32_forward_config(const Problem& problem,
                                                           const DeviceLimits& limits) {
  auto config = for_problem<Float32ForwardConfig>(problem, kNoTiledBias);
  if (widest_head(problem) > 128 || config.head_dim % 16 != 0 || config.value_dim % 16 != 0)
    return {};
  config.groups = {2, 40};
  if (widest_head(problem) <= 64 && is_plain(config.scores) && mean_rows(problem, problem.q) > 256)
    config.groups = {3, 32};
  deepen(config, &Float32ForwardConfig::kv_slots, 4, limits);
  return config;
}

BackwardConfig backward_config(const Problem& problem, const DeviceLimits& limits) {
  auto config = for_problem<BackwardConfig>(problem, first_matrix_bias(problem));
  const int widest = widest_head(problem);
  config.groups = {2, widest > 96 && option_count(problem) >= 3 ? 24 : 40};
  if (widest <= 64 && is_one_slab(problem, problem.k)) {
    config.groups = {1, 56};
  } else if (widest <= 64 && is_plain(config.scores) &&
             best_consumers({{2, 1.16}, {3, 1}}, problem, problem.k, problem.kv_heads, 1, limits) ==
                 3) {
    config.groups = {3, 32};
  }
  config.makes_dv = config.stages_dq = widest <= 128;
  config.kv_slots = config.step_slots = 1;
  if (!fits(config, limits)) config.scores = score_options(problem, kNoTiledBias);
  deepen_rings(config, limits);
  return config;
}

BackwardConfig dv_config(BackwardConfig config, const DeviceLimits& limits) {
  config.makes_dk_dq = false;
  config.makes_dv = true;
  config.groups = {2, 40};
  deepen_rings(config, limits);
  return config;
}

BiasGradientConfig bias_gradient_config(const Problem& problem, const DeviceLimits& limits,
                                        int which) {
  auto config = for_problem<BiasGradientConfig>(problem, which);
  const bool small = mean_rows(problem, problem.q) <= kSlabRows && widest_head(problem) <= 64;
  config.groups = {small ? 1 : 2, 72};
  config.tile_keys =
      small || mean_rows(problem, problem.k) <= 64 || is_heavy(config.scores) ? 64 : 128;
  config.step_slots = 2;
  if (!fits(config, limits)) config.tile_keys = 64;
  if (!fits(config, limits)) config.step_slots = 1;
  if (!fits(config, limits)) config.scores = score_options(problem, kNoTiledBias);
  deepen(config, &BiasGradientConfig::step_slots, 5, limits);
  return config;
}

WideConfig wide_config(const Problem& problem, const DeviceLimits& limits,
                       WideConfig::Result result) {
  auto config = for_problem<WideConfig>(problem, kNoTiledBias);
  config.result = result;
  // With two operands of its own, a block has room to stream only half as many rows.
  config.step_rows = config.needs_dp() || is_heavy(config.scores) ? 32 : 64;
  config.first_slots = config.second_slots = 1;
  for (const int most : {2, 3}) {
    deepen(config, &WideConfig::first_slots, most, limits);
    deepen(config, &WideConfig::second_slots, most, limits);
  }
  return config;
}

}  // namespace rapt::cuda::hopper
