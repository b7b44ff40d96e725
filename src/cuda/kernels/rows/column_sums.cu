// Adds up the partial gradients that norm_backward.cu leaves, in a fixed order, and rounds the
// totals to the parameter's type. A CTA takes 32 columns of one parameter. Each warp sums some of
// the partials, and the first adds up the warps' sums through shared memory.
#include "cuda/kernels/rows/config.hpp"
#include "cuda/kernels/tiles/fragment.cuh"

namespace rapt::cuda {

constexpr auto kConfig = RAPT_CONFIG(ColumnSumsConfig);

extern "C" __global__ __launch_bounds__(kConfig.threads()) void rapt_column_sums(
    const __grid_constant__ ColumnSumsParams params) {
  constexpr int kColumns = ColumnSumsConfig::kColumns;
  const u32 ctas_each = ceil_div(params.width, kColumns);
  const u32 samples = kConfig.by_sample ? params.samples : 1;
  const i64 sample = blockIdx.x / ctas_each % samples;
  const ColumnSumsParams::Gradient& gradient = params.gradients[blockIdx.x / ctas_each / samples];
  const int column = blockIdx.x % ctas_each * kColumns + ptx::lane();
  const int warp = threadIdx.x / kColumns;

  ptx::wait_for_previous_kernel();
  float sum = 0;
  if (column < params.width) {
#pragma unroll 8
    for (int group = warp; group < params.groups; group += kConfig.warps) {
      sum += gradient.sums[(sample * params.groups + group) * params.width + column];
    }
  }
  const u32 address = ptx::dynamic_shared() + 4 * threadIdx.x;
  ptx::st_shared(address, __float_as_uint(sum));
  __syncthreads();
  if (warp != 0 || column >= params.width) return;
#pragma unroll
  for (int other = 1; other < kConfig.warps; ++other) {
    sum += __uint_as_float(ptx::ld_shared(address + 4 * kColumns * other));
  }
  const RowTensor& result = gradient.result;
  const i64 row = kConfig.by_sample ? result.rows(sample) : 0;
  store_float({.data = result.data, .type = result.type}, row + column * result.column, sum);
}

}  // namespace rapt::cuda
