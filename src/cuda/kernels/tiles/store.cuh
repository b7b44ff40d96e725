// Writes a warp's fragment to global memory.
#pragma once

#include "cuda/kernels/tiles/fragment.cuh"
#include "cuda/kernels/tiles/tile_shape.hpp"

namespace rapt::cuda {

/// Up to 16 rows of a tensor.
struct RowSpan {
  char* data;
  i64 pitch;  ///< In bytes.
  int rows;   ///< May be 0 or negative, or more than 16.
  int bytes;  ///< In each row, a multiple of 16.

  /// From `row` of the `count` that start at `start`, and from `column` up to `columns`.
  static RAPT_INLINE RowSpan of(const Strided& tensor, int element_bytes, BatchIndex batch,
                                int head, int start, int count, int row, Range columns) {
    const i64 first = tensor.offset(batch, head, start + row) + columns.begin;
    return {tensor.at<char>(first * element_bytes), tensor.row * element_bytes, count - row,
            columns.size() * element_bytes};
  }
};

/// Stores the `kWords` packed registers that `word(i)` gives, coalesced into 128-byte lines through
/// `staging`: a `kStoreStaging` of shared memory that belongs to this warp, aligned to 128 bytes.
template <int kWords, class Word>
RAPT_INLINE void store_words(const RowSpan& to, u32 staging, Word word) {
  constexpr int kPassWords = 16;
  constexpr int kChunkBytes = 16;
  const int lane = ptx::lane_here();
  const u32 corner =
      staging + kStoreStaging.offset(matrix_lane_row(lane), matrix_lane_column(lane));

#pragma unroll
  for (int pass = 0; pass < ceil_div(kWords, kPassWords); ++pass) {
#pragma unroll
    for (int i = pass * kPassWords; i < min(kWords, (pass + 1) * kPassWords); i += 4) {
      ptx::Words matrices{};
#pragma unroll
      for (int m = 0; m < min(4, kWords - i); ++m) matrices.word[m] = word(i + m);
      ptx::stmatrix(kStoreStaging.moved(corner, 0, i % kPassWords * 4), matrices);
    }
    __syncwarp();
    // Half a line takes four lanes, and the next four then take a row in the other banks.
    const bool half = kWords - pass * kPassWords <= kPassWords / 2;
    const int chunk = lane % (half ? 4 : 8);
    const int first_row = lane / 8 + (half ? lane & 4 : 0);
    const int down = half ? 8 : 4;
    const u32 first = staging + kStoreStaging.offset(first_row, chunk * 8);
    ptx::Words chunks[kWarpRows / 4];
#pragma unroll
    for (int row = 0; row < kWarpRows; row += down) {
      // `row` and `first_row` have no bit in common, so their swizzles combine by XOR.
      chunks[row / 4] =
          ptx::ld_shared_v4((first ^ row % 8 * kChunkBytes) + row * kStoreStaging.span);
    }
    const int byte = pass * kStoreStaging.span;
    const int rows_left = byte + chunk * kChunkBytes < to.bytes ? to.rows - first_row : 0;
    char* line = to.data + first_row * to.pitch + chunk * kChunkBytes;
#pragma unroll
    for (int row = 0; row < kWarpRows; row += down, line += down * to.pitch) {
      asm("" : "+l"(line));  // Otherwise each row's address is multiplied out afresh.
      ptx::st_global_v4_if(row < rows_left, line + byte, chunks[row / 4]);
    }
    __syncwarp();
  }
}

/// Without staging, each lane stores its own pairs. Half-sector writes, but no shared memory.
struct Unstaged {};

template <int kWords, class Word>
RAPT_INLINE void store_words(const RowSpan& to, Unstaged /*staging*/, Word word) {
  const int lane = ptx::lane_here();
#pragma unroll
  for (int i = 0; i < kWords; ++i) {
    const int row = lane_row(lane) + 8 * (i % 2);
    ptx::st_global_if(row < to.rows && i / 2 * 16 < to.bytes,
                      reinterpret_cast<float*>(to.data + row * to.pitch + i / 2 * 16) + lane % 4,
                      __uint_as_float(word(i)));
  }
}

/// The four lanes of a row transpose their words, so that each stores 16 bytes, and the row whole
/// sectors. It needs neither shared memory nor stmatrix.
struct ByShuffles {};

template <int kWords, class Word>
RAPT_INLINE void store_words(const RowSpan& to, ByShuffles /*staging*/, Word word) {
  const int lane = ptx::lane_here();
#pragma unroll
  for (int first = 0; first < kWords; first += 4) {
    // Of eight words, one store takes those of the upper row and the next those of the lower.
    const bool one_row = first / 8 * 8 + 8 <= kWords;
    const auto index = [&](int j) {
      return one_row ? first / 8 * 8 + 2 * j + first / 4 % 2 : first + j;
    };
    ptx::Words chunk;
#pragma unroll
    for (int j = 0; j < 4; ++j) chunk.word[j] = index(j) < kWords ? word(index(j)) : 0;
#pragma unroll
    for (int bit = 1; bit < 4; bit *= 2) {
      const bool upper = (lane & bit) != 0;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        if ((j & bit) != 0) continue;
        const u32 low = chunk.word[j];
        const u32 high = chunk.word[j + bit];
        const u32 received = ptx::shfl_xor(upper ? low : high, bit);
        chunk.word[j] = upper ? received : low;
        chunk.word[j + bit] = upper ? high : received;
      }
    }
    const int row = lane_row(lane) + 8 * (one_row ? first / 4 % 2 : lane % 2);
    const int byte = 16 * (one_row ? first / 8 * 4 + lane % 4 : first / 2 + lane % 4 / 2);
    ptx::st_global_v4_if(row < to.rows && byte < to.bytes, to.data + row * to.pitch + byte, chunk);
  }
}

/// One of those two ways.
template <bool kShuffles>
constexpr auto staging() {
  if constexpr (kShuffles) {
    return ByShuffles{};
  } else {
    return Unstaged{};
  }
}

/// Stores `values` times `factor`, rounded to `kType`.
template <Scalar kType, class Staging, int kCount>
RAPT_INLINE void store_fragment(const RowSpan& to, Staging staging, const float (&values)[kCount],
                                float factor) {
  if constexpr (kType == Scalar::float32) {
    const int lane = ptx::lane_here();
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      const int row = lane_row(lane) + 8 * half_of(i);
      ptx::st_global_v2_if(row < to.rows && 4 * column_of(i) < to.bytes,
                           to.data + row * to.pitch + 4 * (column_of(i) + lane_column(lane)),
                           values[i] * factor, values[i + 1] * factor);
    }
  } else {
    store_words<kCount / 2>(to, staging, [&](int i) {
      return ptx::pack<kType>(values[2 * i] * factor, values[2 * i + 1] * factor);
    });
  }
}

}  // namespace rapt::cuda
