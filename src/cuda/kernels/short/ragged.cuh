// Finds the short sequences of a ragged batch without a table, so that their kernel need not wait
// for the pass that lists the others.
//
// A sequence is bad if it overlaps any before it, which its own offsets do not show. So every block
// looks at all the offsets, as that pass does too, and if any is wrong then no sequence is short.
#pragma once

#include "cuda/kernels/passes/config.hpp"
#include "cuda/kernels/ptx/warp.cuh"

namespace rapt::cuda {

/// Where a sequence starts on each side, or 0 if that side is not packed.
struct Starts {
  i64 q;
  i64 k;

  static RAPT_INLINE Starts of(const BatchLayout& layout, int index) {
    const auto start = [&](const Strided& offsets) {
      return offsets.present ? offsets.integer(index * offsets.inner) : 0;
    };
    return {start(layout.q.offsets), start(layout.k.offsets)};
  }
};

/// Whether the offsets ascend, within their tensors. The whole block calls it. For each sequence,
/// one thread calls `visit(index, its starts, the next one's)`.
template <class Visit>
RAPT_INLINE bool offsets_are_sound(const BatchLayout& layout, Visit visit) {
  // A thread's sequences are consecutive, so that only its first load has far to go.
  const u32 count = ceil_div<u32>(layout.sequences, blockDim.x);
  const int begin = lesser<u32>(threadIdx.x * count, layout.sequences);
  const int end = lesser<u32>(begin + count, layout.sequences);
  Starts own = Starts::of(layout, begin);
  bool sound = own.q >= 0 && own.k >= 0;
#pragma unroll 1
  for (int index = begin; index < end; ++index) {
    const Starts next = Starts::of(layout, index + 1);
    sound &=
        own.q <= next.q && next.q <= layout.q.rows && own.k <= next.k && next.k <= layout.k.rows;
    visit(index, own, next);
    own = next;
  }
  return __syncthreads_or(!sound) == 0;
}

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
