// Takes a piece of dQ off a consumer's hands, so that waiting for global memory happens beside the
// next step.
#pragma once

#include "cuda/kernels/hopper/backward/config.hpp"
#include "cuda/kernels/hopper/pipeline.cuh"
#include "cuda/kernels/ptx/tma.cuh"
#include "cuda/kernels/tiles/ordered_sum.cuh"

namespace rapt::cuda::hopper {

/// The link between one consumer and its writer, a ring of one slot. Where shared memory has room,
/// the piece goes through it, and the writer waits for its turn and sends it by TMA. Otherwise the
/// consumer adds it from its registers, and the writer only waits until it has landed.
template <BackwardConfig kConfig>
class DqHandoff {
 public:
  using Part = SumPart<ptx::kWarpgroupThreads>;

  explicit RAPT_INLINE DqHandoff(int consumer)
      : link_(ptx::dynamic_shared() + kMap.dq_rings + consumer * ring_bytes(1, kStepBytes)),
        buffer_(ptx::dynamic_shared() + kMap.dq + consumer * kBytes) {}

  RAPT_INLINE void initialise() const { link_.initialise(4, 1); }

  // The consumer's side. `sum` numbers the piece.

  static RAPT_INLINE Part part(const SumScratch& scratch, int sum) {
    return {start_of(scratch, sum), static_cast<int>(ptx::thread_here() % ptx::kWarpgroupThreads)};
  }

  /// Call it while the piece is being computed.
  static RAPT_INLINE void expect(const SumScratch& scratch, int sum, Turn turn) {
    if (!kStaged && !turn.last()) wait_for_count(scratch.counters + sum, turn.after());
  }

  template <int kCount>
  RAPT_INLINE void send(const float (&dq)[kCount], const SumScratch& scratch, int sum, Turn turn) {
    if constexpr (!kStaged) part(scratch, sum).contribute(dq, turn.first());
    const Slot slot = link_.next_empty();
    if constexpr (kStaged) {
      const u32 mine = buffer_ + ptx::thread_here() % ptx::kWarpgroupThreads * 16;
#pragma unroll
      for (int i = 0; i < kCount; i += 4) {
        ptx::st_shared_v4(mine + i * 4 * ptx::kWarpgroupThreads,
                          {{__float_as_uint(dq[i]), __float_as_uint(dq[i + 1]),
                            __float_as_uint(dq[i + 2]), __float_as_uint(dq[i + 3])}});
      }
    }
    post(slot, {sum, turn});
  }

  RAPT_INLINE void close() { post(link_.next_empty(), {kClosed, Turn::only()}); }

  /// The writer's side.
  RAPT_INLINE void write(const SumScratch& scratch) {
    if (!ptx::elect()) return;
#pragma unroll 1
    while (true) {
      const Slot slot = link_.next_full();
      const Order order = slot.message<Order>();
      if (order.sum == kClosed) return;
      int* const counter = scratch.counters + order.sum;
      if constexpr (kStaged) {
        if (order.turn.after() > 0) {
          while (ptx::ld_acquire(counter) < order.turn.after()) {
          }
          ptx::fence_proxy_async_global();
        }
        ptx::fence_proxy_async();  // On behalf of the consumer, who would have to wait for it.
        if (order.turn.first()) {
          ptx::cp_async_bulk_store(start_of(scratch, order.sum), buffer_, kBytes);
        } else {
          ptx::cp_reduce_async_bulk_add(start_of(scratch, order.sum), buffer_, kBytes);
        }
        ptx::bulk_commit_group();
        ptx::bulk_wait_group_read();
      }
      ptx::mbarrier_arrive(slot.empty());
      if constexpr (kStaged) ptx::bulk_wait_group();
      ptx::red_release_add(counter, 1);
    }
  }

 private:
  struct alignas(8) Order {
    int sum;
    Turn turn;
  };

  static constexpr int kClosed = -1;
  static constexpr bool kStaged = kConfig.stages_dq;
  static constexpr int kBytes = kConfig.dq_piece_floats() * 4;
  static constexpr auto kMap = kConfig.shared_map();

  static RAPT_INLINE float* start_of(const SumScratch& scratch, i64 sum) {
    return scratch.sums + sum * kConfig.dq_piece_floats();
  }

  static RAPT_INLINE void post(const Slot& slot, Order order) {
    slot.message<Order>() = order;  // Every thread writes the same.
    slot.publish();
  }

  Ring<1, kStepBytes> link_;
  u32 buffer_;
};

}  // namespace rapt::cuda::hopper
