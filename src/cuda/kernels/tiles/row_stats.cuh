// The two numbers from which a row's probabilities follow, and their relation to its LSE.
#pragma once

#include "cuda/kernels/params.hpp"
#include "cuda/kernels/tiles/fragment.cuh"

namespace rapt::cuda {

/// Forward divides by a row's sum only at the end, and bfloat16 values can be as large as the
/// float32 that adds them up. So their weights are scaled down by 2 to this power, which rounds
/// nothing. More would take digits from the smallest values, whose sums are then subnormal.
template <Scalar kType>
inline constexpr int kHeadroom = kType == Scalar::bfloat16 ? 16 : 0;

/// The weight of a score that equals its row's reference.
template <Scalar kType>
inline constexpr float kUnitWeight = 1.0F / (1 << kHeadroom<kType>);

/// Up to 2^7, headroom included, the rounded product of a row's maximum serves as its `offset`, and
/// exponents take one fused multiply-add. Beyond, its rounding would show, so the maximum itself is
/// subtracted first. For float32 inputs it always would.
template <Scalar kType>
RAPT_INLINE bool needs_no_shift(float offset) {
  return fabsf(offset) < (kType == Scalar::float32 ? 0.0F : 128.0F - kHeadroom<Scalar::bfloat16>);
}

/// The reference for a row whose scores reach `max`.
template <Scalar kType>
RAPT_INLINE RowStats reference_for(float max, float to_exponent) {
  const float offset = max * to_exponent;
  if (needs_no_shift<kType>(offset)) return {0, offset};
  return {max == -kInfinity ? 0 : max, 0};
}

/// The factor by which a row's weights change when its maximum grows.
template <Scalar kType>
RAPT_INLINE float reference_change(float max_before, float max, float to_exponent) {
  const RowStats before = reference_for<kType>(max_before, to_exponent);
  const RowStats now = reference_for<kType>(max, to_exponent);
  const float change = fmaf(before.shift - now.shift, to_exponent, before.offset - now.offset);
  return ptx::ex2(max_before == -kInfinity ? 0 : change);
}

RAPT_INLINE float log_sum_exp(RowStats stats, float to_exponent) {
  return fmaf(stats.shift, to_exponent * kLn2, stats.offset * kLn2);
}

template <Scalar kType>
RAPT_INLINE RowStats stats_from(float lse, float to_exponent) {
  if (lse == -kInfinity) return {0, kInfinity};
  const RowStats natural = reference_for<kType>(lse, kLog2E);
  const float to_score = to_exponent == kLog2E ? 1 : kLog2E * ptx::rcp(to_exponent);
  return {natural.shift * to_score, natural.offset};
}

/// A score less its row's shift. The bound changes no true probability; it keeps them finite when
/// all that is known of a row is a huge, rounded LSE.
RAPT_INLINE float shifted_score(float score, RowStats stats, float to_exponent) {
  return fminf(score - stats.shift, (stats.offset + 1) * ptx::rcp(to_exponent));
}

/// A softmax over a score of +inf is NaN, so such a sink acts as NaN does.
RAPT_INLINE float sink_of(const ScoreParams& params, int head) {
  const float sink = load_float(params.sinks, head * params.sinks.head, params.sinks.type);
  return sink == kInfinity ? kNan : sink;
}

}  // namespace rapt::cuda
