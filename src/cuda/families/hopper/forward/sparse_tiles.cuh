// For a `TileIterator` over a sparse tile source: the key tiles that any consumer needs.
#pragma once

#include "cuda/families/hopper/forward/shared.cuh"
#include "cuda/kernels/tiles/tile_iterator.cuh"

namespace rapt::cuda::hopper {

class SparseTiles {
 public:
  RAPT_INLINE SparseTiles(const ForwardParams& params, const WorkDescriptor& work_tile)
      : source_(tile_source<kScores>(params.scores)), work_tile_(work_tile), order_(params.order) {}

  [[nodiscard]] RAPT_INLINE Range candidates() const { return work_tile_.candidates; }
  [[nodiscard]] RAPT_INLINE Iteration iteration(int candidate, u32 flags) const {
    return {order_.tile_of(candidate), 0, flags};
  }

  /// As in `IterationMessage`.
  [[nodiscard]] RAPT_INLINE u32 flags_of(int candidate) const {
    u32 flags = 0;
#pragma unroll 1
    for (int consumer = 0; consumer < kConsumers; ++consumer) {
      const WarpWork& work = work_tile_.warps[4 * consumer];
      flags |=
          source_.classify(work_tile_.sequence, work.head, {work.row, work.row + kWarpgroupRows},
                           tile_range(order_.tile_of(candidate), kKeys))
          << (kTileFlagBits * consumer);
    }
    return flags;
  }

 private:
  TileSource<kScores> source_;
  const WorkDescriptor& work_tile_;
  const KeyOrder& order_;
};

}  // namespace rapt::cuda::hopper
