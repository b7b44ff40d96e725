// Row scales and GEMMs by wgmma for float32 as hi and lo terms (tiles/hi_lo.cuh).
//
// Scores are summed exactly as in portable/gemm.cuh, since every pass must get the same bits.
#pragma once

#include "cuda/kernels/hopper/tile.cuh"
#include "cuda/kernels/tiles/register_operand.cuh"

namespace rapt::cuda::hopper {

inline constexpr int kTerms = 2;
inline constexpr Scalar kElement = kTermType<kTerms>;
/// The most columns of a result that one GEMM takes, since it needs two accumulators.
inline constexpr int kGemmColumns = 64;

/// Rows past the end of the sequence have the scale 0.
RAPT_INLINE float row_scale_of(const Source& source, BatchIndex batch, int head, int start,
                               int rows, int row) {
  const float scale = *source.row_scales.at<float>(
      source.row_scales.offset(batch, head, start + min(row, rows - 1)));
  return row < rows ? scale : 0;
}

/// The lane's two of the 64 row scales from `first` on.
RAPT_INLINE float2 lane_scales_of(const Source& source, const BatchIndex& batch, int head,
                                  const int& start, const int& rows, int first) {
  const auto scale = [&](int i) {
    return row_scale_of(source, batch, head, start, rows, first + 2 * ptx::lane() + i);
  };
  return {scale(0), scale(1)};
}

/// Calls `use(i, value)` with each element of A B. `a(term)` and `b(term)` return the operands.
/// `kSwapped` orders the MMAs so that K Q^T has exactly the bits of Q K^T.
template <int kDepth, int kColumns, bool kSwapped = false, class A, class B, class Use>
RAPT_INLINE void gemm_of_terms(A a, B b, Use use) {
  float large[kColumns / 2] = {};
  float small[kColumns / 2] = {};
  ptx::wgmma_fence();
#pragma unroll
  for (int k = 0; k < kDepth / 16; ++k) {
    multiply_step<kElement>(small, a(int{kSwapped}), b(int{!kSwapped}), k, k > 0);
    multiply_step<kElement>(small, a(int{!kSwapped}), b(int{kSwapped}), k, true);
  }
  gemm<kElement, kDepth>(large, a(0), b(0), false);
  ptx::wgmma_commit();
  ptx::wgmma_wait<0>();
  ptx::pin(large);
  ptx::pin(small);
#pragma unroll
  for (int i = 0; i < kColumns / 2; ++i) use(i, large[i] + small[i]);
}

/// d = A B^T without the row scales, for A's rows from `row` on, one segment of the head at a time.
/// `a(term)` and `b(term)` return the tiles' addresses. It calls `between()` between two GEMMs.
template <TileShape kA, TileShape kB, bool kSwapped, int kFirst = 0, class A, class B,
          class Between>
RAPT_INLINE void gemm_nt(float (&d)[kB.rows / 2], A a, int row, B b, Between between) {
  if constexpr (kFirst > 0) between();
  constexpr int kSegment = segment_depth(kTerms);
  gemm_of_terms<min(kA.columns - kFirst, kSegment), kB.rows, kSwapped>(
      [&](int term) { return Operand<kA, Over::columns>(a(term), row, kFirst); },
      [&](int term) { return Operand<kB, Over::columns>(b(term), 0, kFirst); },
      [&](int i, float value) { d[i] = kFirst == 0 ? value : d[i] + value; });
  constexpr int kNext = kFirst + kSegment;
  if constexpr (kNext < kA.columns) gemm_nt<kA, kB, kSwapped, kNext>(d, a, row, b, between);
}

/// Calls `use(i, value)` with each element of A B, without A's row scales, for up to `kGemmColumns`
/// of B from `kFirst` on. A is a `RegisterOperand`.
template <TileShape kB, int kFirst, class A, class B, class Use>
RAPT_INLINE void gemm_nn(A& a, B b, Use use) {
  for (int term = 0; term < kTerms; ++term) ptx::pin(a.terms[term].pairs);
  gemm_of_terms<kB.rows, min(kB.columns - kFirst, kGemmColumns)>(
      [&](int term) -> const auto& { return a.terms[term]; },
      [&](int term) { return Operand<kB, Over::rows>(b(term), 0, kFirst); }, use);
}

/// sum += A B. It calls `between()` between two GEMMs.
template <TileShape kB, int kFirst = 0, int kCount, class A, class B, class Between>
RAPT_INLINE void add_product(float (&sum)[kCount], A& a, B b, Between between) {
  if constexpr (kFirst > 0) between();
  gemm_nn<kB, kFirst>(a, b, [&](int i, float value) {
    sum[kFirst / 2 + i] = fmaf(value, a.scale[half_of(i)], sum[kFirst / 2 + i]);
  });
  constexpr int kNext = kFirst + kGemmColumns;
  if constexpr (kNext < kB.columns) add_product<kB, kNext>(sum, a, b, between);
}

}  // namespace rapt::cuda::hopper
