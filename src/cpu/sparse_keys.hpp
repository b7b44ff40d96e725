// The keys that a sparse mask shows to a block of query tiles, so that time follows those alone.
#pragma once

#include <bit>

#include "cpu/tasks.hpp"

namespace rapt::cpu {

/// Without a sparse mask, or in a list of chosen keys, every key counts as shown.
class SparseKeys {
 public:
  SparseKeys(const Call& call, const Block& block) : call_(call), block_(block) {}

  /// The block's keys, from the first tile that is shown to the last.
  [[nodiscard]] Range span() const {
    if (!call_.problem.sparse_mask) return block_.keys;
    Range all{kMaxRows / kTile, 0};
    for_each_row([&](const SparseMask& /*mask*/, const SparseMask::Row& row) {
      if (row.count > 0) all = {min(all.begin, row.columns.begin), max(all.end, row.columns.end)};
    });
    const Range keys = block_.keys.intersect({all.begin * kTile, all.end * kTile});
    return keys.empty() ? Range{} : keys;
  }

  [[nodiscard]] bool shows(int key_tile) { return (bits_from(key_tile) & 1) != 0; }

  /// The first key tile from this one on that is shown, or one past the block's keys.
  [[nodiscard]] int next(int key_tile) {
    for (; key_tile * kTile < block_.keys.end; key_tile += kEntries - key_tile % kEntries) {
      if (const u32 bits = bits_from(key_tile); bits != 0) return key_tile + std::countr_zero(bits);
    }
    return key_tile;
  }

 private:
  static constexpr int kEntries = SparseMask::kGroupEntries;

  void for_each_row(auto visit) const {
    const SparseMask mask{call_.mask};
    const Tiling tiling(block_.sequence->q_rows, call_.problem.group());
    for (int index = 0; index < block_.tiles; ++index) {
      const QueryTile tile = tiling.tile(block_.kv_head, block_.first_tile + index);
      const int heads = mask.grid.shape.heads == 1 ? 1 : tile.heads.size() * block_.kv_heads;
      for (int head = tile.heads.begin; head < tile.heads.begin + heads; ++head)
        visit(mask,
              mask.row(mask.matrix_of(block_.sequence->batch, head), tile.rows.begin / kTile));
    }
  }

  /// A bit for this key tile and for each later one of its group.
  [[nodiscard]] u32 bits_from(int key_tile) {
    if (!call_.problem.sparse_mask || call_.problem.chosen) return ~0U;
    if (key_tile / kEntries != group_) {
      group_ = key_tile / kEntries;
      visible_ = 0;
      for_each_row([&](const SparseMask& mask, const SparseMask::Row& row) {
        const Range own = row.columns.intersect({group_ * kEntries, (group_ + 1) * kEntries});
        if (!own.empty()) visible_ |= mask.group(row, own.begin).visible;
      });
    }
    return visible_ >> key_tile % kEntries;
  }

  const Call& call_;
  const Block& block_;
  int group_ = -1;
  u32 visible_ = 0;  ///< The tiles of that group which any query sees.
};

}  // namespace rapt::cpu
