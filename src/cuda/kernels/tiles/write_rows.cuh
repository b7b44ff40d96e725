// The forward epilogue of a warp's 16 rows: writes O, normalised, the LSE and what backward needs.
#pragma once

#include "cuda/kernels/tiles/max_scores.cuh"
#include "cuda/kernels/tiles/residual.cuh"
#include "cuda/kernels/tiles/schedule.cuh"
#include "cuda/kernels/tiles/softmax.cuh"
#include "cuda/kernels/tiles/store.cuh"

namespace rapt::cuda {

/// Where the results of a warp's rows go, and the scalars that the epilogue needs.
struct alignas(16) RowTargets {
  char* out;
  char* residual;
  RowStats* stats;
  float* lse;
  int rows;  ///< From the first of them to the end of the sequence.
  float scale_log2;
  float sink;
  float scale;  ///< Of the output.

  /// From `row` of the sequence and from `column` on.
  template <Scalar kType, bool kMaskMayFault = true>
  static RAPT_INLINE RowTargets of(const RowResults& results, const ScoreParams& params,
                                   const Sequence& sequence, int head, int row, int column) {
    const auto first = [&](const Strided& tensor) {
      return tensor.offset(sequence.batch, head, sequence.q_start + row);
    };
    // A sink of NaN turns both the output and the LSE of a bad sequence into NaN.
    const float no_sink = sequence.index == Sequence::kBad ? kNan : -kInfinity;
    const bool faulty =
        kMaskMayFault && sequence.index >= 0 && has_mask_fault(params, sequence.batch, head);
    return {.out = results.out.at<char>((first(results.out) + column) * bytes_of(kType)),
            .residual = results.residual.at<char>(first(results.residual) + column),
            .stats = results.stats.at<RowStats>(first(results.stats)),
            .lse = results.lse.at<float>(first(results.lse)),
            .rows = sequence.q_rows - row,
            .scale_log2 = params.scale_log2,
            .sink = faulty                                        ? kNan
                    : params.sinks.present && sequence.index >= 0 ? sink_of(params, head)
                                                                  : no_sink,
            .scale = params.dropout.keep_scale};
  }
};

/// Stores what rounding to `kType` takes from a fragment: see residual.cuh.
template <Scalar kType, class Staging, int kCount>
RAPT_INLINE void store_residuals(const RowSpan& residual, Staging staging,
                                 const float (&out)[kCount]) {
  store_words<ceil_div(kCount, 8) * 2>(residual, staging, [&](int i) {
    const int first = i / 2 * 8 + i % 2 * 2;
    const int second = first + 4 < kCount ? first + 4 : first;
    return residual_word<kType>(out[first], out[first + 1], out[second], out[second + 1]);
  });
}

/// `Pitch` holds the bytes between the residual's rows, which can pass 2^31 if they are heads.
template <Scalar kType, class Pitch = int>
class RowWriter {
 public:
  /// Does everything that does not need O, so construct it while the last GEMM runs.
  template <class Softmax>
  RAPT_INLINE RowWriter(const RowResults& results, const RowTargets& targets, int columns,
                        const Softmax& softmax, bool writes_statistics = true, i64 stats_stride = 1)
      : results_(results),
        out_(targets.out),
        residual_(targets.residual),
        rows_(targets.rows),
        columns_(columns) {
    // The even lanes of a fragment's row finish its upper row, and the odd ones its lower.
    const int lane = ptx::lane_here();
    const int half = lane % 2;
    Row own = finish(softmax.totals_by_parity(half, targets.scale_log2), targets.scale_log2);
    if (ptx::any(targets.sink != -kInfinity))
      own = with_sink(own, targets.sink, targets.scale_log2);
    own.factor *= targets.scale;
    factor_[0] = ptx::shfl(own.factor, lane & ~1);
    factor_[1] = ptx::shfl(own.factor, lane | 1);

    const int row = lane_row(lane) + 8 * half;
    const bool writes = lane % 4 < 2 && row < rows_ && writes_statistics;
    if (results.lse.present) {
      float* const lse = targets.lse + row * results.lse.row;
      ptx::st_global_if(writes, lse, own.lse);
      if (results.lse.column != 0) {
        // Predicated stores, since the warp must not diverge while a wgmma is in flight.
        const LseTerms terms = lse_terms(own.lse, own.stats, targets.scale_log2);
        ptx::st_global_if(writes, lse + results.lse.column, terms.to_maximum);
        ptx::st_global_if(writes, lse + 2 * results.lse.column, terms.log_sum);
      }
    }
    ptx::st_global_v2_if(writes && results.stats.present, targets.stats + row * stats_stride,
                         own.stats.shift, own.stats.offset);
    // Keeps the compiler from sinking this work below the wait for O.
    asm volatile("" : "+l"(out_), "+r"(rows_), "+f"(factor_[0]), "+f"(factor_[1]));
  }

  /// `row` is the warp's first within the sequence.
  RAPT_INLINE RowWriter(const RowResults& results, const ScoreParams& params,
                        const WorkTile& work_tile, int row, Range columns,
                        const OnlineSoftmax<kType>& softmax)
      : RowWriter(results,
                  RowTargets::of<kType>(results, params, work_tile.sequence, work_tile.head, row,
                                        columns.begin),
                  columns.size(), softmax, columns.begin == 0) {}

  /// `out` starts at `column`, a multiple of 16, of those that the constructor was given.
  template <int kCount, class Staging>
  RAPT_INLINE void write(float (&out)[kCount], Staging staging, int column = 0) const {
    if (ptx::any(rows_ <= 0)) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) out[i] *= factor_[half_of(i)];
    constexpr int kBytes = bytes_of(kType);
    const int columns = min(columns_ - column, 2 * kCount);
    store_fragment<kType>(
        {out_ + column * kBytes, results_.out.row * kBytes, rows_, columns * kBytes}, staging, out,
        1);
    if (!results_.residual.present) return;

    const RowSpan residual{residual_ + column, static_cast<Pitch>(results_.residual.row), rows_,
                           round_up(columns, kResidualGroup)};
    store_residuals<kType>(residual, staging, out);
  }

  struct Row {
    float factor;  ///< Normalises the output.
    float lse;
    RowStats stats;
  };

  static RAPT_INLINE float log2_of(float x) {
    return kType == Scalar::float32 ? log2f(x) : ptx::lg2(x);
  }

  static RAPT_INLINE Row finish(RowTotals totals, float scale_log2) {
    RowStats stats = stats_for_max<kType>(totals.max, scale_log2);
    stats.offset += log2_of(totals.sum);  // -inf for an empty row, as its LSE should be.
    return {totals.factor(),
            log_sum_exp(stats, scale_log2),
            {stats.shift, totals.sum == 0 ? kInfinity : stats.offset}};
  }

  static RAPT_INLINE Row with_sink(Row row, float sink, float scale_log2) {
    if (row.lse == -kInfinity) row.stats.offset = -kInfinity;
    const float excess = sink_exponent(sink, row.stats, scale_log2);
    const float gain = log2_of(1 + ptx::ex2(-fabsf(excess)));  // Relative to the larger of the two.
    row.factor *= ptx::ex2(-gain - fmaxf(excess, 0));
    row.lse = fmaf(gain, kLn2, fmaxf(row.lse, sink));
    if (excess > 0) row.stats = stats_from<kType>({sink}, scale_log2);
    row.stats.offset += gain;
    return row;
  }

 private:
  const RowResults& results_;
  char* out_;
  char* residual_;
  int rows_;
  int columns_;
  float factor_[2];
};

}  // namespace rapt::cuda
