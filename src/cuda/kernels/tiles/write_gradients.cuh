// Holds a backward work item's dK and dV, and writes finished gradients.
#pragma once

#include "cuda/kernels/tiles/ordered_sum.cuh"
#include "cuda/kernels/tiles/schedule.cuh"
#include "cuda/kernels/tiles/store.cuh"

namespace rapt::cuda {

/// A warp's 16 rows of dK and dV. A gradient that this kernel does not make has 0 columns.
template <int kDkColumns, int kDvColumns>
struct KeyGradients {
  float dk[greater(kDkColumns / 2, 1)] = {};
  float dv[greater(kDvColumns / 2, 1)] = {};

  /// When several items share a tile of keys, sums over them. Returns whether this item now has
  /// the whole sum. `thread` counts the `kThreads` that hold the tile.
  template <int kKeys, int kThreads>
  RAPT_INLINE bool join_splits(const GradientSums& sums, const WorkItem& item, int thread) {
    u32 kv_head = ptx::uniform(item.head);
    const int split = peel(kv_head, sums.splits);
    const Turn turn =
        Turn::of(split == 0, split == sums.splits - 1, sums.splits, sums.repeatable, split);
    const Sequence& sequence = item.sequence;
    if (ptx::any(sequence.index < 0)) return turn.last();

    const i64 number = sums.dkv.numbering.of(
        sequence.index, static_cast<u32>(sequence.k_start) / kKeys, kv_head, item.tile);
    float* const sum = sums.dkv.sums + number * (kDkColumns + kDvColumns) / 2 * kThreads;
    int* const counter = sums.dkv.counters + number;
    wait_for_count(counter, turn.after() * (kThreads / ptx::kWarpThreads));
    if constexpr (kDkColumns > 0) SumPart<kThreads>(sum, thread).join(dk, turn);
    if constexpr (kDvColumns > 0) {
      SumPart<kThreads>(sum + kDkColumns / 2 * kThreads, thread).join(dv, turn);
    }
    if (!turn.last()) report_warp(counter);
    return turn.last();
  }

  /// `row` is the warp's first within the sequence.
  template <Scalar kType>
  RAPT_INLINE void write(const GradientSums& sums, const ScoreParams& scores, const WorkItem& item,
                         int row, u32 staging) const {
    const Sequence& sequence = item.sequence;
    if (ptx::any(row >= sequence.k_rows)) return;
    const int kv_head = static_cast<u32>(item.head) / sums.splits;
    const auto span_of = [&](const Strided& tensor, int columns) {
      return RowSpan::of(tensor, 2, sequence.batch, kv_head, sequence.k_start, sequence.k_rows, row,
                         {0, columns});
    };
    if constexpr (kDvColumns > 0) {
      store_fragment<kType>(span_of(sums.dv_out, kDvColumns), staging, dv,
                            scores.dropout.keep_scale);
    }
    if constexpr (kDkColumns > 0) {
      store_fragment<kType>(span_of(sums.dk_out, kDkColumns), staging, dk, scores.rule.scale);
    }
  }
};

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
