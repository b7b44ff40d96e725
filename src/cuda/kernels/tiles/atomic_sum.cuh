// Atomic sums of floats in global memory that keep subnormals.
//
// The hardware's atomic addition flushes subnormal operands and results, by `red` and by TMA alike.
// That is far below the rounding of any term of ordinary size. So only a warp whose terms are all
// tiny adds them by compare-and-swap, which is many times slower.
#pragma once

#include "cuda/kernels/ptx/memory.cuh"
#include "cuda/kernels/ptx/warp.cuh"

namespace rapt::cuda {

/// Whether every lane's terms are under 2^-95. `bits` are those of a term, or the OR of several.
RAPT_INLINE bool are_all_tiny(u32 bits) { return !ptx::any((bits & 0x70000000U) != 0); }

/// A whole warp calls it, and does not diverge, so a wgmma may be in flight.
RAPT_INLINE void add_keeping_subnormals(float* sum, float term) {
  u32 seen = 0;
  bool pending = term != 0;
#pragma unroll 1
  while (ptx::any(pending)) {
    const u32 expected = seen;
    seen = ptx::atom_cas_if(pending, sum, expected,
                            __float_as_uint(__fadd_rn(__uint_as_float(expected), term)));
    pending = seen != expected;
  }
}

/// Adds each `kWidth` terms from the i-th on to the floats at `address(i)`. A whole warp calls it.
/// `may_be_tiny` is the same in all its lanes, and if false spares looking at the terms.
template <int kWidth, int kCount, class Address>
RAPT_INLINE void add_atomically(const float (&terms)[kCount], bool may_be_tiny, Address address) {
  if (may_be_tiny) {
    u32 bits = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) bits |= __float_as_uint(terms[i]);
    if (are_all_tiny(bits)) {
      if (!ptx::any(bits << 1 != 0)) return;  // Masked scores give zeros, which must be fast.
#pragma unroll 1
      for (u32 i = 0; i < kCount; ++i) {
        float term = 0;  // Selected, since unrolling would add half to a kernel's code.
#pragma unroll
        for (u32 j = 0; j < kCount; ++j) term = j == i ? terms[j] : term;
        add_keeping_subnormals(address(i - i % kWidth) + i % kWidth, term);
      }
      return;
    }
  }
#pragma unroll
  for (int i = 0; i < kCount; i += kWidth) ptx::red_add<kWidth>(address(i), terms + i);
}

}  // namespace rapt::cuda
