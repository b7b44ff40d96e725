// Indexing for kernels that give each thread a fixed piece of a tensor.
#pragma once

#include "cuda/kernels/ptx/warp.cuh"

namespace rapt::cuda {

RAPT_INLINE i64 global_thread() { return static_cast<i64>(blockIdx.x) * blockDim.x + threadIdx.x; }

/// The offset in `tensor` of the `index`th row of `shape`, counting through all its matrices.
RAPT_INLINE i64 row_offset(const Strided& tensor, const Shape& shape, u64 index) {
  const u64 matrix = index / shape.rows;
  const auto batch = static_cast<int>(matrix / shape.heads);
  return tensor.offset({batch / shape.inner, batch % shape.inner},
                       static_cast<int>(matrix % shape.heads), index % shape.rows);
}

}  // namespace rapt::cuda
