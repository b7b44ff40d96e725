// Each row's greatest score, for callers who ask for it. The softmax's row maximum cannot serve,
// since it is lazy or speculative.
//
// A lane keeps the maximum of its own scores. At the end it raises the result to that atomically,
// from the -inf that passes/fill_rows.cu has left. So split-KV has nothing more to combine, and the
// order of the splits cannot change a bit.
#pragma once

#include "cuda/kernels/tiles/row_stats.cuh"

namespace rapt::cuda {

/// The maximum of `floor`, which is not negative, and a lane's scores in one row. Positive floats
/// are ordered as their bits are, and Hopper has a three-input integer maximum.
template <int kCount>
RAPT_INLINE float positive_max(const float (&scores)[kCount], int half, float floor = 0) {
  int bits[2] = {__float_as_int(floor), 0};
#pragma unroll
  for (int i = 2 * half; i < kCount; i += 4) {
    int& most = bits[i / 4 % 2];
    most = max(most, max(__float_as_int(scores[i]), __float_as_int(scores[i + 1])));
  }
  return __int_as_float(max(bits[0], bits[1]));
}

/// For a lane's two rows. It does nothing unless `kOptions.max_scores`.
template <ScoreOptions kOptions>
class alignas(8) MaxScores {
 public:
  /// The scores are masked, and the softmax has not shifted them yet.
  template <int kCount>
  RAPT_INLINE void add(const float (&scores)[kCount]) {
    if constexpr (kOptions.max_scores) {
      // Arithmetic makes only positive NaNs, which win as integers. A table may hold any.
      const bool are_positive = (__float_as_int(max_[0]) | __float_as_int(max_[1])) >= 0;
      if (kHasMax3 && !kOptions.program.is_custom && !ptx::any(!are_positive)) {
        max_[0] = positive_max(scores, 0, max_[0]);
        max_[1] = positive_max(scores, 1, max_[1]);
        return;
      }
#pragma unroll
      for (int i = 0; i < kCount; ++i) max_[half_of(i)] = ptx::max_nan(max_[half_of(i)], scores[i]);
    }
  }

  /// Raises the result for the lane's row `half`, if that `exists`. It is `query` of the sequence,
  /// and NaN if `bad`. `unit` turns the scores into natural units. All lanes call this together.
  RAPT_INLINE void write_row(const Strided& result, const ScoreParams& params,
                             const Sequence& sequence, int head, int query, int half, bool exists,
                             bool bad, float unit) const {
    float value = ptx::max_nan(max_[half], ptx::shfl_xor(max_[half], 1));
    value = ptx::max_nan(value, ptx::shfl_xor(value, 2)) * unit;
    bad |= sequence.index == Sequence::kBad ||
           (sequence.index >= 0 && has_mask_fault(params, sequence.batch, head));
    ptx::red_max_if(exists && result.present && lane_column(ptx::lane_here()) == 0,
                    result.at<float>(result.offset(sequence.batch, head, sequence.q_start + query)),
                    bad ? kNan : value);
  }

  /// The same for a fragment of one head, which starts at `row` of the sequence.
  RAPT_INLINE void write(const Strided& result, const ScoreParams& params, const Sequence& sequence,
                         int head, int row, float unit) const {
#pragma unroll
    for (int half = 0; kOptions.max_scores && half < 2; ++half) {
      const int query = row + lane_row(ptx::lane_here()) + 8 * half;
      write_row(result, params, sequence, head, query, half, query < sequence.q_rows, false, unit);
    }
  }

  RAPT_INLINE void write(const Strided& result, const ScoreParams& params, const Sequence& sequence,
                         int head, int row) const {
    write(result, params, sequence, head, row, unit_of(params));
  }

  static RAPT_INLINE float unit_of(const ScoreParams& params) {
    return kOptions.scaled ? 1 : params.rule.scale;
  }

 private:
  static constexpr bool kHasMax3 = __CUDA_ARCH__ >= 900;

  float max_[2] = {-kInfinity, -kInfinity};
};

}  // namespace rapt::cuda
