// Finished gradients on their way out through shared memory and TMA.
#pragma once

#include "cuda/kernels/hopper/tile.cuh"
#include "cuda/kernels/ptx/tma_stream.cuh"

namespace rapt::cuda::hopper {

/// Writes a warp's `values` times `factor` into a tile, from `row` on.
template <Scalar kType, TileShape kShape, int kCount>
RAPT_INLINE void write_scaled(const float (&values)[kCount], float factor, u32 tile, int row) {
  u32 pairs[round_up(kCount / 2, 4)] = {};
#pragma unroll
  for (int i = 0; i < kCount / 2; ++i) {
    pairs[i] = ptx::pack<kType>(values[2 * i] * factor, values[2 * i + 1] * factor);
  }
  write_fragment<kShape>(pairs, tile, row, 0);
}

/// One thread calls this. Rows and columns past the end are left out.
template <TileShape kShape>
RAPT_INLINE void store_tile(const Source& tensor, const MappedRows& rows, int row, int column,
                            u32 tile) {
  const MappedRows::Place place = rows.place();
#pragma unroll
  for (int panel = 0; panel < kShape.panels(); ++panel) {
    ptx::cp_async_bulk_tensor_store(tensor.map, column + panel * kShape.panel_columns(),
                                    place.first_row + row, place.fine, place.coarse,
                                    tile + panel * kShape.panel_bytes());
  }
}

}  // namespace rapt::cuda::hopper
