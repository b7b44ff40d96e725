// 2^x and tanh of vectors, by range reduction and a polynomial.
//
// Each is a long chain of dependent instructions. Out-of-order execution does not reach far enough
// to overlap one chain with the next, so the chains of several vectors are interleaved by hand.
#pragma once

#include "cpu/kernels/simd.hpp"

namespace rapt::cpu::RAPT_ISA {

/// What a result is about to be rounded to, which decides how closely it is worth computing.
enum class Precision : u8 { float32, bfloat16 };

/// The vectors that a loop over scores should take at once.
inline constexpr int kInterleave = 4;

template <int kCount, class Body>
[[gnu::always_inline]] inline void interleave(Body body) {
#pragma GCC unroll 8
  for (int i = 0; i < kCount; ++i) body(i);
}

/// The polynomial of each `x`, given its coefficients from the highest power down.
template <int kCount, int kTerms>
[[gnu::always_inline]] inline void polynomial(const float (&terms)[kTerms],
                                              const Floats (&x)[kCount], Floats (&value)[kCount]) {
  interleave<kCount>([&](int i) { value[i] = splat(terms[0]); });
#pragma GCC unroll 8
  for (int term = 1; term < kTerms; ++term) {
    interleave<kCount>([&](int i) { value[i] = value[i] * x[i] + terms[term]; });
  }
}

/// 2^x as `power * (1 + fraction)`, for x up to 127. `power` is 0 below -126.5, and `fraction` is
/// accurate relative to itself.
template <int kCount>
struct PowersOfTwo {
  Floats power[kCount];
  Floats fraction[kCount];

  [[gnu::always_inline]] explicit PowersOfTwo(const Floats (&x)[kCount]) {
    // Adding this rounds to an integer, and leaves its biased exponent in the low bits.
    constexpr float kRound = 0x1.8p23F + 127;
    // A minimax fit of (2^f - 1) / f on [-1/2, 1/2].
    constexpr float kFit[] = {0.00015403512F, 0.0013390735F, 0.009618238F,
                              0.055503573F,   0.24022649F,   0.6931472F};
    Floats f[kCount];
    interleave<kCount>([&](int i) { f[i] = lanewise_max(splat(-127), x[i]); });
    interleave<kCount>([&](int i) { power[i] = f[i] + kRound; });
    interleave<kCount>([&](int i) { f[i] -= power[i] - kRound; });
    polynomial(kFit, f, fraction);
    interleave<kCount>([&](int i) {
      fraction[i] *= f[i];
      power[i] = floats_of(bits_of(power[i]) << 23);
    });
  }
};

/// Replaces each x, up to 127, with 2^x: exactly 1 at 0 and exactly 0 at minus infinity. NaN stays
/// NaN. For bfloat16 it may be off by 3.4e-6 of itself, a thousandth of that type's own rounding.
template <Precision kPrecision = Precision::float32, int kCount>
[[gnu::always_inline]] inline void exp2_each(Floats (&x)[kCount]) {
#if RAPT_X86_BITS == 512
  // Minimax fits of 2^f on [0, 1].
  constexpr float kRough[] = {0.013555747F, 0.05203237F, 0.24137977F, 0.69303215F, 1};
  constexpr float kFine[] = {
      0.00021715026F, 0.0012440877F, 0.009678064F, 0.055484153F, 0.24022952F, 0.693147F, 1};
  Floats f[kCount];
  Floats mantissa[kCount];
  interleave<kCount>(
      [&](int i) { f[i] = _mm512_reduce_ps(x[i], _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC); });
  if constexpr (kPrecision == Precision::bfloat16) {
    polynomial(kRough, f, mantissa);
  } else {
    polynomial(kFine, f, mantissa);
  }
  interleave<kCount>([&](int i) {
    // Subnormal results are made 0, since they take a slow path.
    const __mmask16 normal = _mm512_cmp_ps_mask(x[i], splat(-126), _CMP_NLT_UQ);
    x[i] = _mm512_maskz_scalef_ps(normal, mantissa[i], x[i]);
  });
#else
  const PowersOfTwo parts(x);
  interleave<kCount>([&](int i) { x[i] = parts.power[i] * parts.fraction[i] + parts.power[i]; });
#endif
}

inline Floats exp2(Floats x) {
  Floats one[] = {x};
  exp2_each(one);
  return one[0];
}

inline Floats tanh(Floats x) {
  const PowersOfTwo<1> parts({abs(x) * (-2 * kLog2E)});
  const Floats exp_minus_one = parts.power[0] * parts.fraction[0] + (parts.power[0] - 1.0F);
  const Floats magnitude = abs(exp_minus_one / (exp_minus_one + 2.0F));
  return floats_of(bits_of(magnitude) | (bits_of(x) & 0x80000000U));
}

}  // namespace rapt::cpu::RAPT_ISA
