// Joins results over some of a row's keys, and finishes the row.
#pragma once

#include "cuda/kernels/decode/config.hpp"
#include "cuda/kernels/tiles/write_rows.cuh"
#include "rules/floats.hpp"

namespace rapt::cuda::decode {

/// Only for the references of the softmax, which are the same in both 16-bit types.
inline constexpr Scalar kHalf = Scalar::float16;

/// Rows are joined and written in quads: this many columns.
inline constexpr int kQuad = 4;

/// The sum of `kCount` results for one row, each over different keys and not yet normalised.
template <int kCount>
class Join {
 public:
  RAPT_INLINE Join(const Weight (&parts)[kCount], float to_exponent) {
    bool bad = false;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      weight_.max = fmaxf(weight_.max, parts[i].max);
      bad |= parts[i].is_bad();
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      factors_[i] = reference_change<kHalf>(parts[i].max, weight_.max, to_exponent);
      weight_.sum = fmaf(parts[i].sum, factors_[i], weight_.sum);
    }
    if (bad) weight_ = Weight::bad();
  }

  [[nodiscard]] RAPT_INLINE Weight weight() const { return weight_; }

  /// `quad_of(i)` is a quad of part i.
  template <class QuadOf>
  [[nodiscard]] RAPT_INLINE float4 quad(QuadOf quad_of) const {
    float4 sum = {};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float4 part = quad_of(i);
      sum = {fmaf(part.x, factors_[i], sum.x), fmaf(part.y, factors_[i], sum.y),
             fmaf(part.z, factors_[i], sum.z), fmaf(part.w, factors_[i], sum.w)};
    }
    return sum;
  }

 private:
  Weight weight_;
  float factors_[kCount];
};

/// Writes the results of a row whose keys are all done. Those of a bad row are NaN.
class FinishedRow {
 public:
  /// Of the threads that share the row, one is the `first`.
  RAPT_INLINE FinishedRow(const Params& params, Weight weight, BatchIndex batch, int head, int row,
                          bool first)
      : out_(params.out.at<u16>(params.out.offset(batch, head, row))), type_(params.out.type) {
    using Writer = RowWriter<kHalf>;
    const ScoreParams& scores = params.scores;
    auto end = Writer::finish(weight.sum, weight.max, scores.to_exponent);
    const float sink = scores.sinks.present ? sink_of(scores, head) : -kInfinity;
    if (sink != -kInfinity) end = Writer::with_sink(end, sink, scores.to_exponent);
    if (weight.is_bad()) end.factor = end.lse = kNan;
    if (params.lse.present && first) {
      *params.lse.at<float>(params.lse.offset(batch, head, row)) = end.lse;
    }
    factor_ = end.factor * scores.dropout.keep_scale;
    if (params.v.type == Scalar::bfloat16) factor_ /= kUnitWeight<Scalar::bfloat16>;
    if (params.descale[2].present) {
      factor_ *= descale_at(params.descale[2], batch, static_cast<u32>(head) / params.group);
    }
  }

  RAPT_INLINE void write(int column, float4 quad) const {
    *reinterpret_cast<uint2*>(out_ + column) = {pack(quad.x, quad.y), pack(quad.z, quad.w)};
  }

 private:
  [[nodiscard]] RAPT_INLINE u32 pack(float low, float high) const {
    return type_ == Scalar::float16 ? ptx::pack<Scalar::float16>(low * factor_, high * factor_)
                                    : ptx::pack<Scalar::bfloat16>(low * factor_, high * factor_);
  }

  u16* out_;
  Scalar type_;
  float factor_;
};

}  // namespace rapt::cuda::decode
