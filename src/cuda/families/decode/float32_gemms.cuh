// A warp's two GEMMs for float32, by FMAs. With so few rows those keep up with the memory, so K and
// V are read once, as they are, and need no 16-bit terms.
//
// In Q K^T a lane has one key and half of the warp's columns. In P V it has every 32nd column. The
// other operand, Q or P, is broadcast from shared memory, through which the scores also reach the
// fragment that the score rules and the softmax work on.
#pragma once

#include "cuda/families/decode/epilogue.cuh"
#include "cuda/families/decode/gemms.cuh"

namespace rapt::cuda::decode {

template <Config kConfig>
class Float32Gemms {
 public:
  static constexpr Scalar kElement = Scalar::float32;
  static constexpr int kKeys = kConfig.slice_keys;
  static constexpr int kRows = kConfig.rows();
  static constexpr int kColumns = kConfig.warp_columns(kConfig.value_dim);  ///< Of the output.
  static constexpr int kOwnColumns = ceil_div(kColumns, ptx::kWarpThreads);

  /// Divided by the `headroom` of its row's sum, so that no values can make it overflow.
  struct Output {
    float values[kRows][kOwnColumns];
  };

  explicit RAPT_INLINE Float32Gemms(int column_warp)
      : column_warp_(column_warp),
        shared_(ptx::shared_object<Shared>(ptx::dynamic_shared() + kShared +
                                           ptx::warp() * kConfig.float32_warp_bytes())) {}

  /// Copies one of the lane's two rows of Q to shared memory. One that does not exist is zeros.
  RAPT_INLINE void load_query(const Strided& q, int half, i64 offset, bool exists) {
    const int row = lane_row() + 8 * half;
    if (8 * half >= kRows || row >= kRows) return;
    constexpr int kLoads = ceil_div(kDepth, 4 * kQuad);
    const auto column_at = [](int i) { return (4 * i + ptx::lane() % 4) * kQuad; };
    float4 quads[kLoads] = {};
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int column = column_warp_ * kDepth + column_at(i);
      if (exists && column < kConfig.head_dim)
        quads[i] = *reinterpret_cast<const float4*>(q.at<float>(offset + column));
    }
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      if (column_at(i) < kDepth) shared_.q[row][column_at(i) / kQuad] = quads[i];
    }
  }

  RAPT_INLINE void convert_queries(float /*descale*/) const { __syncwarp(); }

  RAPT_INLINE void gemm_qk(float (&scores)[kKeys / 2], const auto& keys) const {
    static_assert(2 * kKeys == ptx::kWarpThreads);
    const int key = ptx::lane() % kKeys;
    const int side = ptx::lane() / kKeys;
    float sums[kRows] = {};
#pragma unroll 4
    for (int step = 0; step < kDepth / (2 * kQuad); ++step) {
      const int quad = 2 * step + side;
      const float4 k = keys.template at<float4>(key, 2 * (column_warp_ * kDepth + quad * kQuad));
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        const float4 q = shared_.q[row][quad];
        sums[row] = fmaf(q.w, k.w, fmaf(q.z, k.z, fmaf(q.y, k.y, fmaf(q.x, k.x, sums[row]))));
      }
    }
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      sums[row] += ptx::shfl_xor(sums[row], kKeys);
      if (side == 0) shared_.scores[row][key] = sums[row];
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      const int row = lane_row() + 8 * half_of(i);
      scores[i] = row < kRows ? shared_.scores[row][lane_column() + column_of(i)] : 0;
    }
    if constexpr (kConfig.column_warps > 1) sum_over_columns<kConfig>(scores, column_warp_);
  }

  /// Turns the scores into probabilities, and adds their P V to `out`.
  RAPT_INLINE void softmax_and_pv(Output& out, float (&scores)[kKeys / 2],
                                  OnlineSoftmax<kElement>& softmax, float scale_log2, auto drop,
                                  const auto& values) {
    // The softmax rescales these in place of the output.
    float carried[4] = {headroom_[0], 0, headroom_[1], 0};
    softmax.exact_tile(scores, carried, scale_log2);
    drop(scores);
#pragma unroll
    for (int half = 0; half < 2 && 8 * half < kRows; ++half) {
      headroom_[half] = headroom(softmax.totals(half, scale_log2).sum);
      const float inverse = inverse_headroom(headroom_[half]);
      const int row = lane_row() + 8 * half;
      if (row >= kRows) continue;
      if (lane_column() == 0) shared_.factors[row] = carried[2 * half] * inverse;
#pragma unroll
      for (int i = 0; i < kKeys / 2; ++i) {
        if (half_of(i) == half)
          shared_.probabilities[lane_column() + column_of(i)][row] = scores[i] * inverse;
      }
    }
    __syncwarp();
    gemm_pv(out, values);
  }

  /// Stores the warp's columns of the first `rows`. `row_at` gives the address of each.
  RAPT_INLINE void store(const Output& out, int rows, auto row_at) const {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
#pragma unroll
      for (int i = 0; i < kOwnColumns; ++i) {
        if (row < rows && own_column(i) < kColumns)
          row_at(row)[column_warp_ * kColumns + own_column(i)] = out.values[row][i];
      }
    }
  }

 private:
  static constexpr int kDepth = kConfig.warp_columns(kConfig.head_dim);
  static constexpr u32 kShared = kConfig.shared_map().float32;

  /// Each warp has one.
  struct Shared {
    float4 q[kRows][kDepth / kQuad];
    float scores[kRows][kKeys];
    float probabilities[kKeys][kRows];
    float factors[kWarpRows];  ///< By which the earlier tiles' output changes.
  };
  static_assert(sizeof(Shared) == kConfig.float32_warp_bytes());

  static RAPT_INLINE int own_column(int i) { return ptx::lane() + i * ptx::kWarpThreads; }

  /// A tile is summed by itself first, which keeps the error of a long sum small.
  RAPT_INLINE void gemm_pv(Output& out, const auto& values) const {
    float sums[kRows][kOwnColumns] = {};
#pragma unroll 8
    for (int key = 0; key < kKeys; ++key) {
#pragma unroll
      for (int i = 0; i < kOwnColumns; ++i) {
        const int column = column_warp_ * kColumns + min(own_column(i), kColumns - 1);
        const float value = values.template at<float>(key, 2 * column);
#pragma unroll
        for (int row = 0; row < kRows; ++row)
          sums[row][i] = fmaf(shared_.probabilities[key][row], value, sums[row][i]);
      }
    }
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
#pragma unroll
      for (int i = 0; i < kOwnColumns; ++i)
        out.values[row][i] = fmaf(out.values[row][i], shared_.factors[row], sums[row][i]);
    }
  }

  int column_warp_;
  Shared& shared_;
  float headroom_[2] = {1, 1};  ///< Of the lane's two rows in a fragment.
};

}  // namespace rapt::cuda::decode
