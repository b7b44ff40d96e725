#include "cuda/plan/last_wave.hpp"

#include <algorithm>

#include "cuda/kernels/hopper/config.hpp"
#include "cuda/kernels/passes/config.hpp"
#include "cuda/plan/band.hpp"

namespace rapt::cuda {
namespace {

// Times count the keys that a block gets through meanwhile, as measured on an H100.
constexpr double kItemKeys = 200;   ///< To start and end an item.
constexpr double kPartKeys = 220;   ///< More, to store a part and read it again.
constexpr double kMergeKeys = 350;  ///< For the launch that joins the parts.
constexpr double kJoinKeys = 20;    ///< More, for each part that a row has.

constexpr int kMostParts = 32;
constexpr int kMostPartsPerBlock = 3;  ///< Bounds the workspace.

/// The items of a problem that is not ragged, and the time that they take.
class Items {
 public:
  Items(const Problem& problem, i64 count, int blocks) : count_(count), blocks_(blocks) {
    longest_ =
        band_reach(problem, std::min(problem.q.rows, hopper::kWarpgroupRows), problem.k.rows);
    // Along one diagonal the items grow from nothing, or from the keys that all queries see.
    const double ramp = std::min<double>(problem.q.rows, longest_);
    mean_ = longest_ - (is_banded(problem) ? ramp * ramp / 2 / std::max(problem.q.rows, 1) : 0);
    // In deterministic mode a sequence's bits must not depend on the rest of the batch. Under a
    // mask the lengths are unknown, and many items are better sorted.
    may_split_ = !problem.deterministic && bytes_of(problem.kv_type) == 2 &&
                 (!problem.mask || count < 2 * blocks);
  }

  /// Only those of the last round, if they are alike. Otherwise the longest have to be among them.
  [[nodiscard]] i64 split_count() const { return are_alike() ? count_ % blocks_ : count_; }

  /// Splitting has to gain clearly: with fewer multiprocessors busy, the others run faster.
  [[nodiscard]] int best_parts() const {
    int best = 1;
    if (!may_split_ || split_count() == 0) return best;
    const i64 most = std::min<i64>(kMostPartsPerBlock * blocks_ / split_count(), kMostParts);
    for (int parts = 2; parts <= most; ++parts) {
      if (time(parts) < 0.96 * time(best)) best = parts;
    }
    return best;
  }

  [[nodiscard]] double rounds(int parts) const { return time(parts) / (longest_ + kItemKeys); }

 private:
  [[nodiscard]] bool are_alike() const { return mean_ > 0.8 * longest_; }

  [[nodiscard]] double time(int parts) const {
    const auto part = [&](double keys) {
      return keys / parts + kItemKeys + (parts > 1 ? kPartKeys : 0);
    };
    const double merge = parts > 1 ? kMergeKeys + parts * kJoinKeys : 0;
    const i64 count = split_count() * parts;
    if (!are_alike()) {
      return std::max(part(longest_), static_cast<double>(count) * part(mean_) / blocks_) + merge;
    }
    const i64 whole_rounds = count_ / blocks_;
    return static_cast<double>(whole_rounds) * (longest_ + kItemKeys) +
           static_cast<double>(ceil_div(count, blocks_)) * part(longest_) + merge;
  }

  i64 count_;
  int blocks_;
  double longest_;  ///< In keys.
  double mean_;
  bool may_split_;
};

}  // namespace

double rounds_of(const Problem& problem, i64 items, int blocks) {
  const Items all(problem, items, blocks);
  return all.rounds(all.best_parts());
}

LastWave plan_last_wave(const Problem& problem, const DeviceLimits& limits, Grid grid,
                        TiledWork& work) {
  if (problem.varlen()) return {};
  const Items all(problem, work.items, limits.multiprocessors);
  const auto last = [&](i64 items) {
    return LastWave{.first = static_cast<int>(work.items - items),
                    .items = static_cast<int>(items)};
  };
  if (const int parts = all.best_parts(); parts > 1) {
    LastWave last_wave = last(all.split_count());
    last_wave.parts = parts;
    work.items = last_wave.first + last_wave.items * parts;
    divide_among_blocks(problem, grid, work);
    return last_wave;
  }
  // Shorter items are over before their order would be known.
  constexpr int kFewestSortedKeys = 512;
  if (!problem.mask || !work.claims || problem.k.rows < kFewestSortedKeys) return {};
  return last(std::min<i64>(work.items - work.blocks, SortLastWaveConfig::kThreads));
}

}  // namespace rapt::cuda
