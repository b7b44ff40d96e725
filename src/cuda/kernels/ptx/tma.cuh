// The Tensor Memory Accelerator (TMA). One thread issues each operation.
#pragma once

#include "cuda/kernels/ptx/math.cuh"
#include "cuda/kernels/tiles/tile_shape.hpp"

namespace rapt::cuda::ptx {

RAPT_INLINE void prefetch_tensormap(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

/// Loads the box that starts at these coordinates, and reports its bytes to `barrier`.
RAPT_INLINE void cp_async_bulk_tensor(u32 to, const TensorMap& map, int x, int y, int z, int w,
                                      u32 barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(to),
      "l"(&map), "r"(x), "r"(y), "r"(z), "r"(w), "r"(barrier)
      : "memory");
}

/// The value that `createpolicy.fractional.L2::evict_first` returns.
inline constexpr u64 kEvictFirst = 0x12f0000000000000;

/// The load above, with an L2 eviction policy.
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

/// Brings a box into L2.
RAPT_INLINE void cp_async_bulk_prefetch_tensor(const TensorMap& map, int x, int y, int z, int w) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map),
               "r"(x), "r"(y), "r"(z), "r"(w)
               : "memory");
}

/// Loads contiguous bytes. Addresses and size are multiples of 16.
RAPT_INLINE void cp_async_bulk(u32 to, const void* from, int bytes, u32 barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(to),
      "l"(from), "r"(bytes), "r"(barrier)
      : "memory");
}

RAPT_INLINE void cp_async_bulk_store(void* to, u32 from, int bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(to), "r"(from),
               "r"(bytes)
               : "memory");
}

/// Adds floats from shared memory to global memory, each atomically.
RAPT_INLINE void cp_reduce_async_bulk_add(float* to, u32 from, int bytes) {
  asm volatile(
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(to),
      "r"(from), "r"(bytes)
      : "memory");
}

RAPT_INLINE void bulk_commit_group() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

/// Waits until the committed operations have read their sources.
RAPT_INLINE void bulk_wait_group_read() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

/// Waits until their writes are complete too.
RAPT_INLINE void bulk_wait_group() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

/// Orders the ordinary global accesses that this thread has made or observed with later bulk ones.
RAPT_INLINE void fence_proxy_async_global() {
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

}  // namespace rapt::cuda::ptx
