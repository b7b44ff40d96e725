// The partial result of an online softmax.
#pragma once

#include "cuda/kernels/ptx/math.cuh"

namespace rapt::cuda {

/// Subtracting first makes the result exactly 1 for the maximum itself, however large that is.
RAPT_INLINE float exp_below(float score, float maximum) {
  return ptx::ex2((score - maximum) * kLog2E);
}

struct ExpSum {
  /// Never minus infinity, so that a masked score minus the maximum is never NaN.
  float maximum = -3.40282347e38F;
  float sum = 0;

  [[nodiscard]] RAPT_INLINE ExpSum combine(const ExpSum& other) const {
    const float top = fmaxf(maximum, other.maximum);
    return {top, sum * exp_below(maximum, top) + other.sum * exp_below(other.maximum, top)};
  }
};

}  // namespace rapt::cuda
