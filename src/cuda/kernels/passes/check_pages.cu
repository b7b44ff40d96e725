// Turns a bad page into a bad length, which the later kernels already handle. They can then follow
// every page-table entry that a sequence uses without a check. One CTA does one sequence.

#include "cuda/kernels/passes/cache_config.hpp"
#include "cuda/kernels/ptx/warp.cuh"

namespace rapt::cuda {

extern "C" __global__ void __launch_bounds__(CheckPagesConfig::kThreads)
    rapt_check_pages(const __grid_constant__ CheckPagesParams params) {
  const BatchIndex batch = params.batch.batch_of(blockIdx.x);
  ptx::follow_previous_kernel();
  const OwnedRows keys = params.batch.k.claim(batch, 0, true);
  const bool covered =
      params.pages.covers(batch, keys.used, threadIdx.x, CheckPagesConfig::kThreads);
  const bool good = __syncthreads_or(keys.bad || !covered) == 0;
  if (threadIdx.x == 0) params.lengths[blockIdx.x] = good ? keys.used.size() : -1;
}

}  // namespace rapt::cuda
