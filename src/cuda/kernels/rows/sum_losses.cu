// Adds up the rows' losses and weights, in a fixed order: each thread some of them, then each warp
// by shuffles, and the first warp those of all the warps, through shared memory.
#include "cuda/kernels/ptx/warp.cuh"
#include "cuda/kernels/rows/cross_entropy_config.hpp"

namespace rapt::cuda {
namespace {

constexpr int kThreads = SumLossesConfig::kThreads;
static_assert(kThreads == ptx::kWarpThreads * ptx::kWarpThreads);

RAPT_INLINE LossTotal across_lanes(LossTotal total) {
#pragma unroll
  for (int distance = 1; distance < ptx::kWarpThreads; distance *= 2) {
    total.add(
        LossTotal{ptx::shfl_xor(total.loss, distance), ptx::shfl_xor(total.weight, distance)});
  }
  return total;
}

}  // namespace

extern "C" __global__ __launch_bounds__(kThreads) void rapt_sum_losses(
    const __grid_constant__ SumLossesParams params) {
  __shared__ double of_warps[2][ptx::kWarpThreads];
  ptx::follow_previous_kernel();
  LossTotal own;
  const auto add_all = [&](const auto* terms) {
    const i64 step = i64{gridDim.x} * kThreads;
#pragma unroll 8
    for (i64 i = i64{blockIdx.x} * kThreads + threadIdx.x; i < params.count; i += step) {
      own.add(terms[i]);
    }
  };
  params.earlier != nullptr ? add_all(params.earlier) : add_all(params.terms);

  const LossTotal of_warp = across_lanes(own);
  const u32 warp = threadIdx.x / ptx::kWarpThreads;
  if (ptx::lane() == 0) {
    of_warps[0][warp] = of_warp.loss;
    of_warps[1][warp] = of_warp.weight;
  }
  __syncthreads();
  if (warp != 0) return;
  const LossTotal total = across_lanes({of_warps[0][ptx::lane()], of_warps[1][ptx::lane()]});
  if (ptx::lane() != 0) return;
  if (params.totals != nullptr) {
    params.totals[blockIdx.x] = total;
  } else {
    params.rule.finish(total);
  }
}

}  // namespace rapt::cuda
