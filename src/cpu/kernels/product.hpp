// The one matrix product that attention is made of, blocked for the vector registers.
//
// C = A B, where a word of A is broadcast and the rows of B and C are vectors. A word is a float,
// or two bfloat16 that are neighbours on the summed axis. A block of C stays in registers for the
// whole sum, and a strip of B stays in the first-level cache for all the rows of A.
#pragma once

#include "cpu/kernels/pairs.hpp"
#include "cpu/kernels/prefetcher.hpp"

namespace rapt::cpu::RAPT_ISA {

/// The left operand: word (row, step) is at `data[row * row_pitch + step * step_pitch]`.
struct Broadcast {
  const float* data;
  i64 row_pitch;
  i64 step_pitch;
};

inline Broadcast as_is(Matrix matrix) { return {matrix.data, matrix.pitch, 1}; }
inline Broadcast transposed(Matrix matrix) { return {matrix.data, 1, matrix.pitch}; }

struct Product {
  enum Axis : u8 { kRows, kColumns, kDepth };

  Broadcast a;
  Matrix b;
  Matrix c;
  int rows = 0;
  int columns = 0;   ///< Computed in whole vectors.
  int depth = 0;     ///< In elements, not words.
  bool add = false;  ///< Add to C instead of replacing it.
  // Terms whose key is past their query plus `diagonal` are hidden, and may be left out.
  Axis key_axis = kRows;
  Axis query_axis = kColumns;
  int diagonal = kTile;
  Prefetcher* prefetcher = nullptr;  ///< Gets a step for each block.

  /// The part of the summed axis that a block of C needs, in steps of `width` elements.
  [[nodiscard, gnu::always_inline]] Range steps(Range block_rows, Range block_columns,
                                                int width) const {
    if (diagonal >= kTile) [[likely]] {
      return {0, static_cast<int>(ceil_div<u32>(depth, width))};
    }
    return visible_depth(block_rows, block_columns).tiles(width);
  }

 private:
  [[nodiscard, gnu::noinline]] Range visible_depth(Range block_rows, Range block_columns) const {
    const Range all{0, depth};
    const Range axes[] = {block_rows, block_columns, all};
    const int first_key = axes[key_axis].begin;
    const int end_of_keys = axes[query_axis].end + diagonal;
    if (first_key >= end_of_keys) return {};
    if (key_axis == kDepth) return all.meet({0, end_of_keys});
    return query_axis == kDepth ? all.meet({first_key - diagonal, depth}) : all;
  }
};

template <bool kPairs, int kRows, int kVectors>
[[gnu::always_inline]] inline void multiply_block(const Product& product, int row, int column) {
  product.prefetcher->step();
  const Range steps =
      product.steps({row, row + kRows}, {column, column + kVectors * kLanes}, kPairs ? 2 : 1);
  Floats sums[kRows][kVectors] = {};
  const i64 row_pitch = product.a.row_pitch;
  const i64 step_pitch = product.a.step_pitch;
  const i64 b_pitch = product.b.pitch;
  const float* a = product.a.data + row * row_pitch + steps.begin * step_pitch;
  const float* b = product.b[steps.begin] + column;
  for (int left = steps.end - steps.begin; left > 0; --left, a += step_pitch, b += b_pitch) {
    Floats right[kVectors];
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) right[v] = load(b + v * kLanes);
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
      const Floats word = splat(a[r * row_pitch]);
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        sums[r][v] =
            kPairs ? add_pair_products(sums[r][v], word, right[v]) : sums[r][v] + word * right[v];
      }
    }
  }

  const i64 c_pitch = product.c.pitch;
  float* c = product.c[row] + column;
  const bool add = product.add;
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r, c += c_pitch) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      store(c + v * kLanes, add ? load(c + v * kLanes) + sums[r][v] : sums[r][v]);
    }
  }
}

#ifdef __aarch64__
inline constexpr int kStripVectors = 4;
#else
/// Six rows of this many vectors, and the operands, fill the 32 or 16 vector registers.
inline constexpr int kStripVectors = kLanes == 16 ? 4 : 2;
#endif
inline constexpr int kStripRows = 6;

/// All rows from `row` on, of the `kVectors` vectors that start at `column`.
template <bool kPairs, int kVectors, int kRows = (2 * kVectors <= kStripVectors ? 8 : kStripRows)>
[[gnu::noinline]] void multiply_strip(const Product& product, int column, int row = 0) {
  // Eight rows are better taken as 4 + 4 than as 6 + 2, which has too few sums to hide latency.
  for (; product.rows - row >= kRows && (kRows != 6 || product.rows - row != 8); row += kRows) {
    multiply_block<kPairs, kRows, kVectors>(product, row, column);
  }
  if constexpr (kRows > 1) {
    constexpr int kFewer = kRows > 4 ? 4 : 1;
    if (row < product.rows) multiply_strip<kPairs, kVectors, kFewer>(product, column, row);
  }
}

template <bool kPairs, int kVectors = kStripVectors>
void multiply_strips(const Product& product, int column = 0) {
  // Likewise five vectors are better taken as 3 + 2 than as 4 + 1.
  for (int left = ceil_div(product.columns - column, kLanes);
       left >= kVectors && (kVectors != 4 || left != 5); left -= kVectors) {
    multiply_strip<kPairs, kVectors>(product, column);
    column += kVectors * kLanes;
  }
  if constexpr (kVectors > 1) {
    if (column < product.columns) multiply_strips<kPairs, kVectors - 1>(product, column);
  }
}

}  // namespace rapt::cpu::RAPT_ISA
