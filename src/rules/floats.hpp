// One element of each float type to and from float32, with the same bits on host and device.
#pragma once

#include "rules/strided.hpp"

namespace rapt {

/// `Bits` holds an element. The narrow types also describe their fields.
template <Scalar kType>
struct FloatFormat {
  using Bits = u32;
};

template <>
struct FloatFormat<Scalar::bfloat16> {
  using Bits = u16;
};

template <>
struct FloatFormat<Scalar::float16> {
  using Bits = u16;
  static constexpr int kMantissa = 10;
  static constexpr u32 kBias = 15;
  static constexpr u32 kSign = 0x8000;
  static constexpr u32 kFirstNotFinite = 0x7c00;
  static constexpr u32 kOverflow = 0x7c00;
  static constexpr u32 kNan = 0x7e00;
};

/// e4m3 has no infinity. What is too large for it becomes its largest value, 448.
template <>
struct FloatFormat<Scalar::float8_e4m3> {
  using Bits = u8;
  static constexpr int kMantissa = 3;
  static constexpr u32 kBias = 7;
  static constexpr u32 kSign = 0x80;
  static constexpr u32 kFirstNotFinite = 0x7f;
  static constexpr u32 kOverflow = 0x7e;
  static constexpr u32 kNan = 0x7f;
};

template <Scalar kType>
using FloatBits = typename FloatFormat<kType>::Bits;

constexpr float float_from_bits(u32 bits) { return __builtin_bit_cast(float, bits); }
constexpr u32 bits_from_float(float value) { return __builtin_bit_cast(u32, value); }

/// Exact.
template <Scalar kType>
constexpr float to_float(FloatBits<kType> element) {
  const u32 bits = element;
  if constexpr (kType == Scalar::float32) {
    return float_from_bits(bits);
  } else if constexpr (kType == Scalar::bfloat16) {
    return float_from_bits(bits << 16);
  } else {
    using Format = FloatFormat<kType>;
    constexpr float kLeast = float_from_bits((128 - Format::kBias - Format::kMantissa) << 23);
    const u32 magnitude = bits & (Format::kSign - 1);
    u32 wide = (magnitude << (23 - Format::kMantissa)) + ((127 - Format::kBias) << 23);
    if (magnitude >= Format::kFirstNotFinite) wide |= bits_from_float(kInfinity);
    if (magnitude < 1U << Format::kMantissa) {
      wide = bits_from_float(static_cast<float>(static_cast<int>(magnitude)) * kLeast);
    }
    return float_from_bits(wide | (bits & Format::kSign) << (32 - 8 * sizeof(element)));
  }
}

/// Rounds to nearest, ties to even.
template <Scalar kType>
constexpr FloatBits<kType> from_float(float value) {
  using Bits = FloatBits<kType>;
  const u32 bits = bits_from_float(value);
  const u32 magnitude = bits & 0x7fffffffU;
  const bool is_nan = magnitude > bits_from_float(kInfinity);
  const auto shift_rounding = [](u32 wide, int by) {
    return (wide + (1U << (by - 1)) - 1 + (wide >> by & 1U)) >> by;
  };
  if constexpr (kType == Scalar::float32) {
    return bits;
  } else if constexpr (kType == Scalar::bfloat16) {
    return static_cast<Bits>(is_nan ? 0x7fffU : shift_rounding(bits, 16));
  } else {
    using Format = FloatFormat<kType>;
    // The last place of this float is worth the least subnormal, so adding it does the rounding.
    constexpr u32 kAnchor = (151 - Format::kBias - Format::kMantissa) << 23;
    const u32 subnormal =
        bits_from_float(float_from_bits(magnitude) + float_from_bits(kAnchor)) - kAnchor;
    const u32 normal =
        shift_rounding(magnitude - ((127 - Format::kBias) << 23), 23 - Format::kMantissa);
    const u32 number =
        magnitude < (128 - Format::kBias) << 23 ? subnormal : min(normal, Format::kOverflow);
    const u32 sign = bits >> (32 - 8 * sizeof(Bits)) & Format::kSign;
    return static_cast<Bits>((is_nan ? Format::kNan : number) | sign);
  }
}

/// One element of a float16, bfloat16 or float32 tensor.
inline float float_at(const Strided& tensor, i64 element) {
  if (tensor.type == Scalar::float32) return *tensor.at<float>(element);
  const u16 bits = *tensor.at<u16>(element);
  return tensor.type == Scalar::float16 ? to_float<Scalar::float16>(bits)
                                        : to_float<Scalar::bfloat16>(bits);
}

/// What the stored values of one sequence and key head are multiplied by.
inline float descale_at(const Strided& descale, BatchIndex batch, int kv_head) {
  return descale.present ? *descale.at<float>(descale.offset(batch, kv_head)) : 1.0F;
}

}  // namespace rapt
