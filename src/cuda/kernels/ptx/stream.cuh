// Streaming through global memory: cheap addresses, and copies that run ahead of their use.
#pragma once

#include "cuda/kernels/ptx/memory.cuh"

namespace rapt::cuda::ptx {

/// Has a global address computed here, once. NVRTC 13.0 otherwise repeats the 64-bit arithmetic
/// under the predicate of every access that adds a constant to it.
RAPT_INLINE u8* computed_once(u8* pointer) {
  asm("" : "+l"(pointer));
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

/// Starts a copy of 8 or 16 bytes from global to shared memory.
template <int kBytes>
RAPT_INLINE void cp_async(u32 address, const void* pointer) {
  static_assert(kBytes == 8 || kBytes == 16);
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(pointer)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 8;" ::"r"(address), "l"(pointer)
                 : "memory");
  }
}

/// The same, or zeros if the source does not exist; its address is then not used.
template <int kBytes>
RAPT_INLINE void cp_async_or_zeros(u32 address, const void* pointer, bool exists) {
  static_assert(kBytes == 4 || kBytes == 8 || kBytes == 16);
  if constexpr (kBytes == 16) {
    asm volatile(
        "{ .reg .pred p; setp.eq.b32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p; }" ::
            "r"(address),
        "l"(pointer), "r"(int{exists})
        : "memory");
  } else {
    asm volatile(
        "{ .reg .pred p; setp.eq.b32 p, %2, 0; cp.async.ca.shared.global [%0], [%1], %3, p; }" ::
            "r"(address),
        "l"(pointer), "r"(int{exists}), "n"(kBytes)
        : "memory");
  }
}

/// Makes the barrier's phase wait for this thread's copies so far. It does not count as an arrival.
RAPT_INLINE void cp_async_mbarrier_arrive(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

RAPT_INLINE void prefetch_l1(const void* pointer) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(pointer));
}

/// Closes a group of this thread's copies, which may be empty.
RAPT_INLINE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Waits until all but the newest `kPending` of this thread's groups have landed.
template <int kPending>
RAPT_INLINE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace rapt::cuda::ptx
