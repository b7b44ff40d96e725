// Appends keys and values to a cache: see rules/append.hpp. The blocks of a sequence take its
// tokens in turn. Each checks all the sequence's pages first, so that a bad one has none of its
// rows written.

#include "cuda/kernels/passes/cache_config.hpp"
#include "cuda/kernels/ptx/warp.cuh"

namespace rapt::cuda {

constexpr auto kAppend = RAPT_CONFIG(AppendConfig);

extern "C" __global__ void __launch_bounds__(AppendConfig::kThreads, 2)
    rapt_append(const __grid_constant__ AppendParams params) {
  constexpr int kThreads = AppendConfig::kThreads;
  const Append& append = params.append;
  u32 sequence = blockIdx.x;
  const int block = peel(sequence, params.blocks);
  ptx::follow_previous_kernel();
  const AppendSpan span = append.span(sequence);
  if (block > 0 && block >= span.tokens()) return;
  const bool covered = append.pages.covers(span.batch, span.slots, threadIdx.x, kThreads);
  const bool good = __syncthreads_or(!span.fits || !covered) == 0;
  if (block == 0 && threadIdx.x == 0) append.report(span, good, params.status);
#pragma unroll 1
  for (int token = block; good && token < span.tokens(); token += params.blocks) {
    append.write_token<kAppend.type, kAppend.cache_type, kAppend.width>(span, token, threadIdx.x,
                                                                        kThreads);
  }
}

}  // namespace rapt::cuda
