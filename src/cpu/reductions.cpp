#include "cpu/reductions.hpp"

#include <algorithm>
#include <iterator>
#include <utility>

#include "cpu/hand_off.hpp"
#include "cpu/parallel.hpp"
#include "cpu/scratch.hpp"

namespace rapt::cpu {
namespace {

class Schedule {
 public:
  Schedule(const BackwardCall& call, int threads, const std::vector<KeyHead>& heads,
           std::vector<Reduction> reductions, bool may_split)
      : call_(call),
        problem_(call.problem),
        threads_(threads),
        heads_(heads),
        cache_tiles_(tiles_in_cache(floats_for<BackwardTileBuffers>(problem_))),
        tile_sums_(floats_for<KeyGradients>(problem_)) {
    for (Reduction& reduction : reductions) {
      for (i64 member = 0; member < reduction.count; ++member) {
        reduction.cost += cost_of(*head_of(reduction, member).sequence);
      }
    }
    const std::vector<Reduction> split =
        may_split ? take_split(reductions) : std::vector<Reduction>{};
    add_whole(reductions);
    add_split(split);
  }

  void run() const {
    const Scratch scratch(threads_, floats_for<BackwardKeyBuffers>(problem_) +
                                        max_tiles_ * floats_for<BackwardTileBuffers>(problem_));
    const Scratch own_sums(threads_, own_key_tiles_ * tile_sums_);
    const auto kernel = dispatch([]<Isa isa> { return &run_backward<isa>; });
    parallel_for(std::ssize(runs_), threads_, [&](i64 index, int thread) {
      const auto [first, count] = runs_[index];
      kernel(call_, &tasks_[first], count, Arena(scratch[thread]), own_sums[thread]);
    });
  }

 private:
  /// Consecutive tasks for one thread.
  struct Run {
    i64 first = 0;
    i64 count = 0;
  };

  [[nodiscard]] const KeyHead& head_of(const Reduction& reduction, i64 member) const {
    return heads_[reduction.first + member];
  }
  [[nodiscard]] Tiling tiling_of(const KeyHead& head) const {
    return {head.sequence->q_rows, problem_.group()};
  }

  /// Removes and returns the reductions to split: those longer than a thread's share of all the
  /// work, and those of a partial last wave. That is fewer than two for each thread.
  std::vector<Reduction> take_split(std::vector<Reduction>& reductions) const {
    constexpr double kNegligible = 1.0 / 8;
    if (threads_ == 1) return {};
    double fair = 0;
    for (const Reduction& reduction : reductions) fair += reduction.cost / threads_;
    const auto is_long = [&](const Reduction& reduction) { return reduction.cost > fair; };
    std::vector<Reduction> split;
    std::ranges::copy_if(reductions, std::back_inserter(split), is_long);
    std::erase_if(reductions, is_long);
    while (reductions.size() % threads_ != 0 && reductions.back().cost >= kNegligible * fair) {
      split.push_back(reductions.back());
      reductions.pop_back();
    }
    return split;
  }

  /// Cuts it into blocks of at most `block_tiles`. Returns how many key tiles need sums at once.
  int add_tasks(const Reduction& reduction, i64 block_tiles) {
    int key_tiles = 1;
    for (i64 member = 0; member < reduction.count; ++member) {
      const auto [sequence, kv_head] = head_of(reduction, member);
      const Tiling tiling = tiling_of(head_of(reduction, member));
      const i64 blocks = max<i64>(ceil_div(tiling.count(), block_tiles), 1);
      if (blocks > 1) key_tiles = max(key_tiles, ceil_div(sequence->k_rows, kTile));
      i64 first = 0;
      for (i64 index = 0; index < blocks; ++index) {
        const auto tiles = static_cast<int>(ceil_div(tiling.count() - first, blocks - index));
        BackwardTask task{Block::of(*sequence, kv_head, tiling, first, tiles), index == 0,
                          index == blocks - 1, reduction.dbias};
        if (task.first || task.last) task.block.keys = {0, sequence->k_rows};
        tasks_.push_back(task);
        max_tiles_ = max(max_tiles_, tiles);
        first += tiles;
      }
    }
    return key_tiles;
  }

  void add_whole(const std::vector<Reduction>& reductions) {
    const std::vector<i64> starts = runs_of(std::ssize(reductions), threads_,
                                            [&](i64 index) { return reductions[index].cost; });
    for (std::size_t run = 1; run < starts.size(); ++run) {
      const i64 first = std::ssize(tasks_);
      for (i64 index = starts[run - 1]; index < starts[run]; ++index) {
        own_key_tiles_ = max(own_key_tiles_, add_tasks(reductions[index], cache_tiles_));
      }
      runs_.push_back({first, std::ssize(tasks_) - first});
    }
  }

  /// Each task is a run of its own. The reductions are interleaved, so that neighbours seldom wait.
  void add_split(const std::vector<Reduction>& reductions) {
    constexpr i64 kBlocksPerThread = 16;
    i64 tiles = 0;
    for (const Reduction& reduction : reductions) {
      for (i64 member = 0; member < reduction.count; ++member) {
        tiles += tiling_of(head_of(reduction, member)).count();
      }
    }
    const i64 least = tiles >= 4 * i64{threads_} ? 2 : 1;
    const i64 block_tiles = clamp<i64>(tiles / (kBlocksPerThread * threads_), least, cache_tiles_);

    const i64 first_split = std::ssize(tasks_);
    std::vector<Run> spans;
    for (const Reduction& reduction : reductions) {
      const i64 first = std::ssize(tasks_);
      shared_sums_.emplace_back(1, add_tasks(reduction, block_tiles) * tile_sums_);
      spans.push_back({first, std::ssize(tasks_) - first});
    }
    hand_offs_ = std::vector<HandOff>(tasks_.size() - first_split);
    for (i64 step = 0, left = std::ssize(hand_offs_); left > 0; ++step) {
      for (std::size_t reduction = 0; reduction < spans.size(); ++reduction) {
        if (step >= spans[reduction].count) continue;
        const i64 index = spans[reduction].first + step;
        BackwardTask& task = tasks_[index];
        task.shared_sums = shared_sums_[reduction][0];
        task.hand_off = &hand_offs_[index - first_split];
        task.hand_off->start(step == 0 ? nullptr : task.hand_off - 1, task.block.keys.tiles(kTile));
        runs_.push_back({index, 1});
        --left;
      }
    }
  }

  const BackwardCall& call_;
  const Problem& problem_;
  int threads_;
  const std::vector<KeyHead>& heads_;
  int cache_tiles_;
  i64 tile_sums_;
  int max_tiles_ = 0;
  int own_key_tiles_ = 1;
  std::vector<BackwardTask> tasks_;
  std::vector<Run> runs_;
  std::vector<Scratch> shared_sums_;
  std::vector<HandOff> hand_offs_;
};

}  // namespace

void run_reductions(const BackwardCall& call, int threads, const std::vector<KeyHead>& heads,
                    std::vector<Reduction> reductions, bool may_split) {
  Schedule(call, threads, heads, std::move(reductions), may_split).run();
}

}  // namespace rapt::cpu
