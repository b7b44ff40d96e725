// Maps the indices that a tile scheduler hands out to work tiles, and chooses the tile source.
#pragma once

#include "cuda/kernels/params.hpp"
#include "cuda/kernels/ptx/warp.cuh"
#include "rules/tile_source.hpp"

namespace rapt::cuda {

struct WorkTile {
  Sequence sequence;
  int head;
  int tile;
};

/// Returns false when `index` is past the last work tile. See `Schedule` for the order.
RAPT_INLINE bool find_work_tile(const Schedule& schedule, u32 index, WorkTile& work_tile) {
  // In a varlen batch the order applies within each sequence, and otherwise to the whole batch.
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

/// The dynamic tile scheduler: takes the next free index from `first` on. A whole warp calls it.
RAPT_INLINE u32 next_work_index(const Schedule& schedule, u32 first) {
  u32 index = 0;
  if (ptx::lane() == 0) index = first + atomicAdd(schedule.tile_counter, 1);
  return ptx::uniform(index);
}

/// How many persistent CTAs start with work tile `blockIdx.x`, which spares them an atomic. The
/// last quarter use the counter from the start: if another kernel occupies some SMs, those CTAs
/// start only when the others end, and must find nothing left to do.
RAPT_INLINE u32 preassigned_blocks(const Schedule& schedule) {
  return schedule.tile_counter != nullptr ? gridDim.x - gridDim.x / 4 : gridDim.x;
}

constexpr Range tile_range(int tile, int side) { return {tile * side, (tile + 1) * side}; }

/// The tile source of a kernel with these options.
template <ScoreOptions kOptions>
RAPT_INLINE auto tile_source(const ScoreParams& params) {
  if constexpr (kOptions.mask == kSparseMask) {
    return SparseMaskTiles(params.sparse_mask);
  } else if constexpr (kOptions.mask == kMaskBits) {
    return BlockMaskTiles(params.block_mask);
  } else {
    return BandTiles{};
  }
}

template <ScoreOptions kOptions>
using TileSource = decltype(tile_source<kOptions>(ScoreParams{}));

}  // namespace rapt::cuda
