// Writes a gradient that was summed atomically (`GradientSum`) in its own type.

#include "cuda/kernels/chosen_params.hpp"
#include "cuda/kernels/passes/elements.cuh"
#include "cuda/kernels/tiles/fragment.cuh"

namespace rapt::cuda {

extern "C" __global__ void __launch_bounds__(RoundSumConfig::kThreads)
    rapt_round_sum(const __grid_constant__ RoundSumParams params) {
  constexpr int kColumns = RAPT_CONFIG(RoundSumConfig).columns;
  const auto& [sum, gradient, shape] = params;
  ptx::follow_previous_kernel();
  const i64 first = global_thread() * kColumns;
  if (first >= shape.elements()) return;
  const i64 row = first / shape.columns;
  const i64 column = first - row * shape.columns;
  const i64 from = row_offset(sum.floats, shape, row) + column;
  const i64 to = row_offset(gradient, shape, row) + column * gradient.column;

  float totals[8] = {};
#pragma unroll
  for (int i = 0; i < kColumns; ++i) totals[i] = sum.floats.present ? sum.total(from + i) : 0;
  if (kColumns == 8 && gradient.type != Scalar::float32) {
    ptx::Words pairs;
    if (gradient.type == Scalar::bfloat16) {
      pack_fragment<Scalar::bfloat16>(totals, pairs.word);
    } else {
      pack_fragment<Scalar::float16>(totals, pairs.word);
    }
    return ptx::st_global_v4(gradient.at<u16>(to), pairs);
  }
#pragma unroll
  for (int i = 0; i < kColumns; ++i) store_float(gradient, to + i, totals[i]);
}

}  // namespace rapt::cuda
