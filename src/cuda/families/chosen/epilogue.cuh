// How both forward kernels finish a row.
#pragma once

#include "cuda/families/chosen/config.hpp"
#include "cuda/families/decode/epilogue.cuh"

namespace rapt::cuda::chosen {

using decode::PartialStats;

/// Writes the LSE and the statistics for backward, if this lane is the `first` of the row's.
/// `bad` is for the query's list.
template <bool kFloat32>
RAPT_INLINE auto finish_row(const Params& params, const Sequence& sequence, int head, int query,
                            PartialStats totals, bool bad, bool first) {
  if (bad || sequence.index == Sequence::kBad) totals = PartialStats::bad();
  const int row = sequence.q_start + query;
  const decode::OutputRow<kFloat32, Params> out(params, totals, sequence.batch, head, row, first,
                                                sequence.index >= 0);
  const Strided& stats = params.stats;
  if (first && stats.present)
    *stats.at<RowStats>(stats.offset(sequence.batch, head, row)) = out.stats();
  return out;
}

}  // namespace rapt::cuda::chosen
