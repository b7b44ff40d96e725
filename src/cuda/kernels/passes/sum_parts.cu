// Adds up the fp32 partial sums of a gradient in a fixed order, and writes it in its own type.

#include "cuda/kernels/passes/config.hpp"
#include "cuda/kernels/passes/elements.cuh"
#include "cuda/kernels/tiles/fragment.cuh"

namespace rapt::cuda {

extern "C" __global__ void __launch_bounds__(SumPartsConfig::kThreads)
    rapt_sum_parts(const __grid_constant__ SumPartsParams params) {
  // Neighbouring threads take neighbouring elements, so that their loads coalesce.
  constexpr int kLanes = RAPT_CONFIG(SumPartsConfig).lanes;
  constexpr int kElements = SumPartsConfig::kThreads / kLanes;
  ptx::follow_previous_kernel();
  if (!params.guard.passes()) return;
  const i64 element = i64{blockIdx.x} * kElements + threadIdx.x % kElements;
  const bool exists = element < params.shape.elements();

  float sum = 0;
#pragma unroll 8
  for (int partial = threadIdx.x / kElements; exists && partial < params.count; partial += kLanes) {
    sum += params.partials[element * params.element_stride + partial * params.partial_stride];
  }
  if constexpr (kLanes > 1) {
    __shared__ float sums[SumPartsConfig::kThreads];
    sums[threadIdx.x] = sum;
    __syncthreads();
    if (threadIdx.x >= kElements) return;
    for (int lane = 1; lane < kLanes; ++lane) sum += sums[lane * kElements + threadIdx.x];
  }
  if (!exists) return;
  if constexpr (RAPT_CONFIG(SumPartsConfig).scattered != 0) sum = params.table.total(element);
  const i64 row = row_offset(params.sum, params.shape, element / params.shape.columns);
  store_float(params.sum, row + element % params.shape.columns * params.sum.column, sum);
}

}  // namespace rapt::cuda
