// The plan and launches of the forward kernel for wide and latent heads.
#pragma once

#include <tuple>

#include "cuda/attention/split_kv.hpp"
#include "cuda/attention/tiled_forward.hpp"
#include "cuda/families/latent/forward_config.hpp"
#include "cuda/plan/hopper_tiles.hpp"

namespace rapt::cuda::hopper::latent {

inline constexpr int kWarpHeads = LastWave::kWarpRows;

/// The share of the rows that are used, if `count` go into tiles of `size`.
inline double fullness(int count, int size) {
  return count == 0 ? 1 : 1.0 * count / round_up(count, size);
}

/// See `ForwardConfig::head_warps`. Only plain scores can have heads for rows.
inline int choose_head_warps(const Problem& problem) {
  if (option_count(problem) > 0) return 0;
  if (problem.chosen) return 4;
  const int group = problem.group();
  // A sequence's bits depend on its tiles, which must then not depend on the rest of the batch.
  const int queries = problem.deterministic ? kWarpgroupRows : mean_rows(problem, problem.q);
  int best = 0;
  // Heads win a tie, since they waste less along the edge of a band.
  double fullest = 0.99 * fullness(queries, kWarpgroupRows);
  for (const int warps : {4, 2, 1}) {
    const double full = fullness(group, kWarpHeads * warps) * fullness(queries, 4 / warps);
    if (full > fullest) std::tie(best, fullest) = std::pair(warps, full);
  }
  return best;
}

inline int head_tiles_of(const Problem& problem, int head_warps) {
  return ceil_div(problem.group(), std::max(kWarpHeads * head_warps, 1));
}

/// The problem as the schedule sees it: a head is a tile of heads, and a list is all the keys.
inline Problem as_scheduled(Problem problem, int head_warps) {
  problem.heads = problem.kv_heads * head_tiles_of(problem, head_warps);
  problem.kv_type = problem.type;
  if (problem.chosen) {
    problem.k = {problem.chosen->slots(), false, problem.varlen()};
    problem.band = {};
  }
  return problem;
}

inline ForwardConfig forward_config(const Request& request, bool shares_rows) {
  const Problem& problem = request.problem;
  auto config = for_problem<ForwardConfig>(problem, kNoTiledBias);
  config.head_warps = choose_head_warps(problem);
  config.index_block = problem.chosen ? problem.chosen->block : 0;
  config.paged = problem.paging.has_value();
  config.fp8_kv = problem.kv_type == Scalar::float8_e4m3;
  // A work tile without keys still loads a tile of zeros, and an empty tensor has no tensor map.
  config.by_tma = !problem.chosen && !config.fp8_kv && Shapes(problem).k.elements() > 0 &&
                  (!problem.paging || problem.paging->page_size % kKeys == 0);
  config.q_in_registers = !is_heavy(config.scores) && config.head_dim >= config.half();
  config.value_stages = shares_rows ? 0 : 1;
  config.key_stages = shares_rows ? 4 : 2;
  deepen(config, &ForwardConfig::key_stages, shares_rows ? 8 : 4, request.limits);
  if (!shares_rows) deepen(config, &ForwardConfig::value_stages, 2, request.limits);
  return config;
}

class ForwardPass : public TiledForward<ForwardConfig> {
 public:
  ForwardPass(const Request& request, bool shares_rows)
      : ForwardPass(forward_config(request, shares_rows), request) {}

  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): `Offer` knows the exact type.
  void launch(const ForwardCall& forward) const {
    const SplitKv splits = splits_.with_buffers(forward.call);
    LatentParams params{};
    params.last_wave = splits.last_wave;
    params.schedule = schedule(forward, splits.varlen);
    params.key_indices = forward.operands.key_indices;
    params.entries = forward.problem.chosen.value_or(KeyChoice{}).entries;
    params.head_tiles = head_tiles_of(forward.problem, kernel.head_warps);
    params.by_row = forward.results;
    RowResults& by_row = params.by_row;
    for (Strided* tensor : {&by_row.out, &by_row.lse, &by_row.stats, &by_row.residual}) {
      if (kernel.head_warps > 0) tensor->row = tensor->head;
    }
    bind(forward, params);
    forward.call.launch(kernel, params, work.blocks);
    splits.combine(forward.call, forward.problem.type, by_row);
  }

  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method)
  void describe(std::ostream& text, const Problem& problem) const {
    TiledForward::describe(text, problem);
    if (kernel.head_warps > 0) text << "; " << kWarpHeads * kernel.head_warps << " heads a query";
    splits_.describe(text);
  }

 private:
  ForwardPass(const ForwardConfig& config, const Request& request)
      : ForwardPass(config, request, as_scheduled(request.problem, config.head_warps)) {}

  ForwardPass(const ForwardConfig& config, const Request& request, const Problem& scheduled)
      : TiledForward(config, {scheduled, request.limits, 1, false, request.taken}),
        splits_{.value_dim = config.value_dim, .tile_warps = 4} {
    const DeviceLimits& limits = request.limits;
    // Tiles of heads that read the same keys run at the same time.
    if (config.head_warps > 0 && work.schedule.together == 1)
      work.schedule.together = scheduled.group();
    if (may_split_by_lengths(scheduled, limits)) {
      splits_.varlen = plan_varlen_splits(scheduled, limits, grid, work);
      splits_.varlen.packed_rows = work.tile_rows;
      splits_.varlen.listed_keys = scheduled.chosen ? scheduled.k.rows : 0;
    } else if (!scheduled.mask) {
      splits_.last_wave = plan_last_wave(scheduled, limits, grid, work);
    }
  }

  /// That takes a further launch, whatever the lengths turn out to be.
  [[nodiscard]] bool may_split_by_lengths(const Problem& scheduled,
                                          const DeviceLimits& limits) const {
    const double work_tiles = 1.0 * scheduled.sequences() * scheduled.heads *
                              ceil_div(mean_rows(scheduled, scheduled.q), work.tile_rows);
    return scheduled.varlen() && !scheduled.deterministic && !scheduled.mask && work_tiles > 0 &&
           band_reach(scheduled, 0, scheduled.k.rows) >= 2 * VarlenLoad::kFewestKeys &&
           (scheduled.q.has_used_lengths ||
            work_tiles <= SplitCosts::kMostSplitsPerBlock * limits.multiprocessors);
  }

  SplitKv splits_;
};

}  // namespace rapt::cuda::hopper::latent
