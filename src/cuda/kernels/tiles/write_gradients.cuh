// The accumulators of dK and dV, and the epilogues that write dQ, dK and dV.
#pragma once

#include "cuda/kernels/tiles/ordered_sum.cuh"
#include "cuda/kernels/tiles/schedule.cuh"
#include "cuda/kernels/tiles/store.cuh"

namespace rapt::cuda {

/// Writes a warp's finished rows of dK or of dV, from `row` of the sequence on.
template <Scalar kType, bool kIsDk, int kCount, class Staging>
RAPT_INLINE void write_dkv(const GradientSums& sums, const ScoreParams& scores,
                           const WorkTile& work_tile, int row, Range columns,
                           const float (&values)[kCount], Staging staging) {
  const Sequence& sequence = work_tile.sequence;
  const RowSpan rows = RowSpan::of(kIsDk ? sums.dk_out : sums.dv_out, bytes_of(kType),
                                   sequence.batch, static_cast<u32>(work_tile.head) / sums.splits,
                                   sequence.k_start, sequence.k_rows, row, columns);
  store_fragment<kType>(rows, staging, values,
                        kIsDk ? scores.rule.scale : scores.dropout.keep_scale);
}

/// `QuerySummary::may_be_tiny`, of a sample of a key head's tiles. A whole warp calls it.
RAPT_INLINE bool has_small_inputs(const GradientSums& sums, const Sequence& sequence, int kv_head) {
  if (ptx::any(sequence.q_rows == 0)) return false;
  const u32 lane = ptx::lane_here();
  const int number = sums.number(sequence, kv_head * sums.group + lane % sums.group,
                                 __umulhi(sequence.q_rows, lane << 27));
  const QuerySummary& summary = sums.lse_delta[number].summary;
  while (ptx::any(ptx::ld_acquire(&summary.shifted) < 0)) {
  }
  return ptx::any(summary.may_be_tiny != 0);
}

/// A warp's 16 rows of dK and dV. A gradient that this kernel does not compute has 0 columns.
template <int kDkColumns, int kDvColumns>
struct DkvAccumulator {
  float dk[max(kDkColumns / 2, 1)] = {};
  float dv[max(kDvColumns / 2, 1)] = {};

  /// Under split-Q, sums over the work tiles that have the same keys. Returns whether this one is
  /// the last, and so has the total. `thread` is an index among the `kThreads` that hold the tile.
  template <int kKeys, int kThreads>
  RAPT_INLINE bool reduce_splits(const GradientSums& sums, const WorkTile& work_tile, int thread) {
    u32 kv_head = ptx::uniform(work_tile.head);
    const int split = divmod(kv_head, sums.splits);
    const SumOrder order =
        SumOrder::of(split == 0, split == sums.splits - 1, sums.splits, sums.repeatable, split);
    const Sequence& sequence = work_tile.sequence;
    if (ptx::any(sequence.index < 0)) return order.last();

    const i64 number = sums.dkv.numbering.of(
        sequence.index, static_cast<u32>(sequence.k_start) / kKeys, kv_head, work_tile.tile);
    float* const sum = sums.dkv.sums + number * (kDkColumns + kDvColumns) / 2 * kThreads;
    int* const counter = sums.dkv.counters + number;
    wait_for_count(counter, order.after() * (kThreads / ptx::kWarpThreads));
    const auto reduce = [&](float* at, auto& terms) {
      const bool tiny =
          are_all_tiny(__float_as_uint(terms[0])) && has_small_inputs(sums, sequence, kv_head);
      GlobalAccumulator<kThreads>(at, thread).reduce(terms, order.tiny_if(tiny));
    };
    if constexpr (kDkColumns > 0) reduce(sum, dk);
    if constexpr (kDvColumns > 0) reduce(sum + kDkColumns / 2 * kThreads, dv);
    if (!order.last()) signal_from_warp(counter);
    return order.last();
  }

  /// `row` is the warp's first within the sequence.
  template <Scalar kType, class Staging>
  RAPT_INLINE void write(const GradientSums& sums, const ScoreParams& scores,
                         const WorkTile& work_tile, int row, Range dk_columns, Range dv_columns,
                         Staging staging) const {
    if (ptx::any(row >= work_tile.sequence.k_rows)) return;
    if constexpr (kDvColumns > 0) {
      write_dkv<kType, false>(sums, scores, work_tile, row, dv_columns, dv, staging);
    }
    if constexpr (kDkColumns > 0) {
      write_dkv<kType, true>(sums, scores, work_tile, row, dk_columns, dk, staging);
    }
  }
};

/// Writes a warp's finished rows of dQ.
template <Scalar kType, int kCount, class Staging>
RAPT_INLINE void write_dq(const GradientSums& sums, const ScoreParams& scores,
                          const Sequence& sequence, int head, int row, Range columns,
                          const float (&dq)[kCount], Staging staging) {
  const RowSpan rows = RowSpan::of(sums.dq_out, bytes_of(kType), sequence.batch, head,
                                   sequence.q_start, sequence.q_rows, row, columns);
  store_fragment<kType>(rows, staging, dq, scores.rule.scale);
}

}  // namespace rapt::cuda
