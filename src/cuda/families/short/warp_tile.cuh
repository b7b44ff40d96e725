// A backward kernel's configuration, and which of an iteration's scores a warp holds.
#pragma once

#include "cuda/families/short/scorer.cuh"
#include "cuda/families/short/work_table.cuh"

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

static_assert(kConfig.scores.program.has_unit_derivative(), "a derivative would need registers");
static_assert(kConfig.bias_sums == BiasSums::none || kChunk == kCount,
              "a chunk that is skipped holds no dS");

/// May have more than `kCount` registers, to make whole blocks of mask bits.
using Scores = Scorer<kTiling>::Scores;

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

/// Writes the CTA's partial sum, for `BiasSums::in_registers`.
RAPT_INLINE void store_dbias(const BackwardParams& params, WarpTile warp,
                             const float (&dbias)[kCount]) {
  const Sequence& shape = params.schedule.shape;
  float* const partial = params.bias_sums.at<float>(i64{blockIdx.x} * shape.q_rows * shape.k_rows);
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const int row = warp.query(half_of(i));
    const int column = warp.key() + lane_column() + column_of(i);
    ptx::st_global_if(row < shape.q_rows && column < shape.k_rows,
                      partial + row * shape.k_rows + column, dbias[i]);
  }
}

}  // namespace rapt::cuda::short_keys
