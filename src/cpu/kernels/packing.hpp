// Between the caller's strided tensors and the matrices that `multiply` takes.
//
// An operand is packed "along" when the product sums along its rows, and "across" when it sums over
// them. The two differ only for pairs of bfloat16, which must be neighbours on the summed axis.
#pragma once

#include "cpu/kernels/product.hpp"

namespace rapt::cpu::RAPT_ISA {

/// Up to a tile of rows of a tensor, from any heads.
struct Rows {
  const Strided& tensor;
  int count;
  int columns;
  i64 offsets[kTile];

  /// `first_row` and `first_column` are added to those of the tile.
  Rows(const Strided& tensor, BatchIndex batch, QueryTile tile, int first_row, int columns,
       int first_column = 0)
      : tensor(tensor), count(tile.lanes()), columns(columns) {
    i64* next = offsets;
    for (int head = tile.heads.begin; head < tile.heads.end; ++head) {
      const i64 first = tensor.offset(batch, head, first_row, first_column);
      const i64 pitch = tensor.row;
      for (int row = tile.rows.begin; row < tile.rows.end; ++row) *next++ = first + row * pitch;
    }
  }

  static Rows of_queries(const Strided& tensor, const Sequence& sequence, QueryTile tile,
                         int columns) {
    return {tensor, sequence.batch, tile, sequence.q_start, columns};
  }
  static Rows of_keys(const Strided& tensor, const Sequence& sequence, int kv_head, Range keys,
                      int columns) {
    return {tensor, sequence.batch, {{kv_head, kv_head + 1}, keys}, sequence.k_start, columns};
  }

  template <class T>
  [[nodiscard]] T* at(int row) const {
    return tensor.at<T>(offsets[row]);
  }
};

[[gnu::noinline]] inline void clear(Matrix matrix, int rows) {
  std::memset(matrix.data, 0, rows * matrix.pitch * sizeof(float));
}

/// As floats, padded with zeros to whole vectors.
[[gnu::noinline, gnu::flatten]] inline void widen_rows(const Rows& rows, Matrix to) {
  with_element(rows.tensor.type, [&]<class T> {
    for (int row = 0; row < rows.count; ++row) {
      const T* from = rows.at<T>(row);
      float* line = to[row];
      for_each_vector(rows.columns, rows.tensor.column, [=](int column, i64 stride, int count) {
        store(line + column, load(from + column * stride, stride, count));
      });
    }
  });
}

/// Rounds `from * factor` into a row of a tensor. Reads whole vectors.
template <class T>
[[gnu::flatten]] void store_row(const float* from, float factor, T* to, i64 stride, int columns) {
  for_each_vector(columns, stride, [=](int column, i64 stride, int count) {
    store(to + column * stride, stride, count, load(from + column) * factor);
  });
}

[[gnu::noinline]] inline void store_rows(Matrix from, float factor, const Rows& rows) {
  with_element(rows.tensor.type, [&]<class T> {
    for (int row = 0; row < rows.count; ++row) {
      store_row(from[row], factor, rows.at<T>(row), rows.tensor.column, rows.columns);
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

/// Packs operands as floats or, where the processor multiplies them faster, as pairs of bfloat16.
class Packer {
 public:
  explicit Packer(bool bfloat16) : pairs_(bfloat16) {}

  [[nodiscard]] bool pairs() const { return kHasPairs && pairs_; }

  void along(const Rows& rows, Matrix to) const {
    if (pairs()) {
      copy_pairs(rows, to);
    } else {
      widen_rows(rows, to);
    }
  }

  void across(const Rows& rows, Matrix to) const {
    if (pairs()) {
      pair_rows(rows, to);
    } else {
      widen_rows(rows, to);
    }
  }

  /// Along, and transposed to a lane for each row.
  void panel(const Rows& rows, Matrix staging, Matrix to) const {
    along(rows, staging);
    transpose(staging, rows.count, pairs() ? ceil_div(rows.columns, 2) : rows.columns, to);
  }

  /// A tile of floats as an operand that is summed along its rows. Pairs go to `spare`.
  [[nodiscard]] Matrix tile_along(Matrix tile, int rows, int columns, Matrix spare) const {
    if (!pairs()) return tile;
    for (int row = 0; row < rows; ++row) {
      for (int column = 0; column < columns; column += 2 * kLanes) {
        const Floats first = load(tile[row] + column);
        const Floats second = column + kLanes < columns ? load(tile[row] + column + kLanes) : first;
        store(spare[row] + column / 2, join_rounded(first, second));
      }
    }
    return spare;
  }

  /// Makes a tile of floats, in place, an operand that is summed across its rows. With pairs, adds
  /// the sums of its rounded columns to `sums`, unless that is null.
  void tile_across(Matrix tile, int rows, int columns, float* sums = nullptr) const {
    if (!pairs()) return;
    const Floats ones = pair_rounded(splat(1), splat(1));
    for (int column = 0; column < columns; column += kLanes) {
      Floats sum{};
      for (int row = 0; row < rows; row += 2) {
        const Floats next = row + 1 < rows ? load(tile[row + 1] + column) : Floats{};
        const Floats paired = pair_rounded(load(tile[row] + column), next);
        store(tile[row / 2] + column, paired);
        if (sums != nullptr) sum = add_pair_products(sum, paired, ones);
      }
      if (sums != nullptr) store(sums + column, load(sums + column) + sum);
    }
  }

 private:
  [[gnu::noinline]] static void copy_pairs(const Rows& rows, Matrix to) {
    const int columns = rows.columns;
    const i64 stride = rows.tensor.column;
    for (int row = 0; row < rows.count; ++row) {
      const BFloat* from = rows.at<BFloat>(row);
      for (int column = 0; column < columns; column += 2 * kLanes) {
        const auto half = [&](int first) {
          return first < columns ? load(from + first * stride, stride, columns - first) : Floats{};
        };
        const bool whole = stride == 1 && columns - column >= 2 * kLanes;
        store(to[row] + column / 2, whole ? read<Floats>(from + column)
                                          : join_rounded(half(column), half(column + kLanes)));
      }
    }
  }

  [[gnu::noinline, gnu::flatten]] static void pair_rows(const Rows& rows, Matrix to) {
    for (int row = 0; row < rows.count; row += 2) {
      const BFloat* low = rows.at<BFloat>(row);
      const BFloat* high = row + 1 < rows.count ? rows.at<BFloat>(row + 1) : nullptr;
      float* line = to[row / 2];
      for_each_vector(rows.columns, rows.tensor.column, [=](int column, i64 stride, int count) {
        Words pairs = bits_of(load(low + column * stride, stride, count)) >> 16;
        if (high != nullptr) pairs |= bits_of(load(high + column * stride, stride, count));
        store(line + column, floats_of(pairs));
      });
    }
  }

  bool pairs_;
};

}  // namespace rapt::cpu::RAPT_ISA
