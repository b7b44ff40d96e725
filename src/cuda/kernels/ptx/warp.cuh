// What the threads of a warp do together.
#pragma once

#include "cuda/kernels/ptx/griddepcontrol.cuh"
#include "cuda/kernels/ptx/math.cuh"

namespace rapt::cuda::ptx {

inline constexpr int kWarpThreads = 32;
inline constexpr u32 kAllLanes = 0xffffffffU;

RAPT_INLINE int lane() { return static_cast<int>(threadIdx.x % kWarpThreads); }

/// The thread or lane, in a form from which nothing is hoisted out of the loops around. There it
/// would hold registers all the time.
RAPT_INLINE u32 thread_here() {
  u32 thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread;
}

RAPT_INLINE int lane_here() { return static_cast<int>(thread_here() % kWarpThreads); }

/// A 1 that the compiler cannot see, since it does not know that every grid has only one axis.
RAPT_INLINE u32 hidden_one() { return gridDim.z; }

/// A 0 that is not known before `value` is. ptxas 13.0 starts independent work as early as it can,
/// even if that makes it spill; work that needs this 0 is no longer independent.
RAPT_INLINE u32 zero_after(float value) { return __float_as_uint(value) & (hidden_one() - 1); }

template <class T>
RAPT_INLINE T shfl(T value, int from_lane) {
  return __shfl_sync(kAllLanes, value, from_lane);
}

template <class T>
RAPT_INLINE T shfl_xor(T value, int lane_mask) {
  return __shfl_xor_sync(kAllLanes, value, lane_mask);
}

/// A value that all lanes hold, in a form that the compiler knows to be the same in all.
template <class T>
RAPT_INLINE T uniform(T value) {
  return shfl(value, 0);
}

RAPT_INLINE int warp() { return static_cast<int>(uniform(threadIdx.x) / kWarpThreads); }

/// True in one lane of a converged warp, always the same. Needs compute capability 9.0.
RAPT_INLINE bool elect() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected != 0;
}

RAPT_INLINE bool any(bool condition) { return __any_sync(kAllLanes, condition) != 0; }
RAPT_INLINE u32 ballot(bool condition) { return __ballot_sync(kAllLanes, condition); }

/// Joins the values of this lane and of all before it.
template <class T, class Join>
RAPT_INLINE T scan_through_lane(T value, Join join) {
#pragma unroll
  for (int distance = 1; distance < kWarpThreads; distance *= 2) {
    const T earlier = __shfl_up_sync(kAllLanes, value, distance);
    if (lane() >= distance) value = join(value, earlier);
  }
  return value;
}

}  // namespace rapt::cuda::ptx
