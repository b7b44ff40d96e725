// The bulk copy engine, for tensors that pass through once. One thread issues each operation.
#pragma once

#include "cuda/kernels/ptx/tma.cuh"

namespace rapt::cuda::ptx {

/// A policy for L2, as `createpolicy.fractional` makes it.
inline constexpr u64 kEvictFirst = 0x12f0000000000000;

/// The load of tma.cuh, under a policy.
RAPT_INLINE void cp_async_bulk_tensor(u32 to, const TensorMap& map, int x, int y, int z, int w,
                                      u32 barrier, u64 policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(to),
      "l"(&map), "r"(x), "r"(y), "r"(z), "r"(w), "r"(barrier), "l"(policy)
      : "memory");
}

/// Stores the part of a box that lies within the tensor.
RAPT_INLINE void cp_async_bulk_tensor_store(const TensorMap& map, int x, int y, int z, int w,
                                            u32 from) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];" ::"l"(
          &map),
      "r"(x), "r"(y), "r"(z), "r"(w), "r"(from)
      : "memory");
}

}  // namespace rapt::cuda::ptx
