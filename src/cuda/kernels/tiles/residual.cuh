// The layout of the output's rounding residuals (rules/residual.hpp): a row holds 16 bytes for each
// 16 columns, in the order in which the four lanes of a fragment row have them.
#pragma once

#include "cuda/kernels/ptx/memory.cuh"
#include "rules/residual.hpp"

namespace rapt::cuda {

inline constexpr int kResidualGroup = 16;

/// The residuals of a lane's four columns of one group.
template <Scalar kType>
RAPT_INLINE u32 residual_word(float a, float b, float c, float d) {
  const auto in_third_byte = [](float value) {
    return residual_in_third_byte<kType>(__float_as_uint(value));
  };
  return ptx::prmt(ptx::prmt(in_third_byte(a), in_third_byte(b), 0x62),
                   ptx::prmt(in_third_byte(c), in_third_byte(d), 0x62), 0x5410);
}

/// The byte of its row at which a column's residual lies.
constexpr u32 residual_place(u32 column) {
  return column / kResidualGroup * kResidualGroup + column % 8 / 2 * 4 + column / 8 % 2 * 2 +
         column % 2;
}

/// The residual of column `column` of a group, in the low byte.
RAPT_INLINE u32 residual_of(const ptx::Words& group, int column) {
  return group.word[residual_place(column) / 4] >> (8 * (residual_place(column) % 4));
}

/// Those of a row from `column` on, a multiple of 8, as the first eight columns of a group.
RAPT_INLINE ptx::Words load_eight_residuals(const u8* row, u32 column) {
  ptx::Words group = ptx::ld_global_v4(row + column / kResidualGroup * kResidualGroup);
#pragma unroll
  for (u32& word : group.word) word >>= 8 * residual_place(column % kResidualGroup / 8 * 8);
  return group;
}

}  // namespace rapt::cuda
