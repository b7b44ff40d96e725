// Finds the short sequences of a varlen batch without a table, so that their kernel need not wait
// for passes/index_sequences.cu, which lists the others.
//
// A sequence is bad if it overlaps any before it, which its own offsets do not show. So every CTA
// checks all the offsets, as that pass does too, and if any is wrong then no sequence is short.
#pragma once

#include "cuda/kernels/static_schedule.hpp"
#include "cuda/kernels/tiles/varlen.cuh"

namespace rapt::cuda {

/// Divides the batch into ranges of sequences, one for every `heads` CTAs, with rows in proportion
/// to those CTAs' load. Leaves this CTA's in `own_sequences`, which is in shared memory. Returns
/// false if there are no short sequences. The whole CTA calls it.
RAPT_INLINE bool find_own_sequences(const BatchLayout& layout, const StaticSchedule& schedule,
                                    u32 heads, Range& own_sequences) {
  const u32 first_block = blockIdx.x / heads * heads;
  const u32 begin = schedule.load_before(first_block);
  const u32 end = schedule.load_before(first_block + heads);
  const u32 total_load = schedule.load_before(gridDim.x);
  const bool one_each = gridDim.x / heads >= static_cast<u32>(layout.sequences);
  constexpr u64 kSequenceCost = 32;  // In rows.
  const Starts first = Starts::of(layout, 0);
  const auto cost_before = [&](int index, Starts starts) {
    const u64 rows = static_cast<u64>(starts.q) - first.q + starts.k - first.k;
    return (one_each ? 0 : rows) + kSequenceCost * index;
  };
  const u64 total = cost_before(layout.sequences, Starts::of(layout, layout.sequences));
  if (threadIdx.x == 0 && end == total_load) own_sequences.end = layout.sequences;
  return offsets_are_sound(layout, [&](int index, Starts own, Starts next) {
    const auto holds = [&](u64 boundary) {
      return cost_before(index, own) * total_load <= boundary &&
             boundary < cost_before(index + 1, next) * total_load;
    };
    if (holds(total * begin)) own_sequences.begin = index;
    if (holds(total * end)) own_sequences.end = index;
  });
}

/// Needs sound offsets. It is empty if its used lengths are bad.
RAPT_INLINE Sequence read_sequence(const BatchLayout& layout, int index) {
  const BatchIndex batch = layout.batch_of(index);
  const OwnedRows q = layout.q.claim(batch, 0, false);
  const OwnedRows k = layout.k.claim(batch, 0, false);
  return layout.sequence(index, q.used, k.used);
}

}  // namespace rapt::cuda
