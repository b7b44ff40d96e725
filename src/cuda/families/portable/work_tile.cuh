// How a CTA finds its work tile, or its several.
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

/// For a grid of any size. Calls `work(work_tile)` for each of the CTA's work tiles that is
/// `wanted`. Few are, so the lanes of a warp each look at one.
template <u32 kOffset, class Wanted, class Work>
RAPT_INLINE void for_each_work_tile(const Schedule& schedule, Wanted wanted, Work work) {
  ptx::follow_previous_kernel();
  auto& work_tile = ptx::shared_object<WorkTile>(ptx::dynamic_shared() + kOffset);
#pragma unroll 1
  for (u32 index = blockIdx.x;;) {
    WorkTile found{};  // Fields left unset would count as live through `work`, and spill.
    const bool exists = find_work_tile(schedule, index + ptx::lane_here() * gridDim.x, found);
    const int first = __ffs(ptx::ballot(exists && wanted(found))) - 1;
    if (first < 0) {
      if (ptx::any(!exists)) return;
      index += ptx::kWarpThreads * gridDim.x;
      continue;
    }
    index += (first + 1) * gridDim.x;
    if (threadIdx.x == first) work_tile = found;
    __syncthreads();
    work(work_tile);
    __syncthreads();
  }
}

}  // namespace rapt::cuda::portable
