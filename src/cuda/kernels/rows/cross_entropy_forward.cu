// The loss of each row: see rules/cross_entropy.hpp for the formula, and logits.cuh for the walk.
//
// Each thread keeps an online softmax over its own columns, and a row takes one all-reduce.
#include "cuda/kernels/rows/logits.cuh"

namespace rapt::cuda {
namespace {

static_assert(kConfig.pass == RowPass::single);

/// An `ExpSum` with the further sums of label smoothing, which `ClassSums` describes.
struct SmoothedSum {
  ExpSum exps;
  float gaps = 0;
  float weights = 0;

  [[nodiscard]] RAPT_INLINE SmoothedSum combine(const SmoothedSum& other) const {
    const ExpSum both = exps.combine(other.exps);
    return {both, gaps_below(both.maximum) + other.gaps_below(both.maximum),
            weights + other.weights};
  }
  /// The maximum of no columns may be infinitely far below `top`.
  [[nodiscard]] RAPT_INLINE float gaps_below(float top) const {
    return weights == 0 ? gaps : gaps + weights * (top - exps.maximum);
  }
};

RAPT_INLINE ClassSums class_sums(const ExpSum& row) { return {row.maximum, row.sum}; }
RAPT_INLINE ClassSums class_sums(const SmoothedSum& row) {
  return {row.exps.maximum, row.exps.sum, row.gaps, row.weights};
}

/// If `kFull`, all the thread's elements are in the row.
template <bool kFull>
RAPT_INLINE auto partial_of(const Segment& segment, const RowSlice& slice, const LossRule& rule) {
  float z[kVectors][kVectorColumns];
  ExpSum exps;
  for_each_element([&](int v, int e) {
    z[v][e] = kFull || slice.is_visible(v, e) ? Logit(segment.logit(v, e), rule).z : -kInfinity;
    exps.maximum = fmaxf(exps.maximum, z[v][e]);
  });
  for_each_element([&](int v, int e) { exps.sum += exp_below(z[v][e], exps.maximum); });
  if constexpr (kConfig.loss.smoothing) {
    SmoothedSum own{exps};
    for_each_element([&](int v, int e) {
      if (!kFull && !slice.is_visible(v, e)) return;
      own.gaps += segment.weight(v, e) * (exps.maximum - z[v][e]);
      own.weights += segment.weight(v, e);
    });
    return own;
  } else {
    return exps;
  }
}

}  // namespace

RAPT_ROWS_KERNEL rapt_cross_entropy_forward(const __grid_constant__ LossParams params) {
  const LossRule& rule = params.rule;
  const ThreadCoord coord(params.rows);
  const RowSlice start(params.rows, coord, coord.first_position());
  const Target target = target_of(params, start);
  const bool counted = target.kind == Target::Kind::counted;

  using Partial = decltype(partial_of<true>(Segment(params, start), start, rule));
  Partial own;
  if (counted) {
    for_each_segment(params, start, [&](const RowSlice& slice) {
      const Segment segment(params, slice);
      const bool full =
          slice.first >= 0 && slice.start(kVectors - 1) + kVectorColumns <= slice.width;
      own = own.combine(full ? partial_of<true>(segment, slice, rule)
                             : partial_of<false>(segment, slice, rule));
    });
  }
  const ClassSums sums = class_sums(RowReducer<Partial>(params.rows, coord).all_reduce(own, start));
  if (coord.thread != 0 || start.row >= params.rows.rule.rows) return;

  float loss = LossRule::fill_of(target);
  if (counted) {
    const RowTensor& logits = params.rows.operands.values;
    const float x = float_at({.data = logits.data, .type = kConfig.type},
                             logits.rows(start.row) + target.index * logits.column);
    loss = rule.finish_row(start.row, target, Logit(x, rule).z, sums, logf(sums.sum));
  }
  if (rule.reduces) {
    params.terms[start.row] = {loss, target.weight};
  } else {
    rule.loss_at(start.row) = loss;
  }
}

}  // namespace rapt::cuda
