// With n the normalised input and g = dy * weight:
//
//   dx = (g - mean(g) - n * mean(g * n)) / deviation,   dweight = sum(dy * n),   dbias = sum(dy)
//
// The means run along a row (RMS norm drops mean(g)) and the sums down a column. A thread has the
// same columns in all its rows, and accumulates dweight and dbias in registers. The epilogue writes
// one partial gradient for each CTA, and column_sums.cu adds those up. There are no atomics, so the
// gradients repeat bit for bit. See mainloop.cuh for the structure.
//
// A scale multiplies g by 1 + scale. A CTA's rows then belong to one sample, so the same two sums
// give all four gradients in the epilogue. The gradient of x + residual is added to dx.
#include "cuda/kernels/rows/partial_sums.cuh"

namespace rapt::cuda {
namespace {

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

}  // namespace

RAPT_ROWS_KERNEL rapt_norm_backward(const __grid_constant__ RowsParams params) {
  const ThreadCoord coord(params);
  RowReducer<Projections> reducer(params, coord);
  Parameters parameters(params, coord);
  Columns dy_by_n = {};  // Both are summed down each column.
  Columns dy_alone = {};
  const auto gain = [&](int v, int e) { return parameters.scaled(parameters.weight(v, e), v, e); };

  for_each_row(params, coord, [&](const RowSlice& slice, const RowInputs& inputs) {
    parameters.prepare(params.operands, slice);
    Projections own;
    for_each_element([&](int v, int e) {
      if (!slice.is_visible(v, e)) return;
      const float dy = inputs.dy.at(v, e);
      const float n = normalised(inputs, parameters, v, e);
      const float g = dy * gain(v, e);
      own.on_normalised += g * n;
      if (kConfig.centred) own.on_ones += g;
      dy_by_n[v][e] += dy * n;
      dy_alone[v][e] += dy;
    });

    const Projections row = reducer.all_reduce(own, slice);
    if (!kWritesResults) return;
    const float inverse_width = ptx::rcp(static_cast<float>(params.rule.width));
    const auto dx = [&](int v, int e) {
      float g = inputs.dy.at(v, e) * gain(v, e);
      if (kConfig.centred) g -= row.on_ones * inverse_width;
      g -= normalised(inputs, parameters, v, e) * (row.on_normalised * inverse_width);
      g *= inputs.statistics.inverse_deviation;
      return kConfig.has_addend ? g + inputs.addend.at(v, e) : g;
    };
    store_result(params.operands.result, slice, dx);
    if (kConfig.has_sum) store_sum(params.operands, slice, dx);
  });

  if (kConfig.sums_columns()) ptx::launch_dependents();
  if (kConfig.weight_gradient) {
    write_sums(params.weight_sums, params, coord,
               [&](int v, int e) { return parameters.scaled(dy_by_n[v][e], v, e); });
  }
  if (kConfig.bias_gradient) {
    write_sums(params.bias_sums, params, coord,
               [&](int v, int e) { return parameters.scaled(dy_alone[v][e], v, e); });
  }
  if (kConfig.scale_gradient) {
    write_sums(params.scale_sums, params, coord, [&](int v, int e) {
      const float weighted = dy_by_n[v][e] * parameters.weight(v, e);
      return kConfig.has_bias ? weighted + dy_alone[v][e] * parameters.bias(v, e) : weighted;
    });
  }
  if (kConfig.shift_gradient) write_sums(dy_alone, params.shift_sums, params, coord);
}

}  // namespace rapt::cuda
