// A block-sparse mask, whose memory follows its visible tiles.
//
// Like `MaskBits`, it divides each matrix into entries of 64 x 64 scores. A row of entries is a
// sorted list of groups of 32, without those that are wholly masked (CSR over bitmaps). Only the
// partial entries have bits. The buffer holds, in this order:
//
//   the header, two constant tiles of bits, a fingerprint, a fault word for each matrix, a `Row`
//   for each row of entries, a `Range` for each column of entries, and a heap of groups and tiles
//   in no fixed order.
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
  static constexpr u32 kFingerprint = kVisibleTile + kTileUnits;
  static constexpr int kFingerprintWords = 128;

  struct alignas(kUnitBytes) Header {
    u64 heap_units;   ///< What the heap needs, even if the buffer is too small for it.
    u32 is_reusable;  ///< It has a fingerprint, and no fault.
    u32 is_copy;      ///< Of an earlier build, which had the same fingerprint.
  };

  /// Bit i of each word is about entry `index * kGroupEntries + i` of the row.
  struct alignas(kUnitBytes) Group {
    int index = 0;
    u32 visible = 0;
    u32 partial = 0;  ///< Those of the visible entries that also have a masked score.
    u32 tiles = 0;    ///< Where their tiles start, one after another.

    /// Of the entries in `columns`, which count from the start of the row.
    [[nodiscard]] constexpr u32 visible_in(Range columns) const {
      const auto before = [&](int column) {
        const int count = clamp(column - index * kGroupEntries, 0, kGroupEntries);
        return static_cast<u32>((u64{1} << count) - 1);
      };
      return visible & before(columns.end) & ~before(columns.begin);
    }

    [[nodiscard]] u32 tile(u32 entry) const {
      const u32 bit = 1U << entry;
      if ((visible & bit) == 0) return kMaskedTile;
      if ((partial & bit) == 0) return kVisibleTile;
      return tiles + count_bits(partial & (bit - 1)) * kTileUnits;
    }
  };

  struct alignas(kUnitBytes) Row {
    u32 groups = 0;  ///< Where they start.
    int count = 0;
    Range columns;  ///< From the first visible entry to the last.
  };

  /// Only its `data`, its extents and `matrix_of` apply. Rows and columns never broadcast.
  MaskBits grid;

  [[nodiscard]] constexpr i64 faults_at() const {
    return kFingerprint + kFingerprintWords * 8 / kUnitBytes;
  }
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
  [[nodiscard]] u64* fingerprint() const { return at<u64>(kFingerprint); }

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

  /// The row's last group whose index is at most `index`. If it has none, the result's is -1.
  [[nodiscard]] Group group_until(const Row& row, int index) const {
    const Range listed = row.columns.tiles(kGroupEntries);
    if (listed.empty() || index < listed.begin) return {.index = -1};
    index = min(index, listed.end - 1);
    // Indices rise by at least 1, so in a row without gaps these bounds leave nothing to search.
    int low = max(row.count - (listed.end - index), 0);
    int high = min(index - listed.begin, row.count - 1);
    const Group* const groups = at<const Group>(row.groups);
    while (low < high) {
      const int middle = (low + high + 1) >> 1;
      const bool is_after = groups[middle].index > index;
      low = is_after ? low : middle;
      high = is_after ? middle - 1 : high;
    }
    return groups[low];
  }

  /// The group that has this entry, which is all zeros if the row does not list it.
  [[nodiscard]] Group group(const Row& row, u32 entry_column) const {
    const auto index = static_cast<int>(entry_column / kGroupEntries);
    const Group found = group_until(row, index);
    return found.index == index ? found : Group{};
  }

  /// Where an entry's bits are. That may be one of the constant tiles.
  [[nodiscard]] u32 tile(const Row& row, u32 entry_column) const {
    return group(row, entry_column).tile(entry_column % kGroupEntries);
  }

  static constexpr u32 flags_of_tile(u32 tile) {
    return (tile != kMaskedTile ? kAnyVisible : 0) | (tile != kVisibleTile ? kAnyMasked : 0);
  }

  /// Its `EntryFlags`.
  [[nodiscard]] u32 entry(const Row& row, u32 entry_column) const {
    return flags_of_tile(tile(row, entry_column));
  }

  [[nodiscard]] const u32* block_in(u32 tile, u32 block_row, u32 block_column) const {
    return at<const u32>(tile) +
           (block_row % kTileBlocks * kTileBlocks + block_column % kTileBlocks) * kBlockWords;
  }

  [[nodiscard]] const u32* block(const Row& row, u32 block_row, u32 block_column) const {
    return block_in(tile(row, block_column / kTileBlocks), block_row, block_column);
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
