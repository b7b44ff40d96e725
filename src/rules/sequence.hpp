// Which rows belong to a sequence, and which keys each of its queries sees by position.
#pragma once

#include "rules/strided.hpp"

namespace rapt {

/// The most rows on one side of a problem. The sum of two positions and a tile then fits an int.
inline constexpr int kMaxRows = (1 << 30) - 1024;

/// The query at key position c sees keys c - left to c + right. Causal attention has right = 0.
struct Band {
  static constexpr i64 kOpen = 1LL << 61;
  /// Offsets are clamped to this, so that no sum with a side of the band overflows.
  static constexpr i64 kMaxOffset = 1LL << 60;

  i64 left = kOpen;
  i64 right = kOpen;
};

/// One sequence: its rows in q and k, and the diagonals between which its scores are visible.
/// Row and column numbers count from the start of the sequence.
struct Sequence {
  /// In place of an index: rows that no sequence uses, whose results are zero.
  static constexpr int kUnused = -1;
  /// Likewise: the rows of a sequence with bad lengths or pages, whose results are NaN.
  static constexpr int kBad = -2;

  int index = 0;  ///< Over both batch axes.
  BatchIndex batch;
  int q_start = 0;
  int q_rows = 0;
  int k_start = 0;
  int k_rows = 0;
  int low = 0;     ///< The least visible column minus row.
  int high = 0;    ///< The greatest.
  i64 offset = 0;  ///< Query i sits at key position i + offset.

  /// The keys that any query in `rows` sees.
  [[nodiscard]] constexpr Range keys_of_any(Range rows) const {
    rows.end = min(rows.end, q_rows);
    if (rows.empty()) return {};
    return {max(rows.begin + low, 0), min(rows.end + high, k_rows)};
  }

  /// The keys that every query in `rows` sees. Rows past the last query do not count.
  [[nodiscard]] constexpr Range keys_of_all(Range rows) const {
    rows = {min(rows.begin, q_rows - 1), min(rows.end, q_rows)};
    return {max(rows.end - 1 + low, 0), min(rows.begin + high + 1, k_rows)};
  }

  /// The queries that see any key in `keys`.
  [[nodiscard]] constexpr Range queries_of_any(Range keys) const {
    keys.end = min(keys.end, k_rows);
    if (keys.empty()) return {};
    return {max(keys.begin - high, 0), min(keys.end - low, q_rows)};
  }
};

/// The rows of one side (queries or keys) that one sequence is responsible for: those it uses, and
/// the unused ones around them, whose results are zero.
struct OwnedRows {
  Range all;
  Range used;
  bool bad = false;
};

/// How one side of a problem divides into sequences.
struct SideLayout {
  Strided offsets;       ///< cu_seqlens, if the side is packed; indexed on the inner batch axis.
  Strided used;          ///< Present when only the first rows of a sequence are in use.
  int rows = 0;          ///< Of the tensor: in all if packed, else for each sequence.
  int limit = kMaxRows;  ///< The longest sequence that the mask and the biases cover.
  /// The first offset has to be 0. Otherwise a forgotten leading 0 would look like unused rows.
  bool starts_at_zero = false;

  /// Where a packed sequence ends, or 0 if its offsets make no sense.
  [[nodiscard]] int reach(BatchIndex batch) const {
    if (!offsets.present) return 0;
    const i64 begin = offsets.integer(offsets.offset(batch));
    const i64 end = offsets.integer(offsets.offset(batch) + offsets.inner);
    return 0 <= begin && begin <= end && end <= rows ? static_cast<int>(end) : 0;
  }

  /// `floor` is the greatest `reach` of the sequences before this one. Starting from it, and with
  /// the `last` sequence taking what is left, the sequences own every row exactly once, whatever
  /// the offsets hold. A bad sequence uses no rows.
  [[nodiscard]] OwnedRows claim(BatchIndex batch, int floor, bool last) const {
    i64 begin = 0;
    i64 end = rows;
    Range all{0, rows};
    if (offsets.present) {
      begin = offsets.integer(offsets.offset(batch));
      end = offsets.integer(offsets.offset(batch) + offsets.inner);
      all = {floor, last ? rows : max(floor, reach(batch))};
    }
    const OwnedRows nothing{all, {all.begin, all.begin}, true};
    if (begin < all.begin || end < begin || end > rows) return nothing;
    if (starts_at_zero && batch.inner == 0 && begin != 0) return nothing;
    const i64 length = used.present ? used.integer(used.offset(batch)) : end - begin;
    if (length < 0 || length > end - begin || length > limit) return nothing;
    return {all, {static_cast<int>(begin), static_cast<int>(begin + length)}, false};
  }
};

/// Everything that says where the sequences of a problem lie.
struct BatchLayout {
  int sequences = 0;
  int inner = 1;  ///< The extent of the inner batch axis.
  SideLayout q;
  SideLayout k;
  Band band;
  Strided q_offsets;
  i64 q_offset = 0;
  bool bottom_right = true;  ///< No offset was given: it is used keys minus used queries.

  [[nodiscard]] constexpr BatchIndex batch_of(int index) const {
    return {index / inner, index % inner};
  }

  /// Sequence `index`, given the rows that it uses. If either side is bad, pass two empty ranges.
  [[nodiscard]] Sequence sequence(int index, Range queries, Range keys) const {
    const BatchIndex batch = batch_of(index);
    i64 offset = bottom_right ? keys.size() - queries.size() : q_offset;
    if (q_offsets.present) offset = q_offsets.integer(q_offsets.offset(batch));
    offset = clamp(offset, -Band::kMaxOffset, Band::kMaxOffset);
    // Diagonals outside the matrix all mean the same, which brings them into the range of an int.
    const auto diagonal = [&](i64 value) {
      return static_cast<int>(clamp<i64>(value, -queries.size(), keys.size()));
    };
    return {.index = index,
            .batch = batch,
            .q_start = queries.begin,
            .q_rows = queries.size(),
            .k_start = keys.begin,
            .k_rows = keys.size(),
            .low = diagonal(offset - band.left),
            .high = diagonal(offset + band.right),
            .offset = offset};
  }
};

}  // namespace rapt
