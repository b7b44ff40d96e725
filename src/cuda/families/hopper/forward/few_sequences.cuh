// Finds the items of a ragged batch of up to 32 sequences from its lengths, a lane for each
// sequence. That is slower than a look into a table, but saves the launch that would make one.
#pragma once

#include "cuda/families/hopper/forward/shared.cuh"
#include "cuda/kernels/tiles/pieces.cuh"

namespace rapt::cuda::hopper {

/// As `find_work_tile`, for a whole warp. The sequence is left in `shared`, and not in `work_tile`.
RAPT_INLINE bool find_item_by_lengths(const ForwardParams& params, u32 index, WorkTile& work_tile,
                                      Sequence& shared) {
  work_tile.head = divmod(index, params.schedule.heads);
  const Pieces pieces =
      read_pieces(params.batch, false, ptx::lane_here(), params.status, [](int /*side*/, int own) {
        const int before = __shfl_up_sync(ptx::kAllLanes, own, 1);
        return ptx::scan_through_lane(ptx::lane() > 0 ? before : 0, max<int>);
      });
  const auto items_of = [&](int rows) {
    return static_cast<int>(
        ceil_div(ceil_div<u32>(rows, kWarpgroupRows) * params.group, kConsumers));
  };
  const OwnedRows& claim = pieces.claim;
  const int own = items_of(claim.used.begin - claim.all.begin) + items_of(claim.used.size()) +
                  items_of(claim.all.end - claim.used.end);
  int rank = static_cast<int>(index) + own -
             ptx::scan_through_lane(own, [](int a, int b) { return a + b; });
  const u32 owners = ptx::ballot(0 <= rank && rank < own);
  int tile = 0;
  pieces.for_each(false, [&](const Sequence& sequence, int rows, int /*keys*/) {
    if (0 <= rank && rank < items_of(rows)) {
      shared = sequence;
      tile = rank;
    }
    rank -= items_of(rows);
  });
  __syncwarp();
  work_tile.tile = __reduce_max_sync(ptx::kAllLanes, tile);
  return owners != 0;
}

}  // namespace rapt::cuda::hopper
