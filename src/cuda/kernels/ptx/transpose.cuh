// Stores that transpose. They need compute capability 9.0.
#pragma once

#include "cuda/kernels/ptx/memory.cuh"

namespace rapt::cuda::ptx {

/// Like `stmatrix`, but a lane's address is where a column of its matrix goes.
RAPT_INLINE void stmatrix_trans(u32 address, const Words& w) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
      "r"(w.word[0]), "r"(w.word[1]), "r"(w.word[2]), "r"(w.word[3])
      : "memory");
}

/// Two matrices, at the addresses of the first 16 lanes.
RAPT_INLINE void stmatrix_trans(u32 address, u32 first, u32 second) {
  asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};" ::"r"(address),
               "r"(first), "r"(second)
               : "memory");
}

}  // namespace rapt::cuda::ptx
