// Barriers within a CTA: mbarriers in shared memory, and the sixteen named barriers.
#pragma once

#include "cuda/kernels/ptx/math.cuh"

namespace rapt::cuda::ptx {

inline constexpr int kBarrierBytes = 8;

RAPT_INLINE void mbarrier_init(u32 barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

RAPT_INLINE void mbarrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

/// One lane of a converged warp arrives. It is predicated, because after a branch ptxas cannot
/// prove that the warp is converged.
RAPT_INLINE void mbarrier_arrive_elected(u32 barrier, bool condition) {
  asm volatile(
      "{ .reg .pred p; elect.sync _|p, 0xffffffff; setp.ne.and.b32 p, %1, 0, p;\n"
      "@p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(barrier),
      "r"(static_cast<int>(condition))
      : "memory");
}

/// Arrives, and makes the phase wait for `bytes` of bulk copies as well.
RAPT_INLINE void mbarrier_arrive_expect_tx(u32 barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

/// Waits for the phase of this parity to complete. On a fresh barrier, parity 1 passes at once.
RAPT_INLINE void mbarrier_wait(u32 barrier, u32 parity) {
  asm volatile(
      "{\n"
      ".reg .pred done;\n"
      "retry:\n"
      "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra retry;\n"
      "}" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

/// Waits until `threads` threads, these included, have reached named barrier `id`.
RAPT_INLINE void bar_sync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

/// Counts towards a `bar_sync` without waiting.
RAPT_INLINE void bar_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

/// Orders this thread's ordinary shared-memory accesses with those of TMA and wgmma.
RAPT_INLINE void fence_proxy_async() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

}  // namespace rapt::cuda::ptx
