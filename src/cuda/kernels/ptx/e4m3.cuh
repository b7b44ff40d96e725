// fp8 (e4m3) to 16-bit floats, which hold every one of its values exactly.
#pragma once

#include "cuda/kernels/ptx/math.cuh"

namespace rapt::cuda::ptx {

/// Bytes 0 and 1 (`half` 0) or 2 and 3 of `four`, as a packed pair.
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
