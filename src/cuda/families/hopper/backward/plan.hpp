// Tile sizes and pipeline depths for the Hopper kernels that compute gradients.
#pragma once

#include "cuda/families/hopper/backward/config.hpp"
#include "cuda/plan/backward.hpp"
#include "cuda/plan/hopper_tiles.hpp"

namespace rapt::cuda::hopper {

/// What ptxas needs for addresses and the like, with no option on.
constexpr int kLooseRegisters = 26;
/// For the scores and dP of 64 queries.
constexpr int kScoreRegisters = 64;
constexpr int kAdderRegisters = 4;  ///< For `ColumnAdder`.

/// The registers that a consumer has left after dK and dV.
inline int working_registers(const BackwardConfig& config) {
  return config.groups.consumer_registers() - kLooseRegisters -
         config.dkv_floats() / config.keys() / 2;
}

/// Whether there is an option for which three consumers lack the registers, even by itself.
inline bool has_bulky_option(const ScoreOptions& scores) {
  const BiasOption bias = scores.bias[0];
  return !scores.program.has_unit_derivative() || bias.access == BiasAccess::strided ||
         (bias.access == BiasAccess::tiled && bias.type == Scalar::float32);
}

/// Whether a lookup's gradient takes a slot or a factor for each score, and so a further fragment.
inline bool has_bulky_lookup(const Problem& problem) {
  const ScoreProgram& program = problem.program;
  return std::any_of(program.lookups, program.lookups + program.lookup_count, [&](Lookup lookup) {
    const ScoreAnalysis facts(problem.nodes, max(lookup.element, lookup.factor) + 1);
    return lookup.is_scattered() || !facts.has_common_factor(lookup);
  });
}

/// Whether the main kernel sums the gradients of the lookups, which saves each a pass of its own.
inline bool sums_lookups(const Problem& problem) {
  return problem.program.lookup_count > 0 && problem.program.has_unit_derivative() &&
         (widest_head(problem) <= 96 || !has_bulky_lookup(problem));
}

inline Warpgroups backward_groups(const Problem& problem, const DeviceLimits& limits) {
  const int widest = widest_head(problem);
  const int options = option_count(problem);
  if (widest > 96) return {2, options >= 3 || sums_lookups(problem) ? 24 : 40};
  if (widest > 64) return {2, 40};
  if (has_few_rows(problem, problem.k)) return {1, 56};
  // A tile of keys should lie within one block, since other blocks have other queries.
  if (const i64 keys = problem.sparse_mask.value_or(BlockSize{}).keys;
      keys % 192 != 0 && keys <= 512) {
    return keys % 128 == 0 ? Warpgroups{2, 40} : Warpgroups{1, 56};
  }
  // A consumer without keys skips its iterations, but the others hardly go faster for that.
  const bool three =
      !has_bulky_option(score_options(problem, first_matrix_bias(problem))) && options <= 1 &&
      gathers_for_scores(problem) == 0 &&
      best_consumers({{2, 1.12}, {3, 1}}, problem, problem.k, problem.kv_heads, 0.6, limits) == 3;
  return three ? Warpgroups{3, 32} : Warpgroups{2, 40};
}

/// With the producers at their fewest registers, and dP computed in halves, up to 320 columns of dK
/// and dV fit. Wider heads leave dV to a second launch, which recomputes S.
inline void fit_wide_heads(BackwardConfig& config) {
  BackwardConfig both = config;
  both.groups = {2, 24};
  both.dp_halves = true;
  config.computes_dv = false;
  constexpr int kHalvesRegisters = 54;  // The scores, half of dP, and room to pack them.
  const bool room = working_registers(both) >= kHalvesRegisters &&
                    both.dq_slice_columns() / 2 <= kHalvesRegisters;
  if (room && is_plain(config.scores)) config = both;
}

/// A GEMM can subtract the LSE only if the scores are linear in q . k. Dropout needs delta in
/// registers anyway.
inline bool gemm_may_add_lse(const Problem& problem) {
  const float scale = problem.score.scale;
  return problem.program.has_unit_derivative() && scale > 1e-10F && scale < 1e10F &&
         !problem.dropout;
}

/// Spends the registers that the scores leave, less four for each option other than a mask. A block
/// of K takes four too, but ptxas needs some slack.
inline void use_spare_registers(BackwardConfig& config, const Problem& problem) {
  int spare = working_registers(config) - kScoreRegisters / (config.computes_dk_dq ? 1 : 2);
  spare -= 4 * (option_count(problem) - int{problem.mask.has_value()});
  config.lse_in_gemm = spare >= kAdderRegisters && gemm_may_add_lse(problem) && config.computes_dv;
  if (!is_plain(config.scores) || !config.lse_in_gemm) return;
  config.k_blocks_held = std::clamp(spare / 4 - 3, 0, std::min(config.head_dim / 16, 8));
}

/// Adds stages in the order of their gain. Q and dO share barriers where both have two stages.
inline void deepen_pipelines(BackwardConfig& config, const DeviceLimits& limits) {
  config.dout_stages = config.computes_dv ? 0 : 1;
  deepen(config, &BackwardConfig::q_stages, 2, limits);
  if (config.q_stages == 1) config.dout_stages = 1;
  if (!config.dout_with_q()) {
    deepen(config, &BackwardConfig::q_stages, 2, limits);
    deepen(config, &BackwardConfig::dout_stages, config.q_stages, limits);
  } else {
    deepen(config, &BackwardConfig::q_stages, 3, limits);
    if (config.computes_dk_dq && config.dq_slices() == 1) {
      deepen(config, &BackwardConfig::ds_stages, 3, limits);
    }
    deepen(config, &BackwardConfig::q_stages, 4, limits);
  }
  deepen(config, &BackwardConfig::kv_stages, 2, limits);
}

inline BackwardConfig backward_config(const Problem& problem, const DeviceLimits& limits) {
  auto config = for_problem<BackwardConfig>(problem, first_matrix_bias(problem));
  config.sums_lookups = sums_lookups(problem);
  config.exact_lookups = config.sums_lookups && problem.deterministic;
  config.groups = backward_groups(problem, limits);
  if (widest_head(problem) > 128) fit_wide_heads(config);
  use_spare_registers(config, problem);
  if (!fits(config, limits)) config.buffers_dq = false;
  if (!fits(config, limits)) config.scores = score_options(problem, kNoTiledBias);
  deepen_pipelines(config, limits);
  return config;
}

/// The second launch, for a first that does not compute dV.
inline BackwardConfig dv_config(const BackwardConfig& first, const Problem& problem,
                                const DeviceLimits& limits) {
  BackwardConfig config{.scores = first.scores,
                        .groups = {2, 40},
                        .head_dim = first.head_dim,
                        .value_dim = first.value_dim,
                        .ds_stages = 1,
                        .computes_dk_dq = false,
                        .buffers_dq = false,
                        .split = first.split};
  use_spare_registers(config, problem);
  deepen_pipelines(config, limits);
  return config;
}

/// `which` is the bias whose gradient it computes, or `kNoTiledBias` for that of a captured tensor.
inline BiasGradientConfig bias_gradient_config(const Problem& problem, const DeviceLimits& limits,
                                               int which) {
  auto config = for_problem<BiasGradientConfig>(problem, which);
  // The tiles decide the order of a sum over keys, so they must not depend on the batch.
  const bool fixed_tiles = problem.deterministic && which == kNoTiledBias;
  const bool small =
      !fixed_tiles && mean_rows(problem, problem.q) <= kWarpgroupRows && widest_head(problem) <= 64;
  const bool heavy = is_heavy(config.scores);
  const BiasOption first = config.scores.bias[0];
  config.holds_bias = !small && !heavy && !config.scores.mask &&
                      first.access == BiasAccess::tiled && bytes_of(first.type) == 2;
  config.groups = {small ? 1 : 2, config.holds_bias ? 40 : 72};
  const bool few_keys = !fixed_tiles && mean_rows(problem, problem.k) <= 64;
  config.tile_keys = small || heavy || few_keys ? 64 : 128;
  config.iteration_stages = 2;
  if (!fits(config, limits)) config.tile_keys = 64;
  if (!fits(config, limits)) config.iteration_stages = 1;
  if (!fits(config, limits)) {
    config.scores = score_options(problem, kNoTiledBias);
    config.holds_bias = false;
  }
  deepen(config, &BiasGradientConfig::iteration_stages, 5, limits);
  return config;
}

/// Overlaps prepare_backward with the main kernel, by programmatic dependent launch. Only the
/// queries of the first work tiles are prepared beforehand. A fifth of the SMs do the rest while
/// the main kernel runs, and stay ahead of it even under a narrow window.
inline void overlap_prepare(BackwardWork& pass, const Problem& problem,
                            const DeviceLimits& limits) {
  const TiledWork& work = pass.work;
  const Schedule& keys = work.schedule;
  const int late_blocks = ceil_div(limits.multiprocessors, 5);
  const i64 group_tiles = problem.varlen() ? 0 : i64{keys.together} * keys.tiles;
  const i64 early_tiles = std::max<i64>(work.blocks, group_tiles) * 3 / 2;
  if (2 * early_tiles >= work.work_tiles || pass.prepare_work.blocks < late_blocks) return;

  // The CTAs on the SMs that prepare start late. Long work tiles then stop reading the same queries
  // at the same time, which costs more in L2 misses than the overlap saves. And if work tiles are
  // few and equally long, the late CTAs finish last.
  if (!problem.varlen() && !problem.mask) {
    constexpr int kMostIterations = 64;
    const i64 reach = band_reach(problem, work.tile_rows, problem.q.rows);
    const i64 iterations = ceil_div(reach, LseDeltaTile::kQueries) * problem.group() / pass.splits;
    const i64 waves = ceil_div(work.work_tiles, work.blocks);
    const bool no_slack = waves * work.blocks - work.work_tiles < late_blocks;
    if (iterations > kMostIterations) return;
    if (!is_banded(problem) && no_slack && iterations > 3 * waves) return;
  }

  Schedule& queries = pass.prepare_work.schedule;
  queries.batch_fastest = keys.batch_fastest;
  if (!problem.varlen()) {
    queries.together = ceil_div(keys.together, pass.splits) * problem.group();
  }
  pass.late_tiles = {static_cast<u32>(pass.prepare_work.work_tiles * early_tiles / work.work_tiles),
                     static_cast<u32>(late_blocks)};
}

}  // namespace rapt::cuda::hopper
