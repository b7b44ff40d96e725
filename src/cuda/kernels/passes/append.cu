// Appends keys and values to a cache: see rules/append.hpp. The CTAs of a sequence take its tokens
// round-robin. Each checks all its pages first, so that no row of a bad sequence is written.

#include "cuda/kernels/passes/cache_config.hpp"
#include "cuda/kernels/tiles/varlen.cuh"

namespace rapt::cuda {

constexpr auto kAppend = RAPT_CONFIG(AppendConfig);

/// Fills a bad sequence's rotated queries with NaN. The whole CTA calls it.
RAPT_INLINE void fill_queries_with_nan(const Append& append, int sequence) {
  const SideLayout& queries = append.queries;
  int floor = 0;
#pragma unroll 1
  for (int earlier = 0; earlier < sequence; ++earlier) {
    floor = max(floor, queries.reach({0, earlier}));
  }
  const BatchIndex batch{0, sequence};
  const OwnedRows rows = queries.claim(batch, floor, sequence == append.sequences - 1);
  fill_with_nan(append.q.to, batch, rows.bad ? rows.all : rows.used, append.q.heads, append.q.dim);
}

extern "C" __global__ void __launch_bounds__(AppendConfig::kThreads, 2)
    rapt_append(const __grid_constant__ AppendParams params) {
  constexpr int kThreads = AppendConfig::kThreads;
  constexpr bool kByToken = kAppend.by_token != 0;
  const Append& append = params.append;
  u32 sequence = blockIdx.x;
  const int block = divmod(sequence, params.blocks);
  ptx::follow_previous_kernel();
  const AppendSpan span = append.span<kByToken>(sequence);
  if (block > 0 && block >= span.tokens()) return;
  const bool covered = append.covers<kByToken>(span, threadIdx.x, kThreads);
  const bool good = __syncthreads_or(!span.fits || !covered) == 0;
  if (block == 0 && threadIdx.x == 0) append.write_length(span, good);
  if (block == 0 && !good) {
    *params.status = 1;
    fill_queries_with_nan(append, sequence);
  }
#pragma unroll 1
  for (int token = block; good && token < span.tokens(); token += params.blocks) {
    append.write_token<kAppend.type, kAppend.cache_type, kAppend.width, kByToken>(
        span, token, threadIdx.x, kThreads);
  }
}

}  // namespace rapt::cuda
