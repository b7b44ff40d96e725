#include "cuda/plan/backward.hpp"

#include <algorithm>

#include "cuda/plan/band.hpp"
#include "cuda/plan/grid.hpp"
#include "cuda/families/hopper/backward/plan.hpp"
#include "cuda/families/portable/plan.hpp"
#include "cuda/plan/scores.hpp"

namespace rapt::cuda {
namespace {

/// Among how many items to share the queries of a tile of keys, so that the device is kept busy.
int backward_splits(const Problem& problem, int queries, int keys, int resident) {
  // The order of the sums, and with it their bits, would otherwise depend on the batch.
  if (problem.deterministic) return 1;
  constexpr int kFewestSteps = 8;  // Below this, summing the splits costs more than it gains.
  constexpr int kItemsPerBlock = 4;
  const i64 items =
      i64{problem.sequences()} * problem.kv_heads * ceil_div(mean_rows(problem, problem.k), keys);
  const i64 steps = i64{ceil_div(mean_rows(problem, problem.q), queries)} * problem.group();
  if (items == 0 || items >= i64{kItemsPerBlock} * resident) return 1;
  const i64 most = std::min(steps / kFewestSteps, i64{kItemsPerBlock} * resident / items + 1);

  // An item costs its steps and about three more. Causal ones average half the longest.
  const auto time_of = [&](i64 splits) {
    const i64 longest = ceil_div(steps, splits) + (splits > 1 ? 4 : 3);
    if (!is_banded(problem)) return ceil_div(items * splits, resident) * longest;
    return std::max(longest, ceil_div(items * splits * (longest + 4), 2 * resident));
  };
  i64 best = 1;
  for (i64 splits = 2; splits <= most; ++splits) {
    if (time_of(splits) < time_of(best) * 19 / 20) best = splits;
  }
  return static_cast<int>(best);
}

TiledWork key_work(const Problem& problem, const DeviceLimits& limits, int keys, int splits,
                   Grid grid) {
  TiledWork work = tile_side(problem, problem.k, keys, problem.kv_heads * splits);
  work.blocks = grid.blocks_for(work.items);
  work.claims = true;
  work.schedule.batch_fastest = shared_over_batch(problem);
  // Heads advance together as far as their Q, dO and fp32 dQ stay in L2. That also starts an item
  // well after the one whose part of dQ it may have to wait for. A band uses only part of them.
  const i64 row_bytes =
      (problem.head_dim + problem.value_dim) * bytes_of(problem.type) + problem.head_dim * 4;
  const i64 bytes = i64{mean_rows(problem, problem.q)} * problem.group() * row_bytes;
  const i64 budget = i64{limits.l2_bytes} * (is_banded(problem) ? 4 : 3) / 10;
  Schedule& schedule = work.schedule;
  schedule.together = heads_together(problem, schedule.heads, 1, bytes / splits, budget);
  // The items of a long causal head alone would start in bunches, each waiting for the one before.
  if (is_triangular(problem) && !problem.ragged() && schedule.tiles > 0) {
    constexpr int kMostForBalance = 4;
    const int balanced = std::min(2 * grid.resident / schedule.tiles, kMostForBalance);
    schedule.together = std::max(schedule.together, balanced);
  }
  enlarge_last_group(problem, grid, work.schedule);
  return work;
}

TiledWork prepare_work(const Problem& problem, const DeviceLimits& limits) {
  TiledWork work = tile_side(problem, problem.q, QueryRecord::kQueries, problem.heads);
  work.blocks = static_cast<int>(std::clamp<i64>(work.items, 1, limits.multiprocessors));
  work.schedule.together = std::max(problem.heads, 1);
  return work;
}

/// Leaves all but the tiles of the first items to be prepared beside the main kernel, by a fifth of
/// the blocks. They keep ahead of it even under a narrow window.
void overlap_prepare(BackwardChoice& choice, const Problem& problem, const DeviceLimits& limits) {
  const TiledWork& work = choice.work;
  const Schedule& keys = work.schedule;
  const int late_blocks = ceil_div(limits.multiprocessors, 5);
  const i64 group_items = problem.ragged() ? 0 : i64{keys.together} * keys.tiles;
  const i64 early_items = std::max<i64>(work.blocks, group_items) * 3 / 2;
  if (2 * early_items >= work.items || choice.prepare_work.blocks < late_blocks) return;

  // Those blocks start late. Long items then no longer go through their queries side by side, which
  // costs more in L2 than the pass does. With few of equal length, the rest may even wait for them.
  if (!problem.ragged() && !problem.mask) {
    constexpr int kMostSteps = 64;
    const i64 reach = band_reach(problem, work.tile_rows, problem.q.rows);
    const i64 steps = ceil_div(reach, QueryRecord::kQueries) * problem.group() / choice.splits;
    const i64 waves = ceil_div(work.items, work.blocks);
    const bool no_slack = waves * work.blocks - work.items < late_blocks;
    if (steps > kMostSteps || (!is_banded(problem) && no_slack && steps > 3 * waves)) return;
  }

  Schedule& queries = choice.prepare_work.schedule;
  queries.batch_fastest = keys.batch_fastest;
  if (!problem.ragged()) {
    queries.together = ceil_div(keys.together, choice.splits) * problem.group();
  }
  choice.late_tiles = {static_cast<u32>(choice.prepare_work.items * early_items / work.items),
                       static_cast<u32>(late_blocks)};
}

TileNumbering number_tiles(const Problem& problem, const Side& side, int tile_rows) {
  if (side.packed) return {0, countable(i64{side.rows / tile_rows} + problem.sequences())};
  const int tiles = std::max(ceil_div(side.rows, tile_rows), 1);
  return {tiles, countable(i64{tiles} * problem.sequences())};
}

BiasGradientWork bias_gradient_work(const Problem& problem, const Shape& bias, int queries,
                                    int keys, int resident) {
  const auto sharing = [](int own, int all) { return own == 1 ? all : 1; };
  BiasGradientWork work{
      .bias = bias,
      .sharing = {sharing(bias.outer, problem.outer), sharing(bias.inner, problem.inner),
                  sharing(bias.heads, problem.heads)},
      .row_tiles = ceil_div(bias.rows, queries),
      .column_tiles = ceil_div(bias.columns, keys),
      .inner = problem.inner};

  // Chunks fill the device when the bias has few tiles. Each has at least four sharers, which
  // keeps the partial sums well under the size of the scores.
  constexpr int kItemsPerBlock = 4;
  const i64 tiles = countable(work.items());
  const i64 sharers = work.sharing.matrices();
  if (tiles == 0) return work;
  const i64 most = std::min(sharers / 4, i64{kItemsPerBlock} * resident / tiles);
  // An item costs its sharers and about two more, or seven if it leaves a partial sum.
  const auto time_of = [&](i64 chunks) {
    return ceil_div(tiles * chunks, resident) * (ceil_div(sharers, chunks) + (chunks > 1 ? 7 : 2));
  };
  for (int chunks = 2; chunks <= most; ++chunks) {
    if (time_of(chunks) < time_of(work.chunks)) work.chunks = chunks;
  }
  return work;
}

template <class Config>
BiasGradientChoice plan_bias_gradient(const Config& config, const Shape& bias,
                                      const Problem& problem, const DeviceLimits& limits) {
  const Grid grid = grid_of(config, limits);
  const BiasGradientWork work =
      bias_gradient_work(problem, bias, config.queries(), config.keys(), grid.resident);
  return {.kernel = BiasKernelConfig<Config>{config, BiasKind::tensor},
          .work = work,
          .parts = work.chunks * (bias.rows == 1 ? config.queries() / 16 : 1),
          .blocks = grid.blocks_for(work.items())};
}

/// An item for each row of tiles, and for a part of one if that leaves the device idle.
template <class Config>
BiasGradientChoice plan_alibi_gradient(const Config& config, const Problem& problem,
                                       const DeviceLimits& limits) {
  // Where lengths are unknown, or may not change the order of a sum.
  constexpr int kRowItems = 8;
  constexpr int kItemsPerBlock = 4;
  constexpr int kFewestSteps = 8;
  const Grid grid = grid_of(config, limits);
  BiasGradientWork work{.bias = {problem.outer, problem.inner, problem.heads},
                        .row_tiles = kRowItems,
                        .inner = problem.inner};
  if (!problem.deterministic) {
    work.row_tiles = std::max(ceil_div(mean_rows(problem, problem.q), config.queries()),
                              problem.q.packed ? kRowItems : 1);
    const i64 steps = ceil_div(mean_rows(problem, problem.k), config.keys());
    const i64 wanted = i64{kItemsPerBlock} * grid.resident / std::max<i64>(work.items(), 1);
    work.column_tiles = static_cast<int>(std::max<i64>(std::min(wanted, steps / kFewestSteps), 1));
  }
  const int warps = config.queries() / 16;
  countable(work.items() * warps);  // All parts may add to one slope.
  return {.kernel = BiasKernelConfig<Config>{config, BiasKind::alibi},
          .work = work,
          .parts = work.row_tiles * work.column_tiles * warps,
          .blocks = grid.blocks_for(work.items())};
}

/// The main kernel, whose items own keys, and the pass that prepares the queries for it.
template <class Config>
BackwardChoice plan_main_kernel(const Config& config, int splits, const Problem& problem,
                                const DeviceLimits& limits) {
  return {.kernel = config,
          .work = key_work(problem, limits, config.keys(), splits, grid_of(config, limits)),
          .splits = splits,
          .prepare = {.value_dim = config.value_dim,
                      .keys = config.keys(),
                      .type = problem.type,
                      .mask = config.scores.mask,
                      .dropout = config.scores.dropout,
                      .sinks = problem.has_sinks},
          .prepare_work = prepare_work(problem, limits),
          .query_tiles = number_tiles(problem, problem.q, QueryRecord::kQueries),
          .key_tiles = number_tiles(problem, problem.k, config.keys())};
}

/// The same for a kernel that sums over blocks: dQ always, and dK and dV if it sets `config.split`.
template <class Config>
BackwardChoice plan_summing_kernel(Config& config, const Problem& problem,
                                   const DeviceLimits& limits) {
  const int splits =
      backward_splits(problem, config.queries(), config.keys(), grid_of(config, limits).resident);
  config.split = splits > 1;
  BackwardChoice choice = plan_main_kernel(config, splits, problem, limits);
  choice.dq_counters = config.dq_counters();
  choice.dq_floats = problem.k.rows > config.keys() ? config.dq_floats() : 0;
  return choice;
}

BackwardChoice plan_hopper(const Problem& problem, const DeviceLimits& limits) {
  hopper::BackwardConfig config = hopper::backward_config(problem, limits);
  BackwardChoice choice = plan_summing_kernel(config, problem, limits);
  choice.terms = config.folds;
  if (!config.makes_dv) {
    const hopper::BackwardConfig dv = hopper::dv_config(config, problem, limits);
    choice.dv_kernel = dv;
    choice.terms |= dv.folds;
  }
  overlap_prepare(choice, problem, limits);
  return choice;
}

BackwardChoice plan_wide(const Problem& problem, const DeviceLimits& limits) {
  using Result = hopper::WideConfig::Result;
  BackwardChoice choice =
      plan_main_kernel(hopper::wide_config(problem, limits, Result::dk), 1, problem, limits);
  choice.dv_kernel = hopper::wide_config(problem, limits, Result::dv);
  const hopper::WideConfig dq = hopper::wide_config(problem, limits, Result::dq);
  choice.dq_kernel = dq;
  choice.dq_work = query_work(problem, limits, dq.queries(), grid_of(dq, limits));
  return choice;
}

BackwardChoice plan_portable(const Problem& problem, const DeviceLimits& limits, int planes) {
  portable::BackwardConfig config = portable::backward_config(problem, limits, planes);
  BackwardChoice choice = plan_summing_kernel(config, problem, limits);
  choice.column_blocks = config.chunks();
  if (!config.makes_dv) choice.dv_kernel = portable::dv_config(config, limits);
  return choice;
}

}  // namespace

BackwardChoice choose_backward(const Problem& problem, const DeviceLimits& limits, int planes) {
  using hopper::Kernels;
  const Kernels kernels = hopper::kernels_for(problem, limits, planes);
  BackwardChoice backward = kernels == Kernels::usual  ? plan_hopper(problem, limits)
                            : kernels == Kernels::wide ? plan_wide(problem, limits)
                                                       : plan_portable(problem, limits, planes);
  for (int which = 0; which < 2; ++which) {
    const auto& bias = problem.bias.at(which);
    if (!bias || !bias->gradient) continue;
    const auto plan = [&](const auto& config) {
      return plan_bias_gradient(config, bias->shape, problem, limits);
    };
    backward.bias.at(which) = kernels == Kernels::usual
                                  ? plan(hopper::bias_gradient_config(problem, limits, which))
                                  : plan(portable::bias_gradient_config(problem, planes));
  }
  if (problem.alibi_gradient) {
    const auto plan = [&](const auto& config) {
      return plan_alibi_gradient(config, problem, limits);
    };
    backward.alibi = kernels == Kernels::usual
                         ? plan(hopper::bias_gradient_config(problem, limits, kNoTiledBias))
                         : plan(portable::bias_gradient_config(problem, planes));
  }
  return backward;
}

void list_kernels(const BackwardChoice& backward, std::vector<KernelSpec>& specs) {
  const auto add = [&](const auto& config) { specs.push_back(spec_of(config)); };
  std::visit(add, backward.kernel);
  if (backward.dv_kernel) std::visit(add, *backward.dv_kernel);
  if (backward.dq_kernel) add(*backward.dq_kernel);
  add(backward.prepare);
  for (const auto& bias : backward.bias) {
    if (bias) std::visit(add, bias->kernel);
  }
  if (backward.alibi) std::visit(add, backward.alibi->kernel);
  if (backward.has_bias_kernel() || backward.prepare.sinks) {
    add(kSumFewParts);
    add(kSumManyParts);
  }
}

void describe_backward(std::ostream& text, const BackwardChoice& backward, const Problem& problem) {
  describe_kernel(text, "backward", backward.kernel, backward.work.blocks);
  if (backward.dv_kernel) {
    text << (backward.dq_kernel ? "; dQ and dV have launches of their own"
                                : "; dV has a launch of its own")
         << ", since the heads are wide";
  }
  if (backward.column_blocks > 1) text << "; " << backward.column_blocks << " blocks of columns";
  if (backward.splits > 1) text << "; queries split " << backward.splits << " ways to fill the GPU";
  if (backward.late_tiles.blocks > 0) text << "; dO . O is prepared beside it";
  if (problem.deterministic) text << "; sums are in a fixed order";
  for (const auto& bias : backward.bias) {
    if (bias) describe_kernel(text, "bias gradient", bias->kernel, bias->blocks);
  }
  if (const auto& alibi = backward.alibi) {
    describe_kernel(text, "ALiBi gradient", alibi->kernel, alibi->blocks);
  }
}

}  // namespace rapt::cuda
