// mbarriers, the sixteen named barriers, and, from compute capability 9.0 on, those of a cluster.
#pragma once

#include "cuda/kernels/ptx/math.cuh"
#include "cuda/kernels/ptx/memory.cuh"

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

/// Makes this thread's `mbarrier_init` visible to the CTAs that pass the next cluster barrier.
RAPT_INLINE void fence_mbarrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

/// The two halves of a barrier over every thread of the cluster. Arriving orders no memory access,
/// so it does not wait for loads in flight.
RAPT_INLINE void cluster_arrive_relaxed() {
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}

RAPT_INLINE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

/// The same shared address, in CTA `rank` of the cluster.
RAPT_INLINE u32 mapa(u32 address, int rank) {
  u32 remote;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(address), "r"(rank));
  return remote;
}

/// Stores to a CTA of the cluster, and counts the 16 bytes on an mbarrier of that CTA.
RAPT_INLINE void st_async(u32 address, const Words& w, u32 barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 "
      "[%0], {%1, %2, %3, %4}, [%5];" ::"r"(address),
      "r"(w.word[0]), "r"(w.word[1]), "r"(w.word[2]), "r"(w.word[3]), "r"(barrier)
      : "memory");
}

}  // namespace rapt::cuda::ptx
