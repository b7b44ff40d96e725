// What the two cross-entropy kernels share.
//
// Neither needs a whole row at once, so a thread walks along its row one segment at a time, and
// rows of any width are read once. A row whose target is ignored is not read at all.
#pragma once

#include "cuda/kernels/rows/cross_entropy_config.hpp"
#include "cuda/kernels/rows/exp_sum.cuh"
#include "cuda/kernels/rows/mainloop.cuh"
#include "cuda/kernels/tiles/tanh.cuh"

namespace rapt::cuda {

static_assert(kStages == 0 && kCluster == 1);

/// A logit after any softcap, and the derivative of that.
struct Logit {
  float z;
  float slope = 1;

  /// The product is rounded by itself, so that every use of a logit finds the same bits.
  RAPT_INLINE Logit(float x, const LossRule& rule) : z(x) {
    if constexpr (kConfig.loss.softcap) {
      const float t = any_tanh(__fmul_rn(x, rule.inverse_softcap));
      z = __fmul_rn(t, rule.softcap);
      slope = 1 - t * t;
    }
  }
};

/// A thread's part of one segment of a row.
class Segment {
 public:
  RAPT_INLINE Segment(const LossParams& params, const RowSlice& slice)
      : logits_(load_main<kConfig.elementwise.values>(params.rows.operands.values, slice)) {
    if constexpr (kConfig.has_weight) {
      const RowTensor& weight = params.rule.weight;
      weights_ =
          load_auxiliary<kConfig.weight_type>(static_cast<u8*>(weight.data), weight.column, slice);
    }
  }

  [[nodiscard]] RAPT_INLINE float logit(int v, int e) const { return logits_.at(v, e); }
  /// For label smoothing.
  [[nodiscard]] RAPT_INLINE float weight(int v, int e) const {
    return kConfig.has_weight ? weights_.at(v, e) : 1.0F;
  }

 private:
  MainFragment logits_;
  RowFragment<kConfig.weight_type> weights_;
};

/// Calls `body(slice)` for each of this CTA's segments in which the thread has columns.
template <class Body>
RAPT_INLINE void for_each_segment(const LossParams& params, RowSlice slice, Body body) {
  const int step = params.rows.segments * kConfig.segment_columns();
#pragma unroll 1
  for (; slice.first < slice.width; slice.first += step) body(slice);
}

/// Reports a bad target. A row past the last is ignored.
RAPT_INLINE Target target_of(const LossParams& params, const RowSlice& slice) {
  if (slice.row >= params.rows.rule.rows) return {};
  const Target target = params.rule.target_of(slice.row);
  if (target.kind == Target::Kind::bad && slice.first <= 0) *params.status = 1;
  return target;
}

}  // namespace rapt::cuda
