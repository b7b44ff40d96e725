// One warp's GEMMs by mma.sync, on 16-bit inputs or on the terms of float32 (tiles/hi_lo.cuh).
#pragma once

#include "cuda/families/portable/config.hpp"
#include "cuda/kernels/mma_sync/operand.cuh"
#include "cuda/kernels/ptx/mma.cuh"
#include "cuda/kernels/tiles/register_operand.cuh"

namespace rapt::cuda::portable {

/// The names are those of BLAS, for row-major operands: `nt` is A B^T, `nn` A B, and `tn` A^T B.
template <Scalar kType, int kTerms>
struct WarpGemm {
  static constexpr Scalar kElement = kTerms == 1 ? kType : kTermType<kTerms>;
  using Block = u32[kTerms][4];

  template <int kColumns>
  using Registers = RegisterOperand<kType, kTerms, kColumns>;

  /// d += A B^T over the first `kDepth` columns, for the warp's rows of A from `row` on. `kSwapped`
  /// says that A is K or V, and orders the MMAs so that K Q^T has exactly the bits of Q K^T.
  template <int kDepth, bool kSwapped, int kFragments, int kCount, class A, class B>
  static RAPT_INLINE void nt(float (&d)[kFragments][kCount], const A& a, int row, const B& b) {
    const auto a_blocks = a.template blocks<Quarters::down_first, false>(row);
    const auto b_blocks = b.template blocks<Quarters::across_first, false>();
    const auto read_a = [&](Block& block, int i, int k) { a_blocks.read(block, 16 * i, k); };
    const auto read_b = [&](Block& block, int k, int n) { b_blocks.read(block, n, k); };
    constexpr int kSegment = kTerms == 1 ? kDepth : segment_depth(kTerms);
#pragma unroll 1
    for (int first = 0; first + kSegment <= kDepth; first += kSegment) {
      add_segment<kSegment, kSwapped>(d, first, read_a, read_b);
    }
    if constexpr (kDepth % kSegment != 0) {
      add_segment<kDepth % kSegment, kSwapped>(d, kDepth / kSegment * kSegment, read_a, read_b);
    }
  }

  /// Multiplies the result of `nt` by the row scales of its operands.
  template <int kCount, class A, class B>
  static RAPT_INLINE void apply_row_scales(float (&d)[kCount], const A& a, int row, const B& b) {
    if constexpr (kTerms > 1) {
      const float rows[2] = {a.row_scales()[row + lane_row()],
                             a.row_scales()[row + lane_row() + 8]};
      cuda::apply_row_scales(d, rows, b.row_scales());
    }
  }

  /// d += A B, with A in registers.
  template <int kDepth, int kFragments, int kCount, class B>
  static RAPT_INLINE void nn(float (&d)[kFragments][kCount],
                             const Registers<kDepth> (&a)[kFragments], const B& b) {
    auto b_blocks = b.template blocks<Quarters::down_first, true>();
    const auto add_block = [&](auto& large, auto& small, int first, int k, int column) {
      Block columns;
      b_blocks.read(columns, k, column);
#pragma unroll
      for (int fragment = 0; fragment < kFragments; ++fragment) {
        Block rows;
#pragma unroll
        for (int i = 0; i < 4 * kTerms; ++i) {
          rows[i / 4][i % 4] = a[fragment].terms[i / 4].pairs[k / 4 + i % 4];
        }
        mma_block<false>(large[fragment] + first, small[fragment] + first, rows, columns);
      }
    };
    if constexpr (kTerms == 1) {
#pragma unroll
      for (int k = 0; k < kDepth; k += 16) {
#pragma unroll
        for (int i = 0; i < kCount; i += 8) add_block(d, d, i, k, 2 * i);
      }
    } else {
#pragma unroll
      for (int first = 0; first < kCount; first += 8) {
        float large[kFragments][8] = {};
        float small[kFragments][8] = {};
        // Each block depends on an earlier one, or all their accumulators would be live at once.
        constexpr int kLag = kFragments == 1 ? 16 : 8;
        u32 earlier = 0;
#pragma unroll
        for (int i = 0; first >= kLag && i < 8 * kFragments; ++i) {
          earlier |= __float_as_uint(d[i / 8][first - kLag + i % 8]);
        }
        b_blocks.lane_offset |= ptx::zero_after(__uint_as_float(earlier));
#pragma unroll
        for (int k = 0; k < kDepth; k += 16) add_block(large, small, 0, k, 2 * first);
#pragma unroll
        for (int i = 0; i < 8 * kFragments; ++i) {
          float& sum = d[i / 8][first + i % 8];
          sum = fmaf(large[i / 8][i % 8] + small[i / 8][i % 8], a[i / 8].scale[half_of(i)], sum);
        }
      }
    }
  }

  /// d += A^T B over all their rows, for A's columns from `row` on and B's from `column` on.
  template <int kFragments, int kCount, class A, class B>
  static RAPT_INLINE void tn(float (&d)[kFragments][kCount], const A& a, int row, const B& b,
                             int column) {
    const auto a_blocks = a.template blocks<Quarters::across_first, true>(0, row);
    const auto b_blocks = b.template blocks<Quarters::down_first, true>(0, column);
    add_segment<A::kTile.rows, false>(
        d, 0, [&](Block& block, int fragment, int k) { a_blocks.read(block, k, 16 * fragment); },
        [&](Block& block, int k, int offset) { b_blocks.read(block, k, offset); });
  }

  // These two have both operands in shared memory. They sum over the blocks of 16 that have any of
  // the first `depth` indices, of at most `kDepth`. `row` and `column` are the first of the result.

  template <int kDepth, int kCount, class A, class B>
  static RAPT_INLINE void nn_up_to(int depth, float (&d)[1][kCount], const A& a, int row,
                                   const B& b, int column) {
    const auto a_blocks = a.template blocks<Quarters::down_first, false>(row);
    add_up_to<kDepth>(
        depth, d, [&](Block& block, int, int k) { a_blocks.read(block, 0, k); }, b, column);
  }

  template <int kDepth, int kFragments, int kCount, class A, class B>
  static RAPT_INLINE void tn_up_to(int depth, float (&d)[kFragments][kCount], const A& a, int row,
                                   const B& b, int column) {
    const auto a_blocks = a.template blocks<Quarters::across_first, true>(0, row);
    add_up_to<kDepth>(
        depth, d,
        [&](Block& block, int fragment, int k) { a_blocks.read(block, k, 16 * fragment); }, b,
        column);
  }

 private:
  template <int kDepth, int kFragments, int kCount, class ReadA, class B>
  static RAPT_INLINE void add_up_to(int depth, float (&d)[kFragments][kCount], ReadA read_a,
                                    const B& b, int column) {
    const auto b_blocks = b.template blocks<Quarters::down_first, true>(0, column);
#pragma unroll
    for (int first = 0; first < kDepth; first += 16) {
      if (first > 0 && first >= depth) return;
      add_segment<16, false>(d, first, read_a,
                             [&](Block& block, int k, int n) { b_blocks.read(block, k, n); });
    }
  }

  template <int kDepth, bool kSwapped, int kFragments, int kCount, class ReadA, class ReadB>
  static RAPT_INLINE void add_segment(float (&d)[kFragments][kCount], int first_k, ReadA read_a,
                                      ReadB read_b) {
    // With several terms and full unrolling, ptxas 13.0 loads so far ahead that it spills.
    constexpr int kUnrolled = kTerms == 1 ? kDepth / 16 : kDepth > 32 ? 2 : 1;
    float large[kFragments][kCount] = {};
    float small[kFragments][kCount] = {};
#pragma unroll kUnrolled
    for (int k = 0; k < kDepth; k += 16) {
      Block a_blocks[kFragments];
#pragma unroll
      for (int fragment = 0; fragment < kFragments; ++fragment) {
        read_a(a_blocks[fragment], fragment, first_k + k);
      }
#pragma unroll
      for (int first = 0; first < kCount; first += 8) {
        Block b_blocks;
        read_b(b_blocks, first_k + k, 2 * first);
#pragma unroll
        for (int i = 0; i < kFragments; ++i) {
          mma_block<kSwapped>((kTerms == 1 ? d[i] : large[i]) + first, small[i] + first,
                              a_blocks[i], b_blocks);
        }
      }
    }
    if constexpr (kTerms > 1) {
#pragma unroll
      for (int i = 0; i < kFragments * kCount; ++i) {
        d[i / kCount][i % kCount] += large[i / kCount][i % kCount] + small[i / kCount][i % kCount];
      }
    }
  }

  /// One 16 x 16 x 16 block. Tensor cores truncate whenever they accumulate, which would show in
  /// float32. So hi times hi has `large` to itself, and both restart from 0 for each segment of K.
  template <bool kSwapped>
  static RAPT_INLINE void mma_block(float* large, float* small, const Block& a, const Block& b) {
#pragma unroll
    for (int order = kTerms - 1; order >= 0; --order) {
#pragma unroll
      for (int i = 0; i <= order; ++i) {
        const int term = kSwapped ? order - i : i;
        float* const sum = order == 0 ? large : small;
        ptx::mma<kElement>(sum, a[term], b[order - term]);
        ptx::mma<kElement>(sum + 4, a[term], b[order - term] + 2);
      }
    }
  }
};

}  // namespace rapt::cuda::portable
