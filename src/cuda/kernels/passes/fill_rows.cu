// Sets a float32 tensor that has one element for each row. A thread does one row.

#include "cuda/kernels/passes/config.hpp"
#include "cuda/kernels/passes/elements.cuh"

namespace rapt::cuda {

extern "C" __global__ void __launch_bounds__(FillRowsConfig::kThreads)
    rapt_fill_rows(const __grid_constant__ FillRowsParams params) {
  ptx::follow_previous_kernel();
  if (global_thread() >= params.shape.elements()) return;
  *params.tensor.at<float>(row_offset(params.tensor, params.shape, global_thread())) = params.value;
}

}  // namespace rapt::cuda
