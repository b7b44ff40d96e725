// The results of a sequence with bad lengths or pages. This is an error path, so it is simple.
#pragma once

#include "cuda/kernels/ptx/warp.cuh"
#include "rules/strided.hpp"

namespace rapt::cuda {

/// Fills some rows of a float tensor with NaN. The whole CTA calls it.
RAPT_INLINE void fill_with_nan(const Strided& tensor, BatchIndex batch, Range rows, int heads,
                               int columns) {
  const int bytes = bytes_of(tensor.type);
#pragma unroll 1
  for (int row = rows.begin; row < rows.end; ++row) {
#pragma unroll 1
    for (u32 i = threadIdx.x; i < heads * columns; i += blockDim.x) {
      u32 head = i;
      const int column = divmod(head, columns);
      u8* const element = tensor.at<u8>(tensor.offset(batch, head, row, column) * bytes);
      // All bits set is a NaN in every float type.
#pragma unroll 1
      for (int byte = 0; byte < bytes; ++byte) element[byte] = 0xff;
    }
  }
}

}  // namespace rapt::cuda
