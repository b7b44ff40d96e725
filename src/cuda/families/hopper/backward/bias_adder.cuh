// Adds dS to the gradient of a bias that many sequences or heads share, which saves computing the
// scores again in bias_gradient.cu.
//
// L2 adds floats fastest in whole lines, so `BiasSums` keeps each warp's fragment in register
// order.
#pragma once

#include "cuda/families/hopper/backward/shared.cuh"

namespace rapt::cuda::hopper {

template <int kCount>
RAPT_INLINE void add_bias_gradient(const BiasSums& sums, const IterationInfo& info, int first_key,
                                   const float (&ds)[kCount]) {
  static_assert(kCount * ptx::kWarpThreads == BiasSums::kFloats);
  u32 bits = 0;
#pragma unroll
  for (const float term : ds) bits |= __float_as_uint(term);
  // Adding zeros would also flush a subnormal sum.
  if (!ptx::any(bits << 1 != 0)) return;
  const bool tiny = ptx::any(info.order.may_be_tiny()) && are_all_tiny(bits);
  float* const mine = sums.fragment(info.batch, info.head, first_key, info.query) +
                      BiasSums::place(ptx::lane_here(), 0);
  add_atomically<4>(ds, tiny, [&](int i) { return mine + BiasSums::place(0, i); });
}

}  // namespace rapt::cuda::hopper
