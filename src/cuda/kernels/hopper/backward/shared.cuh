// The backward kernel's view of its shared memory.
#pragma once

#include "cuda/kernels/hopper/backward/config.hpp"
#include "cuda/kernels/hopper/pipeline.cuh"
#include "cuda/kernels/tiles/ordered_sum.cuh"

namespace rapt::cuda::hopper {

/// What the producer says of a step. It outlasts the step's tiles, until its dQ is done.
struct alignas(16) QueryStep {
  static constexpr u32 kShifted = 1U << kTileFlagBits;

  int query;           ///< The tile's first.
  int number;          ///< Of the tile's record and its sum of dQ.
  u32 head_and_flags;  ///< `TileFlags` and `kShifted`, and above them the query head.
  Turn turn;

  [[nodiscard]] RAPT_INLINE int head() const { return head_and_flags / (2 * kShifted); }
};

template <BackwardConfig kConfig>
struct BackwardShared {
  static constexpr auto kMap = kConfig.shared_map();
  static constexpr TileShape kK = kConfig.k_tile();
  static constexpr TileShape kV = kConfig.v_tile();
  static constexpr TileShape kQ = kConfig.q_tile();
  static constexpr TileShape kDout = kConfig.dout_tile();
  static constexpr TileShape kBias = kConfig.bias_tile();
  static constexpr TileShape kDs = kConfig.ds_tile();
  static_assert(sizeof(QueryStep) == kStepBytes &&
                kConfig.step_slots + 2 <= BackwardConfig::kStepNotes);

  u32 base = ptx::dynamic_shared();
  Ring<BackwardConfig::kItemSlots, kItemBytes> item_ring{base + kMap.item_ring};
  Ring<kConfig.kv_slots> k_ring{base + kMap.k_ring};
  Ring<kConfig.kv_slots> v_ring{base + kMap.v_ring};
  Ring<kConfig.step_slots> step_ring{base + kMap.step_ring};
  Ring<kConfig.step_slots> dout_ring{base + kMap.dout_ring};
  Ring<kConfig.ds_slots()> ds_ring{base + kMap.ds_ring};

  RAPT_INLINE void initialise() const {
    constexpr int kWarps = kConfig.groups.consumer_warps();
    item_ring.initialise(1, kWarps);
    k_ring.initialise(1, kWarps);
    v_ring.initialise(1, kWarps);
    step_ring.initialise(1, kWarps);
    dout_ring.initialise(1, kWarps);
    ds_ring.initialise(kWarps, kWarps);
  }

  // These two rings move with those of K and of the steps.
  RAPT_INLINE Slot v_beside(Slot k_slot) const { return v_ring.at(k_slot.index, k_slot.parity); }
  RAPT_INLINE Slot dout_beside(Slot slot) const { return dout_ring.at(slot.index, slot.parity); }

  RAPT_INLINE u32 k(Slot slot) const { return at<kMap.k, kK.bytes()>(slot); }
  RAPT_INLINE u32 v(Slot slot) const { return at<kMap.v, kV.bytes()>(slot); }
  RAPT_INLINE u32 q(Slot slot) const { return at<kMap.q, kQ.bytes()>(slot); }
  RAPT_INLINE u32 dout(Slot slot) const { return at<kMap.dout, kDout.bytes()>(slot); }
  RAPT_INLINE u32 bias(Slot slot) const { return at<kMap.bias, kBias.bytes()>(slot); }
  RAPT_INLINE u32 record(Slot slot) const { return at<kMap.records, sizeof(QueryRecord)>(slot); }
  RAPT_INLINE u32 ds(Slot slot) const { return at<kMap.ds, kDs.bytes()>(slot); }

  RAPT_INLINE const QueryRecord& record_in(Slot slot) const {
    return ptx::shared_object<const QueryRecord>(record(slot));
  }

  /// `count` is the number of the block's steps before this one.
  RAPT_INLINE QueryStep& note(u32 count) const {
    return ptx::shared_object<QueryStep>(base + kMap.notes +
                                         count % BackwardConfig::kStepNotes * kStepBytes);
  }

 private:
  template <u32 kStart, u32 kBytes>
  RAPT_INLINE u32 at(Slot slot) const {
    return base + kStart + slot.index * kBytes;
  }
};

}  // namespace rapt::cuda::hopper
