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
  [[nodiscard]] RAPT_INLINE float factor(int i) const { return factors_[i]; }

  /// Four elements of the combined output, if `quad_of(i)` are those of partial softmax i.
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

 private:
  float max_ = -kInfinity;
  float sum_ = 0;
  float factors_[kCount];
};

}  // namespace rapt::cuda
