// Which scores of a step a warp of the backward kernel holds.
#pragma once

#include "cuda/families/short/config.hpp"
#include "cuda/kernels/tiles/fragment.cuh"

namespace rapt::cuda::short_keys {

/// Where a step's queries lie.
struct Slab {
  int head;
  int row;
};

/// The warpgroups share out the keys, and the warps of each the slab's queries.
template <BackwardConfig kConfig>
struct Seat {
  static constexpr int kKeys = kConfig.own_keys();
  static constexpr int kCount = kKeys / 2;  ///< Of registers in a fragment.
  /// The lengths of a ragged batch leave much of a tile empty, so there the work goes a chunk of
  /// registers at a time, and ends with the keys.
  static constexpr int kChunk = kConfig.varlen && kCount % 16 == 0 ? 16 : kCount;

  u32 warp = ptx::warp();

  [[nodiscard]] RAPT_INLINE int group() const { return kConfig.warpgroups > 1 ? warp / 4 : 0; }

  // The warp's first key and its first query, and one of the lane's two queries.
  [[nodiscard]] RAPT_INLINE int key() const { return group() * kKeys; }
  [[nodiscard]] RAPT_INLINE int row() const { return warp % 4 * kWarpRows; }
  [[nodiscard]] RAPT_INLINE int query(int half) const {
    return row() + lane_row(ptx::lane_here()) + 8 * half;
  }

  /// Calls `work(first register)` for the first chunk, and for any other with some of the `keys`.
  template <class Work>
  static RAPT_INLINE void for_each_chunk(int keys, Work work) {
#pragma unroll
    for (int first = 0; first < kCount; first += kChunk) {
      if (first > 0 && 2 * first >= keys) return;
      work(first);
    }
  }

  template <class Work>
  static RAPT_INLINE void for_each_register(int keys, Work work) {
    for_each_chunk(keys, [&](int first) {
#pragma unroll
      for (int i = 0; i < kChunk; ++i) work(first + i);
    });
  }
};

}  // namespace rapt::cuda::short_keys
