// y = (x - mean) / sqrt(variance + eps) * weight + bias. See mainloop.cuh for the structure.
#include "cuda/kernels/rows/statistics.cuh"

namespace rapt::cuda {
namespace {

template <class Partial>
RAPT_INLINE void normalise(const RowsParams& params) {
  const RowOperands& operands = params.operands;
  const ThreadCoord coord(params);
  RowReducer<Partial> reducer(params, coord);
  Parameters parameters(params, coord);

  for_each_row(params, coord, [&](const RowSlice& slice, const RowInputs& inputs) {
    const RowStatistics row = row_statistics(reducer, inputs.values, slice, params.rule);
    if (!kWritesResults) return;
    if (operands.statistics != nullptr && slice.first <= 0 && slice.width > 0) {
      operands.statistics[slice.row] = row;
    }
    parameters.prepare(operands, slice);
    const MainFragment x = inputs.values.opaque();
    store_result(operands.result, slice, [&](int v, int e) {
      const float scaled = normalised<kConfig.centred>(x.at(v, e), row) * parameters.weight(v, e);
      return kConfig.has_bias ? scaled + parameters.bias(v, e) : scaled;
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
