// A warp's partial result in split-KV, on its way to passes/combine_splits.cu. Both kernels hold it
// as an MMA fragment, so it is stored lane by lane, and every access is fully coalesced.
#pragma once

#include "cuda/kernels/tiles/write_rows.cuh"

namespace rapt::cuda {

class SplitResult {
 public:
  /// Of the four lanes that share two rows, the even ones have the upper row's and the odd the
  /// lower's.
  struct alignas(16) Stats {
    float max;
    float sum;
    float sink;
  };

  RAPT_INLINE SplitResult(const LastWave& last_wave, int value_dim, u32 index)
      : data_(last_wave.results + u64{index} * LastWave::warp_bytes(value_dim)) {}

  [[nodiscard]] RAPT_INLINE RowTargets& targets() const {
    static_assert(sizeof(RowTargets) <= LastWave::kHeaderBytes);
    return *reinterpret_cast<RowTargets*>(data_);
  }
  [[nodiscard]] RAPT_INLINE Stats& stats() const { return own<Stats>(0); }
  /// Four registers of the normalised output: those of the `index`th eight columns.
  [[nodiscard]] RAPT_INLINE float4& quad(int index) const { return own<float4>(1 + index); }

  /// `out` has the `columns` of the result, and perhaps some more that do not count.
  template <int kCount, class Softmax>
  RAPT_INLINE void write(const RowTargets& to, const float (&out)[kCount], const Softmax& softmax,
                         Range columns = {0, 2 * kCount}) const {
    if (lane_ == 0) targets() = to;
    if (ptx::any(to.rows <= 0)) return;
    const RowTotals totals = softmax.totals_by_parity(lane_ % 2, to.scale_log2);
    stats() = {totals.max, totals.sum, to.sink};
    const float upper = ptx::shfl(totals.factor(), lane_ & ~1);
    const float lower = ptx::shfl(totals.factor(), lane_ | 1);
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      if (2 * i >= columns.size()) continue;
      quad(columns.begin / 8 + i / 4) = {out[i] * upper, out[i + 1] * upper, out[i + 2] * lower,
                                         out[i + 3] * lower};
    }
  }

 private:
  template <class T>
  [[nodiscard]] RAPT_INLINE T& own(int row) const {
    return reinterpret_cast<T*>(data_ + LastWave::kHeaderBytes)[row * ptx::kWarpThreads + lane_];
  }

  char* data_;
  int lane_ = ptx::lane_here();
};

}  // namespace rapt::cuda
