// float32 on 16-bit tensor cores.
//
// A float is the sum of two or three 16-bit numbers, its planes: the rounded value, what that left,
// and so on. A product of two floats is then the three or six largest products of their planes.
// Two float16 planes hold 22 bits, but only within float16's range, so each row is first scaled by
// a power of two that brings its largest element near the top. Three bfloat16 planes hold any
// float, at twice the work.
#pragma once

#include "cuda/kernels/ptx/math.cuh"

namespace rapt::cuda {

template <int kPlanes>
inline constexpr Scalar kPlaneType = kPlanes == 2 ? Scalar::float16 : Scalar::bfloat16;

/// No sequence has enough values under this for their sum to overflow.
inline constexpr float kHugeValue = 0x1p95F;

/// A row is its planes times `value / kTop`. With `value` as large as the row itself, a weight
/// times it underflows no sooner than the weight times the row.
struct RowScale {
  static constexpr float kTop = 0x1p14F;

  float value;
  float to_planes;  ///< `kTop / value`.

  /// Brings a magnitude to between `kTop` and twice that, as far as normal floats allow.
  static RAPT_INLINE RowScale of(float largest) {
    const u32 exponent = clamp(__float_as_uint(largest) >> 23, 15U, 254U);
    return {__uint_as_float(exponent << 23), __uint_as_float((254 + 14 - exponent) << 23)};
  }

  /// Removes `kTop` from both operands of a product. The result is exact, though maybe subnormal.
  static RAPT_INLINE float for_product(float value) { return value / (kTop * kTop); }
};

/// Calls `put(plane, pair)` with each packed plane of two floats.
template <int kPlanes, class Put>
RAPT_INLINE void split_pair(float low, float high, Put put) {
  constexpr Scalar kType = kPlaneType<kPlanes>;
#pragma unroll
  for (int plane = 0; plane < kPlanes; ++plane) {
    const u32 pair = ptx::pack<kType>(low, high);
    put(plane, pair);
    low -= ptx::unpack<kType>(pair, 0);
    high -= ptx::unpack<kType>(pair, 1);
  }
}

/// The same for the weights of a sum, already scaled for planes. Tensor cores cut off the low
/// bits of small terms beside a large one, always downwards. A first plane with a fixed point has
/// no such bits: a small weight is wholly in the second, and is summed among its like.
template <int kPlanes, class Put>
RAPT_INLINE void split_weights(float low, float high, Put put) {
  if constexpr (kPlanes == 2) {
    constexpr float kRoundsTo16 = 3 << 26;
    const float first_low = __fadd_rn(low + kRoundsTo16, -kRoundsTo16);
    const float first_high = __fadd_rn(high + kRoundsTo16, -kRoundsTo16);
    put(0, ptx::pack<Scalar::float16>(first_low, first_high));
    put(1, ptx::pack<Scalar::float16>(low - first_low, high - first_high));
  } else {
    split_pair<kPlanes>(low, high, put);
  }
}

}  // namespace rapt::cuda
