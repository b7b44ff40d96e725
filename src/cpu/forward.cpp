// Shares a forward pass among threads.
//
// A task is a block of query tiles against all their keys. Where a key head has one tile only, as
// in decoding, its keys are split at fixed places instead. Neither choice lets the thread count or
// the rest of the batch change a bit of the result.
#include "cpu/batch.hpp"

namespace rapt::cpu {
namespace {

constexpr int kKeysPerSplit = 1024;
constexpr int kTasksPerThread = 4;

/// The partial results of one tile.
struct Merge {
  Block block;
  i64 first = 0;
  int count = 0;
};

/// The splits that the one query tile of a sequence looks into. Empty if it has more tiles.
Range splits_of(const Sequence& sequence, const Tiling& tiling) {
  if (tiling.count() != 1) return {};
  const Range splits = sequence.keys_of_any({0, sequence.q_rows}).tiles(kKeysPerSplit);
  return splits.size() > 1 ? splits : Range{};
}

class Schedule {
 public:
  explicit Schedule(const Batch& batch) : batch_(batch), problem_(batch.call().problem) {
    i64 tiles = 0;
    i64 most_tiles = 1;
    i64 partial_count = 0;
    i64 partial_floats = 0;
    for (const Sequence* sequence : batch.by_size()) {
      const Tiling tiling(sequence->q_rows, problem_.group());
      tiles += tiling.count() * problem_.kv_heads;
      most_tiles = greater(most_tiles, tiling.count());
      if (const i64 count = i64{splits_of(*sequence, tiling).size()} * problem_.kv_heads) {
        partial_count += count;
        partial_floats += count * floats_for<Partial>(problem_, static_cast<int>(tiling.queries()));
      }
    }
    const i64 fair =
        batch.threads() == 1 ? tiles : tiles / (i64{kTasksPerThread} * batch.threads());
    block_tiles_ = clamped<i64>(lesser(fair, most_tiles), 1,
                                tiles_in_cache(floats_for<ForwardTileBuffers>(problem_)));

    partial_memory_ = Scratch(1, partial_floats);
    partials_.reserve(partial_count);  // Tasks point into it.
    Arena arena(partial_memory_[0]);
    for (const Sequence* sequence : batch.by_size()) add(*sequence, arena);
  }

  void run() const {
    const Call& call = batch_.call();
    const int threads = batch_.threads();
    const Scratch scratch(threads, floats_for<KeyBuffers>(problem_) +
                                       block_tiles_ * floats_for<ForwardTileBuffers>(problem_));
    const auto kernel = dispatch([]<Isa isa> { return &run_forward<isa>; });
    const std::vector<i64> runs =
        runs_of(std::ssize(tasks_), threads, [&](i64 index) { return tasks_[index].block.cost(); });
    parallel_for(std::ssize(runs) - 1, threads, [&](i64 run, int thread) {
      kernel(call, &tasks_[runs[run]], runs[run + 1] - runs[run], Arena(scratch[thread]));
    });
    const auto merge = dispatch([]<Isa isa> { return &merge_forward<isa>; });
    parallel_for(std::ssize(merges_), threads, [&](i64 index, int /*thread*/) {
      const auto& [block, first, count] = merges_[index];
      merge(call, block, &partials_[first], count);
    });
  }

 private:
  void add(const Sequence& sequence, Arena& arena) {
    const Tiling tiling(sequence.q_rows, problem_.group());
    const Range splits = splits_of(sequence, tiling);
    const int heads = problem_.kv_heads;
    if (splits.empty()) {
      for (int kv_head = 0; kv_head < heads; ++kv_head) add_blocks(sequence, kv_head, tiling);
      return;
    }
    // Heads usually interleave in memory, so the same split of each follows in the same pages.
    const i64 first_task = std::ssize(tasks_);
    tasks_.resize(first_task + i64{heads} * splits.size());
    for (int kv_head = 0; kv_head < heads; ++kv_head) {
      const Block whole = Block::of(sequence, kv_head, tiling, 0, 1);
      merges_.push_back({whole, std::ssize(partials_), splits.size()});
      for (int split = splits.begin; split < splits.end; ++split) {
        partials_.emplace_back(arena, problem_, static_cast<int>(tiling.queries()));
        ForwardTask& task = tasks_[first_task + i64{split - splits.begin} * heads + kv_head];
        task = {whole, &partials_.back()};
        task.block.keys = whole.keys.meet({split * kKeysPerSplit, (split + 1) * kKeysPerSplit});
      }
    }
  }

  /// Blocks of nearly equal size, the last first: under a causal mask it has the most keys.
  void add_blocks(const Sequence& sequence, int kv_head, const Tiling& tiling) {
    i64 left = tiling.count();
    for (i64 blocks = ceil_div(left, block_tiles_); blocks > 0; --blocks) {
      const auto tiles = static_cast<int>(ceil_div(left, blocks));
      left -= tiles;
      tasks_.push_back({Block::of(sequence, kv_head, tiling, left, tiles)});
    }
  }

  const Batch& batch_;
  const Problem& problem_;
  i64 block_tiles_ = 1;
  Scratch partial_memory_{0, 0};
  std::vector<Partial> partials_;
  std::vector<ForwardTask> tasks_;
  std::vector<Merge> merges_;
};

}  // namespace

void forward(const Batch& batch) {
  Schedule(batch).run();
  batch.clear_unused_queries(batch.call().operands.out, batch.call().problem.value_dim);
  batch.clear_unused_lse();
}

}  // namespace rapt::cpu
