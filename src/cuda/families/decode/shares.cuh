// Shares the keys of a batch evenly among teams of blocks, from lengths that only the device knows.
//
// A job is a few queries of one sequence with all the keys that the sequence sees. Lay the tiles of
// all jobs end to end, and give each team an equal stretch of that line. Every block works this out
// for itself, so no kernel has to run first. The blocks of a team differ only in their heads: they
// read the same rows of the cache at the same time, which is how memory likes to be read.
//
// A job that the end of a stretch cuts is done in parts, which merge.cu joins. For results that do
// not depend on the batch, a job is instead cut by its own length, and a team takes the parts that
// start in its stretch.
#pragma once

#include "cuda/families/decode/config.hpp"
#include "cuda/kernels/tiles/block_scan.cuh"
#include "cuda/kernels/tiles/schedule.cuh"

namespace rapt::cuda::decode {

/// A job, or a part of one.
struct Piece {
  const Sequence& sequence;
  Range queries;
  Range keys;
  i64 slot;    ///< Negative for a whole job.
  bool first;  ///< Of its job.

  [[nodiscard]] RAPT_INLINE JobRows rows() const {
    return {sequence.batch, sequence.q_start + queries.begin, queries.size()};
  }
};

template <Config kConfig>
class Share {
 public:
  /// The whole block makes it. Only a ragged batch is read from memory.
  RAPT_INLINE Share(const Params& params, int team, bool records)
      : params_(params), division_(params.division), team_(team), records_(records) {
    if (kConfig.varlen && params.batch.sequences > 1) {
      search();
    } else {
      const u32 cost = read(at_).cost();
      divide(cost * params.batch.sequences);
      at_.index = begin_ / cost;
      at_.position = at_.index * cost;
    }
  }

  /// Calls `attend(piece)` for the team's pieces, and `clear(rows, bad)` for its other rows.
  template <class Attend, class Clear>
  RAPT_INLINE void for_each(Attend attend, Clear clear) {
#pragma unroll 1
    while (at_.index < params_.batch.sequences && at_.position < begin_ + length_) {
      const Entry& entry = keep(read(at_));
      if (kConfig.varlen && at_.position >= begin_) open(entry, clear);
#pragma unroll 1
      for (int job = 0; job < entry.jobs; ++job) take(entry, job, attend);
      at_.pass(entry);
    }
    ptx::wait_for_previous_kernel();  // A block without a piece has not done so yet.
    if (division_.fixed_part == 0 && !has_cut_) record(team_, 0, {});
  }

 private:
  static constexpr int kKeys = kConfig.keys();

  /// A sequence's place on the line.
  struct Entry {
    Sequence sequence;
    Range rows;  ///< Of q: those of the sequence, and the unused ones around them.
    Range keys;  ///< That any query sees.
    int reach[2];
    int tiles;
    int jobs;
    u32 job_cost;
    bool bad;

    [[nodiscard]] RAPT_INLINE u32 cost() const { return max(jobs * job_cost, 1U); }
    [[nodiscard]] RAPT_INLINE Range keys_of(Range own_tiles) const {
      const int origin = keys.begin / kKeys;
      return keys.intersect({(origin + own_tiles.begin) * kKeys, (origin + own_tiles.end) * kKeys});
    }
  };

  struct Cursor {
    int index;
    u32 position;
    int floor[2];  ///< Of the queries and of the keys: see `SideLayout::claim`.

    RAPT_INLINE void pass(const Entry& entry) {
      *this = {index + 1,
               position + entry.cost(),
               {max(floor[0], entry.reach[0]), max(floor[1], entry.reach[1])}};
    }
  };

  /// Where the rings will be.
  struct Scratch {
    Cursor found;
    u32 totals[Config::kWarps];
  };
  static RAPT_INLINE Scratch& scratch() {
    return ptx::shared_object<Scratch>(ptx::dynamic_shared());
  }

  [[nodiscard]] RAPT_INLINE Entry read(const Cursor& at) const {
    const BatchLayout& layout = params_.batch;
    OwnedRows q{{0, layout.q.rows}, {0, layout.q.rows}};
    OwnedRows k{{0, layout.k.rows}, {0, layout.k.rows}};
    Entry entry{};
    if constexpr (kConfig.varlen) {
      const BatchIndex batch = layout.batch_of(at.index);
      const bool last = at.index == layout.sequences - 1;
      q = layout.q.claim(batch, at.floor[0], last);
      k = layout.k.claim(batch, at.floor[1], last);
      entry.reach[0] = layout.q.reach(batch);
      entry.reach[1] = layout.k.reach(batch);
      entry.bad = q.bad || k.bad;
      if (entry.bad) q.used.end = q.used.begin;
    }
    entry.sequence = layout.sequence(at.index, q.used, k.used);
    entry.rows = q.all;
    const int queries = q.used.size();
    entry.keys = entry.sequence.keys_of_any({0, queries});
    if (entry.keys.empty()) entry.keys = {};
    entry.tiles = max(entry.keys.tiles(kKeys).size(), 1);
    entry.job_cost = max(division_.job_overhead + entry.tiles, division_.least_job);
    const bool is_left = division_.most_queries > 0 && queries > division_.most_queries;
    entry.jobs = is_left                        ? 0
                 : queries <= division_.queries ? min(queries, 1)
                                                : ceil_div<u32>(queries, division_.queries);
    return entry;
  }

  /// Each warp has a copy in shared memory, where it takes no registers.
  static RAPT_INLINE const Entry& keep(const Entry& entry) {
    static_assert(sizeof(Entry) <= Config::kEntryBytes);
    constexpr u32 kEntries = kConfig.shared_map().entries;
    auto& kept = ptx::shared_object<Entry>(ptx::dynamic_shared() + kEntries +
                                           ptx::warp() * Config::kEntryBytes);
    __syncwarp();
    if (ptx::lane() == 0) kept = entry;
    __syncwarp();
    return kept;
  }

  RAPT_INLINE void divide(u32 total) {
    length_ = max<u32>(ceil_div(total, division_.teams), division_.least_share);
    begin_ = team_ * length_;
  }

  /// Finds the sequence in which the team's stretch begins. Each thread measures a few neighbours.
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
    while (at.index < end) at.pass(read(at));
    const u32 own = at.position;
    const auto costs = block_scan(own, scratch().totals, [](u32 a, u32 b) { return a + b; });
    divide(costs.total);
    if (costs.before <= begin_ && begin_ < costs.before + own) {
      at = start;
      at.position = costs.before;
#pragma unroll 1
      while (at.index < end - 1) {
        const Entry entry = read(at);
        if (at.position + entry.cost() > begin_) break;
        at.pass(entry);
      }
      found = at;
    }
    __syncthreads();
    at_ = found;
    __syncthreads();
  }

  /// What is done once for a sequence, by the team in whose stretch it begins.
  template <class Clear>
  RAPT_INLINE void open(const Entry& entry, Clear clear) const {
    if (entry.bad) *params_.status = 1;
    if (division_.fixed_part > 0 && entry.jobs == 0) record(at_.index, 0, {});
    if (division_.most_queries > 0) return;
    const Sequence& sequence = entry.sequence;
#pragma unroll 1
    for (int side = 0; side < 2; ++side) {
      const Range rows = side == 0 ? Range{entry.rows.begin, sequence.q_start}
                                   : Range{sequence.q_start + sequence.q_rows, entry.rows.end};
      // Query offsets leave no gaps, so any rows before a sequence are a bad one's.
      const bool bad = entry.bad || side == 0;
      if (!rows.empty()) clear(JobRows{sequence.batch, rows.begin, rows.size()}, bad);
    }
  }

  /// Attends to the pieces of a job that start in the team's stretch.
  template <class Attend>
  RAPT_INLINE void take(const Entry& entry, int job, Attend attend) {
    const u32 start = at_.position + job * entry.job_cost + division_.job_overhead;
    const auto skipped = static_cast<int>(begin_ - start);
    const Range own =
        Range{skipped, skipped + static_cast<int>(length_)}.intersect({0, entry.tiles});
    if (own.empty()) return;

    int tile = own.begin;
    int step = own.size();
    int cut = start / length_;
    int part = team_ - cut;
    int parts = (start + entry.tiles - 1) / length_ - cut + 1;
    if (division_.fixed_part > 0) {
      step = max(ceil_div(entry.tiles, Division::kMostFixedParts), division_.fixed_part);
      cut = at_.index;
      part = ceil_div<u32>(tile, step);
      parts = ceil_div<u32>(entry.tiles, step);
      tile = part * step;
    }
    const Range queries = tile_range(job, division_.queries).intersect({0, entry.sequence.q_rows});
#pragma unroll 1
    for (; tile < own.end; tile += step, ++part) {
      const Piece piece{entry.sequence, queries,
                        entry.keys_of({tile, min(tile + step, entry.tiles)}),
                        parts > 1 ? division_.slot(cut, part) : -1, part == 0};
      attend(piece);
      if (part > 0 || (parts == 1 && division_.fixed_part == 0)) continue;
      record(cut, parts > 1 ? parts : 0, piece.rows());
      has_cut_ = true;
    }
  }

  RAPT_INLINE void record(int cut, int parts, const JobRows& rows) const {
    if (records_ && threadIdx.x == 0) params_.parts.cuts[cut] = {rows, parts};
  }

  const Params& params_;
  const Division& division_;
  int team_;
  bool records_;  ///< One block of a team tells the merge of its cuts.
  bool has_cut_ = false;
  u32 begin_ = 0;
  u32 length_ = 0;
  Cursor at_{};
};

}  // namespace rapt::cuda::decode
