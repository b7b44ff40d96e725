// Reads the offsets and lengths of a varlen batch, checks them, and marks bad sequences with NaN.
#pragma once

#include "cuda/kernels/ptx/warp.cuh"
#include "rules/sequence.hpp"
#include "rules/strided.hpp"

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
struct Pieces {
  Sequence sequence;
  OwnedRows claim;

  /// Offsets leave no gaps, so any rows before a sequence but the first are a bad one's.
  [[nodiscard]] RAPT_INLINE Range bad_rows() const {
    if (claim.bad) return claim.all;
    return {claim.all.begin, sequence.index > 0 ? claim.used.begin : claim.all.begin};
  }

  /// Calls `visit(sequence, rows, other_rows)` for each of the three segments that has rows.
  template <class Visit>
  RAPT_INLINE void for_each(bool keys, Visit visit) const {
    if (!claim.used.empty()) {
      visit(sequence, claim.used.size(), keys ? sequence.q_rows : sequence.k_rows);
    }
#pragma unroll 1
    for (int side = 0; side < 2; ++side) {
      const Range rows = side == 0 ? Range{claim.all.begin, claim.used.begin}
                                   : Range{claim.used.end, claim.all.end};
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
RAPT_INLINE Pieces read_pieces(const BatchLayout& layout, bool keys, int index, int* status,
                               MaxBefore max_before) {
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
