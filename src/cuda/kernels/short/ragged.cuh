// Finds the short sequences of a ragged batch without a table, so that their kernel need not wait
// for the pass that lists the others.
//
// A sequence is bad if it overlaps any before it, which its own offsets do not show. So every block
// looks at all the offsets, as that pass does too, and if any is wrong then no sequence is short.
#pragma once

#include "cuda/kernels/tiles/offsets.cuh"

namespace rapt::cuda {

/// Cuts the batch into `shares` runs of sequences with about as many rows, and leaves one of them
/// in `run`, which is in shared memory. Returns false if there are no short sequences. The whole
/// block calls it.
RAPT_INLINE bool find_run(const BatchLayout& layout, u32 share, u32 shares, Range& run) {
  constexpr u64 kSequenceCost = 32;  // In rows.
  const Starts first = Starts::of(layout, 0);
  const auto cost_before = [&](int index, Starts starts) {
    const u64 rows = static_cast<u64>(starts.q) - first.q + starts.k - first.k;
    return (shares < static_cast<u32>(layout.sequences) ? rows : 0) + kSequenceCost * index;
  };
  const u64 total = cost_before(layout.sequences, Starts::of(layout, layout.sequences));
  if (threadIdx.x == 0 && share == shares - 1) run.end = layout.sequences;
  return offsets_are_sound(layout, [&](int index, Starts own, Starts next) {
    const auto holds = [&](u64 cut) {
      return cost_before(index, own) * shares <= cut && cut < cost_before(index + 1, next) * shares;
    };
    if (holds(total * share)) run.begin = index;
    if (holds(total * (share + 1))) run.end = index;
  });
}

/// Needs sound offsets. It is empty if its used lengths are bad.
RAPT_INLINE Sequence read_sequence(const BatchLayout& layout, int index) {
  const BatchIndex batch = layout.batch_of(index);
  const Claim q = layout.q.claim(batch, 0, false);
  const Claim k = layout.k.claim(batch, 0, false);
  return layout.sequence(index, q.used, k.used);
}

}  // namespace rapt::cuda
