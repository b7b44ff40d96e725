// The tiles of keys in which a mask shows anything to an item: see tiles/walk.cuh.
#pragma once

#include "cuda/families/hopper/forward/shared.cuh"
#include "cuda/kernels/tiles/walk.cuh"

namespace rapt::cuda::hopper {

class MaskedTiles {
 public:
  static constexpr bool kAllVisible = false;

  RAPT_INLINE MaskedTiles(const Strided& mask_cells, const Item& work_tile, const KeyOrder& order)
      : mask_cells_(mask_cells), work_tile_(work_tile), order_(order) {}

  [[nodiscard]] RAPT_INLINE Range candidates() const { return work_tile_.tiles; }
  [[nodiscard]] RAPT_INLINE Iteration step(int candidate, u32 flags) const {
    return {order_.tile_of(candidate), 0, flags};
  }

  /// The flags of each consumer in turn.
  [[nodiscard]] RAPT_INLINE u32 flags_of(int candidate) const {
    u32 flags = 0;
#pragma unroll 1
    for (int consumer = 0; consumer < kConsumers; ++consumer) {
      const Share& share = work_tile_.shares[4 * consumer];
      flags |= classify<true>(mask_cells_, work_tile_.sequence, share.head,
                              {share.row, share.row + kWarpgroupRows},
                              tile_range(order_.tile_of(candidate), kKeys))
               << (kTileFlagBits * consumer);
    }
    return flags;
  }

 private:
  const Strided& mask_cells_;
  const Item& work_tile_;
  const KeyOrder& order_;
};

}  // namespace rapt::cuda::hopper
