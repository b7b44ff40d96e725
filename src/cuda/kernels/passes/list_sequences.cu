// One CTA checks the lengths of a varlen batch and lists its sequences in order, for a kernel whose
// grid does not depend on them. A bad sequence has no rows, and the index `Sequence::kBad`.

#include "cuda/kernels/passes/list_sequences_config.hpp"
#include "cuda/kernels/ptx/griddepcontrol.cuh"
#include "cuda/kernels/tiles/varlen.cuh"

namespace rapt::cuda {

extern "C" __global__ void __launch_bounds__(ListSequencesConfig::kThreads)
    rapt_list_sequences(const __grid_constant__ ListSequencesParams params) {
  constexpr int kThreads = ListSequencesConfig::kThreads;
  constexpr int kWarps = kThreads / ptx::kWarpThreads;
  __shared__ int warp_totals[kWarps];
  ptx::follow_previous_kernel();
  BlockReach<kWarps> reach{warp_totals};
#pragma unroll 1
  for (int first = 0; first < params.batch.sequences; first += kThreads) {
    const int index = first + threadIdx.x;
    Segments found = read_segments(params.batch, false, index, params.status, reach);
    if (found.owned.bad) found.sequence.index = Sequence::kBad;
    if (index < params.batch.sequences) params.sequences[index] = found.sequence;
  }
}

}  // namespace rapt::cuda
