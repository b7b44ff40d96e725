// The register-blocked GEMM that all of attention uses.
//
// C = A B, where a word of A is broadcast and the rows of B and C are vectors. A word is a float,
// or two bfloat16 that are neighbours on the reduction axis. The micro-kernel keeps a block of C in
// registers for the whole reduction, and a strip of B stays in L1 for all the rows of A.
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

/// A block with fewer rows has too few accumulators to hide the latency of an FMA.
inline constexpr int kMinRows = 4;

struct Gemm {
  enum Axis : u8 { kRows, kColumns, kDepth };

  Broadcast a;
  Matrix b;
  Matrix c;
  int rows = 0;      ///< Computed up to a multiple of `kMinRows`, at most.
  int columns = 0;   ///< Computed in whole vectors.
  int depth = 0;     ///< In elements, not words.
  bool add = false;  ///< Add to C instead of replacing it.
  /// Each run of this many floats is summed on its own, and then added to C.
  int segment = kMaxRows;
  // Terms whose key is past their query plus `diagonal` are masked, and may be left out.
  Axis key_axis = kRows;
  Axis query_axis = kColumns;
  int diagonal = kTile;
  Prefetcher* prefetcher = nullptr;  ///< Gets a step for each block.

  /// The part of the reduction axis that a block of C needs, in steps of `width` elements.
  [[nodiscard, gnu::always_inline]] Range steps(Range block_rows, Range block_columns,
                                                int width) const {
    return (diagonal < kTile ? visible_depth(block_rows, block_columns) : Range{0, depth})
        .tiles(width);
  }

 private:
  [[nodiscard, gnu::noinline]] Range visible_depth(Range block_rows, Range block_columns) const {
    const Range all{0, depth};
    const Range axes[] = {block_rows, block_columns, all};
    const int first_key = axes[key_axis].begin;
    const int end_of_keys = axes[query_axis].end + diagonal;
    if (first_key >= end_of_keys) return {};
    if (key_axis == kDepth) return all.intersect({0, end_of_keys});
    return query_axis == kDepth ? all.intersect({first_key - diagonal, depth}) : all;
  }
};

/// One block of C, over `steps` words of A and rows of B.
template <bool kPairs, int kRows, int kVectors>
[[gnu::always_inline]] inline void micro_kernel(Broadcast a, Matrix b, Matrix c, int steps,
                                                bool add) {
  Floats sums[kRows][kVectors] = {};
  for (; steps > 0; --steps, a.data += a.step_pitch, b.data += b.pitch) {
    Floats right[kVectors];
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) right[v] = load(b.data + v * kLanes);
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
      const Floats left = splat(a.data[r * a.row_pitch]);
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        sums[r][v] =
            kPairs ? add_pair_products(sums[r][v], left, right[v]) : sums[r][v] + left * right[v];
      }
    }
  }
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r, c.data += c.pitch) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      store(c.data + v * kLanes, add ? load(c.data + v * kLanes) + sums[r][v] : sums[r][v]);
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
[[gnu::noinline]] void multiply_strip(const Gemm& gemm, int column, int row = 0) {
  constexpr int kWidth = kPairs ? 2 : 1;
  Broadcast a = gemm.a;
  a.data += row * a.row_pitch;
  const Matrix b{gemm.b.data + column, gemm.b.pitch};
  Matrix c{gemm.c[row] + column, gemm.c.pitch};
  const int rows = gemm.rows;
  const int all_steps = ceil_div(gemm.depth, kWidth);
  const int segment = kPairs ? kMaxRows : gemm.segment;
  // Seven or eight rows are better taken as 4 + 4 than as 6 + 4.
  constexpr int kFewer = kRows == kMinRows ? 0 : kMinRows;
  for (; rows - row > kFewer && (kRows != 6 || (rows - row + 1) >> 1 != 4); row += kRows) {
    gemm.prefetcher->step();
    Broadcast a_part = a;
    Matrix b_part = b;
    int steps = all_steps;
    if (gemm.diagonal < kTile) [[unlikely]] {
      const Range part =
          gemm.steps({row, row + kRows}, {column, column + kVectors * kLanes}, kWidth);
      a_part.data += part.begin * a.step_pitch;
      b_part = b.from_row(part.begin);
      steps = part.size();
    }
    for (bool add = gemm.add;; add = true) {
      micro_kernel<kPairs, kRows, kVectors>(a_part, b_part, c, min(steps, segment), add);
      if (kPairs || steps <= segment) break;
      steps -= segment;
      a_part.data += segment * a.step_pitch;
      b_part = b_part.from_row(segment);
    }
    a.data += kRows * a.row_pitch;
    c = c.from_row(kRows);
  }
  if constexpr (kFewer > 0) {
    if (row < gemm.rows) multiply_strip<kPairs, kVectors, kFewer>(gemm, column, row);
  }
}

template <bool kPairs, int kVectors = kStripVectors>
void multiply_strips(const Gemm& gemm, int column = 0) {
  // Likewise five vectors are better taken as 3 + 2 than as 4 + 1.
  for (int left = ceil_div(gemm.columns - column, kLanes);
       left >= kVectors && (kVectors != 4 || left != 5); left -= kVectors) {
    multiply_strip<kPairs, kVectors>(gemm, column);
    column += kVectors * kLanes;
  }
  if constexpr (kVectors > 1) {
    if (column < gemm.columns) multiply_strips<kPairs, kVectors - 1>(gemm, column);
  }
}

}  // namespace rapt::cpu::RAPT_ISA
