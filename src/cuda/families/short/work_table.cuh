// The tile scheduler of the kernels for short sequences.
//
// The schedule is static. Neighbouring CTAs read the heads of the same rows at about the same time,
// which suits DRAM. Warp 0 looks up 16 work tiles at a time, a lane for each, and leaves them in a
// table in shared memory. That is cheap even for work tiles of one iteration.
#pragma once

#include "cuda/families/short/config.hpp"
#include "cuda/families/short/varlen.cuh"
#include "cuda/kernels/ptx/memory.cuh"
#include "cuda/kernels/tiles/schedule.cuh"

namespace rapt::cuda::short_keys {

enum Tensor : int { kQ, kK, kV, kBias, kDout, kDk, kDv };

/// Where an iteration's queries lie.
struct QueryTile {
  int head;
  int row;

  /// After a head's last tile comes the first of the next head.
  [[nodiscard]] RAPT_INLINE QueryTile next(int queries) const {
    return row + kWarpgroupRows < queries ? QueryTile{head, row + kWarpgroupRows}
                                          : QueryTile{head + 1, 0};
  }
};

/// A work tile: one load of K and V, and a tile of 64 queries in each iteration.
struct alignas(16) Work {
  WorkTile first;  ///< The head and the tile of queries of iteration 0.
  int split;       ///< Among the work tiles that have these keys.
  int iterations;  ///< 0 after the CTA's last work tile.

  [[nodiscard]] RAPT_INLINE QueryTile first_queries() const {
    return {ptx::uniform(first.head), ptx::uniform(first.tile) * kWarpgroupRows};
  }
};

/// The same parameter, to be read only once `late` is known. ptxas 13.0 otherwise keeps the strides
/// of every tensor in registers throughout, and spills.
template <class Parameter>
RAPT_INLINE const Parameter& reread(const Parameter& parameter, int late) {
  return (&parameter)[ptx::zero_after(__int_as_float(late))];
}

/// Work tiles are numbered from 0, in the order in which the CTA does them. An `Entry` is a `Work`
/// and perhaps more. `Loader` derives from this class, and fills in each with `complete`.
template <auto kConfig, class Params, class Entry, class Loader>
class WorkTable {
 public:
  [[nodiscard]] RAPT_INLINE Entry& work_at(u32 number) const {
    return ptx::shared_object<Entry>(base_ + kMap.table + number % kTableSize * sizeof(Entry));
  }

  /// Calls `visit(number, work)` for each work tile. It must synchronise the CTA at least once.
  template <class Visit>
  RAPT_INLINE void for_each_work_tile(Visit visit) {
    constexpr u32 kHalf = kTableSize / 2;
#pragma unroll 1
    for (u32 number = 0; ptx::uniform(work_at(number).iterations) > 0; ++number) {
      // All warps have reached the previous work tile, so the table's other half is free.
      if (warp_ == 0 && number % kHalf == 1 && number > kHalf) look_up(number - 1 + kHalf, kHalf);
      visit(number, work_at(number));
    }
  }

 private:
  friend Loader;

  static constexpr SharedMap kMap = kConfig.shared_map(kConfig.kBackward);
  static constexpr u32 kTableSize = SharedMap::kTableSize;
  static_assert(sizeof(Entry) <= kConfig.work_tile_bytes());

  explicit RAPT_INLINE WorkTable(const Params& params) : params_(params) {}

  /// The whole CTA calls it. For a varlen batch it reads global memory.
  RAPT_INLINE void fill_table() const {
    if constexpr (kConfig.varlen) {
      const u32 heads = params_.schedule.heads;
      const bool any = find_own_sequences(params_.batch, params_.grid, heads, sequences());
      if (!any && threadIdx.x == 0) sequences() = {};
      __syncwarp();
    }
    if (warp_ == 0) look_up(0, kTableSize);
    __syncthreads();
  }

  /// Fills in a `Work` from the schedule's head and tile, which it turns into those of iteration 0,
  /// and returns its iterations. Backward sums dK and dV over the query heads of a KV head, so its
  /// work tiles take them all.
  static RAPT_INLINE u32 assign(Work& work, const Params& params, WorkTile& first, bool exists) {
    const u32 heads = kConfig.kBackward ? params.group : 1;
    const u32 query_tiles = ceil_div<u32>(first.sequence.q_rows, kWarpgroupRows);
    const u32 split = first.tile;
    u32 iterations = query_tiles * heads;
    first.head *= heads;
    if (!kConfig.varlen && params.schedule.tiles > 1) {
      const u32 each = iterations / params.schedule.tiles;
      const u32 longer = iterations - each * params.schedule.tiles;
      const u32 begin = split * each + min(split, longer);
      iterations = each + (split < longer ? 1 : 0);
      first.head += begin / query_tiles;
      first.tile = begin % query_tiles;
    }
    work.first = first;
    work.split = split;
    work.iterations = iterations = exists ? iterations : 0;
    return iterations;
  }

  /// One warp fills in `count` entries of the table, from `number` on.
  RAPT_INLINE void look_up(u32 number, u32 count) const {
    const auto& loader = static_cast<const Loader&>(*this);
    const u32 lane = ptx::lane_here();
    if constexpr (!kConfig.varlen) {
      const StaticSchedule& grid = params_.grid;
      const i64 index = grid.first(blockIdx.x) + i64{number + lane} * grid.stride(blockIdx.x);
      WorkTile first{params_.schedule.shape};
      const bool exists =
          find_work_tile(params_.schedule, index < grid.end(blockIdx.x) ? index : ~0U, first);
      if (lane < count) loader.complete(work_at(number + lane), first, exists);
    } else {
      // Each lane reads a sequence, and the short ones are compacted into the table.
      Range left = sequences();
#pragma unroll 1
      for (u32 filled = 0; filled < count;) {
        const bool exists = static_cast<int>(lane) < left.size();
        const Sequence sequence = read_sequence(params_.batch, exists ? left.begin + lane : 0);
        const bool listed = !exists || params_.limits.hold(sequence);
        const u32 lanes = ptx::ballot(listed);
        const u32 place = filled + __popc(lanes & ((1U << lane) - 1));
        const int head = blockIdx.x % params_.schedule.heads;
        if (listed && place < count)
          loader.complete(work_at(number + place), {sequence, head, 0}, exists);
        left.begin += __popc(ptx::ballot(place < count));
        filled += __popc(lanes);
      }
      __syncwarp();
      sequences() = left;
    }
    __syncwarp();
  }

  /// In a varlen batch: the CTA's sequences that it has yet to look up.
  [[nodiscard]] RAPT_INLINE Range& sequences() const {
    return ptx::shared_object<Range>(base_ + kMap.sequences);
  }

  const Params& params_;
  u32 base_ = ptx::dynamic_shared();
  int warp_ = ptx::warp();
};

}  // namespace rapt::cuda::short_keys
