// Stores of tiles by the bulk copy engine. One thread issues each.
#pragma once

#include "cuda/kernels/ptx/tma.cuh"

namespace rapt::cuda::ptx {

/// Stores the part of a box that lies within the tensor.
RAPT_INLINE void cp_async_bulk_tensor_store(const TensorMap& map, int x, int y, int z, int w,
                                            u32 from) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];" ::"l"(
          &map),
      "r"(x), "r"(y), "r"(z), "r"(w), "r"(from)
      : "memory");
}

}  // namespace rapt::cuda::ptx
