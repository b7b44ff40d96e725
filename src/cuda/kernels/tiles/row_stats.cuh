// `RowStats`, from which a row's probabilities follow, and their relation to its LSE.
#pragma once

#include "cuda/kernels/params.hpp"
#include "cuda/kernels/tiles/fragment.cuh"
#include "rules/lse.hpp"

namespace rapt::cuda {

/// Forward divides by the row sum only at the end, and bfloat16 values can be as large as the
/// float32 accumulator. So bfloat16 probabilities are divided by 2 to this power, which is exact. A
/// higher power would take digits from the smallest values, whose sums would be subnormal.
template <Scalar kType>
inline constexpr int kHeadroom = kType == Scalar::bfloat16 ? 16 : 0;

/// What a row's softmax comes to, over all its keys or those of one split.
struct RowTotals {
  float max;
  float sum;      ///< Of probabilities that are 1 at `max`.
  float divisor;  ///< Of the output.

  [[nodiscard]] RAPT_INLINE float factor() const { return sum == 0 ? 0 : ptx::rcp(divisor); }
};

/// Up to 2^7, headroom included, the row maximum times the scale, rounded, serves as `offset`, and
/// an exponent takes one FMA. Beyond that its rounding would show, so the maximum is subtracted
/// first, as `shift`. At float32's precision it would always show.
template <Scalar kType>
RAPT_INLINE bool needs_no_shift(float offset) {
  return fabsf(offset) < (kType == Scalar::float32 ? 0.0F : 128.0F - kHeadroom<Scalar::bfloat16>);
}

template <Scalar kType>
RAPT_INLINE RowStats stats_for_max(float max, float scale_log2) {
  const float offset = max * scale_log2;
  if (needs_no_shift<kType>(offset)) return {0, offset};
  return {max == -kInfinity ? 0 : max, 0};
}

/// Log2 of the factor by which a row's probabilities change when its statistics do.
RAPT_INLINE float rescale_exponent(RowStats before, RowStats now, float scale_log2) {
  return fmaf(before.shift - now.shift, scale_log2, before.offset - now.offset);
}

/// The factor by which a row's earlier probabilities change when its maximum is updated.
template <Scalar kType>
RAPT_INLINE float rescale_factor(float max_before, float max, float scale_log2) {
  const float change = rescale_exponent(stats_for_max<kType>(max_before, scale_log2),
                                        stats_for_max<kType>(max, scale_log2), scale_log2);
  return ptx::ex2(max_before == -kInfinity ? 0 : change);
}

/// Converts a kernel's scores to natural units. Exactly 1 where the scores are already scaled.
RAPT_INLINE float score_unit(float scale_log2) { return __fmul_rn(scale_log2, kLn2); }
static_assert(kLog2E * kLn2 == 1);

RAPT_INLINE float log_sum_exp(RowStats stats, float scale_log2) {
  return fmaf(stats.shift, score_unit(scale_log2), stats.offset * kLn2);
}

/// A row without a shift has so small an LSE that one float is enough.
RAPT_INLINE LseTerms lse_terms(float lse, RowStats stats, float scale_log2) {
  if (stats.shift == 0) return {lse};
  return LseTerms::of(lse, stats.shift, score_unit(scale_log2), stats.offset * kLn2);
}

template <Scalar kType>
RAPT_INLINE RowStats stats_from(LseTerms lse, float scale_log2) {
  const float offset = __fmul_rn(lse.rounded, kLog2E);
  if (needs_no_shift<kType>(offset)) return {0, offset};
  const float unit = score_unit(scale_log2);
  const ShiftedLse parts = lse.shifted(unit, unit == 1 ? 1 : ptx::rcp(unit));
  return {parts.shift, __fmul_rn(parts.rest, kLog2E)};
}

/// The statistics of a row from a caller's LSE. If that is too coarse they make the gradients NaN,
/// unless the row adds nothing to them: its `dlse` and its `kColumns` elements of `dout` are 0.
template <Scalar kType, int kColumns>
RAPT_INLINE RowStats given_stats(LseTerms lse, float scale_log2, const u32* dout, float dlse) {
  if (!lse.is_too_coarse()) return stats_from<kType>(lse.known(), scale_log2);
  u32 bits = 0;
#pragma unroll 1
  for (int i = 0; i < kColumns * bytes_of(kType) / 4; ++i) bits |= dout[i];
  const u32 without_signs = bits & (kType == Scalar::float32 ? 0x7fffffffU : 0x7fff7fffU);
  return {0, without_signs == 0 && dlse == 0 ? kInfinity : kNan};
}

/// Log2 of the probability that a sink of this value would have under these statistics.
RAPT_INLINE float sink_exponent(float sink, RowStats stats, float scale_log2) {
  return __fmul_rn(fmaf(-stats.shift, score_unit(scale_log2), sink), kLog2E) - stats.offset;
}

/// A score minus its row's shift. The bound changes no true probability; it keeps them finite when
/// a huge LSE was computed from scores that were rounded differently.
RAPT_INLINE float shifted_score(float score, RowStats stats, float scale_log2) {
  return fminf(score - stats.shift, (stats.offset + 1) * ptx::rcp(scale_log2));
}

/// A softmax over a score of +inf is NaN, so such a sink acts as NaN does.
RAPT_INLINE float sink_of(const ScoreParams& params, int head) {
  const float sink = load_float(params.sinks, head * params.sinks.head, params.sinks.type);
  return sink == kInfinity ? kNan : sink;
}

/// Whether the head's sparse mask could not be built, so that its results must be NaN. If so,
/// it reports that, since the mask may have been built long before this call.
RAPT_INLINE bool has_mask_fault(const ScoreParams& params, BatchIndex batch, int head) {
  const Strided& faults = params.mask_faults;
  const bool faulty = faults.present && *faults.at<int>(faults.offset(batch, head)) != 0;
  ptx::st_global_if(faulty && params.status != nullptr, reinterpret_cast<float*>(params.status),
                    __int_as_float(1));
  return faulty;
}

}  // namespace rapt::cuda
