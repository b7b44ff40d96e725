// Indexing for kernels that give each thread a fixed few elements of a tensor.
#pragma once

#include "cuda/kernels/ptx/warp.cuh"

namespace rapt::cuda {

RAPT_INLINE i64 global_thread() { return static_cast<i64>(blockIdx.x) * blockDim.x + threadIdx.x; }

/// The offset in `tensor` of the `index`th matrix of `shape`.
RAPT_INLINE i64 matrix_offset(const Strided& tensor, const Shape& shape, u32 index) {
  const int head = divmod(index, shape.heads);
  const int inner = divmod(index, shape.inner);
  return tensor.offset({static_cast<int>(index), inner}, head);
}

/// That of the `index`th row, counting through all the matrices.
RAPT_INLINE i64 row_offset(const Strided& tensor, const Shape& shape, u64 index) {
  return matrix_offset(tensor, shape, index / shape.rows) + index % shape.rows * tensor.row;
}

}  // namespace rapt::cuda
