// Words of two bfloat16, which some processors multiply and add in one step.
#pragma once

#include "cpu/kernels/elements.hpp"

namespace rapt::cpu::RAPT_ISA {

inline constexpr bool kHasPairs = kIsa == Isa::avx512_bf16;

/// The greatest magnitude, and the least that is not 0, among the bfloat16 that were added.
class Magnitudes {
 public:
  void add(Floats pairs) {
    const auto halves = std::bit_cast<Halves>(pairs);
    const Halves doubled = halves + halves;  // Without the sign.
    const Halves below = doubled - 1;        // Puts 0 after all the others.
    greatest_ = greatest_ > doubled ? greatest_ : doubled;
    below_least_ = below_least_ < below ? below_least_ : below;
  }

  [[nodiscard]] bool has_subnormal() const { return any(below_least_ < doubled_power(-126) - 1); }
  /// Whether any is 2^exponent or more.
  [[nodiscard]] bool reach(int exponent) const { return any(greatest_ >= doubled_power(exponent)); }
  [[nodiscard]] bool are_zero() const { return !any(greatest_ != 0); }

 private:
  using Halves = u16 __attribute__((vector_size(sizeof(Floats))));

  static Halves doubled_power(int exponent) {
    return Halves{} + static_cast<u16>((exponent + 127) << 8);
  }
  static bool any(auto lanes) {
    const auto join = [](Floats a, Floats b) { return floats_of(bits_of(a) | bits_of(b)); };
    return std::bit_cast<u32>(reduce(std::bit_cast<Floats>(lanes), join)) != 0;
  }

  Halves greatest_{};
  Halves below_least_ = ~Halves{};
};

/// `sum` plus the products of the low halves of `a` and `b`, and of their high halves.
inline Floats add_pair_products(Floats sum, Floats a, Floats b) {
#if RAPT_X86_BITS == 512 && defined(__AVX512BF16__)
  return _mm512_dpbf16_ps(sum, std::bit_cast<__m512bh>(a), std::bit_cast<__m512bh>(b));
#else
  sum += floats_of(bits_of(a) & 0xffff0000U) * floats_of(bits_of(b) & 0xffff0000U);
  return sum + floats_of(bits_of(a) << 16) * floats_of(bits_of(b) << 16);
#endif
}

/// The lanes of `first` and then those of `second`, rounded to bfloat16.
inline Floats join_rounded(Floats first, Floats second) {
#if RAPT_X86_BITS == 512 && defined(__AVX512BF16__)
  return std::bit_cast<Floats>(_mm512_cvtne2ps_pbh(second, first));
#else
  BFloat halves[2 * kLanes];
  store(halves, first);
  store(halves + kLanes, second);
  return read<Floats>(halves);
#endif
}

/// The same for values that bfloat16 holds. Unlike the rounding instruction, it keeps subnormals.
inline Floats join_exact(Floats first, Floats second) {
#if RAPT_X86_BITS == 512
  const Ints upper_halves = lane_numbers() * 0x40004 + 0x30001;
  return std::bit_cast<Floats>(_mm512_permutex2var_epi16(std::bit_cast<__m512i>(first),
                                                         std::bit_cast<__m512i>(upper_halves),
                                                         std::bit_cast<__m512i>(second)));
#else
  const Shorts halves[] = {__builtin_convertvector(bits_of(first) >> 16, Shorts),
                           __builtin_convertvector(bits_of(second) >> 16, Shorts)};
  return read<Floats>(halves);
#endif
}

/// Each lane of `low` paired with the same lane of `high`, rounded to bfloat16.
inline Floats pair_rounded(Floats low, Floats high) {
  const Floats joined = join_rounded(low, high);
#if RAPT_X86_BITS == 512
  const Ints order = lane_numbers() | (lane_numbers() + kLanes) << 16;
  return std::bit_cast<Floats>(
      _mm512_permutexvar_epi16(std::bit_cast<__m512i>(order), std::bit_cast<__m512i>(joined)));
#else
  const auto* halves = reinterpret_cast<const char*>(&joined);
  return floats_of(widen(read<Shorts>(halves)) | widen(read<Shorts>(halves + sizeof(Shorts)))
                                                     << 16);
#endif
}

/// The same in half the time, but ties go away from zero and a NaN may be lost.
inline Floats pair_rounded_quickly(Floats low, Floats high) {
  const Words first = bits_of(low) + 0x8000U;
  const Words second = bits_of(high) + 0x8000U;
#if RAPT_X86_BITS == 512
  const Ints upper_bytes = (lane_numbers() & 3) * 0x0404 + 0x0302;
  return std::bit_cast<Floats>(
      _mm512_mask_shuffle_epi8(std::bit_cast<__m512i>(second), 0x3333333333333333,
                               std::bit_cast<__m512i>(first), std::bit_cast<__m512i>(upper_bytes)));
#else
  return floats_of(first >> 16 | (second & 0xffff0000U));
#endif
}

}  // namespace rapt::cpu::RAPT_ISA
