// y = rotate(x / rms(x) * weight), where the norm and its weight are optional. A row is one head.
// See mainloop.cuh for the structure, and rotation.cuh for how a channel finds its partner.
#include "cuda/kernels/rows/rotation.cuh"
#include "cuda/kernels/rows/statistics.cuh"

namespace rapt::cuda {

static_assert(kConfig.pass == RowPass::single && kStages == 0);

RAPT_ROWS_KERNEL rapt_rotary(const __grid_constant__ RotaryParams params) {
  const RowOperands& operands = params.rows.operands;
  const ThreadCoord coord(params.rows);
  RowReducer<Squares> reducer(params.rows, coord);

  for_each_row(params.rows, coord, [&](const RowSlice& slice, const RowInputs& inputs) {
    const Rotation rotation(params, slice);
    const Partners<kConfig.type, kConfig.elementwise.values> partners(
        rotation, operands.values, operands.values.rows(slice.row));

    float scale = 1;
    if constexpr (kRotary.normalises) {
      scale = row_statistics(reducer, inputs.values, slice, params.rows.rule).inverse_deviation;
    }
    scale = rotation.unless_bad(scale);
    const MainFragment x = inputs.values.opaque();

    if constexpr (kConfig.has_weight) {
      const auto weight = load_auxiliary<kConfig.weight_type>(
          static_cast<u8*>(operands.weight.data), operands.weight.column, slice);
      const Partners<kConfig.weight_type, kConfig.elementwise.auxiliary> weight_partners(
          rotation, operands.weight, 0);
      store_result(operands.result, slice, [&](int v, int e) {
        return rotation.turned(v, e, x.at(v, e) * scale * weight.at(v, e), [&] {
          return partners.at(x, v, e) * scale * weight_partners.at(weight, v, e);
        });
      });
    } else {
      store_result(operands.result, slice, [&](int v, int e) {
        return rotation.turned(v, e, x.at(v, e) * scale,
                               [&] { return partners.at(x, v, e) * scale; });
      });
    }
  });
}

}  // namespace rapt::cuda
