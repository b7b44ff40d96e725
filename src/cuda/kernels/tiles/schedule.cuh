// Finds work items, and the tiles that each of them has to visit.
#pragma once

#include "cuda/kernels/params.hpp"
#include "cuda/kernels/ptx/warp.cuh"

namespace rapt::cuda {

struct WorkItem {
  Sequence sequence;
  int head;
  int tile;
};

/// Returns false when `index` is past the last item.
RAPT_INLINE bool find_item(const Schedule& schedule, u32 index, WorkItem& item) {
  // In a ragged batch the order below applies within each sequence, else to the whole batch.
  u32 heads = schedule.heads;
  u32 tiles = schedule.tiles;
  if (schedule.table != nullptr) {
    if (index / heads >= *schedule.table_size) return false;
    const TileEntry& entry = schedule.table[index / heads];
    item.sequence = entry.sequence;
    index -= entry.first * heads;
    tiles = entry.count;
  } else {
    heads *= schedule.sequences;
    if (index >= heads * tiles) return false;
  }

  const u32 first_head = index / (schedule.together * tiles) * schedule.together;
  const u32 together = lesser<u32>(schedule.together, heads - first_head);
  index -= first_head * tiles;
  const u32 rank = index / together;
  u32 head = first_head + index - rank * together;

  if (schedule.table == nullptr) {
    const u32 divisor = schedule.batch_fastest ? schedule.sequences : schedule.heads;
    const u32 slow = head / divisor;
    const u32 fast = head - slow * divisor;
    const u32 sequence = schedule.batch_fastest ? fast : slow;
    const u32 outer = sequence / schedule.inner;
    head = schedule.batch_fastest ? slow : fast;
    item.sequence = schedule.shape;
    item.sequence.index = sequence;
    item.sequence.batch.outer = outer;
    item.sequence.batch.inner = sequence - outer * schedule.inner;
  }
  item.head = head;
  item.tile = schedule.last_tile_first ? tiles - 1 - rank : rank;
  return true;
}

/// The next item that no block has taken, counting from `first`. A whole warp calls it.
RAPT_INLINE u32 claim_item(const Schedule& schedule, u32 first) {
  u32 index = 0;
  if (ptx::lane() == 0) index = first + atomicAdd(schedule.claimed, 1);
  return ptx::uniform(index);
}

constexpr Range tile_range(int tile, int side) { return {tile * side, (tile + 1) * side}; }

/// What a rectangle of scores needs.
enum TileFlags : u32 {
  kVisible = 1,    ///< Some score in it may be visible. Without this flag the others are clear.
  kCutByBand = 2,  ///< Position or the end of the sequence hides some.
  kCutByMask = 4,  ///< The mask hides some.
  kTileFlagBits = 3,
};

template <bool kMask>
RAPT_INLINE u32 classify(const Strided& mask_cells, const Sequence& sequence, int head, Range rows,
                         Range keys) {
  if (sequence.keys_of_any(rows).meet(keys).empty()) return 0;
  u32 flags = sequence.keys_of_all(rows).covers(keys) ? kVisible : kVisible | kCutByBand;
  if constexpr (kMask) {
    const int cells = cell_flags(mask_cells, sequence.batch, head,
                                 rows.meet({0, sequence.q_rows}), keys.meet({0, sequence.k_rows}));
    if ((cells & kAnyVisible) == 0) return 0;
    if ((cells & kAnyHidden) != 0) flags |= kCutByMask;
  }
  return flags;
}

/// Narrows `along` to the span in which a mask shows anything within `across`. `along` is keys and
/// `across` queries, or the reverse if `kTransposed`. A whole warp calls it.
template <bool kTransposed>
RAPT_INLINE Range visible_span(const Strided& mask_cells, BatchIndex batch, int head, Range along,
                               Range across) {
  constexpr int kSide = MaskBits::kCellSide;
  const i64 along_stride = kTransposed ? mask_cells.row : mask_cells.column;
  const i64 across_stride = kTransposed ? mask_cells.column : mask_cells.row;
  const Range cells = along.tiles(kSide);
  if (cells.size() <= ptx::kWarpThreads) return along;
  const Range lines = across.tiles(kSide);
  const u8* line = mask_cells.at<u8>(mask_cells.offset(batch, head) + lines.begin * across_stride);
  Range span{cells.end, 0};
#pragma unroll 1
  for (int left = lines.size(); left > 0; --left, line += across_stride) {
#pragma unroll 2
    for (int cell = cells.begin + ptx::lane(); cell < cells.end; cell += ptx::kWarpThreads) {
      if ((line[cell * along_stride] & kAnyVisible) == 0) continue;
      span = {lesser(span.begin, cell), greater(span.end, cell + 1)};
    }
  }
  return along.meet({__reduce_min_sync(ptx::kAllLanes, span.begin) * kSide,
                     __reduce_max_sync(ptx::kAllLanes, span.end) * kSide});
}

// A warp looks at 32 candidate tiles at once. `flags_of(i)` is 0 for those that can be skipped.

template <class FlagsOf>
RAPT_INLINE int count_visible(Range candidates, FlagsOf flags_of) {
  int count = 0;
#pragma unroll 1
  for (int first = candidates.begin; first < candidates.end; first += ptx::kWarpThreads) {
    const int mine = first + ptx::lane();
    count += __popc(ptx::ballot(mine < candidates.end && flags_of(mine) != 0));
  }
  return count;
}

/// Calls `visit(i, flags)` in all lanes, in order.
template <class FlagsOf, class Visit>
RAPT_INLINE void for_each_visible(Range candidates, FlagsOf flags_of, Visit visit) {
#pragma unroll 1
  for (int first = candidates.begin; first < candidates.end; first += ptx::kWarpThreads) {
    const int mine = first + ptx::lane();
    const u32 flags = mine < candidates.end ? flags_of(mine) : 0;
#pragma unroll 1
    for (u32 left = ptx::ballot(flags != 0); left != 0; left &= left - 1) {
      const int lane = __ffs(left) - 1;
      visit(first + lane, ptx::shfl(flags, lane));
    }
  }
}

}  // namespace rapt::cuda
