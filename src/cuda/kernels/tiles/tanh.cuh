// tanh, for softcap and score functions.
#pragma once

#include "cuda/kernels/ptx/math.cuh"

namespace rapt::cuda {

/// Below this size, tanh is a minimax polynomial with an error under 2 ulp.
inline constexpr float kSmallTanh = 0.55F;

RAPT_INLINE float small_tanh(float x) {
  const float square = __fmul_rn(x, x);
  float sum = fmaf(0.016437571F, square, -0.05267181F);
  sum = fmaf(sum, square, 0.13320725F);
  sum = fmaf(sum, square, -0.33332947F);
  return __fmul_rn(fmaf(sum, square, 1), x);
}

/// In place of `tanhf`, so that `small_tanh` gives the same bits where it applies.
RAPT_INLINE float any_tanh(float x) {
  const float large = fmaf(ptx::rcp(ptx::ex2(fabsf(x) * (2 * kLog2E)) + 1), -2, 1);
  const float small = small_tanh(x);
  return fabsf(x) >= kSmallTanh ? copysignf(large, x) : small;
}

}  // namespace rapt::cuda
