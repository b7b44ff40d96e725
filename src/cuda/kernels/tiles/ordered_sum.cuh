// Sums a tile of a gradient over several CTAs, in float32 in global memory.
//
// FlashAttention has one kernel clear such a sum and another convert it. Here the first contributor
// stores its partial sum, the middle ones add theirs atomically, and the last one loads the sum,
// adds its own and writes the result. A counter says how many have finished. The middle ones wait
// only for the first, unless the result has to be repeatable: then each waits for all before it.
// CTAs fetch work tiles in order and wait only for earlier ones, so there is no deadlock.
//
// Under a sparse mask, CTAs reach a tile at times that have nothing to do with their order. So
// there each takes a ticket when it starts to load the tile, and tickets decide the order. A CTA
// takes them in the order of its iterations, and so waits only for tickets taken before its own.
//
// The sum is laid out in the order of the threads' registers, not by rows and columns.
#pragma once

#include "cuda/kernels/gradient_params.hpp"
#include "cuda/kernels/tiles/atomic_sum.cuh"
#include "cuda/kernels/tiles/fragment.cuh"

namespace rapt::cuda {

/// One contributor's place in the order, packed into a word.
class SumOrder {
 public:
  /// `rank` counts the earlier contributors. It matters only if `repeatable`.
  static RAPT_INLINE SumOrder of(bool first, bool last, int count, bool repeatable, int rank) {
    const int after = first ? 0 : last ? count - 1 : repeatable ? rank : 1;
    return SumOrder(after << kFlagBits | (first ? kFirst : 0) | (last ? kLast : 0));
  }

  static RAPT_INLINE SumOrder only() { return SumOrder(kFirst | kLast); }

  /// Turns the place of the last contributor into that of the one with this ticket.
  [[nodiscard]] RAPT_INLINE SumOrder with_ticket(int ticket) const {
    return of(ticket == 0, ticket == after(), after() + 1, false, 0).tiny_if(may_be_tiny());
  }

  [[nodiscard]] RAPT_INLINE SumOrder tiny_if(bool may_be_tiny) const {
    return SumOrder(bits_ | (may_be_tiny ? kMayBeTiny : 0));
  }

  /// Drops the wait if the counter has already been seen at `finished`, and that is enough.
  [[nodiscard]] RAPT_INLINE SumOrder given(int finished) const {
    return SumOrder(finished >= after() ? bits_ & (kFirst | kLast | kMayBeTiny) : bits_);
  }

  /// The count to wait for before contributing; 0 for none.
  [[nodiscard]] RAPT_INLINE int after() const { return static_cast<int>(bits_ >> kFlagBits); }
  [[nodiscard]] RAPT_INLINE bool first() const { return (bits_ & kFirst) != 0; }
  [[nodiscard]] RAPT_INLINE bool last() const { return (bits_ & kLast) != 0; }
  /// As in `add_atomically`.
  [[nodiscard]] RAPT_INLINE bool may_be_tiny() const { return (bits_ & kMayBeTiny) != 0; }
  [[nodiscard]] RAPT_INLINE SumOrder of_lane(int lane) const {
    return SumOrder(ptx::shfl(bits_, lane));
  }
  [[nodiscard]] RAPT_INLINE SumOrder uniform() const { return of_lane(0); }

 private:
  enum : u32 { kFirst = 1, kLast = 2, kMayBeTiny = 4, kFlagBits = 3 };

  explicit RAPT_INLINE SumOrder(u32 bits) : bits_(bits) {}

  u32 bits_;
};

/// The place of `key_tile` among the contributors to a tile of dQ.
RAPT_INLINE SumOrder sum_order_at(const QuerySummary& tile, int key_tile, bool repeatable,
                                  int rank) {
  return SumOrder::of(key_tile == tile.first_key_tile, key_tile == tile.last_key_tile,
                      tile.key_tiles, repeatable, rank)
      .tiny_if(tile.may_be_tiny != 0);
}

/// Spins until the counter reaches `count`. A whole warp calls it, with the same count.
RAPT_INLINE void wait_for_count(const int* counter, int count) {
  while (count > 0 && ptx::any(ptx::ld_acquire(counter) < count)) {
  }
}

/// One thread's elements of a sum, in which `kThreads` threads alternate every `kWidth` floats.
template <int kThreads>
class GlobalAccumulator {
 public:
  RAPT_INLINE GlobalAccumulator(float* sum, int thread) : mine_(sum + kWidth * thread) {}

  template <int kCount>
  RAPT_INLINE void contribute(const float (&values)[kCount], bool first, bool may_be_tiny) const {
    if (first) {
#pragma unroll
      for (int i = 0; i < kCount; i += kWidth) ptx::st_global_cg<kWidth>(at(i), values + i);
    } else {
      add_atomically<kWidth>(values, may_be_tiny, [&](int i) { return at(i); });
    }
  }

  /// Sets `values` to the sum so far, or adds it to them.
  template <bool kAdd, int kCount>
  RAPT_INLINE void load(float (&values)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kCount; i += kWidth) {
      float sum[kWidth];
      ptx::ld_global_cg<kWidth>(sum, at(i));
#pragma unroll
      for (int j = 0; j < kWidth; ++j) values[i + j] = kAdd ? values[i + j] + sum[j] : sum[j];
    }
  }

  /// Contributes `values`, or, as the last, adds the others' to them.
  template <int kCount>
  RAPT_INLINE void reduce(float (&values)[kCount], SumOrder order) const {
    if (!order.last()) return contribute(values, order.first(), order.may_be_tiny());
    if (!order.first()) load<true>(values);
  }

 private:
  static constexpr int kWidth = ptx::kWidestRed;

  [[nodiscard]] RAPT_INLINE float* at(int i) const { return mine_ + i * kThreads; }

  float* mine_;
};

/// Counts a warp's contribution as finished. Where every warp does so, the count to wait for is
/// `SumOrder::after` times the number of warps.
RAPT_INLINE void signal_from_warp(int* counter) {
  __syncwarp();
  ptx::red_release_add(counter, 1, ptx::lane() == 0);
}

}  // namespace rapt::cuda
