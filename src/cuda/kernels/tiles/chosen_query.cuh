// One query of a kernel that follows lists of chosen keys.
#pragma once

#include "cuda/kernels/chosen_params.hpp"
#include "cuda/kernels/tiles/schedule.cuh"

namespace rapt::cuda {

/// Returns whether `number` stands for a query. `query.tile` is then its row within the sequence.
/// Rows that are unused or bad come as sequences with a negative index, and have no lists.
RAPT_INLINE bool find_query(const QuerySchedule& schedule, u32 number, WorkTile& query) {
  const int row = divmod(number, schedule.tile_rows);
  if (!find_work_tile(schedule.tiles, number, query)) return false;
  query.tile = query.tile * schedule.tile_rows + row;
  return query.tile < query.sequence.q_rows;
}

/// What passes/prepare_backward.cu has found for one row.
struct RowGradient {
  RowStats stats;
  float delta;
};

RAPT_INLINE RowGradient row_gradient(const GradientSums& sums, const Sequence& sequence, int head,
                                     u32 query) {
  const LseDeltaTile& tile = sums.lse_delta[sums.number(sequence, head, query)];
  const int index = lse_delta_index(query % LseDeltaTile::kQueries);
  return {{tile.shift[index], tile.offset[index]}, tile.delta[index]};
}

}  // namespace rapt::cuda
