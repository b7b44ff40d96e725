#include "cuda/plan/hopper.hpp"

#include "cuda/plan/hopper_tiles.hpp"

namespace rapt::cuda::hopper {

Kernels kernels_for(const Problem& problem, const DeviceLimits& limits, int planes) {
  const int widest = widest_head(problem);
  if (!runs_on(limits) || planes > 1 || widest > kWidestHead) return Kernels::none;
  return widest > (option_count(problem) >= 3 ? 224 : 256) ? Kernels::wide : Kernels::usual;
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
