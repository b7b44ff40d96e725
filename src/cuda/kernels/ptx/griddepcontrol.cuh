// Programmatic dependent launch: a kernel starts while the one before it in the stream still runs.
//
// Every kernel keeps two rules, on which cuda/launch/overlap.hpp builds.
//   1. It touches no global memory before `wait_for_previous_kernel`, unless the host has told it
//      that it is `concurrent`. Prefetches into L2 do not count.
//   2. It waits before it ends, concurrent or not. The next kernel waits for this one alone, so
//      each has to end after all the earlier ones.
#pragma once

#include "cuda/kernels/ptx/math.cuh"

namespace rapt::cuda::ptx {

/// In tests an auxiliary kernel sleeps here, so that a kernel that fails to wait reads stale data.
RAPT_INLINE void delay_for_tests() {
#ifdef RAPT_DELAY_US
  const auto now = [] {
    u64 nanoseconds;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds)::"memory");
    return nanoseconds;
  };
  for (const u64 start = now(); now() - start < RAPT_DELAY_US * 1000ULL;) __nanosleep(1000);
#endif
}

/// Lets the next kernel start, once every CTA has done the same. It orders no memory.
RAPT_INLINE void launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
  delay_for_tests();
}

/// Waits until the kernel before this one has ended, and its writes are performed and visible.
RAPT_INLINE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// How most kernels begin.
RAPT_INLINE void follow_previous_kernel() {
  wait_for_previous_kernel();
  launch_dependents();
}

/// Lets a concurrent kernel start, and read what this CTA has written so far. The whole CTA
/// calls it. This is the release that pairs with `acquire_published`.
RAPT_INLINE void publish_and_launch_dependents() {
  __threadfence();
  __syncthreads();
  launch_dependents();
}

/// A concurrent kernel calls it before it reads global memory, in each thread or before a barrier.
/// Without the wait, nothing else keeps it from reading lines that earlier kernels left in L1.
RAPT_INLINE void acquire_published() { __threadfence(); }

}  // namespace rapt::cuda::ptx
