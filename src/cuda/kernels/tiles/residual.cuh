// What rounding the output to 16 bits took away, in a byte for each element.
//
// Backward subtracts dO . O from numbers of the same size, so it needs O more exactly than the
// output holds it. The byte is the float's bits from the last one that the output keeps to seven
// below. That overlap of one bit tells which way the output was rounded.
//
// A row holds 16 bytes for each 16 columns, in the order in which the four lanes of a fragment
// row have them.
#pragma once

#include "cuda/kernels/ptx/memory.cuh"

namespace rapt::cuda {

inline constexpr int kResidualGroup = 16;

/// The lowest bit of a float that the residual keeps.
template <Scalar kType>
inline constexpr int kResidualShift = kType == Scalar::bfloat16 ? 9 : 6;

/// The residuals of a lane's four columns of one group.
template <Scalar kType>
RAPT_INLINE u32 residual_word(float a, float b, float c, float d) {
  const auto in_third_byte = [](float value) {
    return __float_as_uint(value) * (1U << (16 - kResidualShift<kType>)) + 0x8000U;
  };
  return ptx::prmt(ptx::prmt(in_third_byte(a), in_third_byte(b), 0x62),
                   ptx::prmt(in_third_byte(c), in_third_byte(d), 0x62), 0x5410);
}

/// Column `column` of a group, from its rounded value and the group's residuals.
template <Scalar kType>
RAPT_INLINE float with_residual(float rounded, const ptx::Words& group, int column) {
  const u32 byte = group.word[column % 8 / 2] >> (8 * (column / 8 * 2 + column % 2));
  const u32 bits = __float_as_uint(rounded);
  const int steps = static_cast<signed char>(byte - (bits >> kResidualShift<kType>));
  return rounded == 0 ? 0 : __uint_as_float(bits + steps * (1 << kResidualShift<kType>));
}

/// A row that attends to one key has the gradient 0, which backward finds only from the exact
/// output: a 16-bit value times dropout's scale. Takes that if it is within the residual's
/// rounding.
template <Scalar kType>
RAPT_INLINE float snapped_to_kept_value(float restored, float keep_scale, float keep_rate) {
  const float exact = ptx::unpack<kType>(ptx::pack<kType>(restored * keep_rate, 0), 0) * keep_scale;
  const int distance = static_cast<int>(__float_as_uint(exact) - __float_as_uint(restored));
  return abs(distance) <= (1 << kResidualShift<kType>)*3 / 4 ? exact : restored;
}

}  // namespace rapt::cuda
