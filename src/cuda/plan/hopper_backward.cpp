// Backward holds two results, and so has one consumer fewer than forward: see hopper.cpp.

#include "cuda/plan/hopper_backward.hpp"

#include "cuda/plan/hopper_tiles.hpp"

namespace rapt::cuda::hopper {
namespace {

void deepen_rings(BackwardConfig& config, const DeviceLimits& limits) {
  config.kv_slots = config.step_slots = 1;
  deepen(config, &BackwardConfig::step_slots, 3, limits);
  deepen(config, &BackwardConfig::kv_slots, 2, limits);
  deepen(config, &BackwardConfig::step_slots, 4, limits);
}

}  // namespace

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

}  // namespace rapt::cuda::hopper
