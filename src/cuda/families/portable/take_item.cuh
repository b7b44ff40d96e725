// The start of a kernel in which each block does one work item.
#pragma once

#include "cuda/families/portable/config.hpp"
#include "cuda/kernels/ptx/memory.cuh"
#include "cuda/kernels/tiles/schedule.cuh"

namespace rapt::cuda::portable {

/// Finds a block's one item and leaves it in shared memory, where it takes no registers. Where an
/// item may wait for an earlier one, blocks claim them, so that the earlier one is running.
/// Null if the block has nothing to do.
RAPT_INLINE const WorkItem* take_item(const ProductParams& params, const Schedule& schedule,
                                      u32 address) {
  static_assert(sizeof(WorkItem) + 4 <= kItemBytes);
  ptx::follow_previous_kernel();
  if (!params.guard.passes()) return nullptr;
  auto& item = ptx::shared_object<WorkItem>(address);
  u32 index = blockIdx.x;
  if (schedule.claimed != nullptr) {
    auto& claimed = ptx::shared_object<u32>(address + sizeof(WorkItem));
    if (ptx::warp() == 0) claimed = claim_item(schedule, 0);
    __syncthreads();
    index = ptx::uniform(claimed);
  }
  WorkItem found;
  if (ptx::any(!find_item(schedule, index, found))) return nullptr;
  if (ptx::warp() == 0) item = found;
  __syncthreads();
  return &item;
}

}  // namespace rapt::cuda::portable
