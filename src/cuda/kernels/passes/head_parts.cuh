// Divides the rows of each sequence and KV head among warps. A warp takes a tile of queries, or a
// part of one, and a like share of the keys.
#pragma once

#include "cuda/kernels/passes/fp8_config.hpp"
#include "cuda/kernels/tiles/schedule.cuh"

namespace rapt::cuda {

RAPT_INLINE Range part_of(Range rows, u32 part, u32 parts) {
  const u32 size = ceil_div<u32>(rows.size(), parts);
  const int begin = rows.begin + static_cast<int>(min<u64>(u64{part} * size, rows.size()));
  return {begin, begin + min<int>(size, rows.end - begin)};
}

struct HeadPart {
  const HeadParts& all;
  WorkTile work_tile;
  u32 part;

  [[nodiscard]] RAPT_INLINE int kv_head() const {
    return static_cast<u32>(work_tile.head) / all.group;
  }
  [[nodiscard]] RAPT_INLINE u32 norms_index() const {
    return RowNorms::index(all.schedule, work_tile.sequence, kv_head());
  }

  [[nodiscard]] RAPT_INLINE Range queries() const {
    const Range tile = tile_range(work_tile.tile, all.tile_rows);
    return part_of(tile.intersect({0, work_tile.sequence.q_rows}), part, all.parts);
  }

  [[nodiscard]] RAPT_INLINE Range share_of(Range keys) const {
    if (keys.empty()) return {};
    const u32 group = all.group;
    const u32 tiles = ceil_div<u32>(work_tile.sequence.q_rows, all.tile_rows);
    const u32 rank = work_tile.tile * group + work_tile.head % group;
    return part_of(part_of(keys, rank, tiles * group), part, all.parts);
  }
};

/// Calls `visit(part)` for each of this warp's parts, but not for unused or bad rows.
template <class Visit>
RAPT_INLINE void for_each_part(const HeadParts& all, Visit visit) {
  const u32 parts = all.parts;
#pragma unroll 1
  for (u32 index = ptx::warp() * gridDim.x + blockIdx.x;; index += HeadParts::kWarps * gridDim.x) {
    WorkTile work_tile;
    if (!find_work_tile(all.schedule, index / parts, work_tile)) return;
    if (work_tile.sequence.index >= 0) visit(HeadPart{all, work_tile, index % parts});
  }
}

}  // namespace rapt::cuda
