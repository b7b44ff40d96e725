#pragma once

#include "cuda/kernels/passes/config.hpp"
#include "cuda/launch/call.hpp"

namespace rapt::cuda {

/// Adds up a gradient's partial sums, with a warp for each element if they far outnumber those.
/// That changes the order of the sum, so a caller whose count follows the batch asks for
/// `by_warps`.
inline void sum_parts(Call& call, const SumPartsParams& params, bool by_warps = false) {
  constexpr int kEnoughThreads = 1 << 16;
  const i64 elements = params.shape.elements();
  const int lanes = by_warps || (params.count >= 32 && elements < kEnoughThreads) ? 32 : 1;
  call.launch(SumPartsConfig{lanes}, params, ceil_div(elements * lanes, SumPartsConfig::kThreads));
}

}  // namespace rapt::cuda
