// Producer-consumer pipelines in shared memory, and the skeleton of a warp-specialised kernel.
#pragma once

#include "cuda/kernels/hopper/config.hpp"
#include "cuda/kernels/ptx/barrier.cuh"
#include "cuda/kernels/ptx/memory.cuh"
#include "cuda/kernels/ptx/wgmma.cuh"
#include "cuda/kernels/tiles/schedule.cuh"

namespace rapt::cuda::hopper {

/// One use of a pipeline's stage. Its writers complete its `full` mbarrier, and its readers its
/// `empty` one. A message can travel with the data.
struct Stage {
  u32 address;
  int index;
  u32 phase;  ///< Flips each time the pipeline wraps around.

  [[nodiscard]] RAPT_INLINE u32 full() const { return address; }
  [[nodiscard]] RAPT_INLINE u32 empty() const { return address + ptx::kBarrierBytes; }

  template <class Message>
  [[nodiscard]] RAPT_INLINE Message& message() const {
    return ptx::shared_object<Message>(address + 2 * ptx::kBarrierBytes);
  }

  RAPT_INLINE void wait_until_empty() const { ptx::mbarrier_wait(empty(), phase ^ 1); }
  RAPT_INLINE void wait_until_full() const { ptx::mbarrier_wait(full(), phase); }

  // A warp arrives once, for all its lanes.
  RAPT_INLINE void publish(bool condition = true) const { arrive(full(), condition); }
  RAPT_INLINE void release(bool condition = true) const { arrive(empty(), condition); }

 private:
  static RAPT_INLINE void arrive(u32 barrier, bool condition) {
    __syncwarp();
    ptx::mbarrier_arrive_elected(barrier, condition);
  }
};

/// A pipeline's barriers, and one warp's position in it. `next` visits every stage in order.
template <int kStages, int kMessageBytes = 0>
class Pipeline {
 public:
  explicit RAPT_INLINE Pipeline(u32 address) : address_(address) {}

  /// One thread calls this, before the CTA synchronises. The counts are of arrivals.
  RAPT_INLINE void initialise(int writers, int readers) const {
    for (int index = 0; index < kStages; ++index) {
      ptx::mbarrier_init(at(index).full(), writers);
      ptx::mbarrier_init(at(index).empty(), readers);
    }
  }

  [[nodiscard]] RAPT_INLINE Stage at(int index, u32 phase = 0) const {
    return {address_ + index * pipeline_bytes(1, kMessageBytes), index, phase};
  }

  /// The stage of use number `count`, for warps that count the uses themselves.
  [[nodiscard]] RAPT_INLINE Stage nth(u32 count) const {
    return at(count % kStages, count / kStages % 2);
  }

  [[nodiscard]] RAPT_INLINE Stage peek() const { return at(position_ >> 1, position_ & 1); }

  [[nodiscard]] RAPT_INLINE Stage before(const Stage& stage) const {
    return stage.index == 0 ? at(kStages - 1, stage.phase ^ 1) : at(stage.index - 1, stage.phase);
  }

  RAPT_INLINE Stage next() {
    const Stage stage = peek();
    position_ = stage.index == kStages - 1 ? stage.phase ^ 1 : position_ + 2;
    return stage;
  }

  RAPT_INLINE Stage next_empty() {
    const Stage stage = next();
    stage.wait_until_empty();
    return stage;
  }

  RAPT_INLINE Stage next_full() {
    const Stage stage = next();
    stage.wait_until_full();
    return stage;
  }

 private:
  u32 address_;
  /// The stage, with the phase in the lowest bit: producers are short of registers.
  u32 position_ = 0;
};

/// The data of a pipeline: from `base + kStart` on, each stage has `kParts` buffers of `kBytes`.
template <u32 kStart, int kBytes, int kParts = 1>
struct Buffers {
  u32 base;

  RAPT_INLINE u32 operator()(const Stage& stage, int part = 0) const {
    return base + kStart + (stage.index * kParts + part) * kBytes;
  }
};

/// One elected lane runs `action`, after the warp's earlier writes.
template <class Action>
RAPT_INLINE void in_one_lane(Action action) {
  __syncwarp();
  if (ptx::elect()) action();
  __syncwarp();
}

/// The producer's message about a work tile. It stays in its stage until the work tile is done.
struct WorkTileMessage {
  static constexpr int kNoMoreWork = -1;

  WorkTile work_tile;
  int iterations;
};
static_assert(sizeof(WorkTileMessage) <= kWorkTileBytes);

RAPT_INLINE void publish_work_tile(const Stage& stage, int iterations) {
  stage.message<WorkTileMessage>().iterations = iterations;
  stage.publish();
}

/// The producer warp's loop. It puts each of the CTA's work tiles in a stage's message and calls
/// `load(stage)`, which must `publish_work_tile`. If work tiles wait for earlier ones, those must
/// be in CTAs that are running, so even the first has to come from the counter: `always_dynamic`.
template <class WorkPipeline, class Load>
RAPT_INLINE void publish_work_tiles(WorkPipeline& pipeline, const Schedule& schedule,
                                    bool always_dynamic, Load load) {
  const u32 preassigned = always_dynamic ? 0 : preassigned_blocks(schedule);
  u32 index = blockIdx.x < preassigned ? blockIdx.x : next_work_index(schedule, preassigned);
#pragma unroll 1
  while (true) {
    const Stage stage = pipeline.next_empty();
    const bool found = find_work_tile(schedule, index, stage.message<WorkTileMessage>().work_tile);
    __syncwarp();
    if (!ptx::any(found)) return publish_work_tile(stage, WorkTileMessage::kNoMoreWork);
    load(stage);
    index = schedule.tile_counter != nullptr ? next_work_index(schedule, preassigned)
                                             : index + gridDim.x;
  }
}

/// Calls `work(message)` for each stage of a pipeline, until it returns false.
template <class Message, class MessagePipeline, class Work>
RAPT_INLINE void for_each_message(MessagePipeline& pipeline, Work work) {
#pragma unroll 1
  while (true) {
    const Stage stage = pipeline.next_full();
    if (!work(stage.message<Message>())) return;
    stage.release();
    // Without this, ptxas 13.0 may lose track of convergence and, with it, of uniform registers.
    __syncwarp();
  }
}

/// Calls `work(work_tile, iterations)` for each work tile that the producer publishes.
template <class WorkPipeline, class Work>
RAPT_INLINE void for_each_work_tile(WorkPipeline& pipeline, Work work) {
  for_each_message<WorkTileMessage>(pipeline, [&](const WorkTileMessage& message) {
    const int iterations = ptx::uniform(message.iterations);
    if (iterations == WorkTileMessage::kNoMoreWork) return false;
    work(message.work_tile, iterations);
    return true;
  });
}

/// One thread runs `set_up`. Then the first warpgroup gives most of its registers to the others and
/// runs `produce(warp)`, and they run `consume(warp)`; each role counts its warps from 0. If
/// `follows` is false, the kernel must call `follow_previous_kernel` itself before it ends.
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
