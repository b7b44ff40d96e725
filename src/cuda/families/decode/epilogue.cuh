// What both decode kernels end with: combining a row's partial softmaxes, and writing the row.
#pragma once

#include "cuda/families/decode/config.hpp"
#include "cuda/kernels/tiles/combine.cuh"
#include "cuda/kernels/tiles/write_rows.cuh"
#include "rules/floats.hpp"

namespace rapt::cuda::decode {

/// The type for the row statistics, which are the same in both 16-bit types.
template <bool kFloat32>
inline constexpr Scalar kStatsType = kFloat32 ? Scalar::float32 : Scalar::float16;

/// A thread combines and writes a row in quads: this many adjacent columns.
inline constexpr int kQuad = 4;

/// Combines partial softmaxes into `stats`, which are bad if any of theirs are.
template <bool kFloat32, int kCount>
struct RowCombiner : Combiner<kStatsType<kFloat32>, kCount> {
  RAPT_INLINE RowCombiner(const PartialStats (&partials)[kCount], float scale_log2)
      : Combiner<kStatsType<kFloat32>, kCount>(partials, scale_log2), stats{this->max, this->sum} {
    bool bad = false;
#pragma unroll
    for (int i = 0; i < kCount; ++i) bad |= partials[i].is_bad();
    if (bad) stats = PartialStats::bad();
  }

  PartialStats stats;
};

/// Scales and writes a row that `Combiner` has left, and its LSE. Those of a bad row are NaN.
template <bool kFloat32, class Targets = Params>
class OutputRow {
 public:
  /// Of the threads that share the row, the `first` writes the LSE. A row that no sequence
  /// uses has neither a sink nor a mask.
  RAPT_INLINE OutputRow(const Targets& params, PartialStats stats, BatchIndex batch, int head,
                        int row, bool first, bool is_used = true)
      : params_(params),
        start_(params.out.offset(batch, head, row)),
        residual_(params.residual.template at<u8>(params.residual.offset(batch, head, row))) {
    using Writer = RowWriter<kStatsType<kFloat32>>;
    const ScoreParams& scores = params.scores;
    const float divisor = kFloat32 ? stats.sum * inverse_headroom(headroom(stats.sum)) : 1;
    auto end = Writer::finish({stats.max, stats.sum, divisor}, scores.scale_log2);
    const float sink = is_used && scores.sinks.present ? sink_of(scores, head) : -kInfinity;
    if (sink != -kInfinity) end = Writer::with_sink(end, sink, scores.scale_log2);
    if (stats.is_bad() || (is_used && has_mask_fault(scores, batch, head)))
      end.factor = end.lse = kNan;
    stats_ = end.lse >= -kInfinity ? end.stats : RowStats{0, kNan};  // False only for NaN.
    if (params.lse.present && first) {
      lse_terms(end.lse, end.stats, scores.scale_log2)
          .store(params.lse.template at<float>(params.lse.offset(batch, head, row)),
                 params.lse.column);
    }
    factor_ = end.factor * scores.dropout.keep_scale;
    if (params.descale[2].present) {
      factor_ *= descale_at(params.descale[2], batch, static_cast<u32>(head) / params.group);
    }
  }

  [[nodiscard]] RAPT_INLINE float factor() const { return factor_; }
  [[nodiscard]] RAPT_INLINE RowStats stats() const { return stats_; }

  RAPT_INLINE void write(int column, float4 quad) const {
    quad = {quad.x * factor_, quad.y * factor_, quad.z * factor_, quad.w * factor_};
    if constexpr (kFloat32) {
      *reinterpret_cast<float4*>(params_.out.template at<float>(start_ + column)) = quad;
    } else if (params_.out.type == Scalar::float16) {
      store<Scalar::float16>(column, quad);
    } else {
      store<Scalar::bfloat16>(column, quad);
    }
  }

 private:
  template <Scalar kType>
  RAPT_INLINE void store(int column, float4 quad) const {
    *reinterpret_cast<uint2*>(params_.out.template at<u16>(start_ + column)) = {
        ptx::pack<kType>(quad.x, quad.y), ptx::pack<kType>(quad.z, quad.w)};
    if (!params_.residual.present) return;
    const u32 bytes = residual_word<kType>(quad.x, quad.y, quad.z, quad.w);
    *reinterpret_cast<u16*>(residual_ + residual_place(column)) = static_cast<u16>(bytes);
    *reinterpret_cast<u16*>(residual_ + residual_place(column + 2)) = static_cast<u16>(bytes >> 16);
  }

  const Targets& params_;
  i64 start_;  ///< Of the row in the output.
  u8* residual_;
  float factor_;
  RowStats stats_;
};

}  // namespace rapt::cuda::decode
