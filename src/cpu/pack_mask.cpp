// Boolean masks to `MaskBits`, sixteen bytes at a time.
#include <array>
#include <bit>
#include <cstring>

#include "core/backend.hpp"
#include "cpu/parallel.hpp"
#include "cpu/tiles.hpp"

namespace rapt::cpu {
namespace {

static_assert(std::endian::native == std::endian::little);
static_assert(bit_of(0, 2) == 1 && bit_of(0, 1) == 8 && bit_of(8, 0) == 16);

/// One row of a bit block, from sixteen bytes that are each zero or not.
u32 row_bits(const u8* bytes) {
  constexpr u64 kLowBits = 0x7f7f7f7f7f7f7f7f;
  std::array<u64, 2> halves{};
  std::memcpy(halves.data(), bytes, sizeof halves);
  for (u64& half : halves) half = ((((half & kLowBits) + kLowBits) | half) & ~kLowBits) >> 7;
  // Each 16-bit field now has an even column in its low byte and an odd one in its high byte. The
  // product moves field i to bit 48 + i, and no two of its terms meet.
  constexpr u64 kGather = 1ULL << 48 | 1ULL << 33 | 1ULL << 18 | 1ULL << 3;
  return static_cast<u32>((halves[0] | halves[1] << 4) * kGather >> 48);
}

u32 row_bits(const u8* bytes, i64 stride, int count) {
  if (stride == 1 && count == kBlockSide) return row_bits(bytes);
  std::array<u8, kBlockSide> gathered{};
  for (int column = 0; column < count; ++column) gathered[column] = bytes[column * stride];
  return row_bits(gathered.data());
}

/// Packs 64 rows of the matrix that starts at `source`, and fills their row of the block mask.
void pack_tile_row(const Strided& mask, const u8* source, const MaskBits& bits, i64 matrix,
                   int tile_row) {
  constexpr int kBlocksInTile = MaskBits::kEntrySide / kBlockSide;
  constexpr u8 kVisible = 1;
  const int rows = bits.shape.rows == 1 ? kBlockSide : bits.shape.rows;
  const int columns = bits.shape.columns == 1 ? kBlockSide : bits.shape.columns;
  u8* flags = bits.entry(matrix, tile_row, 0);
  std::memset(flags, 0, bits.entry_columns());

  const int last_block_row = min((tile_row + 1) * kBlocksInTile, bits.block_rows());
  for (int block_row = tile_row * kBlocksInTile; block_row < last_block_row; ++block_row) {
    const int height = min(rows - block_row * kBlockSide, kBlockSide);
    for (int block = 0; block < bits.block_columns(); ++block) {
      const int width = min(columns - block * kBlockSide, kBlockSide);
      const u32 all = width == kBlockSide ? 0xffff : row_bits(&kVisible, 0, width);
      const u8* corner = source + (block_row * mask.row + block * mask.column) * kBlockSide;
      std::array<u32, kBlockWords> words{};
      u32 visible = 0;
      u32 masked = 0;
      for (int row = 0; row < height; ++row) {
        const u32 line = row_bits(corner + row * mask.row, mask.column, width);
        words[word_of(row)] |= line << bit_of(row, 0);
        visible |= line;
        masked |= line ^ all;
      }
      std::memcpy(bits.block(matrix, block_row, block), words.data(), sizeof words);
      if (visible != 0) flags[block / kBlocksInTile] |= kAnyVisible;
      if (masked != 0) flags[block / kBlocksInTile] |= kAnyMasked;
    }
  }
}

}  // namespace

void pack_mask(const Strided& mask, const MaskBits& bits, const Context& context) {
  const Shape& shape = bits.shape;
  if (shape.elements() == 0) return;
  const int threads = thread_count(context, static_cast<double>(shape.elements()));
  parallel_for(shape.matrices() * bits.entry_rows(), threads, [&](i64 index, int /*thread*/) {
    const i64 matrix = index / bits.entry_rows();
    const auto [batch, head] = place_of(shape, matrix);
    const u8* source = mask.at<u8>(mask.offset(batch, head));
    pack_tile_row(mask, source, bits, matrix, static_cast<int>(index % bits.entry_rows()));
  });
}

}  // namespace rapt::cpu
