// The schedule of a kernel that takes one query at a time, as those for chosen keys do.
#pragma once

#include "cuda/attention/schedules.hpp"
#include "cuda/kernels/chosen_params.hpp"

namespace rapt::cuda {

/// Every query, for each of `heads`. Neighbouring numbers have the same sequence and head.
struct QueryWork {
  /// The rows of a tile are a multiple of `together`.
  QueryWork(const Problem& problem, int heads, int together = 1) {
    // A varlen batch has a table with an entry for each tile, and a last tile wastes numbers.
    constexpr int kMostRows = 64;
    const int rows = problem.varlen() ? clamp(mean_rows(problem, problem.q) / 8, 1, kMostRows) : 1;
    tiles = tile_side(problem, problem.q, round_up(rows, together), heads);
    count = countable(tiles.work_tiles * tiles.tile_rows);
  }

  /// Queues what a varlen batch needs. `dq` is given in backward.
  [[nodiscard]] QuerySchedule schedule(const ForwardCall& call, const Strided& dq = {}) const {
    return {Schedules(call).of_queries(tiles, dq), tiles.tile_rows, static_cast<u32>(count)};
  }

  TiledWork tiles;
  int count = 0;
};

}  // namespace rapt::cuda
