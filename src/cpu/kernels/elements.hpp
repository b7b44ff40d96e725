// Moving elements of each float type between memory and vectors of floats.
#pragma once

#include "cpu/kernels/simd.hpp"
#include "rules/strided.hpp"

namespace rapt::cpu::RAPT_ISA {

enum class Half : u16 {};
enum class BFloat : u16 {};
enum class Float8 : u8 {};  ///< e4m3. It is only ever read.

using Shorts = u16 __attribute__((vector_size(kLanes * 2)));
using Bytes = signed char __attribute__((vector_size(kLanes)));

/// Calls `function.operator()<T>()` with the element type T of a float tensor.
template <class Function>
auto with_element(Scalar type, Function function) {
  if (type == Scalar::float16) return function.template operator()<Half>();
  if (type == Scalar::bfloat16) return function.template operator()<BFloat>();
  return function.template operator()<float>();
}

/// The same for q, k and v, which may also be fp8.
template <class Function>
auto with_input_element(Scalar type, Function function) {
  if (type == Scalar::float8_e4m3) return function.template operator()<Float8>();
  return with_element(type, function);
}

// GCC 12 converts between these types one lane at a time.

/// Each lane must fit a signed byte.
inline Bytes narrow(Ints value) {
#if RAPT_X86_BITS == 512
  return std::bit_cast<Bytes>(_mm512_maskz_cvtepi32_epi8(0xffff, std::bit_cast<__m512i>(value)));
#elif RAPT_X86_BITS == 256
  const auto all = std::bit_cast<__m256i>(value);
  const __m128i shorts =
      _mm_packs_epi32(_mm256_castsi256_si128(all), _mm256_extracti128_si256(all, 1));
  return std::bit_cast<Bytes>(_mm_cvtsi128_si64(_mm_packs_epi16(shorts, shorts)));
#else
  return __builtin_convertvector(value, Bytes);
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

inline Words widen(Shorts value) {
#if RAPT_X86_BITS == 512
  return std::bit_cast<Words>(_mm512_maskz_cvtepu16_epi32(0xffff, std::bit_cast<__m256i>(value)));
#elif RAPT_X86_BITS == 256
  return std::bit_cast<Words>(_mm256_cvtepu16_epi32(std::bit_cast<__m128i>(value)));
#else
  return __builtin_convertvector(value, Words);
#endif
}

inline Floats load(const BFloat* from) { return floats_of(widen(read<Shorts>(from)) << 16); }

/// Each lane rounded to nearest, ties to even, in the low half of its word.
inline Words bfloat_bits(Floats value) {
  const Words bits = bits_of(value);
  const Words rounded = bits + 0x7fffU + (bits >> 16 & 1U);
  return (value == value ? rounded : ~Words{}) >> 16;  // NOLINT(misc-redundant-expression): NaN.
}

[[gnu::always_inline]] inline void store(BFloat* to, Floats value) {
#if RAPT_X86_BITS == 256
  const auto all = std::bit_cast<__m256i>(bfloat_bits(value));
  write(to, _mm_packus_epi32(_mm256_castsi256_si128(all), _mm256_extracti128_si256(all, 1)));
#else
  write(to, __builtin_convertvector(bfloat_bits(value), Shorts));
#endif
}

inline Floats load(const Half* from) {
#if RAPT_X86_BITS == 512
  return _mm512_maskz_cvtph_ps(0xffff, read<__m256i>(from));
#elif RAPT_X86_BITS == 256
  return _mm256_cvtph_ps(read<__m128i>(from));
#else
  const Words half = widen(read<Shorts>(from));
  const Words magnitude = half & 0x7fffU;
  const Words rebiased = (magnitude << 13) + (112U << 23);
  const Words normal = magnitude >= 0x7c00U ? rebiased | 0x7f800000U : rebiased;
  // Beside 0.5, the last place of a float is worth 2^-24, like that of a subnormal half.
  const Words subnormal = bits_of(floats_of(magnitude | bits_of(splat(0.5F))) - 0.5F);
  return floats_of((magnitude < 0x400U ? subnormal : normal) | (half & 0x8000U) << 16);
#endif
}

/// Rounds to nearest, ties to even.
inline void store(Half* to, Floats value) {
#if RAPT_X86_BITS == 512
  write(to, _mm512_maskz_cvtps_ph(0xffff, value, _MM_FROUND_TO_NEAREST_INT));
#elif RAPT_X86_BITS == 256
  write(to, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
#else
  const Floats magnitude = abs(value);
  const Words bits = bits_of(magnitude);
  const Words normal = (bits - (112U << 23) + 0xfffU + (bits >> 13 & 1U)) >> 13;
  const Words subnormal = bits_of(magnitude + 0.5F) & 0x7ffU;
  const Words finite = magnitude < 0x1p-14F ? subnormal : normal;
  const Words beyond = magnitude <= kInfinity ? Words{} + 0x7c00U : Words{} + 0x7e00U;
  const Words half = (magnitude < 0x1p16F ? finite : beyond) | (bits_of(value) >> 16 & 0x8000U);
  write(to, __builtin_convertvector(half, Shorts));
#endif
}

/// An e4m3 number has the bits of a float16 that is this many times smaller, subnormals included.
inline constexpr float kFloat8OverHalf = 256;

/// Those float16, from a vector of sign-extended e4m3.
template <class Vector>
Vector small_halves(Vector extended) {
  // The sign is left in the exponent's top bit too. That bit must be set for NaN alone, whose seven
  // ones are the only ones to carry into it.
  extended <<= 7;
  return extended ^ ((extended + 0x80) & 0x4000);
}

/// Those float16 for two vectors' worth of elements, which fill one.
inline void to_small_halves(const Float8* from, Half* to) {
  using WideShorts = u16 __attribute__((vector_size(kLanes * 4)));
#if RAPT_X86_BITS == 512
  const auto extended = std::bit_cast<WideShorts>(_mm512_cvtepi8_epi16(read<__m256i>(from)));
#elif RAPT_X86_BITS == 256
  const auto extended = std::bit_cast<WideShorts>(_mm256_cvtepi8_epi16(read<__m128i>(from)));
#else
  using WideBytes = signed char __attribute__((vector_size(kLanes * 2)));
  const auto extended = __builtin_convertvector(read<WideBytes>(from), WideShorts);
#endif
  write(to, small_halves(extended));
}

inline Floats load(const Float8* from) {
#if RAPT_X86_BITS == 512
  const auto extended = std::bit_cast<Shorts>(_mm256_cvtepi8_epi16(read<__m128i>(from)));
#else
  const auto extended = __builtin_convertvector(read<Bytes>(from), Shorts);
#endif
  Half halves[kLanes];
  write(halves, small_halves(extended));
  return load(halves) * kFloat8OverHalf;
}

/// Any number of elements, `stride` apart, in a vector whose other lanes are 0.
template <class T>
[[gnu::noinline]] Floats gather(const T* from, i64 stride, int count) {
  T elements[kLanes] = {};
  for (int lane = 0; lane < count; ++lane) elements[lane] = from[lane * stride];
  return load(elements);
}

template <class T>
[[gnu::noinline]] void scatter(T* to, i64 stride, int count, Floats value) {
  T elements[kLanes];
  store(elements, value);
  for (int lane = 0; lane < count; ++lane) to[lane * stride] = elements[lane];
}

/// The first `kLanes` of `count` elements that lie `stride` apart. Lanes past `count` are 0.
template <class T>
[[gnu::always_inline]] inline Floats load(const T* from, i64 stride, int count) {
  if (stride == 1 && count >= kLanes) [[likely]] {
    return load(from);
  }
  return gather(from, stride, min(count, kLanes));
}

template <class T>
[[gnu::always_inline]] inline void store(T* to, i64 stride, int count, Floats value) {
  if (stride == 1 && count >= kLanes) [[likely]] {
    store(to, value);
  } else {
    scatter(to, stride, min(count, kLanes), value);
  }
}

/// Calls `body(column, stride, count)` for each vector of a row of `columns` elements. Whole,
/// contiguous vectors get a loop of their own, in which the last two are constants.
template <class Body>
[[gnu::always_inline]] inline void for_each_vector(int columns, i64 stride, Body body) {
  const int whole = stride == 1 ? columns / kLanes * kLanes : 0;
  int column = 0;
  for (; column < whole; column += kLanes) body(column, i64{1}, kLanes);
  for (; column < columns; column += kLanes) body(column, stride, columns - column);
}

/// One element of a float tensor.
inline float element_of(const Strided& tensor, i64 offset) {
  return with_element(tensor.type, [&]<class T> { return gather(tensor.at<T>(offset), 1, 1)[0]; });
}

}  // namespace rapt::cpu::RAPT_ISA
