// y = softmax(scale * x) over the visible columns of each row. See mainloop.cuh for the structure.
//
// This is online softmax across threads: each exponentiates against its own maximum and rescales at
// the end, so an element costs one exponential and a row one all-reduce.
#include "cuda/kernels/rows/exp_sum.cuh"
#include "cuda/kernels/rows/mainloop.cuh"

namespace rapt::cuda {

RAPT_ROWS_KERNEL rapt_softmax_forward(const __grid_constant__ RowsParams params) {
  const RowOperands& operands = params.operands;
  const ThreadCoord coord(params);
  RowReducer<ExpSum> reducer(params, coord);

  for_each_row(params, coord, [&](const RowSlice& slice, const RowInputs& inputs) {
    RowFragment<Scalar::boolean> mask;
    if constexpr (kConfig.has_mask) {
      mask = load_auxiliary<Scalar::boolean>(row_address<Scalar::boolean>(operands.mask, slice),
                                             operands.mask.column, slice);
    }

    float held[kVectors][kVectorColumns];
    ExpSum own;
    for_each_element([&](int v, int e) {
      const bool visible = slice.is_visible(v, e) && (!kConfig.has_mask || mask.at(v, e));
      held[v][e] = visible ? __fmul_rn(inputs.values.at(v, e), params.rule.scale) : -kInfinity;
      own.maximum = fmaxf(own.maximum, held[v][e]);
    });
    for_each_element([&](int v, int e) {
      held[v][e] = exp_below(held[v][e], own.maximum);
      own.sum += held[v][e];
    });

    const ExpSum row = reducer.all_reduce(own, slice);
    if (!kWritesResults) return;
    const float factor = row.sum == 0 ? 0 : exp_below(own.maximum, row.maximum) * ptx::rcp(row.sum);
    store_result(operands.result, slice, [&](int v, int e) { return held[v][e] * factor; });
  });
}

}  // namespace rapt::cuda
