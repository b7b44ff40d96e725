// float32 GEMMs on 16-bit tensor cores. FlashAttention has no float32; the idea is that of 3xTF32.
//
// A float is written as a sum of 16-bit terms: hi is the rounded value, and lo the rounded rest. A
// GEMM then takes three MMAs: hi hi, hi lo and lo hi. Two float16 terms hold 22 bits, but only
// within float16's range, so each row is first scaled by a power of two that brings its largest
// element near the top of that range. The wide-range scheme has three bfloat16 terms, which hold
// any float, and takes six MMAs.
#pragma once

#include "cuda/kernels/ptx/math.cuh"

namespace rapt::cuda {

template <int kTerms>
inline constexpr Scalar kTermType = kTerms == 2 ? Scalar::float16 : Scalar::bfloat16;

/// Values under this cannot overflow a float32 sum, however long the sequence.
inline constexpr float kHugeValue = 0x1p95F;

/// A row equals the sum of its terms times `value / kTop`. `value` is as large as the row itself,
/// so that a probability times it underflows no sooner than the probability times the row.
struct RowScale {
  static constexpr float kTop = 0x1p14F;

  float value;
  float multiplier;  ///< `kTop / value`.

  /// The scale that brings `largest` into [kTop, 2 kTop), as far as normal floats allow.
  static RAPT_INLINE RowScale of(float largest) {
    const u32 exponent = clamp(__float_as_uint(largest) >> 23, 15U, 254U);
    return {__uint_as_float(exponent << 23), __uint_as_float((254 + 14 - exponent) << 23)};
  }

  /// Divides by the `kTop` of both operands of a GEMM. The result is exact, though maybe subnormal.
  static RAPT_INLINE float for_gemm(float value) { return value / (kTop * kTop); }
};

/// Calls `put(term, pair)` with each term of two floats, packed, the hi term first.
template <int kTerms, class Put>
RAPT_INLINE void for_each_term(float first, float second, Put put) {
  constexpr Scalar kType = kTermType<kTerms>;
#pragma unroll
  for (int term = 0; term < kTerms; ++term) {
    const u32 pair = ptx::pack<kType>(first, second);
    put(term, pair);
    first -= ptx::unpack<kType>(pair, 0);
    second -= ptx::unpack<kType>(pair, 1);
  }
}

/// The same for P or dS, already scaled. When tensor cores add a small product to a large one, they
/// truncate its low bits, which biases the sum. So hi is rounded to a multiple of 16: a small
/// probability is then wholly in lo, and goes to the accumulator for small products.
template <int kTerms, class Put>
RAPT_INLINE void for_each_fixed_point_term(float first, float second, Put put) {
  if constexpr (kTerms == 2) {
    constexpr float kRoundsTo16 = 3 << 26;
    const float hi_first = __fadd_rn(first + kRoundsTo16, -kRoundsTo16);
    const float hi_second = __fadd_rn(second + kRoundsTo16, -kRoundsTo16);
    put(0, ptx::pack<Scalar::float16>(hi_first, hi_second));
    put(1, ptx::pack<Scalar::float16>(first - hi_first, second - hi_second));
  } else {
    for_each_term<kTerms>(first, second, put);
  }
}

}  // namespace rapt::cuda
