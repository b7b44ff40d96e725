// Finds the key heads whose GEMMs have to be in float32, because the bfloat16 instructions of
// AVX-512 and AMX flush subnormal inputs, products and sums to zero.
//
// Tiles are measured while they are packed, so no input is read twice. A head that is marked here
// gets its `FloatGemms` when the pass is repeated. Backward's scores must have forward's bits, so
// what only backward looks at does not change how they are computed.
#pragma once

#include "cpu/kernels/block_rows.hpp"
#include "cpu/kernels/pairs.hpp"

namespace rapt::cpu::RAPT_ISA {

/// A flushed element of k, or a flushed product, moves a score by under 2^-126 times an element of
/// q and the scale. So the scores need no look at k, which would slow decoding.
inline void check_queries(const BlockRows& rows, const Magnitudes& q, float scale) {
  const float factor = __builtin_fabsf(scale * rows.descale(0) * rows.descale(1));
  if (q.has_subnormal() || q.reach(40) || factor > 0x1p40F) rows.need(kAllGemms);
}

/// What a subnormal value adds to the output shows only in delta, where a huge dO multiplies it.
inline void check_values(const BlockRows& rows, const Magnitudes& v) {
  if (v.has_subnormal()) rows.need(kAllGemms);
}

/// The terms of dQ and dK are products of dO, v, and k or q. With factors of these sizes or more,
/// they are so far above 2^-126 that flushing costs their sums no digit.
inline constexpr int kLeastDoutExponent = -56;
inline constexpr int kLeastInputExponent = -24;

inline void check_factor(const BlockRows& rows, const Magnitudes& seen, int least_exponent) {
  if (seen.has_subnormal() || (!seen.reach(least_exponent) && !seen.are_zero())) {
    rows.need(kAllButScores);
  }
}

}  // namespace rapt::cpu::RAPT_ISA
