// y = ((x - mean) / sqrt(variance + eps) * weight + bias) * (1 + scale) + shift. With a residual, x
// stands for x + residual, which is a result too. See mainloop.cuh for the structure.
#include "cuda/kernels/rows/statistics.cuh"

namespace rapt::cuda {
namespace {

/// Adds the residual, if any, and stores the sum. Backward has only the rounded sum to go by, so
/// that is what forward normalises too.
RAPT_INLINE Measured with_residual(const RowInputs& inputs, const RowOperands& operands,
                                   const RowSlice& slice) {
  const auto sum = [&](int v, int e) { return inputs.values.at(v, e) + inputs.addend.at(v, e); };
  Measured x;
  for_each_element([&](int v, int w) {
    if (w >= Measured::kWords) return;
    x.words[v][w] = kConfig.has_addend ? Measured::rounded(v, w, sum) : inputs.values.words[v][w];
  });
  if (kConfig.has_sum && kWritesResults) store_sum(operands, slice, sum);
  return x;
}

template <class Partial>
RAPT_INLINE void normalise(const RowsParams& params) {
  const RowOperands& operands = params.operands;
  const ThreadCoord coord(params);
  RowReducer<Partial> reducer(params, coord);
  Parameters parameters(params, coord);

  for_each_row(params, coord, [&](const RowSlice& slice, const RowInputs& inputs) {
    const Measured measured = with_residual(inputs, operands, slice);
    const RowStatistics row = row_statistics(reducer, measured, slice, params.rule);
    if (!kWritesResults) return;
    if (operands.statistics != nullptr && slice.first <= 0 && slice.width > 0) {
      operands.statistics[slice.row] = row;
    }
    parameters.prepare(operands, slice);
    const Measured x = measured.opaque();
    store_result(operands.result, slice, [&](int v, int e) {
      float y = normalised<kConfig.centred>(x.at(v, e), row) * parameters.weight(v, e);
      if (kConfig.has_bias) y += parameters.bias(v, e);
      return parameters.shifted(parameters.scaled(y, v, e), v, e);
    });
  });
}

}  // namespace

RAPT_ROWS_KERNEL rapt_norm_forward(const __grid_constant__ RowsParams params) {
  using Partial = decltype(partial_of({}, 1, RowSlice(params, ThreadCoord(params), 0)));
  if constexpr (kConfig.pass == RowPass::single) {
    normalise<Partial>(params);
  } else {
    normalise<Scaled<Partial>>(params);
  }
}

}  // namespace rapt::cuda
