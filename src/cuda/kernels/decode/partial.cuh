// Attention over some of a row's keys, and how two of those join.
#pragma once

#include "cuda/kernels/decode/config.hpp"
#include "cuda/kernels/tiles/write_rows.cuh"
#include "rules/floats.hpp"

namespace rapt::cuda::decode {

/// Only for the references of the softmax, which are the same in both 16-bit types.
inline constexpr Scalar kHalf = Scalar::float16;

/// Four columns of one row, not yet normalised.
struct Partial {
  static constexpr int kColumns = 4;
  static constexpr float kBad = -1;

  Weight weight;
  float4 values = {};

  /// Joins `kCount` in one step, so that each is scaled once.
  template <int kCount>
  static RAPT_INLINE Partial joined(const Partial (&parts)[kCount], float to_exponent) {
    Partial all;
    bool bad = false;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      all.weight.max = fmaxf(all.weight.max, parts[i].weight.max);
      bad |= parts[i].weight.sum < 0;
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const Partial& part = parts[i];
      const float factor = reference_change<kHalf>(part.weight.max, all.weight.max, to_exponent);
      all.weight.sum = fmaf(part.weight.sum, factor, all.weight.sum);
      all.values = {
          fmaf(part.values.x, factor, all.values.x), fmaf(part.values.y, factor, all.values.y),
          fmaf(part.values.z, factor, all.values.z), fmaf(part.values.w, factor, all.values.w)};
    }
    if (bad) all.weight.sum = kBad;
    return all;
  }

  /// Leaves it for the merge.
  RAPT_INLINE void park(const Params& params, i64 row, int column) const {
    if (column == 0) params.parts.weights[row] = weight;
    *reinterpret_cast<float4*>(params.parts.values + row * params.value_dim + column) = values;
  }

  static RAPT_INLINE Partial parked(const Params& params, i64 row, int column) {
    const float2 weight = __ldcg(reinterpret_cast<const float2*>(params.parts.weights + row));
    const float* const values = params.parts.values + row * params.value_dim + column;
    return {{weight.x, weight.y}, __ldcg(reinterpret_cast<const float4*>(values))};
  }

  /// Writes the results, given that it covers all the keys. Those of a bad row are the same as if
  /// no sequence used it.
  RAPT_INLINE void finish(const Params& params, BatchIndex batch, int head, int row,
                          int column) const {
    using Writer = RowWriter<kHalf>;
    const ScoreParams& scores = params.scores;
    const bool bad = weight.sum < 0;
    auto end = Writer::finish(weight.sum, weight.max, scores.to_exponent);
    const float sink = scores.sinks.present ? sink_of(scores, head) : -kInfinity;
    if (sink != -kInfinity) end = Writer::with_sink(end, sink, scores.to_exponent);
    if (params.lse.present && column == 0) {
      *params.lse.at<float>(params.lse.offset(batch, head, row)) = bad ? -kInfinity : end.lse;
    }
    float factor = end.factor * scores.dropout.keep_scale;
    if (params.descale[2].present) {
      factor *= descale_at(params.descale[2], batch, static_cast<u32>(head) / params.group);
    }
    const auto pack = [&](float low, float high) -> u32 {
      if (bad) return 0;
      return params.out.type == Scalar::float16
                 ? ptx::pack<Scalar::float16>(low * factor, high * factor)
                 : ptx::pack<Scalar::bfloat16>(low * factor, high * factor);
    };
    *reinterpret_cast<uint2*>(params.out.at<u16>(params.out.offset(batch, head, row) + column)) = {
        pack(values.x, values.y), pack(values.z, values.w)};
  }
};

}  // namespace rapt::cuda::decode
