// The size of a GEMM operand in shared memory, for host and device.
#pragma once

#include "cuda/kernels/gradient_params.hpp"
#include "cuda/kernels/tiles/tile_shape.hpp"

namespace rapt::cuda::portable {

/// Rows of an input in shared memory: a tile for each 16-bit term, then any row scales.
struct OperandShape {
  TileShape tile;
  int dim = 0;  ///< The input's columns, of which the tile may hold only a chunk.
  int terms = 1;

  [[nodiscard]] constexpr int row_scales_offset() const { return terms * tile.bytes(); }
  [[nodiscard]] constexpr int bytes() const {
    return row_scales_offset() + (terms > 1 ? round_up(4 * tile.rows, 128) : 0);
  }
};

}  // namespace rapt::cuda::portable
