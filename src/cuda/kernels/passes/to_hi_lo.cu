// Converts a float32 tensor to 16-bit terms and row scales (tiles/hi_lo.cuh), and flags a tensor
// that needs the wide-range scheme.
//
// Two terms keep 22 bits of any element down to 2^-17 of its row's largest, and fewer below that.
// The loss matters only if the small elements dominate a result. So a tensor is flagged if
//   - half of a row's nonzero elements are under 2^-8 of its largest, or it has hardly any,
//   - a row that loses bits, and a row that it meets in q . k or dO . v, are so sparse that their
//     large elements may share no column (both for GEMMs that sum along rows),
//   - a column is small in all of a few consecutive rows (for GEMMs that sum down columns),
//   - a row is so small that dS times k or q could be under the range of `RowScale`, or
//   - a row is so large that a sum could overflow, which only the wide-range kernels guard against.
// Zeros are exact, so those that a ReLU leaves flag nothing by themselves.

#include "cuda/kernels/passes/config.hpp"
#include "cuda/kernels/passes/elements.cuh"
#include "cuda/kernels/ptx/memory.cuh"
#include "cuda/kernels/tiles/hi_lo.cuh"

namespace rapt::cuda {
namespace {

constexpr auto kConfig = RAPT_CONFIG(HiLoConfig);
constexpr int kLanes = kConfig.row_lanes();
constexpr int kRows = HiLoConfig::kGroupRows;
constexpr int kVectors = ceil_div(kConfig.columns, 8 * kLanes);
constexpr int kCount = 8 * kVectors;

/// `kLanes` lanes share a row, and each takes every `kLanes`th vector of 8 columns.
RAPT_INLINE int column_of(int vector) { return 8 * (vector * kLanes + ptx::lane() % kLanes); }

template <class T, class Op>
RAPT_INLINE T across_lanes(T value, Op op) {
#pragma unroll
  for (int lanes = 1; lanes < kLanes; lanes *= 2) value = op(value, ptx::shfl_xor(value, lanes));
  return value;
}

RAPT_INLINE void load_row(const HiLoParams& params, u64 row, float (&values)[kCount]) {
  const float* const first = params.tensor.at<float>(row_offset(params.tensor, params.shape, row));
#pragma unroll
  for (int i = 0; i < kCount; i += 4) {
    if (column_of(i / 8) >= kConfig.columns) return;
    ptx::ld_global_cg<4>(values + i, first + column_of(i / 8) + i % 8);
  }
}

RAPT_INLINE void store_row(const HiLoParams& params, u64 row, const float (&values)[kCount]) {
  u16* const first = params.terms + row * kConfig.terms * kConfig.columns;
#pragma unroll
  for (int vector = 0; vector < kVectors; ++vector) {
    if (column_of(vector) >= kConfig.columns) return;
    ptx::Words words[kConfig.terms];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      for_each_term<kConfig.terms>(values[8 * vector + 2 * i], values[8 * vector + 2 * i + 1],
                                   [&](int term, u32 pair) { words[term].word[i] = pair; });
    }
#pragma unroll
    for (int term = 0; term < kConfig.terms; ++term) {
      ptx::st_global_v4(first + term * kConfig.columns + column_of(vector), words[term]);
    }
  }
}

RAPT_INLINE float largest_in(const float (&values)[kCount]) {
  float largest = 0;
#pragma unroll
  for (const float value : values) largest = fmaxf(largest, fabsf(value));
  return across_lanes(largest, [](float a, float b) { return fmaxf(a, b); });
}

/// Once scaled, an element under this loses bits.
constexpr float kSmall = 0.25F;

/// A float32 dot product of so few terms among zeros is more accurate than two terms are.
constexpr int kMostLoneElements = 3;

/// A bit for each of the lane's columns that is not small in `row`; 0 unless `wanted`.
RAPT_INLINE u32 columns_not_small(const HiLoParams& params, u64 row, bool wanted) {
  float values[kCount] = {};
  if (wanted) load_row(params, row, values);
  const RowScale scale = RowScale::of(largest_in(values));
  u32 bits = 0;
#pragma unroll
  for (int i = 0; i < kCount; ++i)
    bits |= fabsf(values[i] * scale.multiplier) < kSmall ? 0 : 1U << i;
  return bits;
}

/// Records a warp's rows for the second tensor of the pair, or holds them against the first's.
/// Returns whether two terms would not do.
RAPT_INLINE bool may_miss_partner(const HiLoParams& params, TooWide::Sparseness own) {
  own = {__reduce_max_sync(ptx::kAllLanes, own.in_any_row),
         __reduce_max_sync(ptx::kAllLanes, own.in_lossy_row)};
  TooWide::Sparseness& first = params.too_wide->of_first[params.pair];
  // Assumed of any tensor, so that the warps of a dense one do not all go to the same word.
  const int least = params.used_columns / 8;
  if (params.is_second) {
    const auto may_miss = [&](int lossy, int other) {
      return lossy > 0 && lossy + other >= params.used_columns;
    };
    return may_miss(own.in_lossy_row, max(first.in_any_row, least)) ||
           may_miss(max(first.in_lossy_row, least), own.in_any_row);
  }
  const auto raise = [&](int& most, int value) {
    if (ptx::lane() == 0 && value > least && value > __ldcg(&most)) atomicMax(&most, value);
  };
  raise(first.in_any_row, own.in_any_row);
  raise(first.in_lossy_row, own.in_lossy_row);
  return false;
}

}  // namespace

extern "C" __global__ void __launch_bounds__(HiLoConfig::kThreads)
    rapt_to_hi_lo(const __grid_constant__ HiLoParams params) {
  ptx::follow_previous_kernel();
  if (!params.guard.passes()) return;
  const u64 rows = params.shape.matrices() * params.shape.rows;
  // Gradients are far smaller than activations. Rows of dO, v and k multiply to 2^-104 or more.
  const float least = params.cause == TooWide::kOnlyDout ? 0x1p-64F : 0x1p-20F;
  bool too_wide = false;  // For two terms.
  TooWide::Sparseness sparseness{};
#pragma unroll 1
  for (u64 block = blockIdx.x; block * kConfig.block_rows() < rows; block += gridDim.x) {
    const u64 first = block * kConfig.block_rows() + threadIdx.x / kLanes * kRows;
    float values[kRows][kCount] = {};
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      if (first + row < rows) load_row(params, first + row, values[row]);
    }

    // One bit for each of the lane's columns.
    u32 not_small = 0;
    u32 not_zero = 0;
    u32 twice_not_zero = 0;
    u32 has_zero = 0;        // In a row that is not all zeros.
    bool only_first = true;  // The other rows are zeros.
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const float largest = largest_in(values[row]);
      if (row > 0) only_first &= largest == 0;
      const RowScale scale = RowScale::of(largest);

      int large = 0;
      u32 row_not_small = 0;
      u32 row_not_zero = 0;
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        row_not_zero |= values[row][i] != 0 ? 1U << i : 0;
        const float size = fabsf(values[row][i] *= scale.multiplier);
        large += size < 64 ? 0 : 1;
        row_not_small |= size < kSmall ? 0 : 1U << i;
      }
      not_small |= row_not_small;
      twice_not_zero |= not_zero & row_not_zero;
      not_zero |= row_not_zero;
      if (largest > 0) has_zero |= ~row_not_zero;

      // Three counts in one word: large elements, nonzero ones, and lanes that lose bits.
      constexpr u32 kField = 1 << 11;
      static_assert(kConfig.columns < kField);
      const u32 is_lossy = (row_not_zero & ~row_not_small) != 0 ? 1 : 0;
      u32 counts = across_lanes(large + kField * (__popc(row_not_zero) + kField * is_lossy),
                                [](u32 a, u32 b) { return a + b; });
      large = divmod(counts, kField);
      const int nonzero = divmod(counts, kField);
      if (largest > 0 && largest < kInfinity) {
        const int counted = max(nonzero, min(params.used_columns, 2 * kMostLoneElements));
        too_wide |= 2 * large <= counted || largest < least || largest >= kHugeValue;
        const int others = params.used_columns - large;
        sparseness = {max(sparseness.in_any_row, others),
                      max(sparseness.in_lossy_row, counts > 0 ? others : 0)};
      }

      if (first + row >= rows) continue;
      store_row(params, first + row, values[row]);
      if (ptx::lane() % kLanes == 0) params.row_scales[first + row] = scale.value;
    }
    // Among zeros, a column's only element is often small by chance.
    u32 small = not_zero & ~not_small & (twice_not_zero | ~has_zero);
    // In the last row before padding, one element is often small by chance. So the column must be
    // small in the row before it too.
    if (ptx::any(small != 0 && only_first)) {
      small &= ~columns_not_small(params, first - 1, only_first && first > 0 && first < rows);
    }
    too_wide |= small != 0;
  }
  if (kConfig.terms > 2) return;
  too_wide |= may_miss_partner(params, sparseness);
  if (ptx::any(too_wide) && ptx::lane() == 0) {
    params.too_wide->any = 1;
    atomicMax(&params.too_wide->cause, int{params.cause});
  }
}

}  // namespace rapt::cuda
