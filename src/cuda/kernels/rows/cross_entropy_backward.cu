// The gradient of the logits: see rules/cross_entropy.hpp for the formula, and logits.cuh for the
// walk. With what forward saved, each element stands alone, so several CTAs can share a long row.
#include "cuda/kernels/rows/logits.cuh"

namespace rapt::cuda {

RAPT_ROWS_KERNEL rapt_cross_entropy_backward(const __grid_constant__ LossParams params) {
  const LossRule& rule = params.rule;
  const RowTensor& result = params.rows.operands.result;
  const ThreadCoord coord(params.rows);
  const RowSlice start(params.rows, coord, coord.first_position());
  const Target target = target_of(params, start);

  if (target.kind != Target::Kind::counted) {
    const float fill = LossRule::fill_of(target);
    for_each_segment(params, start, [&](const RowSlice& slice) {
      store_result(result, slice, [&](int /*v*/, int /*e*/) { return fill; });
    });
    return;
  }

  const RowGradient gradient = rule.gradient_of(start.row, target);
  for_each_segment(params, start, [&](const RowSlice& slice) {
    const Segment segment(params, slice);
    const int ahead = target.index - slice.first;
    store_result(result, slice, [&](int v, int e) {
      const Logit logit(segment.logit(v, e), rule);
      float smoothed = ahead == slice.start(v) - slice.first + e ? gradient.on_target : 0;
      if (kConfig.loss.smoothing) smoothed += rule.spread * segment.weight(v, e);
      return gradient.of(exp_below(logit.z, gradient.saved.maximum), smoothed) * logit.slope;
    });
  });
}

}  // namespace rapt::cuda
