// The start of a kernel in which each block does one work item.
#pragma once

#include "cuda/families/portable/config.hpp"
#include "cuda/kernels/ptx/memory.cuh"
#include "cuda/kernels/tiles/schedule.cuh"

namespace rapt::cuda::portable {

/// Finds a block's one item and leaves it in shared memory, where it takes no registers. Where an
/// item may wait for an earlier one, blocks claim them, so that the earlier one is running.
/// Null if the block has nothing to do.
RAPT_INLINE const WorkTile* take_item(const MainloopParams& params, const Schedule& schedule,
                                      u32 address) {
  static_assert(sizeof(WorkTile) + 4 <= kWorkTileBytes);
  ptx::follow_previous_kernel();
  if (!params.guard.passes()) return nullptr;
  auto& work_tile = ptx::shared_object<WorkTile>(address);
  u32 index = blockIdx.x;
  if (schedule.tile_counter != nullptr) {
    auto& tile_counter = ptx::shared_object<u32>(address + sizeof(WorkTile));
    if (ptx::warp() == 0) tile_counter = next_work_index(schedule, 0);
    __syncthreads();
    index = ptx::uniform(tile_counter);
  }
  WorkTile found;
  if (ptx::any(!find_work_tile(schedule, index, found))) return nullptr;
  if (ptx::warp() == 0) work_tile = found;
  __syncthreads();
  return &work_tile;
}

}  // namespace rapt::cuda::portable
