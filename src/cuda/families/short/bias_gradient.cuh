// Sums dS over the iterations that share a bias, in one of the ways that `BiasSums` names.
#pragma once

#include "cuda/families/short/loader.cuh"
#include "cuda/families/short/warp_tile.cuh"

namespace rapt::cuda::short_keys {

template <BackwardConfig kConfig>
class BiasGradient {
 public:
  RAPT_INLINE BiasGradient(const BackwardParams& params, WarpTile<kConfig> warp)
      : params_(params), warp_(warp) {}

  template <class Scores>
  RAPT_INLINE void add(const Sequence& sequence, QueryTile q_tile, u32 iteration,
                       const Scores& ds) {
    if constexpr (kConfig.bias_sums == BiasSums::in_registers) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) sums_[i] += ds[i];
    } else if constexpr (kConfig.bias_sums == BiasSums::in_l2) {
      if (q_tile.row + warp_.row() >= ptx::uniform(sequence.q_rows)) return;
      const Strided& sums = reread(params_.bias_sums, iteration);
      float* const own =
          sums.at<float>(sums.offset(sequence.batch, q_tile.head, q_tile.row / kWarpgroupRows)) +
          bias_sum_offset(warp_.key(), ptx::thread_here() % ptx::kWarpgroupThreads);
#pragma unroll
      for (int i = 0; i < kCount; i += 4) ptx::red_add<4>(own + bias_sum_offset(2 * i, 0), ds + i);
    }
  }

  /// After the CTA's last iteration, writes its partial sum if that is in registers.
  RAPT_INLINE void finish() const {
    if constexpr (kConfig.bias_sums != BiasSums::in_registers) return;
    const Sequence& shape = params_.schedule.shape;
    float* const partial =
        params_.bias_sums.at<float>(i64{blockIdx.x} * shape.q_rows * shape.k_rows);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int row = warp_.query(half_of(i));
      const int column = warp_.key() + lane_column() + column_of(i);
      ptx::st_global_if(row < shape.q_rows && column < shape.k_rows,
                        partial + row * shape.k_rows + column, sums_[i]);
    }
  }

 private:
  static constexpr int kCount = WarpTile<kConfig>::kCount;
  static_assert(kConfig.bias_sums == BiasSums::none || WarpTile<kConfig>::kChunk == kCount,
                "a chunk that is skipped holds no dS");

  const BackwardParams& params_;
  WarpTile<kConfig> warp_;
  float sums_[kCount] = {};
};

}  // namespace rapt::cuda::short_keys
