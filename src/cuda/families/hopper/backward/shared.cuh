// The backward kernel's view of its shared memory.
#pragma once

#include "cuda/families/hopper/backward/config.hpp"
#include "cuda/kernels/hopper/pipeline.cuh"
#include "cuda/kernels/tiles/ordered_sum.cuh"

namespace rapt::cuda::hopper {

enum NamedBarrier : int {
  kAllConsumers = 1,
  kOneConsumer = 2,  ///< One for each consumer.
  kMayClaim = 5,     ///< One for each producer, at which it waits for its twin.
  kMayLoad = 7,      ///< Likewise.
};

/// What a step needs. The low bits are the `TileFlags` of each consumer in turn.
struct StepFlags {
  enum : u32 { kExists = 1U << 28, kShifted = 1U << 29, kFirst = 1U << 30, kLast = 1U << 31 };

  u32 bits = 0;

  static RAPT_INLINE StepFlags with(u32 tile_flags, bool shifted, Turn turn) {
    return {kExists | tile_flags | (shifted ? kShifted : 0) | (turn.first() ? kFirst : 0) |
            (turn.last() ? kLast : 0)};
  }

  [[nodiscard]] RAPT_INLINE u32 of(int consumer) const { return bits >> kTileFlagBits * consumer; }
  [[nodiscard]] RAPT_INLINE bool visible(int consumer) const {
    return (of(consumer) & kVisible) != 0;
  }
  /// Whether any of its queries has a shift.
  [[nodiscard]] RAPT_INLINE bool shifted() const { return (bits & kShifted) != 0; }
  // As in its `Turn`.
  [[nodiscard]] RAPT_INLINE bool first() const { return (bits & kFirst) != 0; }
  [[nodiscard]] RAPT_INLINE bool last() const { return (bits & kLast) != 0; }
};

/// What the producer says of a step. It outlasts the step's tiles, until its dQ is done. One
/// without flags dismisses the writers.
struct alignas(16) QueryStep {
  int query;   ///< The tile's first.
  int number;  ///< Of the tile's record and its sum of dQ.
  int head;
  Turn turn;
  BatchIndex batch;
  Range rows;  ///< The sequence's queries within their tensor.
  StepFlags flags;
  u32 padding[3] = {};  ///< NVRTC 13.0 would copy unnamed padding byte by byte.
};

/// How many of each the block has loaded. The producers share it.
struct alignas(8) LoadCounts {
  u32 keys = 0;
  u32 steps = 0;
};

/// The slot of a ring that follows `count` earlier ones.
template <int kSlots, int kMessageBytes>
RAPT_INLINE Slot use_of(const Ring<kSlots, kMessageBytes>& ring, u32 count) {
  return ring.at(count % kSlots, count / kSlots % 2);
}

/// The same slot twice, where dO has no ring of its own.
struct StepSlots {
  Slot q;
  Slot dout;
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
  static_assert(sizeof(QueryStep) == BackwardConfig::kNoteBytes &&
                kConfig.step_slots + 3 <= BackwardConfig::kStepNotes);

  u32 base = ptx::dynamic_shared();
  Ring<BackwardConfig::kItemSlots, kItemBytes> item_ring{base + kMap.item_ring};
  Ring<BackwardConfig::kStepNotes, sizeof(QueryStep)> note_ring{base + kMap.note_ring};
  Ring<kConfig.kv_slots> k_ring{base + kMap.k_ring};
  Ring<kConfig.kv_slots> v_ring{base + kMap.v_ring};
  Ring<kConfig.step_slots> step_ring{base + kMap.step_ring};
  Ring<kConfig.dout_slots> dout_ring{base + kMap.dout_ring};
  Ring<kConfig.ds_slots> ds_ring{base + kMap.ds_ring};
  Ring<BackwardConfig::kDqBuffers> ready_ring{base + kMap.ready_ring};
  Ring<kConfig.piece_slots()> piece_ring{base + kMap.piece_ring};

  RAPT_INLINE void initialise() const {
    constexpr int kWarps = kConfig.groups.consumer_warps();
    item_ring.initialise(1, kWarps);
    note_ring.initialise(1, 1);
    k_ring.initialise(1, kWarps);
    v_ring.initialise(1, kWarps);
    step_ring.initialise(1, kWarps);
    dout_ring.initialise(1, kWarps);
    ds_ring.initialise(kWarps, kWarps);
    ready_ring.initialise(1, 1);
    piece_ring.initialise(4, 1);
    load_counts() = {};
  }

  /// `count` is the number of the block's steps before this one, here and below.
  [[nodiscard]] RAPT_INLINE StepSlots step(u32 count) const {
    const Slot slot = use_of(step_ring, count);
    if constexpr (kConfig.joint()) {
      return {slot, slot};
    } else {
      return {slot, use_of(dout_ring, count)};
    }
  }

  RAPT_INLINE u32 k(Slot slot) const { return at<kMap.k, kK.bytes()>(slot); }
  RAPT_INLINE u32 v(Slot slot) const { return at<kMap.v, kV.bytes()>(slot); }
  RAPT_INLINE u32 q(Slot slot) const { return at<kMap.q, kQ.bytes()>(slot); }
  RAPT_INLINE u32 dout(Slot slot) const { return at<kMap.dout, kDout.bytes()>(slot); }
  RAPT_INLINE u32 bias(Slot slot) const { return at<kMap.bias, kBias.bytes()>(slot); }
  RAPT_INLINE u32 record(Slot slot) const { return at<kMap.records, sizeof(QueryRecord)>(slot); }
  RAPT_INLINE u32 terms(Slot slot) const { return at<kMap.terms, kConfig.terms_bytes()>(slot); }
  RAPT_INLINE u32 dq(Slot slot) const { return at<kMap.dq, kConfig.dq_buffer_bytes()>(slot); }
  RAPT_INLINE u32 ds(Slot slot) const { return at<kMap.ds, kDs.bytes()>(slot); }

  RAPT_INLINE const QueryRecord& record_in(Slot slot) const {
    return ptx::shared_object<const QueryRecord>(record(slot));
  }

  RAPT_INLINE LoadCounts& load_counts() const {
    return ptx::shared_object<LoadCounts>(base + kMap.load_counts);
  }

  RAPT_INLINE QueryStep& note(u32 count) const {
    return use_of(note_ring, count).template message<QueryStep>();
  }

 private:
  template <u32 kStart, u32 kBytes>
  RAPT_INLINE u32 at(Slot slot) const {
    return base + kStart + slot.index * kBytes;
  }
};

}  // namespace rapt::cuda::hopper
