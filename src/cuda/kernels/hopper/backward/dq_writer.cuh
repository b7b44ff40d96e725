// Takes a slab of dQ off a consumer's hands, so that waiting for its turn and for global memory
// happens beside the next step.
#pragma once

#include "cuda/kernels/hopper/pipeline.cuh"
#include "cuda/kernels/ptx/tma.cuh"
#include "cuda/kernels/ptx/wgmma.cuh"
#include "cuda/kernels/tiles/ordered_sum.cuh"

namespace rapt::cuda::hopper {

/// The link between one consumer and its writer. A buffer is a token: the consumer fills it, the
/// writer empties it and passes it on. If there is only one, it goes round the consumers in the
/// order in which they own slabs.
template <BackwardConfig kConfig>
class DqHandoff {
 public:
  explicit RAPT_INLINE DqHandoff(int consumer) : consumer_(consumer) {}

  static RAPT_INLINE void initialise() { links().initialise(4, 1); }

  /// The consumer's side. `slab` numbers the sum. The last contributor keeps its slab.
  template <int kCount>
  RAPT_INLINE void send(const float (&dq)[kCount], int slab, Turn turn) {
    const Slot link = wait_for_buffer();
    if (!turn.last) {
      const u32 mine = buffer() + threadIdx.x % ptx::kWarpgroupThreads * 16;
#pragma unroll
      for (int i = 0; i < kCount; i += 4) {
        ptx::st_shared_v4(mine + i * 4 * ptx::kWarpgroupThreads,
                          {{__float_as_uint(dq[i]), __float_as_uint(dq[i + 1]),
                            __float_as_uint(dq[i + 2]), __float_as_uint(dq[i + 3])}});
      }
      ptx::fence_proxy_async();
    }
    post(link, {turn.last ? kNothing : slab, turn.after});
  }

  RAPT_INLINE void close() { post(wait_for_buffer(), {kClosed, 0}); }

  /// The writer's side.
  RAPT_INLINE void write(const SumScratch& scratch) {
    if (!ptx::elect()) return;
    const Slot link = links().at(consumer_);
    const Slot next = links().at(kConfig.dq_slots == 1 ? (consumer_ + 1) % kConsumers : consumer_);
#pragma unroll 1
    for (u32 parity = 0;; parity ^= 1) {
      ptx::mbarrier_wait(link.full(), parity);
      const Order order = link.message<Order>();
      if (order.slab >= 0) {
        float* const sum = scratch.sums + static_cast<i64>(order.slab) * kConfig.dq_slab_floats();
        if (order.after == 0) {
          ptx::cp_async_bulk_store(sum, buffer(), kBytes);
        } else {
          while (ptx::ld_acquire(scratch.counters + order.slab) < order.after) {
          }
          ptx::fence_proxy_async_global();
          ptx::cp_reduce_async_bulk_add(sum, buffer(), kBytes);
        }
        ptx::bulk_commit_group();
        ptx::bulk_wait_group_read();
      }
      ptx::mbarrier_arrive(next.empty());
      if (order.slab == kClosed) return;
      if (order.slab == kNothing) continue;
      ptx::bulk_wait_group();
      ptx::fence_proxy_async_global();
      ptx::red_release_add(scratch.counters + order.slab, 1);
    }
  }

 private:
  struct alignas(8) Order {
    int slab;
    int after;
  };

  static constexpr int kNothing = -1;
  static constexpr int kClosed = -2;
  static constexpr int kConsumers = kConfig.groups.consumers;
  static constexpr int kBytes = kConfig.dq_slab_floats() * 4;
  static constexpr auto kMap = kConfig.shared_map();

  static RAPT_INLINE Ring<kConsumers, kStepBytes> links() {
    return Ring<kConsumers, kStepBytes>(ptx::dynamic_shared() + kMap.dq_ring);
  }

  [[nodiscard]] RAPT_INLINE u32 buffer() const {
    return ptx::dynamic_shared() + kMap.dq + (kConfig.dq_slots == 1 ? 0 : consumer_ * kBytes);
  }

  RAPT_INLINE Slot wait_for_buffer() {
    const Slot link = links().at(consumer_);
    ptx::mbarrier_wait(link.empty(), parity_);
    parity_ ^= 1;
    return link;
  }

  static RAPT_INLINE void post(const Slot& link, Order order) {
    link.message<Order>() = order;  // Every thread writes the same.
    link.publish();
  }

  int consumer_;
  u32 parity_ = consumer_ < kConfig.dq_slots ? 1 : 0;  ///< 1 passes at once.
};

}  // namespace rapt::cuda::hopper
