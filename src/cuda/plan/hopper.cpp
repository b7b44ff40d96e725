// A warp issues its instructions one after another, and one consumer's softmax takes longer than
// its products. So these kernels run fastest with as many consumers as the registers allow, even
// at the price of narrow tiles: four up to head size 64, three up to 128, and two beyond. Shared
// memory then goes to deeper rings.

#include "cuda/plan/hopper.hpp"

#include "cuda/plan/hopper_tiles.hpp"

namespace rapt::cuda::hopper {
namespace {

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

}  // namespace

Kernels kernels_for(const Problem& problem, const DeviceLimits& limits, int planes) {
  const int widest = widest_head(problem);
  if (!runs_on(limits) || planes > 1 || widest > kWidestHead) return Kernels::none;
  return widest > (option_count(problem) >= 3 ? 224 : 256) ? Kernels::wide : Kernels::usual;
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
