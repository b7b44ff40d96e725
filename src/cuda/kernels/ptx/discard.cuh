// For scratch memory whose contents have been used.
#pragma once

#include "cuda/kernels/ptx/math.cuh"

namespace rapt::cuda::ptx {

inline constexpr int kLineBytes = 128;

/// Lets L2 drop an aligned line without writing it back. What the line then holds is undefined.
RAPT_INLINE void discard(const void* line) {
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory");
}

}  // namespace rapt::cuda::ptx
