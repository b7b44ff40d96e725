// Host and device both include this file.
#pragma once

#include "cuda/kernels/gradient_params.hpp"
#include "cuda/kernels/tiles/tile_shape.hpp"

namespace rapt::cuda::portable {

/// Some rows of an input in shared memory: a tile for each plane, then the rows' units.
struct OperandShape {
  TileShape tile;
  int dim = 0;  ///< The input's columns, of which the tile may hold only a chunk.
  int planes = 1;

  [[nodiscard]] constexpr int units_offset() const { return planes * tile.bytes(); }
  [[nodiscard]] constexpr int bytes() const {
    return units_offset() + (planes > 1 ? round_up(4 * tile.rows, 128) : 0);
  }
};

}  // namespace rapt::cuda::portable
