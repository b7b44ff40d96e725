// dx = scale * y * (dy - sum(y * dy)). See walk.cuh for the skeleton.
//
// The mask is not read again: where y is 0, so is dx, even if dy is infinite there.
#include "cuda/kernels/rows/walk.cuh"

namespace rapt::cuda {

RAPT_ROWS_KERNEL rapt_softmax_backward(const __grid_constant__ RowsParams params) {
  const Seat seat(params);
  Team<Sum> team(params, seat);

  for_each_row(params, seat, [&](const Frame& frame, const RowInputs& inputs) {
    Sum own;
    for_each_element([&](int p, int e) {
      const float y = inputs.values.at(p, e);
      if (frame.sees(p, e) && y != 0) own.value += y * inputs.dy.at(p, e);
    });

    const Sum row = team.merge(own, frame);
    if (!kWritesResults) return;
    const MainTile values = inputs.values.again();
    const MainTile dy = inputs.dy.again();
    store_result(params.operands.result, frame, [&](int p, int e) {
      const float y = values.at(p, e);
      const float dx = (dy.at(p, e) - row.value) * y * params.rule.scale;
      return frame.sees(p, e) && y != 0 ? dx : 0.0F;
    });
  });
}

}  // namespace rapt::cuda
