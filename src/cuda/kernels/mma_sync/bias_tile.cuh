// Loads a tile of a bias by cp.async, in the layout that `ScoreRules` reads.
#pragma once

#include "cuda/kernels/mma_sync/operand.cuh"

namespace rapt::cuda::portable {

/// The CTA's `kThreads` threads start loading the tile whose corner is the first of `rows` and of
/// `columns`. Rows past the end become zeros. So do columns, but only in whole chunks of 16 bytes,
/// to which the bias's rows are aligned and padded. An empty `kTile` loads nothing.
template <TileShape kTile, int kThreads>
RAPT_INLINE void load_bias_tile(u32 tile, const Strided& bias, BatchIndex batch, int head,
                                Range rows, Range columns) {
  if constexpr (kTile.bytes() > 0) {
    using Loader = RowLoader<kTile, kThreads>;
    constexpr int kPassRows = Loader::kPassRows;
    constexpr int kBytes = kTile.element_bytes;
    static_assert(kPassRows % 8 == 0 && kTile.rows % kPassRows == 0);
    const Loader loader{ptx::thread_here()};
    const int row = loader.row(0);
    const int column = loader.column() * 2 / kBytes;
    const char* from = bias.at<char>(
        (bias.offset(batch, head, rows.begin + row) + columns.begin + column) * kBytes);
    const u32 to = tile + kTile.offset(row, column);
#pragma unroll
    for (int first = 0; first < kTile.rows;
         first += kPassRows, from += kPassRows * kBytes * bias.row) {
#pragma unroll
      for (int left = 0; left < kTile.columns; left += kTile.panel_columns()) {
        ptx::cp_async_or_zeros<16>(
            to + kTile.plain_offset(first, left), from + left * kBytes,
            first < rows.end - rows.begin - row && left < columns.end - columns.begin - column);
      }
    }
  }
}

}  // namespace rapt::cuda::portable
