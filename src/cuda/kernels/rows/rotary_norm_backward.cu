// The backward pass of rotary.cu with a norm: dy is turned back, and then goes through the formula
// of norm_backward.cu. A head is short, so its deviation is measured again and not saved.
#include "cuda/kernels/rows/partial_sums.cuh"
#include "cuda/kernels/rows/rotation.cuh"
#include "cuda/kernels/rows/statistics.cuh"

namespace rapt::cuda {

static_assert(kConfig.pass == RowPass::single);

RAPT_ROWS_KERNEL rapt_rotary_norm_backward(const __grid_constant__ RotaryParams params) {
  const RowOperands& operands = params.rows.operands;
  const RowRule& rule = params.rows.rule;
  const ThreadCoord coord(params.rows);
  // It takes the projection too, which is also a plain sum. A second reducer would not know which
  // buffer of shared memory is free.
  RowReducer<Squares> reducer(params.rows, coord);
  Parameters parameters(params.rows, coord);
  Columns dweight = {};

  for_each_row(params.rows, coord, [&](const RowSlice& slice, const RowInputs& inputs) {
    const Rotation rotation(params, slice);
    const Partners<kConfig.type, kConfig.elementwise.dy> partners(rotation, operands.dy,
                                                                  operands.dy.rows(slice.row));
    parameters.prepare(operands, slice);
    const float scale =
        rotation.unless_bad(row_statistics(reducer, inputs.values, slice, rule).inverse_deviation);

    Columns g;
    float projection = 0;
    for_each_element([&](int v, int e) {
      const float dy =
          rotation.turned(v, e, inputs.dy.at(v, e), [&] { return partners.at(inputs.dy, v, e); });
      g[v][e] = dy * parameters.weight(v, e);
      if (!slice.is_visible(v, e)) return;
      const float n = inputs.values.at(v, e) * scale;
      projection += g[v][e] * n;
      dweight[v][e] += dy * n;
    });

    const float slope =
        reducer.all_reduce({projection}, slice).squares * ptx::rcp(static_cast<float>(rule.width));
    store_result(operands.result, slice, [&](int v, int e) {
      return (g[v][e] - inputs.values.at(v, e) * scale * slope) * scale;
    });
  });

  if constexpr (kConfig.weight_gradient) {
    ptx::launch_dependents();
    write_sums(dweight, params.rows.weight_sums, params.rows, coord);
  }
}

}  // namespace rapt::cuda
