// How a CTA finds its work tile.
#pragma once

#include "cuda/families/portable/config.hpp"
#include "cuda/kernels/ptx/memory.cuh"
#include "cuda/kernels/tiles/schedule.cuh"

namespace rapt::cuda::portable {

/// Finds the CTA's work tile and leaves it in shared memory, where it takes no registers. Returns
/// null if there is none. Where a work tile may wait for an earlier one, the index comes from an
/// atomic counter and not from `blockIdx`, which guarantees that the earlier one is running.
template <u32 kOffset, class Params>
RAPT_INLINE const WorkTile* fetch_work_tile(const Params& params) {
  static_assert(sizeof(WorkTile) + 4 <= kWorkTileBytes);
  const u32 address = ptx::dynamic_shared() + kOffset;
  ptx::follow_previous_kernel();
  if (!params.guard.passes()) return nullptr;
  auto& work_tile = ptx::shared_object<WorkTile>(address);
  u32 index = blockIdx.x;
  if (params.schedule.tile_counter != nullptr) {
    auto& fetched = ptx::shared_object<u32>(address + sizeof(WorkTile));
    if (ptx::warp() == 0) fetched = next_work_index(params.schedule, 0);
    __syncthreads();
    index = ptx::uniform(fetched);
  }
  WorkTile found;
  if (ptx::any(!find_work_tile(params.schedule, index, found))) return nullptr;
  if (ptx::warp() == 0) work_tile = found;
  __syncthreads();
  return &work_tile;
}

/// For a persistent CTA. Calls `work(work_tile)` until the counter has no work tile left.
template <u32 kOffset, class Params, class Work>
RAPT_INLINE void take_work_tiles(const Params& params, Work work) {
#pragma unroll 1
  while (const WorkTile* work_tile = fetch_work_tile<kOffset>(params)) {
    work(*work_tile);
    __syncthreads();
  }
}

}  // namespace rapt::cuda::portable
