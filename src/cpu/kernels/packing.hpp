// Packing: between the caller's strided tensors and the matrices that the GEMMs take.
#pragma once

#include <type_traits>

#include "cpu/kernels/pairs.hpp"
#include "cpu/kernels/tensor_rows.hpp"

namespace rapt::cpu::RAPT_ISA {

[[gnu::noinline]] inline void clear(Matrix matrix, int rows) {
  std::memset(matrix.data, 0, rows * matrix.pitch * sizeof(float));
}

/// As floats, padded with zeros to whole vectors.
[[gnu::noinline, gnu::flatten]] inline void widen_rows(const Rows& rows, Matrix to) {
  const RowStarts starts(rows);
  const int count = rows.count();
  const int columns = rows.columns;
  const i64 stride = rows.tensor.column;
  with_input_element(rows.tensor.type, [&]<class T> {
    for (int row = 0; row < count; ++row) {
      const T* from = starts.at<T>(row);
      float* line = to[row];
      int done = 0;
      if constexpr (std::is_same_v<T, Float8>) {
        for (; stride == 1 && columns - done >= 2 * kLanes; done += 2 * kLanes) {
          Half halves[2 * kLanes];
          to_small_halves(from + done, halves);
          store(line + done, load(halves) * kFloat8OverHalf);
          store(line + done + kLanes, load(halves + kLanes) * kFloat8OverHalf);
        }
      }
      for_each_vector(columns - done, stride, [=](int column, i64 stride, int left) {
        store(line + done + column, load(from + done + column * stride, stride, left));
      });
    }
  });
}

/// Rows of whole, contiguous vectors.
struct DenseRows {
  RowStarts starts;
  Scalar type;
  int count;
  int columns;
  float scale = 1;  ///< What the elements have to be multiplied by.

  /// The same rows as `rows`, which start at `in_place`, of the head that is `heads_on` further.
  /// They go through `staging` if they cannot be read where they are.
  [[gnu::noinline]] DenseRows(Rows rows, const RowStarts& in_place, int heads_on, Matrix staging)
      : starts(in_place, rows.count(), heads_on * rows.tensor.head * bytes_of(rows.tensor.type)),
        type(rows.tensor.type),
        count(rows.count()),
        columns(round_up(rows.columns, kLanes)) {
    const bool fp8 = type == Scalar::float8_e4m3;
    if (rows.tensor.column != 1 || rows.columns % (fp8 ? 2 * kLanes : kLanes) != 0) {
      rows.tile.heads = {rows.tile.heads.begin + heads_on, rows.tile.heads.end + heads_on};
      widen_rows(rows, staging);
      type = Scalar::float32;
    } else if (fp8) {
      // Rows at half the pitch stay in the first-level cache.
      staging.pitch = pitch_of(columns / 2);
      to_halves(staging);
      type = Scalar::float16;
      scale = kFloat8OverHalf;
    } else {
      return;
    }
    starts = {staging, count};
  }

 private:
  void to_halves(Matrix to) const {
    const int width = columns;
    for (int row = 0; row < count; ++row) {
      const Float8* from = starts.at<Float8>(row);
      auto* line = reinterpret_cast<Half*>(to[row]);
      for (int column = 0; column < width; column += 2 * kLanes) {
        to_small_halves(from + column, line + column);
      }
    }
  }
};

/// Rounds `from * factor` into a tensor. Reads whole vectors.
[[gnu::noinline, gnu::flatten]] inline void store_rows(Matrix from, float factor,
                                                       const Rows& rows) {
  const RowStarts starts(rows);
  const int count = rows.count();
  const int columns = rows.columns;
  const i64 stride = rows.tensor.column;
  with_element(rows.tensor.type, [&]<class T> {
    for (int row = 0; row < count; ++row) {
      const float* line = from[row];
      T* to = starts.at<T>(row);
      for_each_vector(columns, stride, [=](int column, i64 stride, int left) {
        store(to + column * stride, stride, left, load(line + column) * factor);
      });
    }
  });
}

/// Writes whole vectors, padded with zeros, to as many rows as `columns` makes whole vectors.
[[gnu::noinline]] inline void transpose(Matrix from, int rows, int columns, Matrix to) {
  for (int row = 0; row < rows; row += kLanes) {
    for (int column = 0; column < columns; column += kLanes) {
      Square square;
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        square.row[i] = row + i < rows ? load(from[row + i] + column) : Floats{};
      }
      square.transpose();
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) store(to[column + i] + row, square.row[i]);
    }
  }
}

/// Calls `function.operator()<T>()` with the element type of a tensor that bfloat16 holds exactly.
template <class Function>
void with_pair_element(Scalar type, Function function) {
  if (type == Scalar::float8_e4m3) return function.template operator()<Float8>();
  return function.template operator()<BFloat>();
}

/// As pairs of neighbours in a row, padded with zeros to whole vectors.
template <bool kMeasures>
[[gnu::noinline, gnu::flatten]] Magnitudes pair_along(const Rows& rows, Matrix to) {
  Magnitudes seen;
  const RowStarts starts(rows);
  const int count = rows.count();
  const int columns = rows.columns;
  const i64 stride = rows.tensor.column;
  with_pair_element(rows.tensor.type, [&]<class T> {
    const int whole = std::is_same_v<T, BFloat> && stride == 1 ? columns & -(2 * kLanes) : 0;
    for (int row = 0; row < count; ++row) {
      const T* from = starts.at<T>(row);
      const auto half = [&](int first) {
        return first < columns ? load(from + first * stride, stride, columns - first) : Floats{};
      };
      const auto put = [&, line = to[row]](int column, Floats pairs) {
        store(line + column / 2, pairs);
        if (kMeasures) seen.add(pairs);
      };
      int column = 0;
      for (; column < whole; column += 2 * kLanes) put(column, read<Floats>(from + column));
      for (; column < columns; column += 2 * kLanes) {
        put(column, join_exact(half(column), half(column + kLanes)));
      }
    }
  });
  return {seen};
}

/// As pairs of neighbours in a column, padded with zeros to whole pairs and vectors.
template <bool kMeasures>
[[gnu::noinline, gnu::flatten]] Magnitudes pair_across(const Rows& rows, Matrix to) {
  Magnitudes seen;
  const RowStarts starts(rows);
  const int count = rows.count();
  const int columns = rows.columns;
  const i64 stride = rows.tensor.column;
  with_pair_element(rows.tensor.type, [&]<class T> {
    for (int row = 0; row < count; row += 2) {
      const bool both = row + 1 < count;
      const T* low = starts.at<T>(row);
      const T* high = starts.at<T>(both ? row + 1 : row);
      const u32 high_mask = both ? 0xffff0000U : 0;
      float* line = to[row / 2];
      for_each_vector(columns, stride, [=, &seen](int column, i64 stride, int left) {
        const Words first = bits_of(load(low + column * stride, stride, left));
        const Words second = bits_of(load(high + column * stride, stride, left));
        const Floats pairs = floats_of(first >> 16 | (second & high_mask));
        store(line + column, pairs);
        if (kMeasures) seen.add(pairs);
      });
    }
  });
  return {seen};
}

}  // namespace rapt::cpu::RAPT_ISA
