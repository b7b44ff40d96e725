// A block-sparse mask, whose memory follows its visible tiles.
//
// Like `MaskBits`, it divides each matrix into entries of 64 x 64 scores. A row of entries is a
// sorted list of groups of 32, without those that are wholly masked (CSR over bitmaps). Only the
// partial entries have bits. The buffer holds, in this order:
//
//   the header, two constant tiles of bits, a fault word for each matrix, a `Row` for each row of
//   entries, a `Range` for each column of entries, and a heap of groups and tiles in no fixed
//   order.
//
// Places in the buffer are counted in units of 16 bytes from its start.
#pragma once

#include "rules/bit_block.hpp"

namespace rapt {

struct SparseMask {
  static constexpr int kSide = MaskBits::kEntrySide;
  static constexpr int kGroupEntries = 32;
  static constexpr int kUnitBytes = 16;
  /// A tile has an entry's 4 x 4 bit blocks, row by row. Bits outside the mask's extents are 0.
  static constexpr int kTileBlocks = kSide / kBlockSide;
  static constexpr int kTileWords = kTileBlocks * kTileBlocks * kBlockWords;
  static constexpr int kTileUnits = kTileWords * 4 / kUnitBytes;
  /// The constant tiles: all 0, and all 1.
  static constexpr u32 kMaskedTile = 1;
  static constexpr u32 kVisibleTile = kMaskedTile + kTileUnits;

  struct alignas(kUnitBytes) Header {
    u64 heap_units;  ///< What the heap needs, even if the buffer is too small for it.
    u64 visible_entries;
  };

  /// Bit i of each word is about entry `index * kGroupEntries + i` of the row.
  struct alignas(kUnitBytes) Group {
    int index = 0;
    u32 visible = 0;
    u32 partial = 0;  ///< Those of the visible entries that also have a masked score.
    u32 tiles = 0;    ///< Where their tiles start, one after another.
  };

  struct alignas(kUnitBytes) Row {
    u32 groups = 0;  ///< Where they start.
    int count = 0;
    Range columns;  ///< From the first visible entry to the last.
  };

  /// Only its `data`, its extents and `matrix_of` apply. Rows and columns never broadcast.
  MaskBits grid;

  [[nodiscard]] constexpr i64 faults_at() const { return kVisibleTile + kTileUnits; }
  [[nodiscard]] constexpr i64 rows_at() const {
    return faults_at() + ceil_div(grid.shape.matrices() * 4, kUnitBytes);
  }
  [[nodiscard]] constexpr i64 columns_at() const {
    return rows_at() + grid.shape.matrices() * grid.entry_rows();
  }
  [[nodiscard]] constexpr i64 heap_at() const {
    return columns_at() + ceil_div(grid.shape.matrices() * grid.entry_columns(), 2);
  }

  template <class T>
  [[nodiscard]] T* at(i64 unit) const {
    return reinterpret_cast<T*>(static_cast<char*>(grid.data) + unit * kUnitBytes);
  }

  [[nodiscard]] Header& header() const { return *at<Header>(0); }

  /// An int32 for each matrix, which is not 0 if it could not be built: an index was out of range,
  /// or the heap was full. Its rows can still be read, and attention's results for it are NaN.
  [[nodiscard]] Strided faults() const {
    return contiguous(at<int>(faults_at()), {grid.shape.outer, grid.shape.inner, grid.shape.heads},
                      Scalar::int32);
  }

  [[nodiscard]] Row& row(i64 matrix, int entry_row) const {
    return *at<Row>(rows_at() + matrix * grid.entry_rows() + min(entry_row, grid.entry_rows() - 1));
  }

  /// The rows of entries from the first that is visible in this column to the last.
  [[nodiscard]] Range& rows_of_column(i64 matrix, int entry_column) const {
    const int columns = grid.entry_columns();
    return at<Range>(columns_at())[matrix * columns + min(entry_column, columns - 1)];
  }

  /// The group that has this entry, which is all zeros if the row does not list it.
  [[nodiscard]] Group group(const Row& row, int entry_column) const {
    if (!row.columns.contains(entry_column)) return {};
    const auto index_of = [](u32 column) { return static_cast<int>(column / kGroupEntries); };
    const int index = index_of(entry_column);
    // Indices rise by at least 1, so in a row without gaps these bounds leave nothing to search.
    int low = max(row.count - 1 - (index_of(row.columns.end - 1) - index), 0);
    int high = min(index - index_of(row.columns.begin), row.count - 1);
    const Group* const groups = at<const Group>(row.groups);
    while (low < high) {
      const int middle = (low + high) >> 1;
      const bool is_before = groups[middle].index < index;
      low = is_before ? middle + 1 : low;
      high = is_before ? high : middle;
    }
    const Group found = groups[low];
    return found.index == index ? found : Group{};
  }

  /// Its `EntryFlags`.
  [[nodiscard]] u32 entry(const Row& row, u32 entry_column) const {
    const Group found = group(row, static_cast<int>(entry_column));
    const u32 bit = 1U << entry_column % kGroupEntries;
    if ((found.visible & bit) == 0) return kAnyMasked;
    return (found.partial & bit) == 0 ? kAnyVisible : kAnyVisible | kAnyMasked;
  }

  [[nodiscard]] const u32* block(const Row& row, u32 block_row, u32 block_column) const {
    const u32 entry_column = block_column / kTileBlocks;
    const Group found = group(row, static_cast<int>(entry_column));
    const u32 bit = 1U << entry_column % kGroupEntries;
    u32 tile = (found.visible & bit) != 0 ? kVisibleTile : kMaskedTile;
    if ((found.partial & bit) != 0)
      tile = found.tiles + count_bits(found.partial & (bit - 1)) * kTileUnits;
    return at<const u32>(tile) +
           (block_row % kTileBlocks * kTileBlocks + block_column % kTileBlocks) * kBlockWords;
  }

  // As in `MaskBits`.

  [[nodiscard]] constexpr i64 matrix_of(BatchIndex batch, int head) const {
    return grid.matrix_of(batch, head);
  }

  [[nodiscard]] const u32* block(i64 matrix, u32 block_row, u32 block_column) const {
    const Row own = row(matrix, static_cast<int>(block_row / kTileBlocks));
    return block(own, block_row, block_column);
  }
};

/// Whether a mask of either kind leaves this score visible.
template <class Mask>
bool shows(const Mask& mask, BatchIndex batch, int head, int row, int column) {
  const u32* const words =
      mask.block(mask.matrix_of(batch, head), row / kBlockSide, column / kBlockSide);
  return (words[word_of(row)] >> bit_of(row, column) & 1) != 0;
}

}  // namespace rapt
