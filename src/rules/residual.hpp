// The residual of the output: a byte for each element that holds what rounding to 16 bits took.
//
// Backward subtracts delta = dO . O from dP, which is of the same size. FlashAttention takes delta
// from the rounded O, whose error can swamp that difference. The residual is the float's bits from
// the last one that the output keeps to seven below. The bit of overlap tells which way the output
// was rounded. `F`, `Word` and `Int` are float, u32 and int, or vectors of them on the CPU.
#pragma once

#include "rules/strided.hpp"

namespace rapt {

/// The lowest bit of a float that the residual keeps.
template <Scalar kType>
inline constexpr int kResidualShift = kType == Scalar::bfloat16 ? 9 : 6;

/// The residual of the float with these bits, as bits 16 to 23 of the result.
template <Scalar kType, class Word>
constexpr Word residual_in_third_byte(Word bits) {
  return bits * (1U << (16 - kResidualShift<kType>)) + 0x8000U;
}

/// An output as it was before rounding, given its residual in the low byte of `residual`.
template <Scalar kType, class Int = int, class F, class Word>
constexpr F with_residual(F rounded, Word residual) {
  constexpr int kShift = kResidualShift<kType>;
  const auto bits = __builtin_bit_cast(Word, rounded);
  const Int change = __builtin_bit_cast(Int, (residual - (bits >> kShift)) << 24) >> (24 - kShift);
  return rounded == 0 ? F{} : __builtin_bit_cast(F, bits + __builtin_bit_cast(Word, change));
}

/// The same for an output that has been in a caller's hands, and may have changed since. The result
/// is within half a last place of it, whatever the residual holds, and an infinity stays one.
template <Scalar kType>
constexpr float with_callers_residual(float rounded, u32 residual) {
  constexpr u32 kHalfPlace = 64U << kResidualShift<kType>;
  const float restored = with_residual<kType>(rounded, residual);
  const u32 change = __builtin_bit_cast(u32, restored) - __builtin_bit_cast(u32, rounded);
  return change + kHalfPlace <= 2 * kHalfPlace && is_finite(rounded) ? restored : rounded;
}

/// A row that attends to one key has dS = 0, which backward finds only from the exact output. With
/// dropout that output is a 16-bit value times `keep_scale`, which the residual cannot restore. So
/// this returns the nearest such number if forward would have stored the same bits for it, and else
/// `restored`. `round` takes floats to the nearest of the output's type.
template <Scalar kType, class Word = u32, class F, class Round>
constexpr F snapped_to_kept_value(F rounded, F restored, float keep_scale, float keep_rate,
                                  Round round) {
  // Half of the residual's step, and some room for forward's own rounding.
  constexpr u32 kReach = (3U << kResidualShift<kType>) / 4;
  const F kept = round(restored * keep_rate) * keep_scale;
  const Word distance = __builtin_bit_cast(Word, kept) - __builtin_bit_cast(Word, restored);
  const F snapped = distance + kReach <= 2 * kReach ? kept : restored;
  if constexpr (kType == Scalar::bfloat16) {
    return snapped;
  } else {
    // Rounding to a subnormal can take more than the residual reaches, but then the output alone
    // tells such numbers apart.
    const F small = round(rounded * keep_rate) * keep_scale;
    return rounded * rounded < 0x1p-28F ? (round(small) == rounded ? small : restored) : snapped;
  }
}

}  // namespace rapt
