// The matrix products of one warp, by mma.sync, in one plane or several.
#pragma once

#include "cuda/families/portable/config.hpp"
#include "cuda/kernels/mma_sync/operand.cuh"
#include "cuda/kernels/ptx/mma.cuh"
#include "cuda/kernels/tiles/left_operand.cuh"

namespace rapt::cuda::portable {

template <Scalar kType, int kPlanes>
struct Products {
  static constexpr Scalar kElement = kPlanes == 1 ? kType : kPlaneType<kPlanes>;
  using Block = u32[kPlanes][4];

  template <int kColumns>
  using Left = LeftOperand<kType, kPlanes, kColumns>;

  /// d += A B', over the first `kTerms` columns of both, for the warp's rows of A from `row` on.
  /// `kSwapped` says that A is the keys, and makes the sums come out as they did when it was not.
  template <int kTerms, bool kSwapped, int kFragments, int kCount, class A, class B>
  static RAPT_INLINE void rows_by_rows(float (&d)[kFragments][kCount], const A& a, int row,
                                       const B& b) {
    const auto left = a.template blocks<Quarters::down_first, false>(row);
    const auto right = b.template blocks<Quarters::across_first, false>();
    from_shared<kTerms, kSwapped>(
        d, [&](Block& block, int fragment, int term) { left.read(block, 16 * fragment, term); },
        [&](Block& block, int term, int column) { right.read(block, column, term); });
  }

  /// Gives the result of `rows_by_rows` the units of its operands.
  template <int kCount, class A, class B>
  static RAPT_INLINE void apply_row_scales(float (&d)[kCount], const A& a, int row, const B& b) {
    if constexpr (kPlanes > 1) {
      const float rows[2] = {a.units()[row + lane_row()], a.units()[row + lane_row() + 8]};
      cuda::apply_row_scales(d, rows, b.units());
    }
  }

  /// d += A B, with A in registers.
  template <int kTerms, int kFragments, int kCount, class B>
  static RAPT_INLINE void registers_by_columns(float (&d)[kFragments][kCount],
                                               const Left<kTerms> (&a)[kFragments], const B& b) {
    auto right = b.template blocks<Quarters::down_first, true>();
    const auto add_block = [&](auto& large, auto& small, int first, int term, int column) {
      Block columns;
      right.read(columns, term, column);
#pragma unroll
      for (int fragment = 0; fragment < kFragments; ++fragment) {
        Block rows;
#pragma unroll
        for (int i = 0; i < 4 * kPlanes; ++i) {
          rows[i / 4][i % 4] = a[fragment].planes[i / 4].pairs[term / 4 + i % 4];
        }
        add_products<false>(large[fragment] + first, small[fragment] + first, rows, columns);
      }
    };
    if constexpr (kPlanes == 1) {
#pragma unroll
      for (int term = 0; term < kTerms; term += 16) {
#pragma unroll
        for (int i = 0; i < kCount; i += 8) add_block(d, d, i, term, 2 * i);
      }
    } else {
#pragma unroll
      for (int first = 0; first < kCount; first += 8) {
        float large[kFragments][8] = {};
        float small[kFragments][8] = {};
        // Each block of columns waits for an earlier one, or all their sums would be live at once.
        constexpr int kLag = kFragments == 1 ? 16 : 8;
        u32 earlier = 0;
#pragma unroll
        for (int i = 0; first >= kLag && i < 8 * kFragments; ++i) {
          earlier |= __float_as_uint(d[i / 8][first - kLag + i % 8]);
        }
        right = right.after(ptx::zero_after(__uint_as_float(earlier)));
#pragma unroll
        for (int term = 0; term < kTerms; term += 16) add_block(large, small, 0, term, 2 * first);
#pragma unroll
        for (int i = 0; i < 8 * kFragments; ++i) {
          float& sum = d[i / 8][first + i % 8];
          sum = fmaf(large[i / 8][i % 8] + small[i / 8][i % 8], a[i / 8].unit[half_of(i)], sum);
        }
      }
    }
  }

  /// d += A' B over all their rows, for A's columns from `row` on and B's from `column` on.
  template <int kFragments, int kCount, class A, class B>
  static RAPT_INLINE void columns_by_columns(float (&d)[kFragments][kCount], const A& a, int row,
                                             const B& b, int column) {
    const auto left = a.template blocks<Quarters::across_first, true>(0, row);
    const auto right = b.template blocks<Quarters::down_first, true>(0, column);
    add_run<A::kTile.rows, false>(
        d, 0, [&](Block& block, int fragment, int term) { left.read(block, term, 16 * fragment); },
        [&](Block& block, int term, int offset) { right.read(block, term, offset); });
  }

 private:
  template <int kTerms, bool kSwapped, int kFragments, int kCount, class ReadLeft, class ReadRight>
  static RAPT_INLINE void from_shared(float (&d)[kFragments][kCount], ReadLeft read_left,
                                      ReadRight read_right) {
    constexpr int kRun = kPlanes == 1 ? kTerms : run_of(kPlanes);
#pragma unroll 1
    for (int first = 0; first + kRun <= kTerms; first += kRun) {
      add_run<kRun, kSwapped>(d, first, read_left, read_right);
    }
    if constexpr (kTerms % kRun != 0) {
      add_run<kTerms % kRun, kSwapped>(d, kTerms / kRun * kRun, read_left, read_right);
    }
  }

  template <int kTerms, bool kSwapped, int kFragments, int kCount, class ReadLeft, class ReadRight>
  static RAPT_INLINE void add_run(float (&d)[kFragments][kCount], int first_term,
                                  ReadLeft read_left, ReadRight read_right) {
    // Given all of several planes' steps at once, ptxas 13.0 loads so far ahead that it spills.
    constexpr int kUnrolled = kPlanes == 1 ? kTerms / 16 : kTerms > 32 ? 2 : 1;
    float large[kFragments][kCount] = {};
    float small[kFragments][kCount] = {};
#pragma unroll kUnrolled
    for (int term = 0; term < kTerms; term += 16) {
      Block left[kFragments];
#pragma unroll
      for (int fragment = 0; fragment < kFragments; ++fragment) {
        read_left(left[fragment], fragment, first_term + term);
      }
#pragma unroll
      for (int first = 0; first < kCount; first += 8) {
        Block right;
        read_right(right, first_term + term, 2 * first);
#pragma unroll
        for (int i = 0; i < kFragments; ++i) {
          add_products<kSwapped>((kPlanes == 1 ? d[i] : large[i]) + first, small[i] + first,
                                 left[i], right);
        }
      }
    }
    if constexpr (kPlanes > 1) {
#pragma unroll
      for (int i = 0; i < kFragments * kCount; ++i) {
        d[i / kCount][i % kCount] += large[i / kCount][i % kCount] + small[i / kCount][i % kCount];
      }
    }
  }

  /// One block of 16 x 16 x 16. Tensor cores truncate each time they add to a sum, which would show
  /// in float32. So the products of the first planes have a sum to themselves, and it starts afresh
  /// with every tile.
  template <bool kSwapped>
  static RAPT_INLINE void add_products(float* large, float* small, const Block& left,
                                       const Block& right) {
#pragma unroll
    for (int order = kPlanes - 1; order >= 0; --order) {
#pragma unroll
      for (int i = 0; i <= order; ++i) {
        const int plane = kSwapped ? order - i : i;
        float* const sum = order == 0 ? large : small;
        ptx::mma<kElement>(sum, left[plane], right[order - plane]);
        ptx::mma<kElement>(sum + 4, left[plane], right[order - plane] + 2);
      }
    }
  }
};

}  // namespace rapt::cuda::portable
