// Adds up the partial sums of dK and of dV that the splits of backward.cu left. A thread does 8
// columns of a row.

#include "cuda/families/short/config.hpp"
#include "cuda/kernels/passes/elements.cuh"
#include "cuda/kernels/tiles/fragment.cuh"

namespace rapt::cuda::short_keys {

extern "C" __global__ void __launch_bounds__(SumSplitsConfig::kThreads)
    rapt_short_sum_splits(const __grid_constant__ SumSplitsParams params) {
  const u32 dk_vectors = params.gradients[0].vectors();
  const bool is_dv = global_thread() >= dk_vectors;
  const KeyPartials& gradient = params.gradients[is_dv ? 1 : 0];
  const u32 vector = global_thread() - (is_dv ? dk_vectors : 0);
  u32 index = vector;
  const int column = 8 * divmod(index, gradient.shape.columns / 8);
  const int row = divmod(index, gradient.shape.rows);
  ptx::follow_previous_kernel();
  if (vector >= gradient.vectors()) return;

  float sums[8] = {};
#pragma unroll 4
  for (int split = 0; split < params.splits; ++split) {
    const float* const partial = gradient.partial(split) + 8 * i64{vector};
    float values[8];
    ptx::ld_global_cg<4>(values, partial);
    ptx::ld_global_cg<4>(values + 4, partial + 4);
#pragma unroll
    for (int i = 0; i < 8; ++i) sums[i] += values[i];
  }
  ptx::Words rounded;
  pack_fragment<RAPT_CONFIG(SumSplitsConfig).type>(sums, rounded.word);
  const Strided& to = gradient.sum;
  ptx::st_global_v4(to.at<u16>(matrix_offset(to, gradient.shape, index) + row * to.row + column),
                    rounded);
}

}  // namespace rapt::cuda::short_keys
