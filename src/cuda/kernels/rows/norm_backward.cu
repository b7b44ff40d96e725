// With n the normalised input and g = dy * weight:
//
//   dx = (g - mean(g) - n * mean(g * n)) / deviation,   dweight = sum(dy * n),   dbias = sum(dy)
//
// The means run along a row (RMS norm drops mean(g)) and the sums down a column. A thread has the
// same columns in all its rows, and accumulates dweight and dbias in registers. The epilogue writes
// one partial gradient for each CTA, and column_sums.cu adds those up. There are no atomics, so the
// gradients repeat bit for bit. See mainloop.cuh for the structure.
#include "cuda/kernels/rows/mainloop.cuh"

namespace rapt::cuda {
namespace {

using Columns = float[kVectors][kVectorColumns];

struct Projections {
  float on_normalised = 0;  ///< sum(g * n)
  float on_ones = 0;        ///< sum(g)

  [[nodiscard]] RAPT_INLINE Projections combine(const Projections& other) const {
    return {on_normalised + other.on_normalised, on_ones + other.on_ones};
  }
};

RAPT_INLINE float normalised(const RowInputs& inputs, const Parameters& parameters, int v, int e) {
  const float value = inputs.values.at(v, e);
  if constexpr (kConfig.from_output) {
    const float weight = parameters.weight(v, e);
    return fabsf(weight) < kLeastWeight ? 0.0F : (value - parameters.bias(v, e)) * ptx::rcp(weight);
  } else {
    return rapt::normalised<kConfig.centred>(value, inputs.statistics);
  }
}

/// Sums over the CTA's rows, whose misalignments may differ, and writes its part of `sums`.
RAPT_INLINE void write_sums(const Columns& own, float* sums, const RowsParams& params,
                            const ThreadCoord& coord) {
  constexpr int kColumns = kConfig.segment_columns();
  static_assert(!kConfig.sums_columns() ||
                kCtaRows * kColumns * 4 <= kStages * kConfig.stage_bytes());
  const u32 table = ptx::dynamic_shared() + kConfig.pipeline_at();

  __syncthreads();
  for_each_element([&](int v, int e) {
    if (e % 4 != 0) return;
    const int index =
        coord.cta_row * kColumns + (v * kRowThreads + coord.thread) * kVectorColumns + e;
    ptx::st_shared_v4(table + 4 * index, ptx::words_from(own[v] + e));
  });
  __syncthreads();

  // A CTA with one row covers its own segment. With several, each of them is a whole row.
  const auto shift_of = [&](int cta_row) {
    return misalignment_of(params, row_at(params, coord.first_position() + cta_row));
  };
  const int first = kCtaRows == 1 ? coord.segment * kColumns - shift_of(0) : 0;
  for (int i = threadIdx.x; i < kColumns && first + i < params.rule.width; i += kThreads) {
    float sum = 0;
#pragma unroll 8
    for (int cta_row = 0; cta_row < kCtaRows; ++cta_row) {
      const int index = cta_row * kColumns + i + (kCtaRows == 1 ? 0 : shift_of(cta_row));
      sum += __uint_as_float(ptx::ld_shared(table + 4 * index));
    }
    if (first + i >= 0) sums[static_cast<i64>(coord.group) * params.rule.width + first + i] = sum;
  }
}

}  // namespace

RAPT_ROWS_KERNEL rapt_norm_backward(const __grid_constant__ RowsParams params) {
  const ThreadCoord coord(params);
  RowReducer<Projections> reducer(params, coord);
  Parameters parameters(params, coord);
  Columns dweight = {};
  Columns dbias = {};

  for_each_row(params, coord, [&](const RowSlice& slice, const RowInputs& inputs) {
    parameters.prepare(params.operands, slice);
    Projections own;
    for_each_element([&](int v, int e) {
      if (!slice.is_visible(v, e)) return;
      const float dy = inputs.dy.at(v, e);
      const float n = normalised(inputs, parameters, v, e);
      const float g = dy * parameters.weight(v, e);
      own.on_normalised += g * n;
      if (kConfig.centred) own.on_ones += g;
      dweight[v][e] += dy * n;
      dbias[v][e] += dy;
    });

    const Projections row = reducer.all_reduce(own, slice);
    if (!kWritesResults) return;
    const float inverse_width = ptx::rcp(static_cast<float>(params.rule.width));
    store_result(params.operands.result, slice, [&](int v, int e) {
      float g = inputs.dy.at(v, e) * parameters.weight(v, e);
      if (kConfig.centred) g -= row.on_ones * inverse_width;
      g -= normalised(inputs, parameters, v, e) * (row.on_normalised * inverse_width);
      return g * inputs.statistics.inverse_deviation;
    });
  });

  if (kConfig.sums_columns()) ptx::launch_dependents();
  if (kConfig.weight_gradient) write_sums(dweight, params.weight_sums, params, coord);
  if (kConfig.bias_gradient) write_sums(dbias, params.bias_sums, params, coord);
}

}  // namespace rapt::cuda
