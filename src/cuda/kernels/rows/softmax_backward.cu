// dx = scale * y * (dy - sum(y * dy)). See mainloop.cuh for the structure.
//
// The mask is not read again: where y is 0, so is dx, even if dy is infinite there.
#include "cuda/kernels/rows/mainloop.cuh"

namespace rapt::cuda {

struct Sum {
  float value = 0;

  [[nodiscard]] RAPT_INLINE Sum combine(const Sum& other) const { return {value + other.value}; }
};

RAPT_ROWS_KERNEL rapt_softmax_backward(const __grid_constant__ RowsParams params) {
  const ThreadCoord coord(params);
  RowReducer<Sum> reducer(params, coord);

  for_each_row(params, coord, [&](const RowSlice& slice, const RowInputs& inputs) {
    Sum own;
    for_each_element([&](int v, int e) {
      const float y = inputs.values.at(v, e);
      if (slice.is_visible(v, e) && y != 0) own.value += y * inputs.dy.at(v, e);
    });

    const Sum row = reducer.all_reduce(own, slice);
    if (!kWritesResults) return;
    const MainFragment values = inputs.values.opaque();
    const MainFragment dy = inputs.dy.opaque();
    store_result(params.operands.result, slice, [&](int v, int e) {
      const float y = values.at(v, e);
      const float dx = (dy.at(v, e) - row.value) * y * params.rule.scale;
      return slice.is_visible(v, e) && y != 0 ? dx : 0.0F;
    });
  });
}

}  // namespace rapt::cuda
