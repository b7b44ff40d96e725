// Copies that tell L2 how long their data is worth keeping.
#pragma once

#include "cuda/kernels/ptx/stream.cuh"

namespace rapt::cuda::ptx {

/// Such lines make way for each other, and leave the rest of L2 as it is.
struct EvictFirst {};

/// `address` must not be a sum of which one term is the same in all lanes and not a constant. Such
/// a term and the policy need the same field of the instruction, and ptxas before 13.4 then emits
/// an illegal one, which disassembles as `LDGSTS [R + UR0], desc[UR1]`.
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

}  // namespace rapt::cuda::ptx
