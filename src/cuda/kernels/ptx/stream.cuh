// Reading data that is used once, without displacing what L1 holds.
#pragma once

#include "cuda/kernels/ptx/memory.cuh"

namespace rapt::cuda::ptx {

RAPT_INLINE Words ld_global_once(const void* pointer) {
  Words w;
  asm volatile("ld.global.L1::no_allocate.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(w.word[0]), "=r"(w.word[1]), "=r"(w.word[2]), "=r"(w.word[3])
               : "l"(pointer));
  return w;
}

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

/// Closes a group of this thread's copies, which may be empty.
RAPT_INLINE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Waits until all but the newest `kPending` of this thread's groups have landed.
template <int kPending>
RAPT_INLINE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace rapt::cuda::ptx
