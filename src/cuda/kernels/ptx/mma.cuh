// mma.sync, the warp-wide MMA of compute capability 8.0 and later.
#pragma once

#include "cuda/kernels/ptx/math.cuh"

namespace rapt::cuda::ptx {

/// d += A B, for 16 x 8 x 16. `d` and `a` are four registers, `b` two.
template <Scalar kType>
RAPT_INLINE void mma(float* d, const u32* a, const u32* b) {
#define RAPT_MMA(TYPE)                                                       \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (kType == Scalar::bfloat16) {
    RAPT_MMA("bf16");
  } else {
    RAPT_MMA("f16");
  }
#undef RAPT_MMA
}

}  // namespace rapt::cuda::ptx
