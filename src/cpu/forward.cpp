// Schedules a forward pass on threads.
//
// A task is a block of query tiles against all their keys. A key head with only one query tile, as
// in decoding, uses split-KV and a combine step, as in Flash-Decoding. The splits have a fixed size
// here, so that neither the thread count nor the rest of the batch changes a bit of the result.
#include <algorithm>
#include <optional>

#include "core/check.hpp"
#include "cpu/batch.hpp"
#include "cpu/chosen.hpp"
#include "cpu/scratch.hpp"
#include "cpu/sparse_keys.hpp"

namespace rapt::cpu {
namespace {

constexpr int kTasksPerThread = 4;
/// Brings the sum of any row's unnormalised probabilities (under 2^31, each at most 8) under 1.
constexpr float kSafeProbScale = 0x1p-35F;

/// One query tile, and the partial results of its splits.
struct Combine {
  Block block;
  std::span<const Partial> partials;
};

/// How a sequence is divided into tasks by key heads and by keys.
struct SplitPlan {
  Tiling tiling;
  int heads_each = 1;  ///< Key heads in a task.
  int keys_each = 1024;
  Range splits;  ///< Those, of `keys_each` keys, that the queries see. Empty without split-KV.

  SplitPlan(const Problem& problem, const Sequence& sequence)
      : tiling(sequence.q_rows, problem.group()) {
    if (tiling.count() != 1) return;
    if (tiling.few()) {
      // Key heads usually interleave in memory, which is read faster in longer pieces. Their
      // queries also share the vectors of the softmax.
      constexpr int kPieceBytes = 2048;
      const int row_bytes = max(problem.head_dim, problem.value_dim) * bytes_of(problem.kv_type);
      const int most =
          clamp(kPieceBytes / max(row_bytes, 1), 1, kLine / static_cast<int>(tiling.queries()));
      heads_each = max(ceil_div(problem.kv_heads, max(ceil_div(problem.kv_heads, most), 1)), 1);
      keys_each = heads_each >= 4 ? 256 : 512;
    }
    splits = sequence.keys_of_any({0, sequence.q_rows}).tiles(keys_each);
    if (splits.size() == 1) splits = {};
  }

  [[nodiscard]] int lanes() const { return static_cast<int>(tiling.queries()) * heads_each; }
};

class Schedule {
 public:
  explicit Schedule(const Batch& batch) : call_(batch.call), threads_(batch.threads) {
    i64 tiles = 0;
    i64 max_tiles = 1;
    i64 partial_count = 0;
    i64 partial_floats = 0;
    for (const Sequence* sequence : batch.by_size) {
      const SplitPlan plan(problem_, *sequence);
      tiles += plan.tiling.count() * problem_.kv_heads;
      max_tiles = max(max_tiles, plan.tiling.count());
      if (plan.splits.empty()) continue;
      const i64 count = i64{plan.splits.size()} * ceil_div(problem_.kv_heads, plan.heads_each);
      partial_count += count;
      partial_floats += count * floats_for<Partial>(problem_, plan.lanes());
    }
    const i64 fair = threads_ == 1 ? tiles : tiles / (i64{kTasksPerThread} * threads_);
    block_tiles_ = clamp<i64>(min(fair, max_tiles), 1,
                              tiles_in_cache(floats_for<ForwardTileBuffers>(problem_)));

    partial_memory_ = Scratch(1, partial_floats);
    partials_.reserve(partial_count);  // Tasks and combines point into it.
    Arena arena(partial_memory_[0]);
    for (const Sequence* sequence : batch.by_size) add(*sequence, arena);
  }

  void run(const Call& call) const {
    const Scratch scratch(threads_, floats_for<KeyBuffers>(problem_) +
                                        block_tiles_ * floats_for<ForwardTileBuffers>(problem_));
    const auto kernel = dispatch([]<Isa isa> { return &run_forward<isa>; });
    const std::vector<Run> runs =
        runs_of(tasks_, threads_, [](const ForwardTask& task) { return task.block.cost(); });
    parallel_for(std::ssize(runs), threads_, [&](i64 index, int thread) {
      kernel(call, &tasks_[runs[index].first], runs[index].count, Arena(scratch[thread]));
    });
    const auto combine = dispatch([]<Isa isa> { return &combine_forward<isa>; });
    parallel_for(std::ssize(combines_), threads_, [&](i64 index, int /*thread*/) {
      combine(call, combines_[index].block, combines_[index].partials);
    });
  }

 private:
  void add(const Sequence& sequence, Arena& arena) {
    const SplitPlan plan(problem_, sequence);
    const Range splits = plan.splits;
    const int groups = ceil_div(problem_.kv_heads, plan.heads_each);
    const i64 first_task = std::ssize(tasks_);
    tasks_.resize(first_task + i64{groups} * splits.size());
    for (int group_index = 0; group_index < groups; ++group_index) {
      const int kv_head = group_index * plan.heads_each;
      if (plan.tiling.count() != 1) {
        add_blocks(sequence, kv_head, plan.tiling);
        continue;
      }
      Block unsplit = Block::of(sequence, kv_head, plan.tiling, 0, 1);
      unsplit.kv_heads = min(plan.heads_each, problem_.kv_heads - kv_head);
      if (splits.empty()) {
        tasks_.push_back({unsplit});
        continue;
      }
      for (int split = splits.begin; split < splits.end; ++split) {
        partials_.emplace_back(arena, problem_, plan.lanes());
        // Tasks are ordered by split, then head: the heads of a split usually share their pages.
        ForwardTask& task = tasks_[first_task + i64{split - splits.begin} * groups + group_index];
        task = {unsplit, &partials_.back()};
        task.block.keys =
            unsplit.keys.intersect({split * plan.keys_each, (split + 1) * plan.keys_each});
      }
      combines_.push_back({unsplit, std::span(partials_).last(splits.size())});
    }
  }

  /// Blocks of nearly equal size, the last first: under a causal mask it has the most keys.
  void add_blocks(const Sequence& sequence, int kv_head, const Tiling& tiling) {
    i64 left = tiling.count();
    for (i64 blocks = ceil_div(left, block_tiles_); blocks > 0; --blocks) {
      const auto tiles = static_cast<int>(ceil_div(left, blocks));
      left -= tiles;
      Block block = Block::of(sequence, kv_head, tiling, left, tiles);
      block.keys = SparseKeys(call_, block).span();
      tasks_.push_back({block});
    }
  }

  const Call& call_;
  const Problem& problem_ = call_.problem;
  int threads_;
  i64 block_tiles_ = 1;
  Scratch partial_memory_{0, 0};
  std::vector<Partial> partials_;
  std::vector<ForwardTask> tasks_;
  std::vector<Combine> combines_;
};

}  // namespace

void check_no_fault(bool fault) {
  if (!fault) return;
  fail(Error::Kind::lengths, "score_mod indexes a tensor out of range, or divides an integer by ",
       "0, for a score that is not masked");
}

void forward(const Batch& batch) {
  Call call = batch.call;
  std::optional<Schedule> schedule;
  if (!call.problem.chosen) schedule.emplace(batch);
  const auto pass = [&](const Call& each) {
    return schedule ? schedule->run(each) : forward_chosen(batch, each);
  };
  std::vector<u8> overflowed(Call::row_count(call.problem));
  call.overflowed = overflowed.data();
  bool fault = false;
  call.fault = &fault;
  const std::vector<u8> float_gemms = run_keeping_subnormals(batch, call, pass);
  check_no_fault(fault);
  if (std::ranges::count(overflowed, u8{1}) > 0) {
    call.prob_scale = kSafeProbScale;
    pass(call);
  }
}

}  // namespace rapt::cpu
