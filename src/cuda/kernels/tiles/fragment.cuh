// Fragments: the register layout of an MMA's accumulator, the same for mma.sync and wgmma.
//
// A warp holds 16 rows. Lane 4g + q has rows g and g + 8, and of every 8 columns the pair that
// starts at 2q. Its registers run through the pair, then the two rows, then the groups of 8. Packed
// into 16-bit pairs, the same registers are the A operand of the next GEMM.
#pragma once

#include "cuda/kernels/ptx/memory.cuh"
#include "cuda/kernels/ptx/warp.cuh"

namespace rapt::cuda {

inline constexpr int kWarpRows = 16;

RAPT_INLINE int lane_row(int lane = ptx::lane()) { return lane / 4; }
RAPT_INLINE int lane_column(int lane = ptx::lane()) { return lane % 4 * 2; }

/// Which of the lane's two rows register `i` is in.
constexpr int half_of(int i) { return i / 2 % 2; }
/// The column of register `i`, minus `lane_column()`.
constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }

/// The row and the column whose address this lane gives when ldmatrix or stmatrix moves 16 x 16.
RAPT_INLINE int matrix_lane_row(int lane = ptx::lane()) { return lane % 16; }
RAPT_INLINE int matrix_lane_column(int lane = ptx::lane()) { return lane / 16 * 8; }

// Reductions over the four lanes that share a row.
RAPT_INLINE float max_across_row(float value) {
  value = fmaxf(value, ptx::shfl_xor(value, 1));
  return fmaxf(value, ptx::shfl_xor(value, 2));
}
RAPT_INLINE float sum_across_row(float value) {
  value += ptx::shfl_xor(value, 1);
  return value + ptx::shfl_xor(value, 2);
}

/// Over the eight lanes that share a column.
RAPT_INLINE float sum_down_column(float value) {
#pragma unroll
  for (int lanes = 4; lanes < ptx::kWarpThreads; lanes *= 2) value += ptx::shfl_xor(value, lanes);
  return value;
}

/// `kCount` columns of a fragment, from `kFirst` on.
template <int kFirst, int kCount>
RAPT_INLINE auto& columns_of(auto& fragment) {
  return reinterpret_cast<float(&)[kCount / 2]>(fragment[kFirst / 2]);
}

/// Hides the scores of a fragment that lie outside `columns`.
template <int kCount>
RAPT_INLINE void keep_columns(float (&scores)[kCount], Range columns) {
  const int first = lane_column(ptx::lane_here());
#pragma unroll
  for (int i = 0; i < kCount; ++i)
    scores[i] = columns.contains(first + column_of(i)) ? scores[i] : -kInfinity;
}

template <int kColumns>
struct PackedFragment {
  u32 pairs[kColumns / 4];
};

template <Scalar kType, int kCount>
RAPT_INLINE void pack_fragment(const float (&values)[kCount], u32 (&pairs)[kCount / 2]) {
#pragma unroll
  for (int i = 0; i < kCount / 2; ++i)
    pairs[i] = ptx::pack<kType>(values[2 * i], values[2 * i + 1]);
}

/// Reads a float of a type known only at run time.
RAPT_INLINE float load_float(const Strided& tensor, i64 element, Scalar type) {
  if (type == Scalar::float32) return __uint_as_float(ptx::ld_global(tensor.at<float>(element)));
  const u32 bits = ptx::ld_global(tensor.at<u16>(element));
  return type == Scalar::bfloat16 ? ptx::unpack<Scalar::bfloat16>(bits, 0)
                                  : ptx::unpack<Scalar::float16>(bits, 0);
}

RAPT_INLINE void store_float(const Strided& tensor, i64 element, float value) {
  if (tensor.type == Scalar::float32) {
    *tensor.at<float>(element) = value;
  } else {
    *tensor.at<u16>(element) = tensor.type == Scalar::bfloat16
                                   ? ptx::pack<Scalar::bfloat16>(value, 0)
                                   : ptx::pack<Scalar::float16>(value, 0);
  }
}

}  // namespace rapt::cuda
