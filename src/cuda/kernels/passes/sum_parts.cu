// Adds up the fp32 partial sums of a gradient in a fixed order, and writes it in its own type.

#include "cuda/kernels/passes/config.hpp"
#include "cuda/kernels/passes/elements.cuh"
#include "cuda/kernels/tiles/fragment.cuh"

namespace rapt::cuda {

extern "C" __global__ void __launch_bounds__(SumPartsConfig::kThreads)
    rapt_sum_parts(const __grid_constant__ SumPartsParams params) {
  constexpr int kLanes = RAPT_CONFIG(SumPartsConfig).lanes;
  ptx::follow_previous_kernel();
  const i64 element = global_thread() / kLanes;
  if (element >= params.shape.elements() || !params.guard.passes()) return;

  const int lane = ptx::lane() % kLanes;
  float sum = 0;
#pragma unroll 8
  for (int part = lane; part < params.count; part += kLanes) {
    sum += params.parts[element * params.element_stride + part * params.part_stride];
  }
  for (int lanes = 1; lanes < kLanes; lanes *= 2) sum += ptx::shfl_xor(sum, lanes);
  if (lane != 0) return;
  const i64 row = row_offset(params.sum, params.shape, element / params.shape.columns);
  store_float(params.sum, row + element % params.shape.columns * params.sum.column, sum);
}

}  // namespace rapt::cuda
