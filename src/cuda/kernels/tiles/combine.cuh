// The combine step of split-KV, for one row: rescales partial softmaxes to their common maximum.
#pragma once

#include "cuda/kernels/tiles/row_stats.cuh"

namespace rapt::cuda {

/// Combines `kCount` partial softmaxes, each over different keys and not yet normalised. One that
/// saw no key has a maximum of -inf, and its row sum and output must be 0.
template <Scalar kType, int kCount>
class Combiner {
 public:
  /// Reads the members `max` and `sum` of each partial softmax.
  template <class Partial>
  RAPT_INLINE Combiner(const Partial (&partials)[kCount], float scale_log2) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) max_ = fmaxf(max_, partials[i].max);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      factors_[i] = rescale_factor<kType>(partials[i].max, max_, scale_log2);
      sum_ = fmaf(partials[i].sum, factors_[i], sum_);
    }
  }

  [[nodiscard]] RAPT_INLINE float max() const { return max_; }
  [[nodiscard]] RAPT_INLINE float sum() const { return sum_; }

  /// One element of the combined output, if `value_of(i)` is that of partial softmax i.
  template <class ValueOf>
  [[nodiscard]] RAPT_INLINE float combine(ValueOf value_of) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) sum = fmaf(value_of(i), factors_[i], sum);
    return sum;
  }

  /// The same for four elements.
  template <class QuadOf>
  [[nodiscard]] RAPT_INLINE float4 combine_quad(QuadOf quad_of) const {
    float4 sum = {};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float4 quad = quad_of(i);
      sum = {fmaf(quad.x, factors_[i], sum.x), fmaf(quad.y, factors_[i], sum.y),
             fmaf(quad.z, factors_[i], sum.z), fmaf(quad.w, factors_[i], sum.w)};
    }
    return sum;
  }

  /// For the output of the row whose statistics `lane` holds. The whole warp calls it.
  [[nodiscard]] RAPT_INLINE Combiner of_lane(int lane) const {
    Combiner other = *this;
#pragma unroll
    for (int i = 0; i < kCount; ++i) other.factors_[i] = ptx::shfl(factors_[i], lane);
    return other;
  }

 private:
  float max_ = -kInfinity;
  float sum_ = 0;
  float factors_[kCount];
};

}  // namespace rapt::cuda
