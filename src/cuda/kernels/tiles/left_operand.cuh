// Fragments on their way into and out of products whose operands may be in planes (planes.cuh).
#pragma once

#include "cuda/kernels/tiles/fragment.cuh"
#include "cuda/kernels/tiles/planes.cuh"

namespace rapt::cuda {

/// The value for the column of register `i`, from one for each column in shared memory.
RAPT_INLINE float of_column(const float* values, int i) {
  const float2 pair = reinterpret_cast<const float2*>(values)[i / 4 * 4 + ptx::lane() % 4];
  return i % 2 == 0 ? pair.x : pair.y;
}

/// Gives a product of rows by rows the units of its operands.
template <int kCount>
RAPT_INLINE void apply_row_scales(float (&d)[kCount], const float (&rows)[2],
                                  const float* columns) {
  const float factors[2] = {RowScale::for_product(rows[0]), RowScale::for_product(rows[1])};
#pragma unroll
  for (int i = 0; i < kCount; ++i) d[i] *= factors[half_of(i)] * of_column(columns, i);
}

/// Raises each of `largest`, in shared memory, to the largest magnitude in its column. In each
/// round a lane gives away half of its columns, and takes another lane's values for the rest.
template <int kCount>
RAPT_INLINE void raise_to_column_maxima(float* largest, const float (&values)[kCount]) {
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

/// 16 rows as the left operand of a product. A lane multiplies row h of the result by `unit[h]`.
template <Scalar kType, int kPlanes, int kColumns>
struct LeftOperand {
  PackedFragment<kColumns> planes[kPlanes];
  float unit[2] = {1, 1};

  /// Column c of `values` meets a row of the right operand whose unit is `right_units[c]`.
  RAPT_INLINE void set(const float (&values)[kColumns / 2], const float* right_units) {
    if constexpr (kPlanes == 1) {
      pack_fragment<kType>(values, planes[0].pairs);
    } else {
      float joined[kColumns / 2];
      float largest[2] = {};
#pragma unroll
      for (int i = 0; i < kColumns / 2; ++i) {
        joined[i] = values[i] * of_column(right_units, i);
        largest[half_of(i)] = fmaxf(largest[half_of(i)], fabsf(joined[i]));
      }
      const RowScale units[2] = {RowScale::of(max_across_row(largest[0])),
                                 RowScale::of(max_across_row(largest[1]))};
      split(joined, [&](int i) { return units[half_of(i)].to_planes; });
      unit[0] = RowScale::for_product(units[0].value);
      unit[1] = RowScale::for_product(units[1].value);
    }
  }

  template <class Factor>
  RAPT_INLINE void split(const float (&values)[kColumns / 2], Factor factor) {
#pragma unroll
    for (int i = 0; i < kColumns / 4; ++i) {
      split_weights<kPlanes>(values[2 * i] * factor(2 * i), values[2 * i + 1] * factor(2 * i + 1),
                             [&](int plane, u32 pair) { planes[plane].pairs[i] = pair; });
    }
  }
};

}  // namespace rapt::cuda
