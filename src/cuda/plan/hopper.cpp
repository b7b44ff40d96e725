// A warp issues its instructions one after another, and one consumer's softmax takes longer than
// its products. So these kernels run fastest with as many consumers as the registers allow, even
// at the price of narrow tiles: four up to head size 96, three up to 128, and two beyond. Shared
// memory then goes to deeper rings.

#include "cuda/plan/hopper.hpp"

#include "cuda/plan/hopper_tiles.hpp"

namespace rapt::cuda::hopper {
namespace {

int forward_consumers(const Problem& problem, const DeviceLimits& limits) {
  const auto best = [&](std::initializer_list<Candidate> candidates) {
    return best_consumers(candidates, problem, problem.q, problem.kv_heads, 0.85, limits,
                          problem.group());
  };
  const int widest = widest_head(problem);
  if (widest > 128 || problem.type == Scalar::float8_e4m3) return 2;
  if (is_one_slab(problem, problem.q) && problem.group() == 1) return 1;
  if (option_count(problem) > 3) return widest > 64 ? 2 : 3;
  // Two consumers take tiles of 128 keys, half of one more of which lies beyond a band's edge.
  const double edge =
      is_banded(problem) ? 1 + 64.0 / std::max(mean_rows(problem, problem.k), 64) : 1;
  if (widest > 96) return best({{1, 1.5}, {2, 1.06 * edge}, {3, 1}});
  if (widest <= 64) return best({{1, 1.8}, {2, 1.3}, {3, 1.13}, {4, 1}});
  if (is_plain(score_options(problem, kNoTiledBias))) return best({{1, 1.8}, {2, 1.3}, {3, 1.15}, {4, 1}});
  return best({{1, 1.7}, {2, 1.2}, {3, 1}});
}

}  // namespace

Kernels kernels_for(const Problem& problem, const DeviceLimits& limits, int planes) {
  const int widest = widest_head(problem);
  if (!runs_on(limits) || planes > 1 || widest > kWidestHead) return Kernels::none;
  return widest > (option_count(problem) >= 3 ? 224 : 256) ? Kernels::wide : Kernels::usual;
}

bool rounds_scores(const Problem& problem, const DeviceLimits& limits) {
  return problem.type == Scalar::float8_e4m3 && takes_forward(problem, limits, 1);
}

bool takes_forward(const Problem& problem, const DeviceLimits& limits, int planes) {
  if (kernels_for(problem, limits, planes) != Kernels::usual) return false;
  return problem.type != Scalar::float8_e4m3 ||
         (!problem.paging && !problem.dropout &&
          (column_blocks(problem) == 1 || problem.value_dim % 32 == 0));
}

int column_blocks(const Problem& problem) {
  // fp8 products need registers for two copies of the output.
  return problem.type == Scalar::float8_e4m3 && problem.value_dim > 128 ? 2 : 1;
}

ForwardConfig forward_config(const Problem& problem, const DeviceLimits& limits) {
  auto config = for_problem<ForwardConfig>(problem, first_matrix_bias(problem));
  config.value_dim /= column_blocks(problem);
  config.paged = problem.paging.has_value();
  config.fp8_kv = problem.kv_type == Scalar::float8_e4m3;
  const int consumers = forward_consumers(problem, limits);
  const bool heavy = is_heavy(config.scores);
  config.groups = {consumers, consumers > 2 ? 32 : 40};
  const bool room_for_128 = config.fp8_products() ? is_plain(config.scores)
                            : consumers <= 2
                                ? config.value_dim <= (heavy ? 128 : 160)
                                : consumers == 3 && widest_head(problem) <= 64 && !heavy;
  config.tile_keys =
      room_for_128 && option_count(problem) <= 3 && !is_one_slab(problem, problem.k) ? 128 : 64;
  if (consumers == 4 && widest_head(problem) > 64) config.tile_keys = 48;
  config.hopes = !heavy && (!problem.bias[0] || problem.bias[0]->type != Scalar::float32);

  config.q_slots = 1;
  config.kv_slots = 2;
  config.bias_slots = config.bias_tile().bytes() > 0 ? 1 : 0;
  while (!fits(config, limits) && config.tile_keys > 32) config.tile_keys /= 2;
  const auto deepen_bias = [&](int most) {
    if (config.bias_slots > 0) deepen(config, &ForwardConfig::bias_slots, most, limits);
  };
  deepen_bias(2);
  deepen(config, &ForwardConfig::q_slots, 2, limits);
  deepen(config, &ForwardConfig::kv_slots, 4, limits);
  deepen_bias(3);
  deepen(config, &ForwardConfig::kv_slots, 6, limits);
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
