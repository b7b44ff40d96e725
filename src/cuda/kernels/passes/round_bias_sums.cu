// Writes the gradient of a bias from its `BiasSums`. A CTA transposes 64 queries by 64 keys.

#include "cuda/kernels/gradient_params.hpp"
#include "cuda/kernels/passes/elements.cuh"
#include "cuda/kernels/tiles/fragment.cuh"

namespace rapt::cuda {

extern "C" __global__ void __launch_bounds__(RoundBiasSumsConfig::kThreads)
    rapt_round_bias_sums(const __grid_constant__ RoundBiasSumsParams params) {
  constexpr int kSide = BiasSums::kSide;
  constexpr int kCount = kSide / 2;
  __shared__ float tile[kSide][kSide + 4];  // By query and key, padded against bank conflicts.
  const auto& [guard, sums, gradient, shape] = params;
  ptx::follow_previous_kernel();
  if (!guard.passes()) return;

  u32 index = blockIdx.x;
  const int first_query = divmod(index, ceil_div(shape.rows, kSide)) * kSide;
  const int first_key = divmod(index, ceil_div(shape.columns, kSide)) * kSide;
  const int head = divmod(index, shape.heads);
  const int inner = divmod(index, shape.inner);
  const BatchIndex batch{static_cast<int>(index), inner};

  const int warp_key = threadIdx.x / ptx::kWarpThreads * BiasSums::kKeys;
  const float* const fragment = sums.fragment(batch, head, first_key + warp_key, first_query);
  float values[kCount];
#pragma unroll
  for (int i = 0; i < kCount; i += 4) {
    ptx::ld_global_cg<4>(values + i, fragment + BiasSums::place(ptx::lane(), i));
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    tile[lane_column() + column_of(i)][warp_key + lane_row() + 8 * half_of(i)] = values[i];
  }
  __syncthreads();

  const int key = threadIdx.x % kSide;
  if (first_key + key >= shape.columns) return;
  const i64 corner = gradient.offset(batch, head, first_query, first_key + key);
  const int queries = min(shape.rows - first_query, kSide);
#pragma unroll 4
  for (int query = threadIdx.x / kSide; query < queries;
       query += RoundBiasSumsConfig::kThreads / kSide) {
    store_float(gradient, corner + query * gradient.row, tile[query][key]);
  }
}

}  // namespace rapt::cuda
