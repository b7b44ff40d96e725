// Rings of shared-memory slots between the warps of a block.
#pragma once

#include "cuda/kernels/hopper/config.hpp"
#include "cuda/kernels/ptx/barrier.cuh"
#include "cuda/kernels/ptx/memory.cuh"
#include "cuda/kernels/ptx/wgmma.cuh"
#include "cuda/kernels/tiles/schedule.cuh"

namespace rapt::cuda::hopper {

/// One use of a slot. It has a `full` barrier that its writers complete, an `empty` one that its
/// readers do, and room for a message.
struct Slot {
  u32 address;
  int index;
  u32 parity;  ///< Of the lap.

  [[nodiscard]] RAPT_INLINE u32 full() const { return address; }
  [[nodiscard]] RAPT_INLINE u32 empty() const { return address + ptx::kBarrierBytes; }

  template <class Message>
  [[nodiscard]] RAPT_INLINE Message& message() const {
    return ptx::shared_object<Message>(address + 2 * ptx::kBarrierBytes);
  }

  RAPT_INLINE void wait_until_empty() const { ptx::mbarrier_wait(empty(), parity ^ 1); }
  RAPT_INLINE void wait_until_full() const { ptx::mbarrier_wait(full(), parity); }

  // A warp arrives once, for all its lanes.
  RAPT_INLINE void publish() const { arrive(full(), true); }
  RAPT_INLINE void release(bool condition = true) const { arrive(empty(), condition); }

 private:
  static RAPT_INLINE void arrive(u32 barrier, bool condition) {
    __syncwarp();
    ptx::mbarrier_arrive_elected(barrier, condition);
  }
};

/// One warp's position in a ring. Every warp that takes part passes through every slot in order.
template <int kSlots, int kMessageBytes = 0>
class Ring {
 public:
  explicit RAPT_INLINE Ring(u32 address) : address_(address) {}

  /// One thread calls this, before the block synchronises.
  RAPT_INLINE void initialise(int writers, int readers) const {
    for (int index = 0; index < kSlots; ++index) {
      ptx::mbarrier_init(at(index).full(), writers);
      ptx::mbarrier_init(at(index).empty(), readers);
    }
  }

  [[nodiscard]] RAPT_INLINE Slot at(int index, u32 parity = 0) const {
    return {address_ + index * ring_bytes(1, kMessageBytes), index, parity};
  }

  [[nodiscard]] RAPT_INLINE Slot peek() const { return at(position_ >> 1, position_ & 1); }

  [[nodiscard]] RAPT_INLINE Slot before(const Slot& slot) const {
    return slot.index == 0 ? at(kSlots - 1, slot.parity ^ 1) : at(slot.index - 1, slot.parity);
  }

  /// What `next` last returned.
  [[nodiscard]] RAPT_INLINE Slot previous() const { return before(peek()); }

  RAPT_INLINE Slot next() {
    const Slot slot = peek();
    position_ = slot.index == kSlots - 1 ? slot.parity ^ 1 : position_ + 2;
    return slot;
  }

  RAPT_INLINE Slot next_empty() {
    const Slot slot = next();
    slot.wait_until_empty();
    return slot;
  }

  RAPT_INLINE Slot next_full() {
    const Slot slot = next();
    slot.wait_until_full();
    return slot;
  }

 private:
  u32 address_;
  /// The slot, and in the lowest bit the parity: producers are short of registers.
  u32 position_ = 0;
};

/// Has one lane do something, after the warp's earlier writes.
template <class Action>
RAPT_INLINE void in_one_lane(Action action) {
  __syncwarp();
  if (ptx::elect()) action();
  __syncwarp();
}

/// The producer's message about a work item. It stays in its slot until the item is done.
struct ItemMessage {
  static constexpr int kNoMoreItems = -1;

  WorkItem item;
  int steps;
};
static_assert(sizeof(ItemMessage) <= kItemBytes);

RAPT_INLINE void publish_item(const Slot& slot, int steps) {
  slot.message<ItemMessage>().steps = steps;
  slot.publish();
}

/// The producer warp's loop. It leaves each of the block's items in a slot's message and calls
/// `load(slot)`, which has to `publish_item`. Where an item may wait for an earlier one, that one
/// must be with a block that is running, so the first item too is claimed: `claims_first`.
template <class ItemRing, class Load>
RAPT_INLINE void publish_items(ItemRing& items, const Schedule& schedule, bool claims_first,
                               Load load) {
  const u32 given = claims_first ? 0 : preassigned_items(schedule);
  u32 index = blockIdx.x < given ? blockIdx.x : claim_item(schedule, given);
#pragma unroll 1
  while (true) {
    const Slot slot = items.next_empty();
    const bool found = find_item(schedule, index, slot.message<ItemMessage>().item);
    __syncwarp();
    if (!ptx::any(found)) return publish_item(slot, ItemMessage::kNoMoreItems);
    load(slot);
    index = schedule.claimed != nullptr ? claim_item(schedule, given) : index + gridDim.x;
  }
}

/// Calls `work(message)` for each slot of a ring, until it returns false.
template <class Message, class MessageRing, class Work>
RAPT_INLINE void for_each_message(MessageRing& ring, Work work) {
#pragma unroll 1
  while (true) {
    const Slot slot = ring.next_full();
    if (!work(slot.message<Message>())) return;
    slot.release();
    // Without this, ptxas 13.0 may lose track of convergence and, with it, of uniform registers.
    __syncwarp();
  }
}

/// Calls `work(item, steps)` for each item that the producer publishes.
template <class ItemRing, class Work>
RAPT_INLINE void for_each_item(ItemRing& items, Work work) {
  for_each_message<ItemMessage>(items, [&](const ItemMessage& message) {
    const int steps = ptx::uniform(message.steps);
    if (steps == ItemMessage::kNoMoreItems) return false;
    work(message.item, steps);
    return true;
  });
}

/// The frame of a warp-specialised kernel. One thread runs `set_up`. Then the first warpgroup hands
/// most of its registers to the others and runs `produce(warp)`, and they run `consume(warp)`, each
/// role counting its warps from 0. Unless it `follows`, the kernel runs beside the one before it,
/// and has to call `follow_previous_kernel` itself before it ends.
template <Warpgroups kGroups, class SetUp, class Produce, class Consume>
RAPT_INLINE void run_roles(SetUp set_up, Produce produce, Consume consume, bool follows = true) {
  if (threadIdx.x == 0) {
    set_up();
    ptx::fence_proxy_async();
  }
  __syncthreads();
  if (follows) ptx::follow_previous_kernel();

  const int warp = ptx::warp();
  if (warp < 4) {
    if constexpr (kGroups.trades_registers()) ptx::setmaxnreg_dec<kGroups.producer_registers>();
    produce(warp);
  } else {
    if constexpr (kGroups.trades_registers()) ptx::setmaxnreg_inc<kGroups.consumer_registers()>();
    consume((warp - 4) % 16U);  // The modulus tells the compiler that it is small.
  }
}

}  // namespace rapt::cuda::hopper
