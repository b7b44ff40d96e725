// Widens a vector of fp8 to one of bfloat16, which is exact.
#pragma once

#include "cuda/kernels/ptx/memory.cuh"

namespace rapt::cuda {

RAPT_INLINE ptx::Words widen_eight(uint2 bytes) {
  ptx::Words wide;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    wide.word[i] = ptx::widen_e4m3<Scalar::bfloat16>(i < 2 ? bytes.x : bytes.y, i % 2);
  }
  return wide;
}

}  // namespace rapt::cuda
