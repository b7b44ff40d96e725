// Vectors of the instruction set that this file is being compiled for, and arithmetic on them.
//
// They are the compiler's vector types: operators work lane by lane, a scalar operand is broadcast,
// and `condition ? a : b` selects. Intrinsics appear only where the compiler has no such spelling.
#pragma once

#include <bit>
#include <cstring>
#include <utility>

#include "cpu/isa.hpp"
#include "rules/basics.hpp"

#if RAPT_X86_BITS
#include <immintrin.h>
#endif

namespace rapt::cpu::RAPT_ISA {

inline constexpr Isa kIsa = Isa::RAPT_ISA;
inline constexpr int kLanes = kIsa >= Isa::avx512 ? 16 : kIsa == Isa::avx2 ? 8 : 4;

using Floats = float __attribute__((vector_size(kLanes * 4)));
using Ints = int __attribute__((vector_size(kLanes * 4)));
using Words = u32 __attribute__((vector_size(kLanes * 4)));

/// Reads any plain value from memory of any alignment.
template <class T>
T read(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
void write(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

inline Floats load(const float* from) { return read<Floats>(from); }
inline void store(float* to, Floats value) { write(to, value); }

inline Words bits_of(Floats value) { return std::bit_cast<Words>(value); }
inline Floats floats_of(Words bits) { return std::bit_cast<Floats>(bits); }
inline Floats splat(float value) { return floats_of(Words{} + std::bit_cast<u32>(value)); }

/// 0, 1, 2 and so on.
inline Ints lane_numbers() {
  return []<int... kLane>(std::integer_sequence<int, kLane...>) { return Ints{kLane...}; }
  (std::make_integer_sequence<int, kLanes>{});
}

/// Gives `b` where either is NaN.
inline Floats lanewise_max(Floats a, Floats b) {
#if RAPT_X86_BITS == 512
  return _mm512_maskz_max_ps(0xffff, a, b);
#elif RAPT_X86_BITS == 256
  return _mm256_max_ps(a, b);
#else
  return a > b ? a : b;
#endif
}

inline Floats abs(Floats value) { return floats_of(bits_of(value) & 0x7fffffffU); }

/// Cuts both vectors into runs of `kRun` lanes, and alternates the even runs of `a` and `b`, or
/// their odd runs. Transposition and sums across lanes are made of this step.
template <int kRun, bool kOdd>
Floats alternate(Floats a, Floats b) {
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
    constexpr int kFirst = kOdd ? kRun : 0;
#ifdef __clang__
    return __builtin_shufflevector(a, b,
                                   kFirst + ((kLane & kRun) ? kLanes + kLane - kRun : kLane)...);
#else
    return __builtin_shuffle(a, b,
                             Ints{kFirst + ((kLane & kRun) ? kLanes + kLane - kRun : kLane)...});
#endif
  }
  (std::make_integer_sequence<int, kLanes>{});
}

/// The upper 32 bits of each lane's product with `factor`.
inline Words high_products(Words words, u32 factor) {
  using Longs = u64 __attribute__((vector_size(sizeof(Words))));
  const auto times_low_halves = [=](Longs longs) {
#if RAPT_X86_BITS == 512
    return std::bit_cast<Floats>(
        _mm512_maskz_mul_epu32(0xff, std::bit_cast<__m512i>(longs), _mm512_set1_epi64(factor)));
#elif RAPT_X86_BITS == 256
    return std::bit_cast<Floats>(
        _mm256_mul_epu32(std::bit_cast<__m256i>(longs), _mm256_set1_epi64x(factor)));
#else
    return std::bit_cast<Floats>((longs & 0xffffffffU) * factor);
#endif
  };
  const auto longs = std::bit_cast<Longs>(words);
  return bits_of(alternate<1, true>(times_low_halves(longs), times_low_halves(longs >> 32)));
}

/// As many vectors as a vector has lanes.
struct Square {
  Floats row[kLanes];

  template <int kRun = 1>
  [[gnu::always_inline]] void transpose() {
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) {
      if ((i & kRun) != 0) continue;
      const Floats even = alternate<kRun, false>(row[i], row[i | kRun]);
      row[i | kRun] = alternate<kRun, true>(row[i], row[i | kRun]);
      row[i] = even;
    }
    if constexpr (2 * kRun < kLanes) transpose<2 * kRun>();
  }

  /// Lane i of the result is the sum of the lanes of row i.
  template <int kCount = kLanes>
  [[nodiscard, gnu::always_inline]] Floats row_sums(int first = 0) const {
    if constexpr (kCount == 1) {
      return row[first];
    } else {
      const Floats a = row_sums<kCount / 2>(first);
      const Floats b = row_sums<kCount / 2>(first + kCount / 2);
      return alternate<kCount / 2, false>(a, b) + alternate<kCount / 2, true>(a, b);
    }
  }
};

/// Joins all lanes with `join`, a commutative function of two vectors.
template <int kRun = kLanes / 2, class Join>
float reduce(Floats value, Join join) {
  value = join(value, alternate<kRun, true>(value, value));
  if constexpr (kRun == 1) {
    return value[0];
  } else {
    return reduce<kRun / 2>(value, join);
  }
}

inline float sum_of_lanes(Floats value) {
  return reduce(value, [](Floats a, Floats b) { return a + b; });
}

}  // namespace rapt::cpu::RAPT_ISA
