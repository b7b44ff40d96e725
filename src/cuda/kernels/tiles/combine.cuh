// The combine step of split-KV, for one row: averages the splits' outputs, weighted by their sums.
#pragma once

#include "cuda/kernels/tiles/row_stats.cuh"

namespace rapt::cuda {

/// A row's sum, rounded up to a power of two. Unlike the sum, it divides without rounding.
RAPT_INLINE float headroom(float sum) {
  return __uint_as_float((__float_as_uint(fmaxf(sum, 1)) + 0x7fffffU) & 0x7f800000U);
}

RAPT_INLINE float inverse_headroom(float headroom) {
  return __uint_as_float(2 * __float_as_uint(1.0F) - __float_as_uint(headroom));
}

/// Combines `kCount` partial softmaxes, each over different keys. Their outputs are normalised, so
/// no sum exceeds the largest value. One that saw no key has a maximum of -inf, and its row sum and
/// output must be 0. In float32 the outputs, and the result, are divided by their `headroom`.
template <Scalar kType, int kCount>
struct Combiner {
  static constexpr bool kIsFloat32 = kType == Scalar::float32;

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
      const float rescale = rescale_factor<kType>(partials[i].max, max, scale_log2);
      factors[i] = (kIsFloat32 ? headroom(partials[i].sum) : partials[i].sum) * rescale;
      sum += partials[i].sum * rescale;
    }
    const float normaliser =
        kIsFloat32 ? inverse_headroom(headroom(sum)) : RowTotals{max, sum, sum}.factor();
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
