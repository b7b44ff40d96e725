// P and dS as the register operand of a GEMM, and the row scales of float32 GEMMs (hi_lo.cuh).
#pragma once

#include "cuda/kernels/tiles/fragment.cuh"
#include "cuda/kernels/tiles/hi_lo.cuh"

namespace rapt::cuda {

/// Given a value for each column in shared memory, returns that of accumulator register `i`.
RAPT_INLINE float column_value(const float* values, int i) {
  const float2 pair = reinterpret_cast<const float2*>(values)[i / 4 * 4 + ptx::lane() % 4];
  return i % 2 == 0 ? pair.x : pair.y;
}

/// Multiplies d = A B^T by the row scales of A (`rows`) and of B (`columns`).
template <int kCount>
RAPT_INLINE void apply_row_scales(float (&d)[kCount], const float (&rows)[2],
                                  const float* columns) {
  const float factors[2] = {RowScale::for_gemm(rows[0]), RowScale::for_gemm(rows[1])};
#pragma unroll
  for (int i = 0; i < kCount; ++i) d[i] *= factors[half_of(i)] * column_value(columns, i);
}

/// Raises each of `largest`, in shared memory, to the largest magnitude in its column. It is a
/// reduce-scatter over 8 lanes: in each round a lane sends half of its columns and keeps the rest.
template <int kCount>
RAPT_INLINE void update_column_maxima(float* largest, const float (&values)[kCount]) {
  constexpr int kColumns = kCount / 2;
  float own[kColumns];
#pragma unroll
  for (int i = 0; i < kColumns; ++i) {
    own[i] = fmaxf(fabsf(values[i / 2 * 4 + i % 2]), fabsf(values[i / 2 * 4 + i % 2 + 2]));
  }
#pragma unroll
  for (int round = 0; round < 3; ++round) {
    const int kept = kColumns / 2 >> round;
    const bool upper = (ptx::lane() & 16 >> round) != 0;
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) {
      if (i >= kept) continue;
      const float low = own[i];
      const float high = own[i + kept];
      own[i] = fmaxf(upper ? high : low, ptx::shfl_xor(upper ? low : high, 16 >> round));
    }
  }
#pragma unroll
  for (int i = 0; i < ceil_div(kColumns, 8); ++i) {
    const int index = static_cast<u32>(lane_row()) * kColumns / 8 + i;
    // Floats that are not negative are ordered as their bits are.
    atomicMax(reinterpret_cast<u32*>(largest) + index / 2 * 8 + lane_column() + index % 2,
              __float_as_uint(own[i]));
  }
}

/// A warp's 16 rows of operand A. Row h of the GEMM's result is to be multiplied by `scale[h]`.
template <Scalar kType, int kTerms, int kColumns>
struct RegisterOperand {
  PackedFragment<kColumns> terms[kTerms];
  float scale[2] = {1, 1};

  /// In A B, column c of A multiplies row c of B. So B's row scales are folded into A's columns,
  /// before A gets row scales of its own.
  RAPT_INLINE void set(const float (&values)[kColumns / 2], const float* b_scales) {
    if constexpr (kTerms == 1) {
      pack_fragment<kType>(values, terms[0].pairs);
    } else {
      float folded[kColumns / 2];
      float largest[2] = {};
#pragma unroll
      for (int i = 0; i < kColumns / 2; ++i) {
        folded[i] = values[i] * column_value(b_scales, i);
        largest[half_of(i)] = fmaxf(largest[half_of(i)], fabsf(folded[i]));
      }
      const RowScale own[2] = {RowScale::of(max_across_row(largest[0])),
                               RowScale::of(max_across_row(largest[1]))};
      set_terms(folded, [&](int i) { return own[half_of(i)].multiplier; });
      scale[0] = RowScale::for_gemm(own[0].value);
      scale[1] = RowScale::for_gemm(own[1].value);
    }
  }

  /// Sets the terms from `values[i] * factor(i)`.
  template <class Factor>
  RAPT_INLINE void set_terms(const float (&values)[kColumns / 2], Factor factor) {
#pragma unroll
    for (int i = 0; i < kColumns / 4; ++i) {
      for_each_fixed_point_term<kTerms>(values[2 * i] * factor(2 * i),
                                        values[2 * i + 1] * factor(2 * i + 1),
                                        [&](int term, u32 pair) { terms[term].pairs[i] = pair; });
    }
  }
};

}  // namespace rapt::cuda
