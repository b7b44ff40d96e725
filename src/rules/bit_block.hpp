// One bit for each score, as both masks and dropout hold them.
//
// A block of 16 x 16 scores is 8 words. Word w has rows w and w + 8. The bits are ordered so that
// a thread of a tensor-core fragment, which owns two rows and two pairs of columns of the block,
// gets its four bits of one pair to the top of the four bytes with a single shift.
#pragma once

#include "rules/strided.hpp"

namespace rapt {

inline constexpr int kBlockSide = 16;
inline constexpr int kBlockWords = 8;

/// The word of its bit block that holds `row`.
constexpr int word_of(int row) { return row % kBlockWords; }

/// The bit of that word that holds (row, column).
constexpr int bit_of(int row, int column) {
  return (row & 8) * 2 + (column & 1) * 8 + (column & 15) / 2;
}

/// An entry of the block mask. Scores outside the mask's extents set neither flag.
enum EntryFlags : u8 { kAnyVisible = 1, kAnyMasked = 2 };

/// A packed boolean mask: bit blocks (1 = attend), then the block mask, a byte of `EntryFlags` for
/// every 64 x 64 scores. Both are row-major, one matrix after another. Where the mask broadcasts
/// over rows or columns, its one bit block repeats the bits along that axis.
struct MaskBits {
  static constexpr int kEntrySide = 64;

  void* data = nullptr;
  Shape shape;

  [[nodiscard]] constexpr int entry_rows() const { return ceil_div(shape.rows, kEntrySide); }
  [[nodiscard]] constexpr int entry_columns() const { return ceil_div(shape.columns, kEntrySide); }
  [[nodiscard]] constexpr int block_rows() const { return ceil_div(shape.rows, kBlockSide); }
  [[nodiscard]] constexpr int block_columns() const { return ceil_div(shape.columns, kBlockSide); }

  [[nodiscard]] constexpr i64 word_count() const {
    return shape.matrices() * block_rows() * block_columns() * kBlockWords;
  }
  [[nodiscard]] constexpr i64 entry_count() const {
    return shape.matrices() * entry_rows() * entry_columns();
  }
  [[nodiscard]] constexpr i64 bytes() const { return word_count() * 4 + entry_count(); }

  // Clamping an index to its axis serves both broadcasting and tiles that overhang the mask.

  [[nodiscard]] constexpr i64 matrix_of(BatchIndex batch, int head) const {
    const i64 outer = min(batch.outer, shape.outer - 1);
    return (outer * shape.inner + min(batch.inner, shape.inner - 1)) * shape.heads +
           min(head, shape.heads - 1);
  }

  [[nodiscard]] u32* block(i64 matrix, int block_row, int block_column) const {
    const i64 row = matrix * block_rows() + min(block_row, block_rows() - 1);
    return static_cast<u32*>(data) +
           (row * block_columns() + min(block_column, block_columns() - 1)) * kBlockWords;
  }

  [[nodiscard]] u8* entry(i64 matrix, int entry_row, int entry_column) const {
    const i64 row = matrix * entry_rows() + min(entry_row, entry_rows() - 1);
    return static_cast<u8*>(data) + word_count() * 4 + row * entry_columns() +
           min(entry_column, entry_columns() - 1);
  }

  /// The entries of all matrices, with stride 0 where the mask broadcasts: see tile_source.hpp.
  [[nodiscard]] Strided block_mask() const {
    Shape grid = shape;
    grid.rows = entry_rows();
    grid.columns = entry_columns();
    return contiguous(entry(0, 0, 0), grid, Scalar::boolean);
  }
};

}  // namespace rapt
