// Divides the work of a backward pass whose main kernel takes tiles of keys.
#pragma once

#include <algorithm>

#include "cuda/kernels/gradient_params.hpp"
#include "cuda/plan/scores.hpp"
#include "cuda/plan/work.hpp"

namespace rapt::cuda {

constexpr i64 kTilesPerCta = 4;    ///< Work is split no further once each CTA has this many.
constexpr i64 kMinIterations = 8;  ///< Below this, summing the splits costs more than it gains.

inline TiledWork key_work(const Problem& problem, const DeviceLimits& limits, int keys, int splits,
                          Grid grid) {
  TiledWork work = tile_side(problem, problem.k, keys, problem.kv_heads * splits);
  work.blocks = grid.blocks_for(work.work_tiles);
  work.dynamic = true;
  work.schedule.batch_fastest = shared_over_batch(problem);
  // Heads advance together as far as their Q, dO and fp32 dQ stay in L2. That also starts a work
  // tile well after the one whose part of dQ it may wait for. A band uses only part of them.
  const i64 row_bytes =
      (problem.head_dim + problem.value_dim) * bytes_of(problem.type) + problem.head_dim * 4;
  const i64 bytes = i64{mean_rows(problem, problem.q)} * problem.group() * row_bytes;
  const i64 budget = i64{limits.l2_bytes} * (is_banded(problem) ? 4 : 3) / 10;
  Schedule& schedule = work.schedule;
  schedule.together = heads_together(problem, schedule.heads, 1, bytes / splits, budget);
  // The work tiles of one long causal head would start in bunches, each waiting for the last.
  if (is_triangular(problem) && !problem.varlen() && schedule.tiles > 0) {
    constexpr int kMostForBalance = 4;
    const int balanced = std::min(2 * grid.resident / schedule.tiles, kMostForBalance);
    schedule.together = std::max(schedule.together, balanced);
  }
  enlarge_last_group(problem, grid, work.schedule);
  return work;
}

inline TiledWork prepare_work(const Problem& problem, const DeviceLimits& limits) {
  TiledWork work = tile_side(problem, problem.q, LseDeltaTile::kQueries, problem.heads);
  work.blocks = static_cast<int>(std::clamp<i64>(work.work_tiles, 1, limits.multiprocessors));
  work.schedule.together = std::max(problem.heads, 1);
  return work;
}

inline TileNumbering number_tiles(const Problem& problem, const Side& side, int tile_rows) {
  if (side.packed) return {0, countable(i64{side.rows / tile_rows} + problem.sequences())};
  const int tiles = std::max(ceil_div(side.rows, tile_rows), 1);
  return {tiles, countable(i64{tiles} * problem.sequences())};
}

struct BackwardWork {
  TiledWork work;
  int column_blocks = 1;
  int splits = 1;
  TiledWork dq_work{};  ///< If dQ has a kernel of its own.

  PrepareConfig prepare;
  TiledWork prepare_work;
  LateTiles late_tiles{};
  TileNumbering query_tiles;
  TileNumbering key_tiles;
  bool lse_operands = false;  ///< Whether each tile of queries has `LseDeltaOperand`.
  int dq_counters = 0;        ///< For each tile of queries.
  int dq_floats = 0;          ///< Likewise; 0 if no query can meet a second tile of keys.
};

/// Split-Q in deterministic mode. The splits decide the order of the sums, so they can follow only
/// from the heads: each gets some of a large GQA group, if there are very few KV heads.
inline int deterministic_splits(const Problem& problem) {
  constexpr int kEnoughHeads = 4;  // KV heads times splits.
  constexpr int kFewestInSplit = 8;
  // Under a sparse mask a split could wait for a later one. A window wants `heads_outermost`.
  if (problem.sparse_mask || problem.band.left != Band::kOpen) return 1;
  return std::max(std::min(kEnoughHeads / problem.kv_heads, problem.group() / kFewestInSplit), 1);
}

/// Split-Q: how many work tiles share the queries of a tile of keys, so as to fill the device.
inline int backward_splits(const Problem& problem, int queries, int keys, int resident) {
  if (problem.deterministic) return deterministic_splits(problem);
  const i64 work_tiles =
      i64{problem.sequences()} * problem.kv_heads * ceil_div(mean_rows(problem, problem.k), keys);
  const i64 iterations = i64{ceil_div(mean_rows(problem, problem.q), queries)} * problem.group();
  if (work_tiles == 0 || work_tiles >= kTilesPerCta * resident) return 1;
  const i64 most = std::min(iterations / kMinIterations, kTilesPerCta * resident / work_tiles + 1);

  // A work tile costs its iterations and about three more. Causal ones average half the longest.
  const auto time_of = [&](i64 splits) {
    const i64 longest = ceil_div(iterations, splits) + (splits > 1 ? 4 : 3);
    if (!is_banded(problem)) return ceil_div(work_tiles * splits, resident) * longest;
    return std::max(longest, ceil_div(work_tiles * splits * (longest + 4), 2 * resident));
  };
  i64 best = 1;
  for (i64 splits = 2; splits <= most; ++splits) {
    if (time_of(splits) < time_of(best) * 19 / 20) best = splits;
  }
  return static_cast<int>(best);
}

/// For the main kernel, and for the pass that prepares the queries for it.
inline BackwardWork plan_backward_work(const Problem& problem, const DeviceLimits& limits,
                                       const ScoreOptions& scores, int keys, int splits,
                                       Grid grid) {
  return {.work = key_work(problem, limits, keys, splits, grid),
          .splits = splits,
          .prepare = {.value_dim = padded_columns(problem.value_dim),
                      .keys = keys,
                      .type = problem.type,
                      .mask = scores.mask,
                      .dropout = scores.dropout,
                      .sinks = problem.has_sinks},
          .prepare_work = prepare_work(problem, limits),
          .query_tiles = number_tiles(problem, problem.q, LseDeltaTile::kQueries),
          .key_tiles = number_tiles(problem, problem.k, keys)};
}

struct BiasGradientPlan {
  BiasGradientWork work;  ///< Without its pointers and its target.
  int parts = 1;          ///< Partial sums of each element.
  int blocks = 0;
};

inline BiasGradientPlan plan_bias_gradient(const Problem& problem, const Shape& bias, int queries,
                                           int keys, Grid grid) {
  const auto sharing = [](int own, int all) { return own == 1 ? all : 1; };
  BiasGradientWork work{
      .bias = bias,
      .sharing = {sharing(bias.outer, problem.outer), sharing(bias.inner, problem.inner),
                  sharing(bias.heads, problem.heads)},
      .row_tiles = ceil_div(bias.rows, queries),
      .column_tiles = ceil_div(bias.columns, keys),
      .inner = problem.inner,
      .part_stride = bias.elements()};

  // Chunks fill the device when the bias has few tiles. Each has at least four sharers, which
  // keeps the partial sums well under the size of the scores.
  const i64 tiles = countable(work.work_tiles());
  const i64 sharers = work.sharing.matrices();
  const i64 most = tiles == 0 ? 0 : std::min(sharers / 4, kTilesPerCta * grid.resident / tiles);
  // A work tile costs an iteration for each sharer and about two more, or seven with a partial sum.
  const auto time_of = [&](i64 chunks) {
    const i64 iterations = ceil_div(sharers, chunks) + (chunks > 1 ? 7 : 2);
    return ceil_div(tiles * chunks, grid.resident) * iterations;
  };
  for (int chunks = 2; chunks <= most; ++chunks) {
    if (time_of(chunks) < time_of(work.chunks)) work.chunks = chunks;
  }
  return {work, work.chunks * (bias.rows == 1 ? queries / 16 : 1),
          grid.blocks_for(work.work_tiles())};
}

/// Where one key has nearly all of a row's probability, the row's gradient is as small as the error
/// of a delta made from a bfloat16 output and its residual. That shows only among a few rows. This
/// is the most queries that a sequence may have for its delta to be refined, or 0 if none is.
inline int most_refined_queries(const Problem& problem) {
  constexpr int kMostRows = 8;
  if (problem.type != Scalar::bfloat16 || problem.sequences() == 0 || problem.q.rows == 0 ||
      !problem.program.after_bias.has_unit_derivative()) {
    return 0;
  }
  // Under `deterministic` each sequence counts alone, since its bits may not depend on its batch.
  const int sequences = problem.deterministic ? 1 : problem.sequences();
  const auto most = static_cast<int>(kMostRows / (i64{sequences} * problem.heads));
  const bool may_be_shorter = problem.q.packed || problem.q.has_used_lengths;
  return problem.q.rows <= most || (problem.deterministic && may_be_shorter) ? most : 0;
}

/// The shape of a bias whose gradient, summed over its columns, is the sum of each row of dS.
inline Shape shape_for_refining_delta(const Problem& problem, int queries) {
  // An extent of 1 broadcasts. One CTA then sums all of a row, in an order that is the sequence's
  // own.
  return {problem.outer, problem.inner, problem.heads, std::max(queries, 2),
          problem.deterministic ? 1 : std::max(problem.k.rows, 2)};
}

/// A work tile for each row of tiles, or for a part of one if that leaves the device idle. The
/// partial sums are those of each sequence and head.
inline BiasGradientPlan plan_captured_gradient(const Problem& problem, int queries, int keys,
                                               Grid grid) {
  // Where lengths are unknown, or may not change the order of a sum.
  constexpr int kRowTiles = 8;
  BiasGradientWork work{.bias = {problem.outer, problem.inner, problem.heads},
                        .row_tiles = kRowTiles,
                        .inner = problem.inner,
                        .part_stride = i64{problem.sequences()} * problem.heads};
  if (!problem.deterministic) {
    work.row_tiles = std::max(ceil_div(mean_rows(problem, problem.q), queries),
                              problem.q.packed ? kRowTiles : 1);
    const i64 iterations = ceil_div(mean_rows(problem, problem.k), keys);
    const i64 wanted = kTilesPerCta * grid.resident / std::max<i64>(work.work_tiles(), 1);
    work.column_tiles =
        static_cast<int>(std::max<i64>(std::min(wanted, iterations / kMinIterations), 1));
  }
  const int warps = queries / 16;
  countable(work.work_tiles() * warps);  // All parts may add to one element.
  return {work, work.row_tiles * work.column_tiles * warps, grid.blocks_for(work.work_tiles())};
}

}  // namespace rapt::cuda
