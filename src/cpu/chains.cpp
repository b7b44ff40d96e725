#include "cpu/chains.hpp"

#include <algorithm>
#include <iterator>
#include <utility>

#include "cpu/baton.hpp"
#include "cpu/parallel.hpp"
#include "cpu/scratch.hpp"

namespace rapt::cpu {
namespace {

class Schedule {
 public:
  Schedule(const BackwardCall& call, int threads, const std::vector<KeyHead>& heads,
           std::vector<Chain> chains, bool may_share)
      : call_(call),
        problem_(call.problem),
        threads_(threads),
        heads_(heads),
        cache_tiles_(tiles_in_cache(floats_for<BackwardTileBuffers>(problem_))),
        tile_sums_(floats_for<KeyGradients>(problem_)) {
    for (Chain& chain : chains) {
      for (i64 link = 0; link < chain.count; ++link) {
        chain.cost += cost_of(*head_of(chain, link).sequence);
      }
    }
    const std::vector<Chain> shared = may_share ? take_shared(chains) : std::vector<Chain>{};
    add_whole(chains);
    add_shared(shared);
  }

  void run() const {
    const Scratch scratch(threads_, floats_for<BackwardKeyBuffers>(problem_) +
                                        most_tiles_ * floats_for<BackwardTileBuffers>(problem_));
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

  [[nodiscard]] const KeyHead& head_of(const Chain& chain, i64 link) const {
    return heads_[chain.first + link];
  }
  [[nodiscard]] Tiling tiling_of(const KeyHead& head) const {
    return {head.sequence->q_rows, problem_.group()};
  }

  /// Removes the chains that are longer than a thread's share, and those of an unfilled last round.
  /// That is fewer than two for each thread.
  std::vector<Chain> take_shared(std::vector<Chain>& chains) const {
    constexpr double kNegligible = 1.0 / 8;
    if (threads_ == 1) return {};
    double share = 0;
    for (const Chain& chain : chains) share += chain.cost / threads_;
    const auto is_long = [&](const Chain& chain) { return chain.cost > share; };
    std::vector<Chain> shared;
    std::ranges::copy_if(chains, std::back_inserter(shared), is_long);
    std::erase_if(chains, is_long);
    while (chains.size() % threads_ != 0 && chains.back().cost >= kNegligible * share) {
      shared.push_back(chains.back());
      chains.pop_back();
    }
    return shared;
  }

  /// In blocks of at most `block_tiles`. Returns how many key tiles need sums at once.
  int add_tasks(const Chain& chain, i64 block_tiles) {
    int key_tiles = 1;
    for (i64 link = 0; link < chain.count; ++link) {
      const auto [sequence, kv_head] = head_of(chain, link);
      const Tiling tiling = tiling_of(head_of(chain, link));
      const i64 blocks = max<i64>(ceil_div(tiling.count(), block_tiles), 1);
      if (blocks > 1) key_tiles = max(key_tiles, ceil_div(sequence->k_rows, kTile));
      i64 first = 0;
      for (i64 index = 0; index < blocks; ++index) {
        const auto tiles = static_cast<int>(ceil_div(tiling.count() - first, blocks - index));
        BackwardTask task{Block::of(*sequence, kv_head, tiling, first, tiles), index == 0,
                          index == blocks - 1, chain.dbias};
        if (task.first || task.last) task.block.keys = {0, sequence->k_rows};
        tasks_.push_back(task);
        most_tiles_ = max(most_tiles_, tiles);
        first += tiles;
      }
    }
    return key_tiles;
  }

  void add_whole(const std::vector<Chain>& chains) {
    const std::vector<i64> starts =
        runs_of(std::ssize(chains), threads_, [&](i64 index) { return chains[index].cost; });
    for (std::size_t run = 1; run < starts.size(); ++run) {
      const i64 first = std::ssize(tasks_);
      for (i64 index = starts[run - 1]; index < starts[run]; ++index) {
        own_key_tiles_ = max(own_key_tiles_, add_tasks(chains[index], cache_tiles_));
      }
      runs_.push_back({first, std::ssize(tasks_) - first});
    }
  }

  /// Each task is a run. They are dealt from the chains in turn, so that neighbours seldom wait.
  void add_shared(const std::vector<Chain>& chains) {
    constexpr i64 kBlocksPerThread = 16;
    i64 tiles = 0;
    for (const Chain& chain : chains) {
      for (i64 link = 0; link < chain.count; ++link) {
        tiles += tiling_of(head_of(chain, link)).count();
      }
    }
    const i64 least = tiles >= 4 * i64{threads_} ? 2 : 1;
    const i64 block_tiles = clamp<i64>(tiles / (kBlocksPerThread * threads_), least, cache_tiles_);

    const i64 first_shared = std::ssize(tasks_);
    std::vector<Run> spans;
    for (const Chain& chain : chains) {
      const i64 first = std::ssize(tasks_);
      shared_sums_.emplace_back(1, add_tasks(chain, block_tiles) * tile_sums_);
      spans.push_back({first, std::ssize(tasks_) - first});
    }
    batons_ = std::vector<Baton>(tasks_.size() - first_shared);
    for (i64 step = 0, left = std::ssize(batons_); left > 0; ++step) {
      for (std::size_t chain = 0; chain < spans.size(); ++chain) {
        if (step >= spans[chain].count) continue;
        const i64 index = spans[chain].first + step;
        BackwardTask& task = tasks_[index];
        task.shared_sums = shared_sums_[chain][0];
        task.baton = &batons_[index - first_shared];
        task.baton->start(step == 0 ? nullptr : task.baton - 1, task.block.keys.tiles(kTile));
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
  int most_tiles_ = 0;
  int own_key_tiles_ = 1;
  std::vector<BackwardTask> tasks_;
  std::vector<Run> runs_;
  std::vector<Scratch> shared_sums_;
  std::vector<Baton> batons_;
};

}  // namespace

void run_chains(const BackwardCall& call, int threads, const std::vector<KeyHead>& heads,
                std::vector<Chain> chains, bool may_share) {
  Schedule(call, threads, heads, std::move(chains), may_share).run();
}

}  // namespace rapt::cpu
