// A consumer's softmax takes longer than its GEMMs, so two in ping-pong leave the tensor cores
// idle. The kernel is fastest with as many as the registers allow, even at the price of narrow key
// tiles: four up to head size 96, three up to 128, and two beyond. Spare shared memory goes to
// deeper pipelines. Fewer consumers are for problems that would leave some idle.

#include "cuda/families/hopper/forward/plan.hpp"

#include "cuda/plan/hopper_tiles.hpp"

namespace rapt::cuda::hopper {
namespace {

/// Rows of blocks that were chosen one by one have few keys in common, so a work tile should lie
/// within one of them. Returns 0 if there are no such blocks, or if any work tile would.
int consumers_for_blocks(const Problem& problem) {
  const i64 block_rows = problem.sparse_mask.value_or(BlockSize{}).queries;
  if (block_rows == 0) return 0;
  const i64 sharing = problem.mask.value_or(Shape{}).heads == 1 ? problem.group() : 1;
  const i64 alike =
      block_rows % kWarpgroupRows == 0 ? block_rows / kWarpgroupRows * sharing : sharing;
  if (alike > 8) return 0;
  const int most = widest_head(problem) <= 64 && option_count(problem) <= 3 ? 4 : 3;
  int consumers = option_count(problem) > 3 ? 2 : most;
  while (alike % consumers != 0) --consumers;
  return consumers;
}

int choose_consumers(const ForwardConfig& config, const Problem& problem,
                     const DeviceLimits& limits) {
  const auto best = [&](std::initializer_list<Candidate> candidates) {
    return best_consumers(candidates, problem, problem.q, problem.kv_heads, 0.85, limits,
                          problem.group(), /*has_last_wave=*/true);
  };
  const int widest = widest_head(problem);
  const int gathers = gathers_for_scores(problem);
  if (config.fp8_gemms()) return 2;
  if (widest > 128 || (widest > 96 && gathers > 0)) return best({{1, 1.6}, {2, 1}});
  if (has_few_rows(problem, problem.q) && problem.group() == 1) return 1;
  if (const int consumers = consumers_for_blocks(problem); consumers > 0) return consumers;
  if (option_count(problem) > 3) return widest > 64 ? 2 : 3;
  if ((widest <= 64 && gathers == 0) || (widest <= 32 && gathers == 1))
    return best({{1, 1.8}, {2, 1.3}, {3, 1.13}, {4, 1}});
  if (widest <= 96) {
    return is_plain(config.scores) ? best({{1, 1.8}, {2, 1.3}, {3, 1.15}, {4, 1}})
                                   : best({{1, 1.7}, {2, 1.2}, {3, 1}});
  }
  // Two consumers take tiles of 128 keys, of which more lies beyond a band's edge.
  const double edge = is_banded(problem) ? 64.0 / std::max(mean_rows(problem, problem.k), 64) : 0;
  return best({{1, 1.5}, {2, 1.06 * (1 + edge)}, {3, 1}});
}

/// As many as the registers hold together with O.
int choose_tile_keys(const ForwardConfig& config, const Problem& problem) {
  const int consumers = config.groups.consumers;
  const bool narrow = widest_head(problem) <= 64;
  const bool heavy = is_heavy(config.scores);
  if (consumers == 4) return narrow ? 64 : 48;
  if (has_few_rows(problem, problem.k) || option_count(problem) > 3) return 64;
  // Wider tiles are no faster for such a program, and take twice as long to compile.
  if (gathers_for_scores(problem) > 0) return 64;
  if (problem.sparse_mask.value_or(BlockSize{}).keys % 128 != 0) return 64;
  if (config.fp8_gemms()) return is_plain(config.scores) ? 128 : 64;
  if (consumers == 3) return narrow && !heavy ? 128 : 64;
  return config.value_dim <= (heavy ? 128 : 160) ? 128 : 64;
}

/// GEMMs in fp8, or of narrow heads, are too brief for ping-pong to pay. Four consumers with few,
/// light iterations would mostly wait for each other's prologues and epilogues.
bool gains_by_ping_pong(const ForwardConfig& config, const Problem& problem) {
  constexpr int kFewKeys = 512;
  const int consumers = config.groups.consumers;
  if (consumers == 1 || config.fp8_gemms() || config.head_dim + config.value_dim <= 64)
    return false;
  const int keys = problem.deterministic ? kMaxRows : mean_rows(problem, problem.k);
  const bool has_few_iterations =
      problem.mask || band_reach(problem, kWarpgroupRows, keys) < kFewKeys;
  return consumers < 4 || is_heavy(config.scores) || !has_few_iterations;
}

bool has_registers_to_speculate(ScoreOptions scores, const Problem& problem) {
  if (problem.bias[0] &&
      (problem.bias[0]->type == Scalar::float32 || !scores.program.is_identity()))
    return false;
  scores.program = {};
  return !is_heavy(scores);
}

/// Whether there is a lane for each sequence, and all the work tiles are likely to fit one wave.
bool is_small_varlen_batch(const ForwardConfig& config, const Problem& problem,
                           const DeviceLimits& limits) {
  if (!problem.varlen() || problem.sequences() > 32 || config.paged || config.fp8_kv ||
      problem.deterministic) {
    return false;
  }
  const i64 q_tiles =
      i64{ceil_div(mean_rows(problem, problem.q), kWarpgroupRows)} * problem.group();
  return ceil_div(q_tiles, config.groups.consumers) * problem.kv_heads * problem.sequences() <=
         i64{limits.multiprocessors} * config.groups.blocks_per_sm();
}

/// See `ForwardConfig::page_box`.
int choose_page_box(const ForwardConfig& config, const Problem& problem) {
  constexpr int kFewestRows = 16;
  if (!problem.paging || problem.kv_type != problem.type) return 0;
  if (problem.paging->page_size % config.tile_keys == 0) return config.tile_keys;
  return problem.paging->page_size % kFewestRows == 0 ? kFewestRows : 0;
}

void size_pipelines(ForwardConfig& config, const Problem& problem, const DeviceLimits& limits) {
  config.q_stages = 1;
  config.kv_stages = 2;
  config.bias_stages = config.bias_tile().bytes() > 0 ? 1 : 0;
  const int fewest_keys = config.scores.mask == kSparseMask ? SparseMask::kSide : 32;
  while (!fits(config, limits) && config.tile_keys > fewest_keys) config.tile_keys /= 2;
  if (!fits(config, limits)) {
    config.scores = score_options(problem, kNoTiledBias);
    config.bias_stages = 0;
  }
  const auto deepen_bias = [&](int most) {
    if (config.bias_stages > 0) deepen(config, &ForwardConfig::bias_stages, most, limits);
  };
  deepen_bias(2);
  deepen(config, &ForwardConfig::q_stages, 2, limits);
  deepen(config, &ForwardConfig::kv_stages, 4, limits);
  deepen_bias(3);
  deepen(config, &ForwardConfig::kv_stages, 6, limits);
}

}  // namespace

std::optional<ForwardConfig> forward_config(const Problem& problem, const DeviceLimits& limits,
                                            bool takes_all) {
  auto config = for_problem<ForwardConfig>(problem, first_matrix_bias(problem));
  config.paged = problem.paging.has_value();
  config.fp8_kv = problem.kv_type == Scalar::float8_e4m3;
  config.speculative = has_registers_to_speculate(config.scores, problem);
  // A caller's function may magnify the error of fp8 GEMMs by any factor.
  if (config.fp8_gemms() && problem.program.is_custom) return {};
  // The fp8 mainloop needs registers for two copies of O.
  if (config.fp8_gemms() && config.value_dim > 128) {
    if (problem.value_dim % 32 != 0) return {};
    config.value_dim /= 2;
  }
  const int consumers = choose_consumers(config, problem, limits);
  config.groups = {consumers, consumers > 2 ? 32 : 40};
  if (consumers == 1 && widest_head(problem) > 128) config.groups = Warpgroups::alone();
  config.ping_pong = gains_by_ping_pong(config, problem);
  config.splits_varlen = may_split_varlen(problem, limits);
  config.reads_lengths =
      takes_all && !config.splits_varlen && is_small_varlen_batch(config, problem, limits);
  config.tile_keys = choose_tile_keys(config, problem);
  // The box decides the tiles' layout, and so whether they fit; narrower tiles change the box.
  config.page_box = choose_page_box(config, problem);
  size_pipelines(config, problem, limits);
  config.page_box = choose_page_box(config, problem);
  if (config.fp8_gemms() && (config.gathers() || config.scores.dropout)) return {};
  return config;
}

}  // namespace rapt::cuda::hopper
