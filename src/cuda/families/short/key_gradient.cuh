// The accumulator of dK or dV, for all of a head's keys.
//
// It is held transposed, with the head's columns as the M dimension of wgmma. The keys are then its
// N dimension, so a warpgroup can have any multiple of 8 of them, not only of 64.
#pragma once

#include "cuda/families/short/loader.cuh"
#include "cuda/families/short/warp_tile.cuh"

namespace rapt::cuda::short_keys {

/// Writes a warp's 16 x `kColumns` fragment, whose columns are keys, into a tile that has a row for
/// each key. `word(i)` gives its packed registers.
template <TileShape kShape, int kColumns, class Word>
RAPT_INLINE void write_transposed(u32 tile, int key, int column, Word word) {
  const int lane = ptx::lane_here();
  const u32 first = tile + kShape.offset(key + lane / 16 * 8 + lane % 8, column + lane / 8 % 2 * 8);
#pragma unroll
  for (int i = 0; i < kColumns / 4; i += 4) {
    const u32 address = first + 4 * i * kShape.span;
    if (i + 4 <= kColumns / 4) {
      ptx::stmatrix_trans(address, {{word(i), word(i + 1), word(i + 2), word(i + 3)}});
    } else {
      ptx::stmatrix_trans(address, word(i), word(i + 1));
    }
  }
}

/// One warpgroup's keys, and all `kDim` columns.
template <int kDim>
class KeyGradient {
 public:
  explicit RAPT_INLINE KeyGradient(WarpTile warp) : key_(warp.key()), warp_row_(warp.row()) {}

  /// Issues the MMAs for one `block` of 16 queries: P or dS times their `rows` of dO or Q. If the
  /// head does not fill the last 64 columns, the rest come from the next tile, and are never
  /// stored.
  RAPT_INLINE void add(u32 p_or_ds, u32 rows, int block) {
#pragma unroll
    for (int m = 0; m < kMmaTiles; ++m) {
      hopper::multiply_step<kType>(
          sums_[m], Operand<TileShape::of(kWarpgroupRows, kDim), Over::rows>(rows, 0, 64 * m),
          Operand<kConfig.score_tile(), Over::columns>(p_or_ds, key_), block, true);
    }
  }

  RAPT_INLINE void pin() {
#pragma unroll
    for (int m = 0; m < kMmaTiles; ++m) ptx::pin(sums_[m]);
  }

  /// Rounds it to the input's type, into a tile in shared memory for TMA to store.
  RAPT_INLINE void write_shared(u32 tile, float factor) const {
#pragma unroll
    for (int m = 0; m < kMmaTiles; ++m) {
      if (64 * m + warp_row_ >= kDim) return;
      write_transposed<kTile, kKeys>(tile, key_, 64 * m + warp_row_, [&](int i) {
        return ptx::pack<kType>(sums_[m][2 * i] * factor, sums_[m][2 * i + 1] * factor);
      });
    }
  }

  /// Stores it in fp32, as one split's partial sum.
  RAPT_INLINE void store_partial(const KeyPartials& to, const Work& work, int group,
                                 float factor) const {
    const Sequence& sequence = work.first.sequence;
    const int matrix = sequence.index * to.shape.heads + work.first.head / static_cast<u32>(group);
    const int lane = ptx::lane_here();
    const int key = key_ + lane_column(lane);
    const int column = warp_row_ + lane_row(lane);
    float* const data =
        to.partial(work.split) + (i64{matrix} * sequence.k_rows + key) * kDim + column;
#pragma unroll
    for (int i = 0; i < kMmaTiles * kCount; ++i) {
      const int across = i / kCount * 64 + 8 * half_of(i);
      const int down = column_of(i % kCount);
      ptx::st_global_if(column + across < kDim && down < sequence.k_rows - key,
                        data + down * kDim + across, sums_[i / kCount][i % kCount] * factor);
    }
  }

 private:
  static constexpr int kMmaTiles = ceil_div(kDim, 64);
  static constexpr TileShape kTile = TileShape::of(kConfig.keys(), kDim);

  int key_;
  int warp_row_;
  float sums_[kMmaTiles][kCount] = {};
};

}  // namespace rapt::cuda::short_keys
