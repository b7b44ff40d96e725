// Scalar instructions: fast transcendentals, 16-bit and fp8 conversions, and byte shuffles.
#pragma once

#include "rules/strided.hpp"

/// Register arrays stay in registers only if every function that takes one is inlined.
#define RAPT_INLINE __forceinline__

namespace rapt::cuda::ptx {

/// 2^x in one instruction. Results below 2^-126 become 0.
RAPT_INLINE float ex2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

RAPT_INLINE float lg2(float x) {
  float y;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

RAPT_INLINE float rcp(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

/// Unlike `fmaxf`, it gives NaN if either is.
RAPT_INLINE float max_nan(float a, float b) {
  float y;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b));
  return y;
}

/// NVRTC 13.0 turns `min(a, a + b)` into a test for a carry, which takes three instructions for
/// one.
RAPT_INLINE u32 min_u32(u32 a, u32 b) {
  u32 least;
  asm("min.u32 %0, %1, %2;" : "=r"(least) : "r"(a), "r"(b));
  return least;
}

/// Rounds two floats to a 16-bit type, to nearest even.
template <Scalar kType>
RAPT_INLINE u32 pack(float low, float high) {
  static_assert(bytes_of(kType) == 2);
  u32 pair;
  if constexpr (kType == Scalar::bfloat16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

/// a * b + c, on packed pairs of bfloat16.
RAPT_INLINE u32 fma_bf16x2(u32 a, u32 b, u32 c) {
  u32 pair;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
  return pair;
}

/// Rounds four floats to fp8, the first into the lowest byte. Needs compute capability 8.9.
RAPT_INLINE u32 pack_e4m3(const float (&values)[4]) {
  u32 four;
  asm("{ .reg .b16 low, high;\n"
      "cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;\n"
      "mov.b32 %0, {low, high}; }"
      : "=r"(four)
      : "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]));
  return four;
}

/// Half 0 (low) or 1 (high) of a packed pair.
template <Scalar kType>
RAPT_INLINE float unpack(u32 pair, int half) {
  static_assert(bytes_of(kType) == 2);
  if constexpr (kType == Scalar::bfloat16) {
    return __uint_as_float(half == 0 ? pair << 16 : pair & 0xffff0000U);
  } else {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(static_cast<u16>(pair >> (16 * half))));
    return value;
  }
}

/// Each hex digit of `selector` picks one of the eight bytes of (b, a). With 8 added, it fills the
/// byte with the top bit of the one picked.
RAPT_INLINE u32 prmt(u32 a, u32 b, u32 selector) {
  u32 result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(selector));
  return result;
}

/// Stops the compiler from moving reads and writes of these registers across this point, as
/// CUTLASS's `warpgroup_fence_operand` does. A range-based loop here is not always unrolled.
template <int kCount>
RAPT_INLINE void pin(float (&registers)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(registers[i])::"memory");
}

template <int kCount>
RAPT_INLINE void pin(u32 (&registers)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+r"(registers[i])::"memory");
}

/// Widens fp8 bytes 0 and 1 (`half` 0) or 2 and 3 of `four`, exactly, to a packed 16-bit pair.
template <Scalar kType>
RAPT_INLINE u32 widen_e4m3(u32 four, int half) {
  u32 pair;
  if constexpr (kType == Scalar::bfloat16) {
    pair = widen_e4m3<Scalar::float16>(four, half);
    return pack<kType>(unpack<Scalar::float16>(pair, 0), unpack<Scalar::float16>(pair, 1));
  } else {
#if __CUDA_ARCH__ >= 890
    u16 halves[2];
    asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(four));
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(halves[half]));
#else
    // Shifted into float16's fields, the bits mean 1/256 of the value, subnormals included. Adding
    // 1 to the bits of e4m3's NaN carries into the top bit of the exponent, giving a float16 NaN.
    const u32 spread = prmt(four, 0, half == 0 ? 0x1404 : 0x3424);
    const u32 magnitude = spread >> 1 & 0x3f803f80U;
    const u32 small = (spread & 0x80008000U) | magnitude | ((magnitude + 0x800080U) & 0x40004000U);
    asm("mul.f16x2 %0, %1, %2;" : "=r"(pair) : "r"(small), "r"(0x5c005c00U));
#endif
    return pair;
  }
}

}  // namespace rapt::cuda::ptx
