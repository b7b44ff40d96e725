// Stores dS as the gradient of a 16-bit bias that has an element for every score.
#pragma once

#include "cuda/families/hopper/backward/shared.cuh"

namespace rapt::cuda::hopper {

/// A warp reads its own rows of dS^T back from the tile `ds`, transposed. It orders the rows of
/// each pair of matrices so that a lane gets four adjacent keys, and four lanes a whole sector.
RAPT_INLINE void store_bias_gradient(const Strided& gradient, const IterationInfo& info, u32 ds,
                                     int warp, int first_key, int keys) {
  if (!gradient.present) return;
  const u32 lane = ptx::lane_here();
  const u32 row = lane % 8 / 2 * 4 + lane / 8 % 2 * 2 + lane % 2;
  const u32 corner = ds + kDsTile.offset(warp * kWarpRows + row, lane / 16 * 8);
  const int key = first_key + lane % 4 * 4;
  const int query = info.query + lane / 4;
  const int rows_left = key < keys ? info.rows.size() - query : 0;
  u16* to = gradient.at<u16>(gradient.offset(info.batch, info.head, query) + key);
#pragma unroll
  for (int first = 0; first < kQueries; first += 16) {
    const ptx::Words block = ptx::ldmatrix<true>(kDsTile.moved(corner, 0, first));
#pragma unroll
    for (int half = 0; half < 2; ++half, to += 8 * gradient.row) {
      ptx::st_global_v2_if(first + 8 * half < rows_left, to, __uint_as_float(block.word[2 * half]),
                           __uint_as_float(block.word[2 * half + 1]));
    }
  }
}

}  // namespace rapt::cuda::hopper
