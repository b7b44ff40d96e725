// The backward kernel's view of its shared memory.
#pragma once

#include "cuda/kernels/hopper/pipeline.cuh"
#include "cuda/kernels/tiles/ordered_sum.cuh"

namespace rapt::cuda::hopper {

/// Travels with a step's tiles.
struct alignas(16) QueryStep {
  int query;   ///< The tile's first.
  int head;    ///< The query head.
  int number;  ///< Of the tile's record and its sum of dQ.
  u32 flags;   ///< `TileFlags`.
  int rank;    ///< Of this item among the contributors to that sum.
  int landed;  ///< How many of them had finished when the step was loaded.
};

/// Travels with a step's dS.
struct alignas(16) DqStep {
  int query;
  int head;
  int first_sum;  ///< The number of its first piece of dQ.
  Turn turn;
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
  static_assert(sizeof(QueryStep) == 2 * kStepBytes);
  using Record = QueryRecord<BackwardConfig::kQueries>;
  static_assert(sizeof(Record) == query_record_bytes(BackwardConfig::kQueries));

  u32 base = ptx::dynamic_shared();
  Ring<BackwardConfig::kItemSlots, kItemBytes> item_ring{base + kMap.item_ring};
  Ring<kConfig.kv_slots> k_ring{base + kMap.k_ring};
  Ring<kConfig.kv_slots> v_ring{base + kMap.v_ring};
  Ring<kConfig.step_slots, sizeof(QueryStep)> step_ring{base + kMap.step_ring};
  Ring<kConfig.step_slots> dout_ring{base + kMap.dout_ring};
  Ring<kConfig.ds_slots(), kStepBytes> ds_ring{base + kMap.ds_ring};

  RAPT_INLINE void initialise() const {
    constexpr int kWarps = kConfig.groups.consumer_warps();
    item_ring.initialise(1, kWarps);
    k_ring.initialise(1, kWarps);
    v_ring.initialise(1, kWarps);
    step_ring.initialise(1, kWarps);
    dout_ring.initialise(1, kWarps);
    ds_ring.initialise(kWarps, kWarps);
  }

  RAPT_INLINE u32 k(Slot slot) const { return at<kMap.k, kK.bytes()>(slot); }
  RAPT_INLINE u32 v(Slot slot) const { return at<kMap.v, kV.bytes()>(slot); }
  RAPT_INLINE u32 q(Slot slot) const { return at<kMap.q, kQ.bytes()>(slot); }
  RAPT_INLINE u32 dout(Slot slot) const { return at<kMap.dout, kDout.bytes()>(slot); }
  RAPT_INLINE u32 bias(Slot slot) const { return at<kMap.bias, kBias.bytes()>(slot); }
  RAPT_INLINE u32 record(Slot slot) const { return at<kMap.records, sizeof(Record)>(slot); }
  RAPT_INLINE u32 ds(Slot slot) const { return at<kMap.ds, kDs.bytes()>(slot); }

  RAPT_INLINE const Record& record_in(Slot slot) const {
    return ptx::shared_object<const Record>(record(slot));
  }

 private:
  template <u32 kStart, u32 kBytes>
  RAPT_INLINE u32 at(Slot slot) const {
    return base + kStart + slot.index * kBytes;
  }
};

}  // namespace rapt::cuda::hopper
