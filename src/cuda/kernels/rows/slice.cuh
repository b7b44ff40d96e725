// Which columns of which row a thread holds.
//
// Neighbouring threads move neighbouring 16-byte vectors. Vectors are aligned as the memory of a
// contiguous tensor is, not to the start of their row, so rows of any width get vector accesses. A
// row of 13 halves whose misalignment is 5 elements:
//
//   vector    0               1               2
//   column    . . . . . 0 1 2 3 4 5 6 7 8 9 A B C . . . . . .
//
// The misalignment follows from the row's number and the width alone, not from an address. A row is
// therefore summed in the same order, and gives the same bits, wherever its tensors lie.
#pragma once

#include "cuda/kernels/ptx/warp.cuh"
#include "cuda/kernels/rows/config.hpp"

namespace rapt::cuda {

inline constexpr auto kConfig = RAPT_CONFIG(RowsConfig);
inline constexpr int kRowThreads = kConfig.tiling.row_threads;
inline constexpr int kCtaRows = kConfig.tiling.cta_rows;
inline constexpr int kVectors = kConfig.tiling.vectors;
inline constexpr int kCluster = kConfig.tiling.cluster;
inline constexpr int kStages = kConfig.tiling.stages;
inline constexpr int kThreads = kConfig.threads();
inline constexpr int kVectorColumns = kConfig.vector_columns();

static_assert(kThreads % ptx::kWarpThreads == 0, "shuffles take whole warps");
static_assert(kRowThreads <= ptx::kWarpThreads || kCtaRows == 1, "wide rows use __syncthreads");
static_assert(kRowThreads > ptx::kWarpThreads ||
              (kCluster == 1 && kConfig.pass == RowPass::single));

#define RAPT_ROWS_KERNEL \
  extern "C" __global__ __launch_bounds__(kThreads, kConfig.tiling.ctas_per_sm) void

/// This thread's place in the grid.
struct ThreadCoord {
  int thread;  ///< Among the CTA's threads on its row.
  int cta_row;
  int segment;
  int group;  ///< Among those of its sample.
  int sample = 0;
  i64 first_row = 0;  ///< Of the sample.
  i64 first_tile;

  RAPT_INLINE explicit ThreadCoord(const RowsParams& params) {
    const u32 segments = kConfig.pass == RowPass::single ? kCluster : params.segments;
    thread = static_cast<int>(threadIdx.x % kRowThreads);
    cta_row = kCtaRows == 1 ? 0 : static_cast<int>(threadIdx.x / kRowThreads);
    segment = static_cast<int>(blockIdx.x % segments);
    group = static_cast<int>(blockIdx.x / segments);
    if constexpr (kConfig.by_sample()) {
      sample = static_cast<int>(group / params.sample_groups);
      group = static_cast<int>(group % params.sample_groups);
      first_row = sample * params.rule.sample_rows;
    }
    first_tile = kStages > 0 ? params.groups.first(group) : group;
  }

  /// The CTA's first row, as a position in the order in which rows are processed.
  [[nodiscard]] RAPT_INLINE i64 first_position() const { return first_tile * kCtaRows; }
};

/// How many rows the groups share: all, or those of one sample.
RAPT_INLINE i64 positions(const RowsParams& params) {
  return kConfig.by_sample() ? params.rule.sample_rows : params.rule.rows;
}

/// The row at `position`. A second pass runs backwards, to start on the rows that L2 still holds.
RAPT_INLINE i64 row_at(const RowsParams& params, const ThreadCoord& coord, i64 position) {
  if (kConfig.pass == RowPass::apply) position = positions(params) - 1 - position;
  return kConfig.mask_order ? params.order(position) : coord.first_row + position;
}

RAPT_INLINE int misalignment_of(const RowsParams& params, i64 row) {
  if (!kConfig.unaligned) return 0;
  return static_cast<int>(static_cast<u32>(row) * params.rule.width % kVectorColumns);
}

/// A thread's part of one row. Element e of vector v is column `start(v) + e`.
struct RowSlice {
  i64 row;
  int first;    ///< Negative where the row starts within the thread's first vector.
  int width;    ///< 0 past the last row. Such threads still take part in every reduction.
  int visible;  ///< The causal mask covers the columns from here on, which are not read.

  RAPT_INLINE RowSlice(const RowsParams& params, const ThreadCoord& coord, i64 cta_position) {
    const i64 position = cta_position + coord.cta_row;
    row = row_at(params, coord, position);
    first = coord.segment * kConfig.segment_columns() + coord.thread * kVectorColumns -
            misalignment_of(params, row);
    width = position < positions(params) ? params.rule.width : 0;
    visible = kConfig.causal ? min(params.rule.causal_width(row), width) : width;
  }

  [[nodiscard]] RAPT_INLINE int start(int vector) const {
    return first + vector * kRowThreads * kVectorColumns;
  }

  /// Whether any element of a vector is visible.
  [[nodiscard]] RAPT_INLINE bool reads(int vector) const {
    return (kConfig.unaligned && vector == 0 ? max(first, 0) : start(vector)) < visible;
  }

  [[nodiscard]] RAPT_INLINE bool is_visible(int vector, int element) const {
    if (!kConfig.unaligned && !kConfig.causal) return reads(vector);
    return within(vector, element, visible);
  }

  [[nodiscard]] RAPT_INLINE bool owns(int vector, int element) const {
    return within(vector, kConfig.unaligned ? element : 0, width);
  }

  [[nodiscard]] RAPT_INLINE int visible_count() const {
    int count = 0;
#pragma unroll
    for (int vector = 0; vector < kVectors; ++vector) {
      count += clamp(visible - start(vector), 0, kVectorColumns);
    }
    return count + min(first, 0);
  }

 private:
  [[nodiscard]] RAPT_INLINE bool within(int vector, int element, int end) const {
    if (kConfig.unaligned && vector == 0 && first < -element) return false;
    return start(vector) - first + element < end - first;
  }
};

/// Calls `body(vector, element)` for all that a thread holds, unrolled.
template <class Body>
RAPT_INLINE void for_each_element(Body body) {
#pragma unroll
  for (int vector = 0; vector < kVectors; ++vector) {
#pragma unroll
    for (int element = 0; element < kVectorColumns; ++element) body(vector, element);
  }
}

}  // namespace rapt::cuda
