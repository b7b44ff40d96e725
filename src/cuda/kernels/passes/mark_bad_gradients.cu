// Ends the backward pass of a varlen batch. The other kernels skip a bad sequence, so the gradients
// of biases, sinks and captured tensors lack its terms. This one fills every part of them that the
// sequence reads with NaN. Each CTA checks all the sequences, and fills its share of the rows.

#include "cuda/kernels/passes/config.hpp"
#include "cuda/kernels/tiles/varlen.cuh"

namespace rapt::cuda {

extern "C" __global__ void __launch_bounds__(MarkBadConfig::kThreads)
    rapt_mark_bad_gradients(const __grid_constant__ MarkBadParams params) {
  constexpr int kThreads = MarkBadConfig::kThreads;
  constexpr int kWarps = kThreads / ptx::kWarpThreads;
  __shared__ int warp_totals[kWarps];
  ptx::follow_previous_kernel();
  BlockReach<kWarps> reach{warp_totals};
#pragma unroll 1
  for (int first = 0; first < params.batch.sequences; first += kThreads) {
    int status = 0;  // index_sequences has set the real one.
    const bool bad =
        read_segments(params.batch, false, first + threadIdx.x, &status, reach).owned.bad;
    if (__syncthreads_or(bad) == 0) continue;
#pragma unroll 1
    for (int thread = 0; thread < kThreads; ++thread) {
      if (__syncthreads_or(bad && thread == threadIdx.x) == 0) continue;
#pragma unroll 1
      for (int which = 0; which < params.count; ++which) {
        const auto& [tensor, shape] = params.gradients[which];
        const int share = ceil_div(shape.rows, MarkBadConfig::kBlocks);
        const int begin = blockIdx.x * share;
        fill_with_nan(tensor, params.batch.batch_of(first + thread),
                      {begin, min(begin + share, shape.rows)}, shape.heads, shape.columns);
      }
    }
  }
}

}  // namespace rapt::cuda
