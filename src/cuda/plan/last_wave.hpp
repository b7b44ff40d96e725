// Balances the last wave of the Hopper forward kernel, by split-KV or by sorting: see `LastWave`.
#pragma once

#include <algorithm>

#include "cuda/kernels/hopper/config.hpp"
#include "cuda/kernels/passes/config.hpp"
#include "cuda/plan/work.hpp"

namespace rapt::cuda {

/// Estimates the time that `blocks` CTAs take for `count` work tiles of a batch that is not varlen.
class SplitKvModel : SplitCosts {
 public:
  SplitKvModel(const Problem& problem, i64 count, int blocks) : count_(count), blocks_(blocks) {
    longest_ =
        band_reach(problem, std::min(problem.q.rows, hopper::kWarpgroupRows), problem.k.rows);
    // Along a diagonal the work tiles grow from nothing, or from the keys that all queries see.
    const double ramp = std::min<double>(problem.q.rows, longest_);
    mean_ = longest_ - (is_banded(problem) ? ramp * ramp / 2 / std::max(problem.q.rows, 1) : 0);
    // In deterministic mode a sequence's bits must not depend on the rest of the batch. Under a
    // mask the lengths are unknown, and many work tiles are better sorted than split.
    may_split_ = !problem.deterministic && bytes_of(problem.kv_type) == 2 &&
                 (!problem.mask || count < 2 * blocks);
  }

  /// The work tiles to split: the last wave if they are alike, or else all, to include the longest.
  [[nodiscard]] i64 split_count() const { return are_alike() ? count_ % blocks_ : count_; }

  /// Splitting has to gain clearly: with fewer SMs busy, the others run faster.
  [[nodiscard]] int best_splits() const {
    int best = 1;
    if (!may_split_ || split_count() == 0) return best;
    const i64 most = std::min<i64>(kMostSplitsPerBlock * blocks_ / split_count(), kMostSplits);
    for (int splits = 2; splits <= most; ++splits) {
      if (time(splits) < 0.96 * time(best)) best = splits;
    }
    return best;
  }

  /// The time with those splits, in units of the longest work tile.
  [[nodiscard]] double waves() const { return time(best_splits()) / (longest_ + kTile); }

 private:
  [[nodiscard]] bool are_alike() const { return mean_ > 0.8 * longest_; }

  [[nodiscard]] double time(int splits) const {
    const auto one_split = [&](double keys) {
      return keys / splits + kTile + (splits > 1 ? kSplit : 0);
    };
    const double combine = splits > 1 ? kCombine + splits * kCombineSplit : 0;
    const i64 count = split_count() * splits;
    if (!are_alike()) {
      return std::max(one_split(longest_),
                      static_cast<double>(count) * one_split(mean_) / blocks_) +
             combine;
    }
    const i64 full_waves = count_ / blocks_;
    return static_cast<double>(full_waves) * (longest_ + kTile) +
           static_cast<double>(ceil_div(count, blocks_)) * one_split(longest_) + combine;
  }

  i64 count_;
  int blocks_;
  double longest_;  ///< In keys.
  double mean_;
  bool may_split_;
};

/// Whether a varlen batch has so many queries that even halving its longest work tiles would exceed
/// `kMostSplitsPerBlock`.
inline bool has_too_many_queries_to_split(const Problem& problem, const DeviceLimits& limits) {
  constexpr int kLargestWorkTile = 4 * hopper::kWarpgroupRows;
  if (problem.q.has_used_lengths) return false;
  const double queries = mean_rows(problem, problem.q);
  // In units of the sequence with the most keys. Among packed ones that may have few queries, but
  // the others hardly have fewer keys than queries.
  const double sequences = problem.q.packed && problem.sequences() > 1
                               ? problem.sequences() * queries / problem.k.rows
                               : 1;
  const double work_tiles = sequences * queries * problem.heads / kLargestWorkTile;
  return 2 * work_tiles > SplitCosts::kMostSplitsPerBlock * limits.multiprocessors;
}

/// Whether a varlen batch may hold a sequence with so many keys for its queries that split-KV pays.
/// That takes a further launch, whatever the lengths turn out to be.
inline bool may_split_varlen(const Problem& problem, const DeviceLimits& limits) {
  constexpr int kFewestKeys = 4096;
  constexpr int kFewestMeanKeys = 1024;
  return problem.varlen() && !problem.deterministic && problem.type != Scalar::float8_e4m3 &&
         problem.sequences() > 0 && problem.q.rows > 0 &&
         band_reach(problem, hopper::kWarpgroupRows, problem.k.rows) >= kFewestKeys &&
         mean_rows(problem, problem.k) >=
             std::max(2 * mean_rows(problem, problem.q), kFewestMeanKeys) &&
         !has_too_many_queries_to_split(problem, limits);
}

/// Makes room in `work` for as many splits as the device may choose.
inline VarlenSplits plan_varlen_splits(const Problem& problem, const DeviceLimits& limits,
                                       Grid grid, TiledWork& work) {
  // A sequence has no more tiles in the table than work tiles for one KV head.
  const int entries = VarlenLoad::most_results(limits.multiprocessors) / problem.kv_heads;
  work.table_entries += entries;
  work.work_tiles = countable(work.work_tiles + i64{entries} * problem.heads);
  divide_among_blocks(problem, grid, work);
  return {.blocks = limits.multiprocessors, .kv_heads = problem.kv_heads, .group = problem.group()};
}

/// Chooses the last wave of `work`, and adds the work tiles and CTAs that its splits need.
inline LastWave plan_last_wave(const Problem& problem, const DeviceLimits& limits, Grid grid,
                               TiledWork& work) {
  if (problem.varlen()) return {};
  const SplitKvModel model(problem, work.work_tiles, limits.multiprocessors);
  const auto last = [&](i64 count) {
    return LastWave{.first = static_cast<int>(work.work_tiles - count),
                    .work_tiles = static_cast<int>(count)};
  };
  if (const int splits = model.best_splits(); splits > 1) {
    LastWave last_wave = last(model.split_count());
    last_wave.splits = splits;
    work.work_tiles = last_wave.first + last_wave.work_tiles * splits;
    divide_among_blocks(problem, grid, work);
    return last_wave;
  }
  // Shorter work tiles end before their order would be known.
  constexpr int kFewestSortedKeys = 512;
  if (!problem.mask || !work.dynamic || problem.k.rows < kFewestSortedKeys) return {};
  const int most =
      problem.sparse_mask ? SortLastWaveConfig::kMostWorkTiles : SortLastWaveConfig::kMostSampled;
  return last(std::min<i64>(work.work_tiles - work.blocks, most));
}

}  // namespace rapt::cuda
