// Makes a float32 output from the 16-bit one and its residual. A thread does 16 columns of a row.

#include "cuda/kernels/passes/config.hpp"
#include "cuda/kernels/passes/elements.cuh"
#include "cuda/kernels/ptx/math.cuh"
#include "cuda/kernels/tiles/residual.cuh"

namespace rapt::cuda {

extern "C" __global__ void __launch_bounds__(WidenConfig::kThreads)
    rapt_widen_output(const __grid_constant__ WidenParams params) {
  constexpr Scalar kType = RAPT_CONFIG(WidenConfig).type;
  static_assert(WidenConfig::kColumns == kResidualGroup);
  const Shape& shape = params.shape;
  const u64 groups = ceil_div(shape.columns, kResidualGroup);
  const u64 row = global_thread() / groups;
  ptx::follow_previous_kernel();
  if (row >= shape.matrices() * shape.rows) return;

  const auto column = static_cast<int>(global_thread() - row * groups) * kResidualGroup;
  const ptx::Words residual = *params.residual.at<ptx::Words>(global_thread());
  const ptx::Words pairs[] = {*params.rounded.at<ptx::Words>(2 * global_thread()),
                              *params.rounded.at<ptx::Words>(2 * global_thread() + 1)};
  const Strided& out = params.out;
  float* const first = out.at<float>(row_offset(out, shape, row) + column * out.column);
#pragma unroll
  for (int i = 0; i < kResidualGroup; ++i) {
    if (column + i >= shape.columns) continue;
    const float rounded = ptx::unpack<kType>(pairs[i / 8].word[i % 8 / 2], i % 2);
    first[i * out.column] =
        is_finite(rounded) ? with_residual<kType>(rounded, residual_of(residual, i)) : rounded;
  }
}

}  // namespace rapt::cuda
