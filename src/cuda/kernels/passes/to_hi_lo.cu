// Converts a float32 tensor to 16-bit terms and row scales (tiles/hi_lo.cuh), and flags a tensor
// that needs the wide-range scheme.
//
// Two terms keep 22 bits of any element down to 2^-17 of its row's largest, and fewer below that.
// The loss matters only if the small elements dominate a result. So a tensor is flagged if
//   - half of a row is under 2^-8 of its largest element (for GEMMs that sum along rows),
//   - a column is small in all of a few consecutive rows (for GEMMs that sum down columns),
//   - a row is so small that dS times k or q could be under the range of `RowScale`, or
//   - a row is so large that a sum could overflow, which only the wide-range kernels guard against.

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

}  // namespace

extern "C" __global__ void __launch_bounds__(HiLoConfig::kThreads)
    rapt_to_hi_lo(const __grid_constant__ HiLoParams params) {
  ptx::follow_previous_kernel();
  if (!params.guard.passes()) return;
  const u64 rows = params.shape.matrices() * params.shape.rows;
  // Gradients are far smaller than activations. Rows of dO, v and k multiply to 2^-104 or more.
  const float least = params.cause == TooWide::kOnlyDout ? 0x1p-64F : 0x1p-20F;
  bool too_wide = false;  // For two terms.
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
    bool only_first = true;  // The other rows are zeros.
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const float largest = largest_in(values[row]);
      if (row > 0) only_first &= largest == 0;
      const RowScale scale = RowScale::of(largest);

      int large = 0;
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const float size = fabsf(values[row][i] *= scale.multiplier);
        large += size < 64 ? 0 : 1;
        not_small |= size < kSmall ? 0 : 1U << i;
        not_zero |= size > 0 ? 1U << i : 0;
      }
      large = across_lanes(large, [](int a, int b) { return a + b; });
      too_wide |= largest > 0 && largest < kInfinity &&
                  (2 * large <= params.used_columns || largest < least || largest >= kHugeValue);

      if (first + row >= rows) continue;
      store_row(params, first + row, values[row]);
      if (ptx::lane() % kLanes == 0) params.row_scales[first + row] = scale.value;
    }
    u32 small = not_zero & ~not_small;
    // In the last row before padding, one element is often small by chance. So the column must be
    // small in the row before it too.
    if (ptx::any(small != 0 && only_first)) {
      small &= ~columns_not_small(params, first - 1, only_first && first > 0 && first < rows);
    }
    too_wide |= small != 0;
  }
  if (ptx::any(too_wide) && ptx::lane() == 0 && params.too_wide != nullptr) {
    params.too_wide->any = 1;
    atomicMax(&params.too_wide->cause, int{params.cause});
  }
}

}  // namespace rapt::cuda
