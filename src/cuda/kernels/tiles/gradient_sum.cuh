// Adds to a `GradientSum`.
#pragma once

#include "cuda/kernels/chosen_params.hpp"
#include "cuda/kernels/tiles/atomic_sum.cuh"

namespace rapt::cuda {

/// Adds to `kWidth` adjacent elements. A whole warp calls it. A lane whose terms are all 0 touches
/// no memory. `kFixed` says whether the sum has `fixed`, and `step` then which run this is.
template <bool kFixed, int kWidth>
RAPT_INLINE void add_terms(const GradientSum& sum, SumStep step, i64 element,
                           const float (&terms)[kWidth]) {
  float* const floats = sum.floats.at<float>(element);
  if constexpr (kFixed) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      ptx::red_max_if(step == SumStep::find_largest && terms[i] != 0, floats + i, fabsf(terms[i]));
      if (step != SumStep::add_fixed || terms[i] == 0) continue;
      const double units = GradientSum::units(__float_as_uint(floats[i]));
      ptx::red_add(reinterpret_cast<u64*>(sum.fixed + element + i),
                   static_cast<u64>(__double2ll_rn(terms[i] * units)));
    }
    __syncwarp();
  } else {
    u32 bits = 0;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) bits |= __float_as_uint(terms[i]);
    if (are_all_tiny(bits)) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) add_keeping_subnormals(floats + i, terms[i]);
    } else if (bits << 1 != 0) {
      ptx::red_add<kWidth>(floats, terms);
    }
  }
}

}  // namespace rapt::cuda
