// Normalises a warp's 16 rows of output and writes all that forward leaves of them.
#pragma once

#include "cuda/kernels/tiles/residual.cuh"
#include "cuda/kernels/tiles/schedule.cuh"
#include "cuda/kernels/tiles/softmax.cuh"
#include "cuda/kernels/tiles/store.cuh"

namespace rapt::cuda {

template <Scalar kType>
class RowWriter {
 public:
  /// Does all that needs no output, so make it while the last product is running. `row` is the
  /// warp's first within the sequence.
  RAPT_INLINE RowWriter(const RowResults& results, const ScoreParams& params, const WorkItem& item,
                        int row, Range columns, const OnlineSoftmax<kType>& softmax)
      : results_(results), item_(item), row_(row), columns_(columns) {
    // The even lanes of a fragment's row finish its upper row, and the odd ones its lower.
    const int lane = ptx::lane_here();
    const int half = lane % 2;
    const float sums[2] = {softmax.sum(0), softmax.sum(1)};
    Row own = finish(half == 0 ? sums[0] : sums[1], half == 0 ? softmax.max(0) : softmax.max(1),
                     params.to_exponent);
    const Sequence& sequence = item.sequence;
    if (params.sinks.present) {
      const float sink = sink_of(params, item.head);
      if (ptx::any(sequence.index >= 0 && sink != -kInfinity)) {
        own = with_sink(own, sink, params.to_exponent);
      }
    }
    own.factor *= params.dropout.keep_scale;
    factor_[0] = ptx::shfl(own.factor, lane & ~1);
    factor_[1] = ptx::shfl(own.factor, lane | 1);

    const int own_row = row + lane_row(lane) + 8 * half;
    const bool writes = lane % 4 < 2 && own_row < sequence.q_rows && columns.begin == 0;
    const auto element = [&](const Strided& tensor) {
      return tensor.offset(sequence.batch, item.head, sequence.q_start + own_row);
    };
    if (results.lse.present) {
      ptx::st_global_if(writes, results.lse.at<float>(element(results.lse)), own.lse);
    }
    if (results.stats.present) {
      ptx::st_global_v2_if(writes, results.stats.at<RowStats>(element(results.stats)),
                           own.stats.shift, own.stats.offset);
    }
    out_ = span_of(results.out, bytes_of(kType), columns);
    asm volatile("" : "+l"(out_.data), "+r"(out_.rows), "+f"(factor_[0]), "+f"(factor_[1]));
  }

  template <int kCount, class Staging>
  RAPT_INLINE void write(float (&out)[kCount], Staging staging) const {
    if (ptx::any(out_.rows <= 0)) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) out[i] *= factor_[half_of(i)];
    store_fragment<kType>(out_, staging, out, 1);
    if (!results_.residual.present) return;

    const RowSpan residual =
        span_of(results_.residual, 1, {columns_.begin, round_up(columns_.end, kResidualGroup)});
    store_words<ceil_div(kCount, 8) * 2>(residual, staging, [&](int i) {
      const int first = i / 2 * 8 + i % 2 * 2;
      const int second = first + 4 < kCount ? first + 4 : first;
      return residual_word<kType>(out[first], out[first + 1], out[second], out[second + 1]);
    });
  }

  struct Row {
    float factor;  ///< Normalises the output.
    float lse;
    RowStats stats;
  };

  static RAPT_INLINE float log2_of(float x) {
    return kType == Scalar::float32 ? log2f(x) : ptx::lg2(x);
  }

  static RAPT_INLINE Row finish(float sum, float max, float to_exponent) {
    RowStats stats = reference_for<kType>(max, to_exponent);
    stats.offset += log2_of(sum);  // -inf for an empty row, as its LSE should be.
    return {sum == 0 ? 0 : ptx::rcp(sum),
            log_sum_exp(stats, to_exponent),
            {stats.shift, sum == 0 ? kInfinity : stats.offset}};
  }

  static RAPT_INLINE Row with_sink(Row row, float sink, float to_exponent) {
    const float excess = (sink - row.lse) * kLog2E;
    const float gain = log2_of(1 + ptx::ex2(-fabsf(excess)));  // Over the larger of the two.
    row.factor *= ptx::ex2(-gain - fmaxf(excess, 0));
    row.lse = fmaf(gain, kLn2, fmaxf(row.lse, sink));
    if (excess > 0) row.stats = stats_from<kType>(sink, to_exponent);
    row.stats.offset += gain;
    return row;
  }

 private:
  [[nodiscard]] RAPT_INLINE RowSpan span_of(const Strided& tensor, int element_bytes,
                                            Range columns) const {
    const Sequence& sequence = item_.sequence;
    return RowSpan::of(tensor, element_bytes, sequence.batch, item_.head, sequence.q_start,
                       sequence.q_rows, row_, columns);
  }

  const RowResults& results_;
  const WorkItem& item_;
  int row_;
  Range columns_;
  float factor_[2];
  RowSpan out_;
};

}  // namespace rapt::cuda
