// Writes a CTA's part of a parameter's gradient, for column_sums.cu to add up.
#pragma once

#include "cuda/kernels/rows/mainloop.cuh"

namespace rapt::cuda {

using Columns = float[kVectors][kVectorColumns];

/// Sums `own(vector, element)` over the CTA's rows, whose misalignments may differ, and writes its
/// part of `sums`.
template <class Own>
RAPT_INLINE void write_sums(float* sums, const RowsParams& params, const ThreadCoord& coord,
                            Own own) {
  constexpr int kColumns = kConfig.segment_columns();
  static_assert(!kConfig.sums_columns() ||
                kCtaRows * kColumns * 4 <= kStages * kConfig.stage_bytes());
  const u32 table = ptx::dynamic_shared() + kConfig.pipeline_at();

  __syncthreads();
  for_each_element([&](int v, int e) {
    if (e % 4 != 0) return;
    const int index =
        coord.cta_row * kColumns + (v * kRowThreads + coord.thread) * kVectorColumns + e;
    const float four[] = {own(v, e), own(v, e + 1), own(v, e + 2), own(v, e + 3)};
    ptx::st_shared_v4(table + 4 * index, ptx::words_from(four));
  });
  __syncthreads();

  // A CTA with one row covers its own segment. With several, each of them is a whole row.
  const auto shift_of = [&](int cta_row) {
    return misalignment_of(params, row_at(params, coord, coord.first_position() + cta_row));
  };
  const int first = kCtaRows == 1 ? coord.segment * kColumns - shift_of(0) : 0;
  const i64 group = i64{coord.sample} * params.sample_groups + coord.group;
  for (int i = threadIdx.x; i < kColumns && first + i < params.rule.width; i += kThreads) {
    float sum = 0;
#pragma unroll 8
    for (int cta_row = 0; cta_row < kCtaRows; ++cta_row) {
      const int index = cta_row * kColumns + i + (kCtaRows == 1 ? 0 : shift_of(cta_row));
      sum += __uint_as_float(ptx::ld_shared(table + 4 * index));
    }
    if (first + i >= 0) sums[group * params.rule.width + first + i] = sum;
  }
}

RAPT_INLINE void write_sums(const Columns& own, float* sums, const RowsParams& params,
                            const ThreadCoord& coord) {
  write_sums(sums, params, coord, [&](int v, int e) { return own[v][e]; });
}

}  // namespace rapt::cuda
