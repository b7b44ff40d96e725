// Asynchronous copies from global to shared memory (cp.async), and prefetching.
#pragma once

#include "cuda/kernels/ptx/memory.cuh"

namespace rapt::cuda::ptx {

/// Forces a global address to be computed here, once. NVRTC 13.0 otherwise repeats the 64-bit
/// arithmetic under the predicate of every access that adds a constant to it.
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

/// An L2 policy for data that is read once: its lines are evicted before any others.
struct EvictFirst {};

/// `address` must not include a warp-uniform addend other than a constant. That addend and the
/// policy need the same field of the instruction, and ptxas before 13.4 then emits an illegal one,
/// which disassembles as `LDGSTS [R + UR0], desc[UR1]`.
template <int kBytes>
RAPT_INLINE void cp_async_or_zeros(u32 address, const void* pointer, bool exists,
                                   EvictFirst /*policy*/) {
  static_assert(kBytes == 16);
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  asm volatile(
      "{ .reg .pred p; setp.eq.b32 p, %2, 0;\n"
      "cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, p, %3; }" ::"r"(address),
      "l"(pointer), "r"(int{exists}), "l"(policy)
      : "memory");
}

/// Makes the barrier's phase wait for this thread's copies so far. It does not count as an arrival.
RAPT_INLINE void cp_async_mbarrier_arrive(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

RAPT_INLINE void prefetch_l1(const void* pointer) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(pointer));
}

RAPT_INLINE void prefetch_l2(const void* pointer) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(pointer));
}

/// Closes a group of this thread's copies, which may be empty.
RAPT_INLINE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Waits until all but the newest `kPending` of this thread's groups are complete.
template <int kPending>
RAPT_INLINE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace rapt::cuda::ptx
