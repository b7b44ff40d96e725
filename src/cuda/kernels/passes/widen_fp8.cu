// Copies an fp8 tensor to a contiguous one of bfloat16, which is exact. A thread does 8 elements.

#include "cuda/kernels/passes/config.hpp"
#include "cuda/kernels/passes/elements.cuh"
#include "cuda/kernels/passes/widen_fp8.cuh"

namespace rapt::cuda {

extern "C" __global__ void __launch_bounds__(WidenFp8Config::kThreads)
    rapt_widen_fp8(const __grid_constant__ WidenFp8Params params) {
  constexpr int kColumns = WidenFp8Config::kColumns;
  constexpr int kVectors = RAPT_CONFIG(WidenFp8Config).vectors;
  const Shape& shape = params.shape;
  const u64 row = static_cast<u64>(global_thread()) / kVectors;
  const u64 column = (global_thread() - row * kVectors) * kColumns;
  ptx::follow_previous_kernel();
  if (row >= shape.matrices() * shape.rows) return;
  const uint2 bytes = *reinterpret_cast<const uint2*>(
      params.tensor.at<u8>(row_offset(params.tensor, shape, row) + column));
  ptx::st_global_v4(params.wide + global_thread() * kColumns, widen_eight(bytes));
}

}  // namespace rapt::cuda
