// The backward kernel's configuration, and which of an iteration's scores a warp holds.
#pragma once

#include "cuda/families/short/loader.cuh"
#include "cuda/families/short/scorer.cuh"

namespace rapt::cuda::short_keys {

inline constexpr auto kConfig = RAPT_CONFIG(BackwardConfig);
inline constexpr auto kShared = kConfig.shared_map(true);
inline constexpr Tiling kTiling = kConfig;
inline constexpr Scalar kType = kConfig.scores.type;
inline constexpr int kKeys = kConfig.own_keys();
inline constexpr int kCount = kKeys / 2;  ///< Of registers in a fragment.
/// A varlen batch leaves much of a tile empty, so there the registers are processed in chunks, and
/// those past the last key are skipped.
inline constexpr int kChunk = kConfig.varlen && kCount % 16 == 0 ? 16 : kCount;

/// May have more than `kCount` registers, to make whole blocks of mask bits.
using Scores = Scorer<kTiling>::Scores;

/// Where an iteration's queries lie.
struct QueryTile {
  int head;
  int row;
};

/// The warpgroups divide the keys, and the warps of each divide the 64 queries.
struct WarpTile {
  u32 index = ptx::warp();

  [[nodiscard]] RAPT_INLINE int group() const { return kConfig.warpgroups > 1 ? index / 4 : 0; }

  // The warp's first key and its first query, and one of the lane's two queries.
  [[nodiscard]] RAPT_INLINE int key() const { return group() * kKeys; }
  [[nodiscard]] RAPT_INLINE int row() const { return index % 4 * kWarpRows; }
  [[nodiscard]] RAPT_INLINE int query(int half) const {
    return row() + lane_row(ptx::lane_here()) + 8 * half;
  }
};

/// Calls `visit(first register)` for the first chunk, and for any other with some of the `keys`.
template <class Visit>
RAPT_INLINE void for_each_chunk(int keys, Visit visit) {
#pragma unroll
  for (int first = 0; first < kCount; first += kChunk) {
    if (first > 0 && 2 * first >= keys) return;
    visit(first);
  }
}

template <class Visit>
RAPT_INLINE void for_each_register(int keys, Visit visit) {
  for_each_chunk(keys, [&](int first) {
#pragma unroll
    for (int i = 0; i < kChunk; ++i) visit(first + i);
  });
}

}  // namespace rapt::cuda::short_keys
