// Validates the offsets (cu_seqlens) of a packed batch.
#pragma once

#include "cuda/kernels/ptx/warp.cuh"
#include "rules/sequence.hpp"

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

}  // namespace rapt::cuda
