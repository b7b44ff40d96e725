// Adds up the rows of sums that norm_backward.cu leaves, in a fixed order, and rounds the totals to
// the parameter's type. A block takes 32 columns of one parameter, and each warp a share of the
// rows.
#include "cuda/kernels/ptx/memory.cuh"
#include "cuda/kernels/ptx/warp.cuh"
#include "cuda/kernels/rows/config.hpp"

namespace rapt::cuda {

constexpr auto kConfig = RAPT_CONFIG(ColumnSumsConfig);

extern "C" __global__ __launch_bounds__(kConfig.threads()) void rapt_column_sums(
    const __grid_constant__ ColumnSumsParams params) {
  constexpr int kColumns = ColumnSumsConfig::kColumns;
  const u32 blocks_per_job = ceil_div(params.width, kColumns);
  const ColumnSumsParams::Job& job = params.jobs[blockIdx.x / blocks_per_job];
  const int column = blockIdx.x % blocks_per_job * kColumns + ptx::lane();
  const int slice = threadIdx.x / kColumns;

  ptx::wait_for_previous_kernel();
  float sum = 0;
  if (column < params.width) {
#pragma unroll 8
    for (int group = slice; group < params.groups; group += kConfig.slices) {
      sum += job.sums[static_cast<i64>(group) * params.width + column];
    }
  }
  const u32 slot = ptx::dynamic_shared() + 4 * threadIdx.x;
  ptx::st_shared(slot, __float_as_uint(sum));
  __syncthreads();
  if (slice != 0 || column >= params.width) return;
#pragma unroll
  for (int other = 1; other < kConfig.slices; ++other) {
    sum += __uint_as_float(ptx::ld_shared(slot + 4 * kColumns * other));
  }

  if (job.type == Scalar::float32) {
    static_cast<float*>(job.result)[column * job.stride] = sum;
  } else {
    const u32 pair = job.type == Scalar::float16 ? ptx::pack<Scalar::float16>(sum, 0)
                                                 : ptx::pack<Scalar::bfloat16>(sum, 0);
    static_cast<u16*>(job.result)[column * job.stride] = static_cast<u16>(pair);
  }
}

}  // namespace rapt::cuda
