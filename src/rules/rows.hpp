// A call of softmax or a norm as every back end sees it: a list of rows of one width.
#pragma once

#include "rules/strided.hpp"

namespace rapt {

/// The widest row. Byte offsets within a row then fit an int.
inline constexpr int kMaxRowWidth = 1 << 28;

/// A backward pass that works from the output does not divide by a weight smaller than this.
inline constexpr float kLeastWeight = 1e-30F;

/// Takes a row's number, counted over all axes but the last, to the offset of its first element.
/// Axes that step evenly into each other are merged, so most tensors need no division.
struct RowMap {
  static constexpr int kMaxAxes = 7;

  int axes = 0;
  i64 sizes[kMaxAxes] = {};  ///< Innermost first.
  i64 strides[kMaxAxes] = {};

  /// Adds an axis outside those added so far.
  constexpr void add_axis(i64 size, i64 stride) {
    if (size <= 1) return;
    if (axes > 0 && stride == sizes[axes - 1] * strides[axes - 1]) {
      sizes[axes - 1] *= size;
    } else {
      sizes[axes] = size;
      strides[axes++] = stride;
    }
  }

  [[nodiscard]] constexpr i64 operator()(i64 row) const {
    auto rest = static_cast<u64>(row);
    i64 offset = 0;
    int axis = 0;
#pragma unroll 1
    for (; axis + 1 < axes; ++axis) {
      const auto size = static_cast<u64>(sizes[axis]);
      const u64 outer = rest / size;
      offset += static_cast<i64>(rest - outer * size) * strides[axis];
      rest = outer;
    }
    return offset + static_cast<i64>(rest) * strides[axis];
  }
};

/// A tensor as rows, with strides in elements. A parameter is one row that every row number names.
struct RowTensor {
  void* data = nullptr;  ///< Null if the tensor is absent.
  RowMap rows;
  i64 column = 0;
  Scalar type = Scalar::float32;
};

/// What a norm's forward pass leaves for its backward pass. RMS norm has a mean of 0.
struct alignas(8) RowStatistics {
  float mean = 0;
  float inverse_deviation = 0;
};

/// If a row's sum of squares comes near either end of float32's range, a norm multiplies the row by
/// this power of two and measures it again. Squares too small to matter beside `eps` are left
/// alone. Up to 2^16 sums, each scaled as this says, can be added without overflow.
constexpr float measuring_scale(float sum_of_squares, float eps) {
  if (sum_of_squares + eps < 0x1p-44F) return 0x1p72F;
  return sum_of_squares < 0x1p108F ? 1 : 0x1p-80F;
}

/// From the mean and variance of a row that was multiplied by `scale`.
template <class Rsqrt>
RowStatistics unscaled_statistics(float mean, float variance, float scale, float eps, Rsqrt rsqrt) {
  // Scaled down, `eps` vanishes, and a constant row has nothing else.
  return {mean / scale, variance == 0 ? rsqrt(eps) : rsqrt(variance + eps * scale * scale) * scale};
}

/// (x - mean) / deviation. Halving both first rounds nothing, and their difference cannot overflow.
template <bool kCentred, class F>
F normalised(F x, RowStatistics row) {
  if constexpr (kCentred) {
    return (x * 0.5F - row.mean * 0.5F) * (row.inverse_deviation * 2);
  } else {
    return x * row.inverse_deviation;
  }
}

/// The sizes and constants of a call.
struct RowRule {
  i64 rows = 0;
  int width = 0;
  i64 causal_rows = 0;  ///< Rows in one causal matrix; 0 if softmax is not causal.
  float scale = 1;
  float eps = 0;
  /// A norm's scale and shift have a row for each sample, which is a run of `sample_rows` rows.
  i64 samples = 1;
  i64 sample_rows = 0;

  /// How many columns a causal row sees. As in attention, the last row of a matrix sees them all.
  [[nodiscard]] constexpr int causal_width(i64 row) const {
    const auto position = static_cast<i64>(static_cast<u64>(row) % static_cast<u64>(causal_rows));
    return static_cast<int>(max<i64>(width - (causal_rows - 1 - position), 0));
  }
};

/// The tensors of one pass, forward or backward.
struct RowOperands {
  RowTensor values{};  ///< x; or y, in a backward pass that works from the output.
  RowTensor dy{};
  RowTensor result{};  ///< y or dx.
  RowTensor mask{};
  RowTensor weight{};
  RowTensor bias{};
  RowStatistics* statistics = nullptr;  ///< One for each row; null in inference.

  RowTensor addend{};  ///< Forward: the residual. Backward: the gradient of x + residual.
  RowTensor sum{};     ///< Forward: x + residual. Backward: dx again, in the residual's type.
  RowTensor scale{};   ///< The rows of this and of `shift` are numbered by sample.
  RowTensor shift{};
};

}  // namespace rapt
