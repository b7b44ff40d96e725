// y = softmax(scale * x) over the visible columns of each row. See walk.cuh for the skeleton.
//
// A thread takes exponentials against its own maximum and corrects them by one factor at the end,
// so an element costs one exponential and a row one exchange.
#include "cuda/kernels/rows/walk.cuh"

namespace rapt::cuda {
namespace {

/// Subtracting first makes the maximum's own weight exactly 1, however large it is.
RAPT_INLINE float exp_below(float score, float maximum) {
  return ptx::ex2((score - maximum) * kLog2E);
}

struct ExpSum {
  /// Never minus infinity, so that a hidden score minus the maximum is never NaN.
  float maximum = -3.40282347e38F;
  float sum = 0;

  [[nodiscard]] RAPT_INLINE ExpSum then(const ExpSum& other) const {
    const float top = fmaxf(maximum, other.maximum);
    return {top, sum * exp_below(maximum, top) + other.sum * exp_below(other.maximum, top)};
  }
};

}  // namespace

RAPT_ROWS_KERNEL rapt_softmax_forward(const __grid_constant__ RowsParams params) {
  const RowOperands& operands = params.operands;
  const Seat seat(params);
  Team<ExpSum> team(params, seat);

  for_each_row(params, seat, [&](const Frame& frame, const RowInputs& inputs) {
    Tile<Scalar::boolean> mask;
    if constexpr (kConfig.has_mask) {
      mask = load_side<Scalar::boolean>(row_address<Scalar::boolean>(operands.mask, frame),
                                        operands.mask.column, frame);
    }

    float held[kPackets][kPacketColumns];
    ExpSum own;
    for_each_element([&](int p, int e) {
      const bool shown = frame.sees(p, e) && (!kConfig.has_mask || mask.at(p, e));
      held[p][e] = shown ? __fmul_rn(inputs.values.at(p, e), params.rule.scale) : -kInfinity;
      own.maximum = fmaxf(own.maximum, held[p][e]);
    });
    for_each_element([&](int p, int e) {
      held[p][e] = exp_below(held[p][e], own.maximum);
      own.sum += held[p][e];
    });

    const ExpSum row = team.merge(own, frame);
    if (!kWritesResults) return;
    const float factor = row.sum == 0 ? 0 : exp_below(own.maximum, row.maximum) * ptx::rcp(row.sum);
    store_result(operands.result, frame, [&](int p, int e) { return held[p][e] * factor; });
  });
}

}  // namespace rapt::cuda
