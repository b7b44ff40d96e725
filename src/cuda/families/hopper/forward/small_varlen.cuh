// Finds the work tiles of a varlen batch of up to 32 sequences from its lengths, with a lane for
// each sequence. That is slower than reading a table, but saves the launch that would build one.
#pragma once

#include "cuda/families/hopper/forward/shared.cuh"
#include "cuda/kernels/tiles/pieces.cuh"

namespace rapt::cuda::hopper {

/// As `find_work_tile`, but a whole warp calls it, and the sequence goes to `shared`.
RAPT_INLINE bool find_work_tile_by_lengths(const ForwardParams& params, u32 index,
                                           WorkTile& work_tile, Sequence& shared) {
  work_tile.head = divmod(index, params.schedule.heads);
  const Pieces pieces =
      read_pieces(params.batch, false, ptx::lane_here(), params.status, [](int /*side*/, int own) {
        const int before = __shfl_up_sync(ptx::kAllLanes, own, 1);
        return ptx::scan_through_lane(ptx::lane() > 0 ? before : 0, max<int>);
      });
  const auto tiles_in = [&](int rows) {
    return static_cast<int>(
        ceil_div(ceil_div<u32>(rows, kWarpgroupRows) * params.group, kConsumers));
  };
  const OwnedRows& owned = pieces.claim;
  const int own = tiles_in(owned.used.begin - owned.all.begin) + tiles_in(owned.used.size()) +
                  tiles_in(owned.all.end - owned.used.end);
  int rank = static_cast<int>(index) + own -
             ptx::scan_through_lane(own, [](int a, int b) { return a + b; });
  const u32 owners = ptx::ballot(0 <= rank && rank < own);
  int tile = 0;
  pieces.for_each(false, [&](const Sequence& sequence, int rows, int /*keys*/) {
    if (0 <= rank && rank < tiles_in(rows)) {
      shared = sequence;
      tile = rank;
    }
    rank -= tiles_in(rows);
  });
  __syncwarp();
  work_tile.tile = __reduce_max_sync(ptx::kAllLanes, tile);
  return owners != 0;
}

}  // namespace rapt::cuda::hopper
