// An exclusive prefix scan over the threads of a CTA.
#pragma once

#include "cuda/kernels/ptx/warp.cuh"

namespace rapt::cuda {

template <class T>
struct BlockScan {
  T before;  ///< Over the earlier threads.
  T total;   ///< Over all threads.
};

/// The whole CTA calls it. 0 must be the identity of `reduce`. `warp_totals` is in shared memory,
/// and is free again on return.
template <class T, int kWarps, class Reduce>
RAPT_INLINE BlockScan<T> block_scan(T value, T (&warp_totals)[kWarps], Reduce reduce) {
  value = ptx::scan_through_lane(value, reduce);
  if (ptx::lane() == ptx::kWarpThreads - 1) warp_totals[threadIdx.x / ptx::kWarpThreads] = value;
  value = __shfl_up_sync(ptx::kAllLanes, value, 1);
  BlockScan<T> scan{ptx::lane() == 0 ? 0 : value, 0};
  __syncthreads();
#pragma unroll 4
  for (int warp = 0; warp < kWarps; ++warp) {
    if (warp == threadIdx.x / ptx::kWarpThreads) scan.before = reduce(scan.before, scan.total);
    scan.total = reduce(scan.total, warp_totals[warp]);
  }
  __syncthreads();
  return scan;
}

}  // namespace rapt::cuda
