// Turns the sums that backward.cu left for a bias, in the order of its registers, into the bias's
// gradient. A thread does one element. For a bias that is the same for all queries it adds up rows.

#include "cuda/families/short/config.hpp"
#include "cuda/kernels/passes/elements.cuh"
#include "cuda/kernels/tiles/fragment.cuh"

namespace rapt::cuda::short_keys {

extern "C" __global__ void __launch_bounds__(GatherBiasConfig::kThreads)
    rapt_short_gather_bias(const __grid_constant__ GatherBiasParams params) {
  ptx::follow_previous_kernel();
  const Shape& shape = params.shape;
  if (global_thread() >= shape.elements()) return;
  u32 index = global_thread();
  const int key = divmod(index, shape.columns);
  const int first_row = divmod(index, shape.rows);
  const int end_row = shape.rows == 1 ? params.queries : first_row + 1;

  const float* const matrix = params.sums.at<float>(matrix_offset(params.sums, shape, index));
  float sum = 0;
#pragma unroll 8
  for (int row = first_row; row < end_row; ++row) {
    const int lane = row % 8 * 4 + key % 8 / 2;
    const int thread = row % kWarpgroupRows / kWarpRows * ptx::kWarpThreads + lane;
    const int within_four = row / 8 % 2 * 2 + key % 2;
    sum +=
        matrix[row / kWarpgroupRows * params.sums.row + bias_sum_offset(key, thread) + within_four];
  }
  const Strided& to = params.gradient;
  store_float(to, matrix_offset(to, shape, index) + first_row * to.row + key * to.column, sum);
}

}  // namespace rapt::cuda::short_keys
