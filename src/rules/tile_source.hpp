// Tile sources tell the kernels which tiles of the score matrix are empty, partial or full.
//
// A kernel is compiled for one source, which `tile_source` in cuda/kernels/tiles/schedule.cuh
// chooses, and no other code reads that source's data. `BandTiles` shows the interface.
#pragma once

#include "rules/sequence.hpp"
#include "rules/sparse_mask.hpp"

namespace rapt {

/// An empty tile has no flag, and a full one has only `kVisible`.
enum TileFlags : u32 {
  kVisible = 1,
  kPartialByBand = 2,  ///< Some scores lie outside the band, or past the last key.
  kPartialByMask = 4,
  kTileFlagBits = 3,
};

/// The tiles that a sequence's band touches: causal, sliding-window and dense attention.
struct BandTiles {
  /// Whether there can be empty tiles between visible ones.
  static constexpr bool kSparse = false;

  static constexpr u32 classify(const Sequence& sequence, int /*head*/, Range rows, Range keys) {
    if (sequence.keys_of_any(rows).intersect(keys).empty()) return 0;
    return sequence.keys_of_all(rows).covers(keys) ? kVisible : kVisible | kPartialByBand;
  }

  /// A faster form for square (`row`, `column`) of 64 x 64 scores, from the band's nonzero `flags`.
  static constexpr u32 refine(u32 flags, BatchIndex /*batch*/, int /*head*/, int /*row*/,
                              int /*column*/) {
    return flags;
  }

  /// Trims empty ends off `along`, the keys that the band allows for the queries `across`, or the
  /// reverse if `kTransposed`. All lanes of a `Warp` call it together.
  template <bool kTransposed, class Warp>
  static constexpr Range trim(BatchIndex /*batch*/, int /*head*/, Range along, Range /*across*/) {
    return along;
  }

  static constexpr bool varies_by_head() { return false; }

  /// For decoding: `load` starts a lookup, and `empty` tells later if the 64 keys can be skipped.
  struct Lookahead {
    constexpr Lookahead(BandTiles /*source*/, BatchIndex /*batch*/, Range /*heads*/,
                        Range /*rows*/) {}
    constexpr void load(int /*key*/) const {}
    static constexpr bool empty() { return false; }
  };
};

/// The band's nonzero `flags`, given the `EntryFlags` of all the tile's entries.
constexpr u32 with_entries(u32 flags, u32 entries) {
  if ((entries & kAnyVisible) == 0) return 0;
  return (entries & kAnyMasked) == 0 ? flags : flags | kPartialByMask;
}

/// The tiles of the band in which a packed mask has a visible score, by `MaskBits::block_mask`.
class BlockMaskTiles {
 public:
  static constexpr bool kSparse = true;
  static constexpr int kSide = MaskBits::kEntrySide;

  explicit constexpr BlockMaskTiles(const Strided& block_mask) : entries_(block_mask) {}

  [[nodiscard]] u32 classify(const Sequence& sequence, int head, Range rows, Range keys) const {
    const u32 flags = BandTiles::classify(sequence, head, rows, keys);
    if (flags == 0) return 0;
    return with_entries(flags,
                        join_entries(sequence.batch, head, rows.intersect({0, sequence.q_rows}),
                                     keys.intersect({0, sequence.k_rows})));
  }

  [[nodiscard]] u32 refine(u32 flags, BatchIndex batch, int head, int row, int column) const {
    return with_entries(flags, *entry(batch, head, row, column));
  }

  template <bool kTransposed, class Warp>
  [[nodiscard]] Range trim(BatchIndex batch, int head, Range along, Range across) const {
    const i64 along_stride = kTransposed ? entries_.row : entries_.column;
    const i64 across_stride = kTransposed ? entries_.column : entries_.row;
    const Range all = along.tiles(kSide);
    if (all.size() <= Warp::kLanes) return along;
    const Range lines = across.tiles(kSide);
    const u8* line = entries_.at<u8>(entries_.offset(batch, head) + lines.begin * across_stride);
    Range own{all.end, 0};
#pragma unroll 1
    for (int left = lines.size(); left > 0; --left, line += across_stride) {
#pragma unroll 2
      for (int i = all.begin + Warp::lane(); i < all.end; i += Warp::kLanes) {
        if ((line[i * along_stride] & kAnyVisible) == 0) continue;
        own = {min(own.begin, i), max(own.end, i + 1)};
      }
    }
    return along.intersect({Warp::least(own.begin) * kSide, Warp::greatest(own.end) * kSide});
  }

  [[nodiscard]] constexpr bool varies_by_head() const { return entries_.head != 0; }

  /// Skips nothing unless one row of entries covers all the rows and heads.
  class Lookahead {
   public:
    Lookahead(BlockMaskTiles source, BatchIndex batch, Range heads, Range rows)
        : stride_(source.entries_.column) {
      const Range down = rows.tiles(kSide);
      if ((!source.varies_by_head() || heads.size() == 1) && down.size() == 1)
        row_ = source.entry(batch, heads.begin, down.begin, 0);
    }
    void load(int key) {
      if (row_ != nullptr) entry_ = row_[key / kSide * stride_];
    }
    [[nodiscard]] bool empty() const { return (entry_ & kAnyVisible) == 0; }

   private:
    const i64& stride_;
    const u8* row_ = nullptr;
    u32 entry_ = kAnyVisible;
  };

  // The rest serves the Hopper forward kernel's scheduling.

  /// Calls `fetch` on the `line`th 128 bytes of the entries of `query`, which has `head` and `row`.
  void prefetch(const Sequence& sequence, const auto& query, int line, auto fetch) const {
    const int row = min(query.row, sequence.q_rows - 1) / kSide;
    const int column = min(line * 128, (sequence.k_rows - 1) / kSide);
    if (sequence.k_rows > 0) fetch(entry(sequence.batch, query.head, row, column));
  }

  /// The first and the last row of a work tile's entries, within the band, to estimate its work by.
  struct Sample {
    i64 first = 0;
    i64 last = 0;
    int size = 0;
  };

  /// `down` counts queries in units of `kSide`.
  [[nodiscard]] Sample sample(const Sequence& sequence, int head, Range down) const {
    const Range across = sequence.keys_of_any({down.begin * kSide, down.end * kSide}).tiles(kSide);
    const auto row = [&](int i) { return entries_.offset(sequence.batch, head, i, across.begin); };
    return {row(down.begin), row(down.end - 1), across.size()};
  }

  /// 1 if a sample sees any of its `index`th `kSide` keys, else 0. It takes no branch.
  [[nodiscard]] u32 sees(Sample sample, int index) const {
    static_assert(kAnyVisible == 1);
    const u8* const column = entries_.at<u8>(index < sample.size ? index * entries_.column : 0);
    const u32 joined = column[sample.first] | column[sample.last];
    return joined & (index < sample.size ? kAnyVisible : 0);
  }

 private:
  [[nodiscard]] const u8* entry(BatchIndex batch, int head, int row, int column) const {
    return entries_.at<u8>(entries_.offset(batch, head, row, column));
  }

  [[nodiscard]] int join_entries(BatchIndex batch, int head, Range rows, Range keys) const {
    const Range down = rows.tiles(kSide);
    const Range across = keys.tiles(kSide);
    const u8* row = entry(batch, head, down.begin, across.begin);
    const int count = entries_.column == 0 ? min(across.size(), 1) : across.size();
    int joined = 0;
#pragma unroll 1
    for (int left = down.size(); left > 0; --left, row += entries_.row) {
#pragma unroll 1
      for (int i = 0; i < count; ++i) joined |= row[i];
    }
    return joined;
  }

  const Strided& entries_;
};

/// The tiles of the band in which a `SparseMask` has a visible score.
class SparseMaskTiles {
 public:
  static constexpr bool kSparse = true;
  static constexpr int kSide = SparseMask::kSide;

  explicit constexpr SparseMaskTiles(const SparseMask& mask) : mask_(mask) {}

  [[nodiscard]] u32 classify(const Sequence& sequence, int head, Range rows, Range keys) const {
    const u32 flags = BandTiles::classify(sequence, head, rows, keys);
    if (flags == 0) return 0;
    const i64 matrix = mask_.matrix_of(sequence.batch, head);
    const Range down = rows.intersect({0, sequence.q_rows}).tiles(kSide);
    // Keys past the sequence's last count too, as they do in a `QueryIndex`.
    const Range across = keys.tiles(kSide);
    u32 joined = 0;
#pragma unroll 1
    for (int row = down.begin; row < down.end; ++row) {
      const SparseMask::Row own = mask_.row(matrix, row);
#pragma unroll 1
      for (int column = across.begin; column < across.end; ++column)
        joined |= mask_.entry(own, column);
    }
    return with_entries(flags, joined);
  }

  template <bool kTransposed, class Warp>
  [[nodiscard]] Range trim(BatchIndex batch, int head, Range along, Range across) const {
    const i64 matrix = mask_.matrix_of(batch, head);
    const Range lines = across.tiles(kSide);
    Range all{kMaxRows / kSide, 0};
#pragma unroll 1
    for (int line = lines.begin; line < lines.end; ++line) {
      const Range own =
          kTransposed ? mask_.rows_of_column(matrix, line) : mask_.row(matrix, line).columns;
      if (!own.empty()) all = {min(all.begin, own.begin), max(all.end, own.end)};
    }
    return along.intersect({all.begin * kSide, all.end * kSide});
  }

  [[nodiscard]] constexpr bool varies_by_head() const { return mask_.grid.shape.heads > 1; }

  /// Skips nothing unless one row of entries covers all the rows and heads.
  class Lookahead {
   public:
    Lookahead(SparseMaskTiles source, BatchIndex batch, Range heads, Range rows)
        : mask_(source.mask_) {
      const Range down = rows.tiles(kSide);
      if ((!source.varies_by_head() || heads.size() == 1) && down.size() == 1)
        row_ = &mask_.row(mask_.matrix_of(batch, heads.begin), down.begin);
    }
    void load(int key) {
      if (row_ != nullptr) entry_ = mask_.entry(*row_, key / kSide);
    }
    [[nodiscard]] bool empty() const { return (entry_ & kAnyVisible) == 0; }

   private:
    const SparseMask& mask_;
    const SparseMask::Row* row_ = nullptr;
    u32 entry_ = kAnyVisible;
  };

 private:
  const SparseMask& mask_;
};

}  // namespace rapt
