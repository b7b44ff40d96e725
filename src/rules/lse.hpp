// A row's log-sum-exp (LSE) as a sum of three floats.
//
// One float loses the log-sum beside a huge maximum: at -1e9 its spacing is 64. Merging blocks of
// keys, and backward from the merged result, need both. So a caller's LSE may have three columns.
// This file is all that the back ends know about them.
#pragma once

#include "rules/strided.hpp"

namespace rapt {

inline constexpr int kLseTerms = 3;

/// From this size on, rounding an LSE to one float can change a probability by 0.8% or more.
inline constexpr float kCoarseLse = 0x1p17F;

// `fused` is a * b + c, rounded once.
#ifdef __CUDA_ARCH__
inline float fused(float a, float b, float c) { return fmaf(a, b, c); }
inline float natural_exp(float x) { return expf(x); }
inline float natural_log(float x) { return logf(x); }
#else
inline float fused(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline float natural_exp(float x) { return __builtin_expf(x); }
inline float natural_log(float x) { return __builtin_logf(x); }
#endif

/// An LSE of `shift * unit + rest`, for a kernel whose scores are in multiples of `unit`.
struct ShiftedLse {
  float shift;
  float rest;
};

struct LseTerms {
  float rounded = 0;     ///< The LSE as one float.
  float to_maximum = 0;  ///< Added to that, it gives the score that softmax subtracted.
  float log_sum = 0;     ///< Not finite if only `rounded` is known.

  /// The error of a product of two floats is a float, so `to_maximum` loses nothing of a huge one.
  static LseTerms of(float rounded, float maximum, float unit, float log_sum) {
    if (!is_finite(rounded)) return {rounded};
    return {rounded, fused(maximum, unit, -rounded), log_sum};
  }

  /// `stride` is that of the columns, or 0 if there is only one.
  static constexpr LseTerms load(const float* first, i64 stride) {
    if (stride == 0) return {*first, 0, kInfinity};
    return {*first, first[stride], first[2 * stride]};
  }

  constexpr void store(float* first, i64 stride) const {
    *first = rounded;
    if (stride == 0) return;
    first[stride] = to_maximum;
    first[2 * stride] = log_sum;
  }

  /// Whether too little is known to give the row's probabilities.
  [[nodiscard]] constexpr bool is_too_coarse() const {
    return !is_finite(log_sum) && is_finite(rounded) && max(rounded, -rounded) >= kCoarseLse;
  }

  /// Without the terms that are unknown.
  [[nodiscard]] constexpr LseTerms known() const {
    return is_finite(log_sum) ? *this : LseTerms{rounded};
  }

  /// The difference of two `known` LSEs. It is taken term by term, so that huge maxima cancel
  /// before they can absorb the log-sums.
  [[nodiscard]] constexpr float minus(const LseTerms& other) const {
    return (rounded - other.rounded) + (to_maximum - other.to_maximum) + (log_sum - other.log_sum);
  }

  /// With the `unit` that `of` was given, `shift` is that `maximum` to the bit. `inverse` is about
  /// 1 / unit. Where no score can have a probability, `rest` is infinite.
  [[nodiscard]] ShiftedLse shifted(float unit, float inverse) const {
    const auto to_maximum_from = [&](float shift) {
      return fused(-shift, unit, rounded) + to_maximum;
    };
    const float guess = rounded * inverse;
    if (rounded < kInfinity && !is_finite(guess)) return {0, kInfinity};
    const float shift = fused(to_maximum_from(guess), inverse, guess);
    return {shift, to_maximum_from(shift) + log_sum};
  }
};

}  // namespace rapt
