// Finds work items, and what a tile of scores needs.
#pragma once

#include "cuda/kernels/params.hpp"
#include "cuda/kernels/ptx/warp.cuh"

namespace rapt::cuda {

struct WorkTile {
  Sequence sequence;
  int head;
  int tile;
};

/// Returns false when `index` is past the last item.
RAPT_INLINE bool find_work_tile(const Schedule& schedule, u32 index, WorkTile& work_tile) {
  // In a ragged batch the order below applies within each sequence, else to the whole batch.
  u32 heads = schedule.heads;
  u32 tiles = schedule.tiles;
  if (schedule.table != nullptr) {
    if (index / heads >= *schedule.table_size) return false;
    const TileEntry& entry = schedule.table[index / heads];
    work_tile.sequence = entry.sequence;
    index -= entry.first * heads;
    tiles = entry.count;
  } else {
    heads *= schedule.sequences;
    if (index >= heads * tiles) return false;
  }

  const u32 last_group = schedule.last_group;
  const u32 first_head = min(index / (schedule.together * tiles) * schedule.together, last_group);
  const u32 together =
      min<u32>(first_head < last_group ? schedule.together : heads, heads - first_head);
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
    work_tile.sequence = schedule.shape;
    work_tile.sequence.index = sequence;
    work_tile.sequence.batch.outer = outer;
    work_tile.sequence.batch.inner = sequence - outer * schedule.inner;
  }
  work_tile.head = head;
  work_tile.tile = schedule.last_tile_first ? tiles - 1 - rank : rank;
  return true;
}

/// The next item that no block has taken, counting from `first`. A whole warp calls it.
RAPT_INLINE u32 next_work_index(const Schedule& schedule, u32 first) {
  u32 index = 0;
  if (ptx::lane() == 0) index = first + atomicAdd(schedule.tile_counter, 1);
  return ptx::uniform(index);
}

/// How many blocks of a persistent grid start with the item of their own number, which spares them
/// the wait for the counter. The last quarter claim even their first: if other work holds some
/// multiprocessors, those blocks start only when the rest end, and must find nothing left to do.
RAPT_INLINE u32 preassigned_blocks(const Schedule& schedule) {
  return schedule.tile_counter != nullptr ? gridDim.x - gridDim.x / 4 : gridDim.x;
}

constexpr Range tile_range(int tile, int side) { return {tile * side, (tile + 1) * side}; }

/// What a rectangle of scores needs.
enum TileFlags : u32 {
  kVisible = 1,        ///< Some score in it may be visible. Without this flag the others are clear.
  kPartialByBand = 2,  ///< Position or the end of the sequence hides some.
  kPartialByMask = 4,  ///< The mask hides some.
  kTileFlagBits = 3,
};

template <bool kMask>
RAPT_INLINE u32 classify(const Strided& mask_cells, const Sequence& sequence, int head, Range rows,
                         Range keys) {
  if (sequence.keys_of_any(rows).intersect(keys).empty()) return 0;
  u32 flags = sequence.keys_of_all(rows).covers(keys) ? kVisible : kVisible | kPartialByBand;
  if constexpr (kMask) {
    const int cells =
        cell_flags(mask_cells, sequence.batch, head, rows.intersect({0, sequence.q_rows}),
                   keys.intersect({0, sequence.k_rows}));
    if ((cells & kAnyVisible) == 0) return 0;
    if ((cells & kAnyHidden) != 0) flags |= kPartialByMask;
  }
  return flags;
}

}  // namespace rapt::cuda
