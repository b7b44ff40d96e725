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

/// Whether the main kernel's dS makes the gradient of the tiled bias, and it has the registers to
/// send it there. In a varlen batch it would miss elements beyond a sequence's end, or add NaN.
inline bool can_send_ds(const BackwardConfig& config, const Problem& problem) {
  const int which = first_matrix_bias(problem);
  const bool room = config.groups.consumers == 3
                        ? widest_head(problem) <= 48 || config.head_dim + config.value_dim == 128
                        : config.groups.consumers == 2 && widest_head(problem) <= 128;
  return room && config.scores.bias[which].access == BiasAccess::tiled &&
         problem.bias.at(which).value_or(BiasSpec{}).gradient && !problem.deterministic &&
         !problem.varlen() && !problem.sparse_mask && !config.sums_lookups &&
         problem.program.before_bias.has_unit_derivative();
}

/// Whether the gradient is just the rounded dS, every tile of which the main kernel visits.
inline bool can_store_bias(const Problem& problem) {
  const BiasSpec bias = problem.bias.at(first_matrix_bias(problem)).value_or(BiasSpec{});
  return bias.shape.matrices() == i64{problem.sequences()} * problem.heads &&
         bias.type == problem.type && bias.shape.columns % 8 == 0 && !problem.mask &&
         !is_banded(problem);
}

/// Whether atomic sums in the main kernel should beat a second pass over the scores. They do
/// where options make that pass dear, as in triangle attention.
/// Storing dS in 16 bits and summing it later never would: reading it takes as long as that pass.
inline bool gains_by_summing_bias(const BackwardConfig& config, const Problem& problem,
                                  const DeviceLimits& limits) {
  const Shape bias = problem.bias.at(first_matrix_bias(problem)).value_or(BiasSpec{}).shape;
  // The sums that concurrent CTAs add to must stay in L2.
  const i64 live_matrices = shared_over_batch(problem) ? 1 : bias.heads;
  if (live_matrices * bias.rows * bias.columns > limits.l2_bytes / 16) return false;

  // Times are an H100's picoseconds for each score. Memory, and atomics in L2, take 3 bytes in one.
  const bool wide_bias = config.scores.tiled_bias().type == Scalar::float32;
  const double options = 0.2 * (option_count(problem) - 1 + int{wide_bias});
  const double main_kernel = 0.8 + 0.013 * widest_head(problem) + options;
  const double second_pass = 0.75 + options;
  const double atomics = (4 + 4.0 * config.head_dim / config.keys()) / 3;  // With those of dQ.
  const double extra_bytes = 12;  // For each element: to clear it, fetch it and round it.
  const double visible = (is_triangular(problem) ? 0.5 : 1) *
                         band_reach(problem, kWarpgroupRows, bias.columns) / bias.columns;
  const double terms = visible * problem.sequences() * problem.heads;
  if (terms <= 0) return false;
  const double summing = 1.45 * std::max(main_kernel, atomics) +
                         extra_bytes / 3 * static_cast<double>(bias.matrices()) / terms;
  return summing < 0.95 * (main_kernel + second_pass);
}

inline void choose_bias_output(BackwardConfig& config, const Problem& problem,
                               const DeviceLimits& limits) {
  if (!can_send_ds(config, problem)) return;
  config.stores_bias = can_store_bias(problem);
  // With wider heads, the atomic sums of dQ already keep L2 busy.
  config.sums_bias = !config.stores_bias && widest_head(problem) <= 48 &&
                     gains_by_summing_bias(config, problem, limits);
  if (!config.stores_bias && !config.sums_bias) return;
  // At 32 registers the producers would spill, and consumers of narrow heads have some to spare.
  if (config.groups.consumers == 3 && widest_head(problem) <= 48) config.groups = {3, 56};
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
  choose_bias_output(config, problem, limits);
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
