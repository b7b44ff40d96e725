// The combine step of split-KV, for one row: averages the splits' outputs, weighted by their sums.
#pragma once

#include "cuda/kernels/tiles/row_stats.cuh"

namespace rapt::cuda {

/// Combines `kCount` partial softmaxes, each over different keys. Their outputs are normalised, so
/// no sum exceeds the largest value. One that saw no key has a maximum of -inf, and its row sum and
/// output must be 0.
template <Scalar kType, int kCount>
struct Combiner {
  float max = -kInfinity;
  float sum = 0;
  float factors[kCount];  ///< The share of each in `sum`.

  /// Reads the members `max` and `sum` of each partial softmax.
  template <class Partial>
  RAPT_INLINE Combiner(const Partial (&partials)[kCount], float scale_log2) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) max = fmaxf(max, partials[i].max);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      factors[i] = partials[i].sum * rescale_factor<kType>(partials[i].max, max, scale_log2);
      sum += factors[i];
    }
    const float normaliser = RowTotals{max, sum, sum}.factor();
#pragma unroll
    for (int i = 0; i < kCount; ++i) factors[i] *= normaliser;
  }

  /// Four elements of the combined output, if `quad_of(i)` are those of partial softmax i.
  template <class QuadOf>
  [[nodiscard]] RAPT_INLINE float4 combine_quad(QuadOf quad_of) const {
    float4 out = {};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float4 quad = quad_of(i);
      out = {fmaf(quad.x, factors[i], out.x), fmaf(quad.y, factors[i], out.y),
             fmaf(quad.z, factors[i], out.z), fmaf(quad.w, factors[i], out.w)};
    }
    return out;
  }
};

}  // namespace rapt::cuda
