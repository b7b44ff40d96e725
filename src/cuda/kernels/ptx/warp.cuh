// Shuffles, votes and scans within a warp, and values that steer the compiler.
#pragma once

#include "cuda/kernels/ptx/griddepcontrol.cuh"
#include "cuda/kernels/ptx/math.cuh"

namespace rapt::cuda::ptx {

inline constexpr int kWarpThreads = 32;
inline constexpr u32 kAllLanes = 0xffffffffU;

RAPT_INLINE int lane() { return static_cast<int>(threadIdx.x % kWarpThreads); }

/// The thread index, read where it is used. Nothing computed from it can be hoisted out of the
/// enclosing loops, where it would occupy registers throughout.
RAPT_INLINE u32 thread_here() {
  u32 thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread;
}

RAPT_INLINE int lane_here() { return static_cast<int>(thread_here() % kWarpThreads); }

/// Always 1, since grids are one-dimensional, but the compiler cannot fold it.
RAPT_INLINE u32 opaque_one() { return gridDim.z; }

/// A 0 with a false dependence on `value`. ptxas 13.0 schedules independent work as early as it
/// can, even if that makes it spill. Work that uses this 0 has to come after `value`.
RAPT_INLINE u32 zero_after(float value) { return __float_as_uint(value) & (opaque_one() - 1); }

template <class T>
RAPT_INLINE T shfl(T value, int from_lane) {
  return __shfl_sync(kAllLanes, value, from_lane);
}

template <class T>
RAPT_INLINE T shfl_xor(T value, int lane_mask) {
  return __shfl_xor_sync(kAllLanes, value, lane_mask);
}

/// Tells the compiler that a value is warp-uniform, so that it can use uniform registers.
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

/// An inclusive scan over the lanes.
template <class T, class Op>
RAPT_INLINE T scan_through_lane(T value, Op op) {
#pragma unroll
  for (int distance = 1; distance < kWarpThreads; distance *= 2) {
    const T earlier = __shfl_up_sync(kAllLanes, value, distance);
    if (lane() >= distance) value = op(value, earlier);
  }
  return value;
}

}  // namespace rapt::cuda::ptx
