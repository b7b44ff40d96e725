// Writes the finished dQ, dK and dV of a backward kernel.
#pragma once

#include "cuda/kernels/tiles/ordered_sum.cuh"
#include "cuda/kernels/tiles/schedule.cuh"
#include "cuda/kernels/tiles/store.cuh"

namespace rapt::cuda {

/// The part of an item's dK and dV that one warp holds.
struct KeyPart {
  int row;  ///< Within the sequence.
  Range dk_columns;
  Range dv_columns;
};

/// When several items share a tile of keys, sums dK and dV over them. Returns whether this item now
/// has the whole sum. `thread` counts the `kThreads` that hold the tile.
template <int kKeys, int kThreads, int kDkCount, int kDvCount>
RAPT_INLINE bool sum_over_splits(const GradientSums& sums, const WorkItem& item, int thread,
                                 float (&dk)[kDkCount], float (&dv)[kDvCount]) {
  const int split = ptx::uniform(static_cast<u32>(item.head) % sums.splits);
  const Turn turn =
      Turn::of(split == 0, split == sums.splits - 1, sums.splits, sums.repeatable, split);
  if (ptx::any(item.sequence.index < 0)) return turn.last;

  const i64 number =
      sums.dkv.numbering.of(item.sequence.index, static_cast<u32>(item.sequence.k_start) / kKeys,
                            static_cast<u32>(item.head) / sums.splits, item.tile);
  float* const sum = sums.dkv.sums + number * (kDkCount + kDvCount) * kThreads;
  const SumPart<kThreads> dk_sum(sum, thread);
  const SumPart<kThreads> dv_sum(sum + kDkCount * kThreads, thread);
  wait_for_count(sums.dkv.counters + number, turn.after * (kThreads / ptx::kWarpThreads));
  if (turn.last) {
    dk_sum.template collect<true>(dk);
    dv_sum.template collect<true>(dv);
  } else {
    dk_sum.contribute(dk, turn.first);
    dv_sum.contribute(dv, turn.first);
    report_warp(sums.dkv.counters + number);
  }
  return turn.last;
}

template <Scalar kType, int kDkCount, int kDvCount>
RAPT_INLINE void write_key_gradients(const GradientSums& sums, const ScoreParams& scores,
                                     const WorkItem& item, const KeyPart& part,
                                     const float (&dk)[kDkCount], const float (&dv)[kDvCount],
                                     u32 staging) {
  const Sequence& sequence = item.sequence;
  if (ptx::any(part.row >= sequence.k_rows)) return;
  const int kv_head = static_cast<u32>(item.head) / sums.splits;
  const auto span_of = [&](const Strided& tensor, Range columns) {
    return RowSpan::of(tensor, 2, sequence.batch, kv_head, sequence.k_start, sequence.k_rows,
                       part.row, columns);
  };
  store_fragment<kType>(span_of(sums.dv_out, part.dv_columns), staging, dv,
                        scores.dropout.keep_scale);
  store_fragment<kType>(span_of(sums.dk_out, part.dk_columns), staging, dk, scores.rule.scale);
}

/// Writes a warp's finished rows of dQ.
template <Scalar kType, int kCount>
RAPT_INLINE void write_query_gradient(const GradientSums& sums, const ScoreParams& scores,
                                      const Sequence& sequence, int head, int row, Range columns,
                                      const float (&dq)[kCount], u32 staging) {
  const RowSpan rows = RowSpan::of(sums.dq_out, 2, sequence.batch, head, sequence.q_start,
                                   sequence.q_rows, row, columns);
  store_fragment<kType>(rows, staging, dq, scores.rule.scale);
}

}  // namespace rapt::cuda
