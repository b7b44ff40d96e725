// A stream-K tile scheduler: balances split-KV from lengths that only the device knows.
//
// A work tile is a few queries of one sequence, and has a mainloop iteration for each tile of keys
// that the sequence sees. The iterations of all work tiles, laid end to end, are divided into equal
// partitions. Every CTA computes this for itself, so no scheduling kernel runs first. A partition
// has one CTA for each head tile. These read the same rows of the cache at the same time, which
// suits DRAM.
//
// A work tile that crosses a partition's end is done in splits, which combine.cu combines. For
// results that do not depend on the batch, a work tile is instead split by its own length, and a
// partition takes the splits that start in it.
#pragma once

#include "cuda/families/decode/config.hpp"
#include "cuda/kernels/tiles/schedule.cuh"
#include "cuda/kernels/tiles/varlen.cuh"

namespace rapt::cuda::decode {

/// A work tile with some or all of its keys.
struct Split {
  const Sequence& sequence;
  Range queries;
  Range keys;
  i64 partial;  ///< Where its result goes in `Partials`. Negative if it has all the keys.
  bool first;   ///< Of its work tile.

  [[nodiscard]] RAPT_INLINE WorkTileRows rows() const {
    return {sequence.batch, sequence.q_start + queries.begin, queries.size()};
  }
};

template <Config kConfig>
class StreamKScheduler {
 public:
  /// The whole CTA constructs it. It reads global memory only for a varlen batch.
  RAPT_INLINE StreamKScheduler(const Params& params, int partition, bool writes_tasks)
      : params_(params),
        schedule_(params.schedule),
        partition_(partition),
        writes_tasks_(writes_tasks) {
    if (kConfig.varlen && params.batch.sequences > 1) {
      search();
    } else {
      const u32 cost = read(at_).cost();
      set_partition(cost * params.batch.sequences);
      at_.index = begin_ / cost;
      at_.position = at_.index * cost;
    }
  }

  /// Calls `kernel.run` for the partition's splits, and `kernel.clear` for its unused rows.
  RAPT_INLINE void run(const auto& kernel) {
#pragma unroll 1
    while (at_.index < params_.batch.sequences && at_.position < begin_ + length_) {
      const SequenceWork& work = keep_in_shared(read(at_));
      if (kConfig.varlen && at_.position >= begin_) begin_sequence(work, kernel);
#pragma unroll 1
      for (int tile = 0; tile < work.work_tiles; ++tile) run_splits(work, tile, kernel);
      at_.advance(work);
    }
    ptx::wait_for_previous_kernel();  // A CTA without a split has not waited yet.
    if (schedule_.fixed_split == 0 && !has_task_) write_task(partition_, 0, {});
  }

 private:
  static constexpr int kKeys = kConfig.keys();

  /// A sequence and the cost of its work tiles.
  struct SequenceWork {
    Sequence sequence;
    Range rows;    ///< Of q: those of the sequence, and the unused ones around them.
    Range keys;    ///< That any query sees.
    int reach[2];  ///< `SideLayout::reach` of the queries and of the keys.
    int iterations;
    int work_tiles;
    u32 tile_cost;
    bool bad;

    [[nodiscard]] RAPT_INLINE u32 cost() const { return max(work_tiles * tile_cost, 1U); }
    [[nodiscard]] RAPT_INLINE Range keys_of(Range own) const {
      const int origin = keys.begin / kKeys;
      return keys.intersect({(origin + own.begin) * kKeys, (origin + own.end) * kKeys});
    }
  };

  /// The start of a sequence.
  struct Cursor {
    int index;
    u32 position;  ///< The cost of all earlier sequences.
    int floor[2];  ///< Of the queries and of the keys: see `SideLayout::claim`.

    RAPT_INLINE void advance(const SequenceWork& work) {
      *this = {index + 1,
               position + work.cost(),
               {max(floor[0], work.reach[0]), max(floor[1], work.reach[1])}};
    }
  };

  /// Overlays the pipelines, which are not yet in use.
  struct Scratch {
    Cursor found;
    u32 totals[kConfig.warps()];
  };
  static RAPT_INLINE Scratch& scratch() {
    return ptx::shared_object<Scratch>(ptx::dynamic_shared());
  }

  [[nodiscard]] RAPT_INLINE SequenceWork read(const Cursor& at) const {
    const BatchLayout& layout = params_.batch;
    OwnedRows q{{0, layout.q.rows}, {0, layout.q.rows}};
    OwnedRows k{{0, layout.k.rows}, {0, layout.k.rows}};
    SequenceWork work{};
    if constexpr (kConfig.varlen) {
      const BatchIndex batch = layout.batch_of(at.index);
      const bool last = at.index == layout.sequences - 1;
      q = layout.q.claim(batch, at.floor[0], last);
      k = layout.k.claim(batch, at.floor[1], last);
      work.reach[0] = layout.q.reach(batch);
      work.reach[1] = layout.k.reach(batch);
      work.bad = q.bad || k.bad;
      if (work.bad) q.used.end = q.used.begin;
    }
    work.sequence = layout.sequence(at.index, q.used, k.used);
    work.rows = q.all;
    const int queries = q.used.size();
    work.keys = work.sequence.keys_of_any({0, queries});
    if (work.keys.empty()) work.keys = {};
    work.iterations = max(work.keys.tiles(kKeys).size(), 1);
    work.tile_cost = max(schedule_.tile_overhead + work.iterations, schedule_.min_tile_cost);
    const bool left_out = (schedule_.most_queries > 0 && queries > schedule_.most_queries) ||
                          (kConfig.varlen && queries < schedule_.fewest_queries);
    work.work_tiles = left_out                       ? 0
                      : queries <= schedule_.queries ? min(queries, 1)
                                                     : ceil_div<u32>(queries, schedule_.queries);
    return work;
  }

  /// Each warp has a copy in shared memory, where it takes no registers.
  static RAPT_INLINE const SequenceWork& keep_in_shared(const SequenceWork& work) {
    static_assert(sizeof(SequenceWork) <= Config::kSequenceBytes);
    constexpr u32 kSequences = kConfig.shared_map().sequences;
    auto& kept = ptx::shared_object<SequenceWork>(ptx::dynamic_shared() + kSequences +
                                                  ptx::warp() * Config::kSequenceBytes);
    __syncwarp();
    if (ptx::lane() == 0) kept = work;
    __syncwarp();
    return kept;
  }

  RAPT_INLINE void set_partition(u32 total_cost) {
    length_ = max<u32>(ceil_div(total_cost, schedule_.partitions), schedule_.min_partition);
    begin_ = partition_ * length_;
  }

  /// Finds the sequence in which the partition begins, by a prefix scan over the sequences' costs.
  /// Each thread takes a few consecutive sequences.
  RAPT_INLINE void search() {
    Cursor& found = scratch().found;
    const BatchLayout& layout = params_.batch;
    const int each = ceil_div(layout.sequences, kConfig.threads());
    const int first = static_cast<int>(threadIdx.x) * each;
    const int end = min(first + each, layout.sequences);
    Cursor start{first};
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const SideLayout& rows = side == 0 ? layout.q : layout.k;
      if (!rows.offsets.present) continue;
      u32 reach = 0;
#pragma unroll 1
      for (int index = first; index < end; ++index) {
        reach = max<u32>(reach, rows.reach(layout.batch_of(index)));
      }
      start.floor[side] = block_scan(reach, scratch().totals, max<u32>).before;
    }
    if (threadIdx.x == 0) found.index = layout.sequences;

    Cursor at = start;
#pragma unroll 1
    while (at.index < end) at.advance(read(at));
    const u32 own = at.position;
    const auto costs = block_scan(own, scratch().totals, [](u32 a, u32 b) { return a + b; });
    set_partition(costs.total);
    if (costs.before <= begin_ && begin_ < costs.before + own) {
      at = start;
      at.position = costs.before;
#pragma unroll 1
      while (at.index < end - 1) {
        const SequenceWork work = read(at);
        if (at.position + work.cost() > begin_) break;
        at.advance(work);
      }
      found = at;
    }
    __syncthreads();
    at_ = found;
    __syncthreads();
  }

  /// Runs once for each sequence, in the partition in which it begins.
  RAPT_INLINE void begin_sequence(const SequenceWork& work, const auto& kernel) const {
    if (work.bad) *params_.status = 1;
    if (schedule_.fixed_split > 0 && work.work_tiles == 0) write_task(at_.index, 0, {});
    if (schedule_.most_queries > 0) return;
    const Sequence& sequence = work.sequence;
#pragma unroll 1
    for (int side = 0; side < 2; ++side) {
      const Range rows = side == 0 ? Range{work.rows.begin, sequence.q_start}
                                   : Range{sequence.q_start + sequence.q_rows, work.rows.end};
      // Query offsets leave no gaps, so any rows before a sequence are a bad one's.
      const bool bad = work.bad || side == 0;
      if (!rows.empty()) kernel.clear({sequence.batch, rows.begin, rows.size()}, bad);
    }
  }

  /// Runs the splits of a work tile that start in this partition.
  RAPT_INLINE void run_splits(const SequenceWork& work, int tile, const auto& kernel) {
    const u32 start = at_.position + tile * work.tile_cost + schedule_.tile_overhead;
    const auto skipped = static_cast<int>(begin_ - start);
    const Range own =
        Range{skipped, skipped + static_cast<int>(length_)}.intersect({0, work.iterations});
    if (own.empty()) return;

    int iteration = own.begin;
    int size = own.size();
    int task = start / length_;
    int split_index = partition_ - task;
    int splits = (start + work.iterations - 1) / length_ - task + 1;
    if (schedule_.fixed_split > 0) {
      size = max(ceil_div(work.iterations, kMaxFixedSplits), schedule_.fixed_split);
      task = at_.index;
      split_index = ceil_div<u32>(iteration, size);
      splits = ceil_div<u32>(work.iterations, size);
      iteration = split_index * size;
    }
    const Range queries = tile_range(tile, schedule_.queries).intersect({0, work.sequence.q_rows});
#pragma unroll 1
    for (; iteration < own.end; iteration += size, ++split_index) {
      const Split split{work.sequence, queries,
                        work.keys_of({iteration, min(iteration + size, work.iterations)}),
                        splits > 1 ? schedule_.partial(task, split_index) : -1, split_index == 0};
      kernel.run(split);
      if (split_index > 0 || (splits == 1 && schedule_.fixed_split == 0)) continue;
      write_task(task, splits > 1 ? splits : 0, split.rows());
      has_task_ = true;
    }
  }

  RAPT_INLINE void write_task(int task, int splits, const WorkTileRows& rows) const {
    if (writes_tasks_ && threadIdx.x == 0) params_.partials.tasks[task] = {rows, splits};
  }

  const Params& params_;
  const StreamKSchedule& schedule_;
  int partition_;
  bool writes_tasks_;  ///< Only one CTA of a partition does.
  bool has_task_ = false;
  u32 begin_ = 0;  ///< Of the partition, in iterations.
  u32 length_ = 0;
  Cursor at_{};
};

}  // namespace rapt::cuda::decode
