// Divides a problem into work items and orders them.
#pragma once

#include "cuda/plan/attention.hpp"

namespace rapt::cuda {

/// The rows of a typical sequence, which is all that the host knows of a ragged batch.
int mean_rows(const Problem& problem, const Side& side);

/// Whether position hides any key, so that tiles differ in their work.
bool is_banded(const Problem& problem);

/// Whether every sequence is likely to have at most 64 rows on this side, and tiles may follow
/// that.
bool is_one_slab(const Problem& problem, const Side& side);

/// How a kernel's blocks relate to its items.
struct Grid {
  int resident;     ///< The blocks that the device runs at once.
  bool persistent;  ///< Those are all there are. Otherwise each item has a block.

  [[nodiscard]] int blocks_for(i64 items) const {
    return static_cast<int>(persistent ? lesser<i64>(items, resident) : items);
  }
};

TiledWork query_work(const Problem& problem, const DeviceLimits& limits, int queries, Grid grid);

/// Among how many items to share the queries of a tile of keys, so that the device is kept busy.
int backward_splits(const Problem& problem, int queries, int keys, int resident);

TiledWork key_work(const Problem& problem, const DeviceLimits& limits, int keys, int splits,
                   Grid grid);

/// One block for each tile of queries.
TiledWork prepare_work(const Problem& problem);

TileNumbering number_tiles(const Problem& problem, const Side& side, int tile_rows);

BiasGradientWork bias_gradient_work(const Problem& problem, const Shape& bias, int queries,
                                    int keys, int resident);

}  // namespace rapt::cuda
