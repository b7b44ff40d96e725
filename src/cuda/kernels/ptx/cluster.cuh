// Cluster barriers and distributed shared memory. All of it needs compute capability 9.0.
#pragma once

#include "cuda/kernels/ptx/memory.cuh"

namespace rapt::cuda::ptx {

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
