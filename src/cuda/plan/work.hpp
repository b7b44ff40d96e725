// Divides a problem into work items and orders them.
#pragma once

#include "core/problem.hpp"
#include "cuda/kernels/params.hpp"
#include "cuda/runtime/limits.hpp"

namespace rapt::cuda {

/// A kernel's work items: the tiles of one side, for each head.
struct TiledWork {
  Schedule schedule;  ///< Without its pointers.
  int tile_rows = 0;
  int fewest_rows = 0;    ///< A sequence of a ragged batch with fewer is left to another kernel.
  i64 table_entries = 0;  ///< The most that a ragged batch can need; 0 for any other.
  i64 items = 0;          ///< Exactly, or the most for a ragged batch.
  int blocks = 0;
  bool claims = false;  ///< Blocks take items from a counter.

  /// Whether a pass has to make its table or clear its counter.
  [[nodiscard]] bool is_indexed() const { return claims || table_entries > 0; }
};

/// The rows of a typical sequence, which is all that the host knows of a ragged batch.
int mean_rows(const Problem& problem, const Side& side);

/// Whether every sequence is likely to have at most 64 rows on this side, and tiles may follow
/// that.
bool is_one_slab(const Problem& problem, const Side& side);

/// How a kernel's blocks relate to its items.
struct Grid {
  int resident;     ///< The blocks that the device runs at once.
  bool persistent;  ///< Those are all there are. Otherwise each item has a block.

  [[nodiscard]] int blocks_for(i64 items) const {
    return static_cast<int>(persistent ? min<i64>(items, resident) : items);
  }
};

/// Kernels count items and tiles in 32 bits. Throws if `count` is too many for that.
int countable(i64 count);

/// The items of one side, in no particular order and with no blocks yet.
TiledWork tile_side(const Problem& problem, const Side& side, int tile_rows, int heads);

/// As many heads as have `budget` bytes between them, in groups of equal size and whole `unit`s.
int heads_together(const Problem& problem, int heads, int unit, i64 bytes_per_unit, i64 budget);

/// Each group of a causal problem starts with its longest items, and blocks would stand idle while
/// those of a small last group finish. So that one gets an item for every block. Twice as many
/// would balance better still, but lose more than that in L2.
void enlarge_last_group(const Problem& problem, Grid grid, Schedule& schedule);

/// Whether a large operand is the same for all sequences but not for all heads.
bool shared_over_batch(const Problem& problem);

/// Sets `blocks` and `claims`, for items of queries.
void divide_among_blocks(const Problem& problem, Grid grid, TiledWork& work);

/// The items of a kernel that `joins_heads` take slabs of 64 queries from all of a key head's
/// group.
TiledWork query_work(const Problem& problem, const DeviceLimits& limits, int queries, Grid grid,
                     bool joins_heads = false);

}  // namespace rapt::cuda
