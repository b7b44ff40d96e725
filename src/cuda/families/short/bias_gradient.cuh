// Sums dS over the steps that share a bias, in one of the ways that `BiasSums` names.
#pragma once

#include "cuda/families/short/feed.cuh"
#include "cuda/families/short/seat.cuh"

namespace rapt::cuda::short_keys {

template <BackwardConfig kConfig>
class BiasGradient {
 public:
  RAPT_INLINE BiasGradient(const BackwardParams& params, Seat<kConfig> seat)
      : params_(params), seat_(seat) {}

  template <class Scores>
  RAPT_INLINE void add(const Sequence& sequence, Slab slab, u32 step, const Scores& ds) {
    if constexpr (kConfig.bias_sums == BiasSums::in_registers) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) sums_[i] += ds[i];
    } else if constexpr (kConfig.bias_sums == BiasSums::in_l2) {
      if (slab.row + seat_.row() >= ptx::uniform(sequence.q_rows)) return;
      const Strided& sums = afresh(params_.bias_sums, step);
      float* const own =
          sums.at<float>(sums.offset(sequence.batch, slab.head, slab.row / kWarpgroupRows)) +
          bias_sum_slot(seat_.key(), ptx::thread_here() % ptx::kWarpgroupThreads);
#pragma unroll
      for (int i = 0; i < kCount; i += 4) ptx::red_add<4>(own + bias_sum_slot(2 * i, 0), ds + i);
    }
  }

  /// After the block's last step, writes its part if that is in registers.
  RAPT_INLINE void finish() const {
    if constexpr (kConfig.bias_sums != BiasSums::in_registers) return;
    const Sequence& shape = params_.schedule.shape;
    float* const part = params_.bias_sums.at<float>(i64{blockIdx.x} * shape.q_rows * shape.k_rows);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int row = seat_.query(half_of(i));
      const int column = seat_.key() + lane_column() + column_of(i);
      ptx::st_global_if(row < shape.q_rows && column < shape.k_rows,
                        part + row * shape.k_rows + column, sums_[i]);
    }
  }

 private:
  static constexpr int kCount = Seat<kConfig>::kCount;
  static_assert(kConfig.bias_sums == BiasSums::none || Seat<kConfig>::kChunk == kCount,
                "a chunk that is skipped holds no dS");

  const BackwardParams& params_;
  Seat<kConfig> seat_;
  float sums_[kCount] = {};
};

}  // namespace rapt::cuda::short_keys
