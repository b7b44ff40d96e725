// Goes through the sequences of a varlen batch: prefix scans over them, checks of their offsets and
// lengths, and NaN for the bad ones.
#pragma once

#include "cuda/kernels/ptx/warp.cuh"
#include "rules/sequence.hpp"
#include "rules/strided.hpp"

namespace rapt::cuda {

template <class T>
struct BlockScan {
  T before;  ///< Over the earlier threads.
  T total;   ///< Over all threads.
};

/// An exclusive scan over the threads of a CTA, which all call it. 0 must be the identity of
/// `reduce`. `warp_totals` is in shared memory, and is free again on return.
template <class T, int kWarps, class Reduce>
RAPT_INLINE BlockScan<T> block_scan(T value, T (&warp_totals)[kWarps], Reduce reduce) {
  value = ptx::scan_through_lane(value, reduce);
  if (ptx::lane() == ptx::kWarpThreads - 1) warp_totals[threadIdx.x / ptx::kWarpThreads] = value;
  value = __shfl_up_sync(ptx::kAllLanes, value, 1);
  BlockScan<T> scan{ptx::lane() == 0 ? 0 : value, 0};
  __syncthreads();
#pragma unroll 4
  for (int warp = 0; warp < kWarps; ++warp) {
    if (warp == threadIdx.x / ptx::kWarpThreads) scan.before = reduce(scan.before, scan.total);
    scan.total = reduce(scan.total, warp_totals[warp]);
  }
  __syncthreads();
  return scan;
}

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

/// Whether the offsets ascend and stay within their tensors. The whole CTA calls it. For each
/// sequence, one thread calls `visit(index, its starts, the next one's)`.
template <class Visit>
RAPT_INLINE bool offsets_are_sound(const BatchLayout& layout, Visit visit) {
  // A thread's sequences are consecutive, so that its later loads hit the cache.
  const u32 count = ceil_div<u32>(layout.sequences, blockDim.x);
  const int begin = min<u32>(threadIdx.x * count, layout.sequences);
  const int end = min<u32>(begin + count, layout.sequences);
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

/// One thread's query rows or key rows: a sequence, and the unused rows before and after it.
struct Segments {
  Sequence sequence;
  OwnedRows owned;

  /// Offsets leave no gaps, so any rows before a sequence but the first are a bad one's.
  [[nodiscard]] RAPT_INLINE Range bad_rows() const {
    if (owned.bad) return owned.all;
    return {owned.all.begin, sequence.index > 0 ? owned.used.begin : owned.all.begin};
  }

  /// Calls `visit(sequence, rows, other_rows)` for each of the three segments that has rows.
  template <class Visit>
  RAPT_INLINE void for_each(bool keys, Visit visit) const {
    if (!owned.used.empty()) {
      visit(sequence, owned.used.size(), keys ? sequence.q_rows : sequence.k_rows);
    }
#pragma unroll 1
    for (int side = 0; side < 2; ++side) {
      const Range rows = side == 0 ? Range{owned.all.begin, owned.used.begin}
                                   : Range{owned.used.end, owned.all.end};
      if (rows.empty()) continue;
      const bool bad = bad_rows().contains(rows.begin);
      const Sequence unused{.index = bad ? Sequence::kBad : Sequence::kUnused,
                            .batch = sequence.batch,
                            .q_start = rows.begin,
                            .q_rows = keys ? 0 : rows.size(),
                            .k_start = rows.begin,
                            .k_rows = keys ? rows.size() : 0};
      visit(unused, rows.size(), 0);
    }
  }
};

/// Reads sequence `index`, if there is one. Neighbouring threads call it on consecutive sequences.
/// `max_before(side, reach)` is an exclusive prefix maximum over them, for q (side 0) or k.
template <class MaxBefore>
RAPT_INLINE Segments read_segments(const BatchLayout& layout, bool keys, int index, int* status,
                                   MaxBefore&& max_before) {
  const bool exists = index < layout.sequences;
  const BatchIndex batch = layout.batch_of(index);
  const int q_reach = exists ? layout.q.reach(batch) : 0;
  const int k_reach = exists ? layout.k.reach(batch) : 0;
  const int q_floor = max_before(0, q_reach);
  const int k_floor = max_before(1, k_reach);
  if (!exists) return {};

  OwnedRows q = layout.q.claim(batch, q_floor, index == layout.sequences - 1);
  OwnedRows k = layout.k.claim(batch, k_floor, index == layout.sequences - 1);
  if (q.bad || k.bad) {
    *status = 1;
    q = {q.all, {q.all.begin, q.all.begin}, true};
    k = {k.all, {k.all.begin, k.all.begin}, true};
  }
  return {layout.sequence(index, q.used, k.used), keys ? OwnedRows(k) : OwnedRows(q)};
}

/// `max_before` for a CTA that goes through the sequences in rounds, one for each thread.
template <int kWarps>
struct BlockReach {
  int (&warp_totals)[kWarps];
  int reach[2] = {};  ///< The furthest offset in earlier rounds, in q and in k.

  RAPT_INLINE int operator()(int side, int own) {
    const auto scan = block_scan(own, warp_totals, max<int>);
    const int before = max(reach[side], scan.before);
    reach[side] = max(reach[side], scan.total);
    return before;
  }
};

/// Fills some rows of a float tensor with NaN. The whole CTA calls it.
RAPT_INLINE void fill_with_nan(const Strided& tensor, BatchIndex batch, Range rows, int heads,
                               int columns) {
  const int bytes = bytes_of(tensor.type);
#pragma unroll 1
  for (int row = rows.begin; row < rows.end; ++row) {
#pragma unroll 1
    for (u32 i = threadIdx.x; i < heads * columns; i += blockDim.x) {
      u32 head = i;
      const int column = divmod(head, columns);
      u8* const element = tensor.at<u8>(tensor.offset(batch, head, row, column) * bytes);
      // All bits set is a NaN in every float type.
#pragma unroll 1
      for (int byte = 0; byte < bytes; ++byte) element[byte] = 0xff;
    }
  }
}

}  // namespace rapt::cuda
