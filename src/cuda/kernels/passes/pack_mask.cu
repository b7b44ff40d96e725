// Packs a boolean mask into `MaskBits`. A warp takes the 64 x 64 scores of one block-mask entry,
// and a lane one word in each of four 16 x 16 blocks of bits.

#include "cuda/kernels/passes/config.hpp"
#include "cuda/kernels/passes/elements.cuh"
#include "cuda/kernels/ptx/memory.cuh"

namespace rapt::cuda {
namespace {

constexpr int kBlocks = MaskBits::kEntrySide / kBlockSide;

/// Sixteen bytes of a row as its half of a word.
RAPT_INLINE u32 half_word(const ptx::Words& bytes) {
  u32 gathered = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) gathered |= __vsetne4(bytes.word[i], 0) << 2 * i;
  return (gathered | gathered >> 15) & 0xffff;
}

/// The first `count` bytes of a row of a block, and zeros.
RAPT_INLINE ptx::Words gather(const u8* first, i64 stride, int count) {
  ptx::Words bytes{};
#pragma unroll
  for (int i = 0; i < kBlockSide; ++i) {
    if (i < count) bytes.word[i / 4] |= ptx::ld_global(first + i * stride) << 8 * (i % 4);
  }
  return bytes;
}

}  // namespace

extern "C" __global__ void __launch_bounds__(PackMaskConfig::kThreads)
    rapt_pack_mask(const __grid_constant__ PackMaskParams params) {
  const MaskBits& bits = params.bits;
  const Strided& mask = params.mask;
  u32 matrix = global_thread() / ptx::kWarpThreads;
  const int entry_column = divmod(matrix, bits.entry_columns());
  const int entry_row = divmod(matrix, bits.entry_rows());
  const u8* const data = mask.at<u8>(matrix_offset(mask, bits.shape, matrix));

  // An axis that broadcasts has stride 0, and fills its one block.
  const int rows = bits.shape.rows == 1 ? kBlockSide : bits.shape.rows;
  const int columns = bits.shape.columns == 1 ? kBlockSide : bits.shape.columns;
  const int block_column = entry_column * kBlocks + ptx::lane() / kBlockWords;
  const int word = ptx::lane() % kBlockWords;
  const int count = clamp(columns - block_column * kBlockSide, 0, kBlockSide);
  const auto row_at = [&](int i) { return entry_row * MaskBits::kEntrySide + word + 8 * i; };
  const auto start_of = [&](int i) {
    return data + row_at(i) * mask.row + block_column * kBlockSide * mask.column;
  };

  ptx::follow_previous_kernel();
  if (global_thread() / ptx::kWarpThreads >= bits.entry_count()) return;
  ptx::Words bytes[2 * kBlocks] = {};
  if (params.aligned && count == kBlockSide) {
#pragma unroll
    for (int i = 0; i < 2 * kBlocks; ++i) {
      if (row_at(i) >= rows) continue;
      // Marked to leave L2 first, so that the bits stay there.
      bytes[i] =
          __builtin_bit_cast(ptx::Words, __ldcs(reinterpret_cast<const uint4*>(start_of(i))));
    }
  } else {
#pragma unroll
    for (int i = 0; i < 2 * kBlocks; ++i) {
      bytes[i] = gather(start_of(i), mask.column, row_at(i) < rows ? count : 0);
    }
  }

  int inside = 0;
  int visible = 0;
#pragma unroll
  for (int block = 0; block < kBlocks; ++block) {
    const u32 packed = half_word(bytes[2 * block]) | half_word(bytes[2 * block + 1]) << 16;
    inside += (int{row_at(2 * block) < rows} + int{row_at(2 * block + 1) < rows}) * count;
    visible += __popc(packed);
    const int block_row = entry_row * kBlocks + block;
    if (count > 0 && block_row < bits.block_rows()) {
      bits.block(matrix, block_row, block_column)[word] = packed;
    }
  }
  const int flags =
      (ptx::any(visible > 0) ? kAnyVisible : 0) | (ptx::any(visible < inside) ? kAnyMasked : 0);
  if (ptx::lane() == 0) *bits.entry(matrix, entry_row, entry_column) = flags;
}

}  // namespace rapt::cuda
