// What rounding to 16 bits took from an output, in a byte. Backward needs dout . out, and with a
// rounded output that sum is wrong by far more than the gradients it is subtracted from.
#pragma once

#include <type_traits>

#include "cpu/kernels/elements.hpp"

namespace rapt::cpu::RAPT_ISA {

// GCC 12 converts between these types one lane at a time.

inline Bytes narrow(Ints value) {
#if RAPT_X86_BITS == 512
  return std::bit_cast<Bytes>(_mm512_maskz_cvtsepi32_epi8(0xffff, std::bit_cast<__m512i>(value)));
#elif RAPT_X86_BITS == 256
  const auto all = std::bit_cast<__m256i>(value);
  const __m128i shorts =
      _mm_packs_epi32(_mm256_castsi256_si128(all), _mm256_extracti128_si256(all, 1));
  return std::bit_cast<Bytes>(_mm_cvtsi128_si64(_mm_packs_epi16(shorts, shorts)));
#else
  value = value > 127 ? 127 : value;
  return __builtin_convertvector(value < -128 ? -128 : value, Bytes);
#endif
}

inline Ints widen(Bytes value) {
#if RAPT_X86_BITS == 512
  return std::bit_cast<Ints>(_mm512_maskz_cvtepi8_epi32(0xffff, std::bit_cast<__m128i>(value)));
#elif RAPT_X86_BITS == 256
  return std::bit_cast<Ints>(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(std::bit_cast<i64>(value))));
#else
  return __builtin_convertvector(value, Ints);
#endif
}

/// A residual counts steps of 2^shift in the bit pattern of a float: 1/128 of T's last place,
/// so that a tie in either direction is exact.
template <class T>
inline constexpr int kResidualShift = std::is_same_v<T, BFloat> ? 9 : 6;

template <class T>
Floats rounded_to(Floats exact) {
  if constexpr (std::is_same_v<T, BFloat>) return floats_of(bfloat_bits(exact) << 16);
  T elements[kLanes];
  store(elements, exact);
  return load(elements);
}

template <class T>
void store_residual(u8* to, int count, Floats exact) {
  const Floats rounded = rounded_to<T>(exact);
  constexpr int kShift = kResidualShift<T>;
  const Ints steps =
      std::bit_cast<Ints>(bits_of(exact) - bits_of(rounded) + (1U << (kShift - 1))) >> kShift;
  // Only a subnormal float16 can saturate the byte, and it is then off by too little to matter.
  const Bytes bytes = narrow(steps);
  if (count >= kLanes) {
    write(to, bytes);
  } else {
    std::memcpy(to, &bytes, count);
  }
}

template <class T>
Floats with_residual(Floats rounded, const u8* from, int count) {
  Bytes bytes{};
  if (count >= kLanes) {
    bytes = read<Bytes>(from);
  } else {
    std::memcpy(&bytes, from, count);
  }
  const auto steps = std::bit_cast<Words>(widen(bytes));
  return floats_of(bits_of(rounded) + (steps << kResidualShift<T>));
}

}  // namespace rapt::cpu::RAPT_ISA
