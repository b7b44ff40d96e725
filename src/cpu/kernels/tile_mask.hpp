// What a mask of either kind says about a tile of scores.
#pragma once

#include "cpu/kernels/lane_bits.hpp"
#include "cpu/tasks.hpp"

namespace rapt::cpu::RAPT_ISA {

/// The call's mask, for the queries of one tile. `keys` lie within one entry.
class TileMask {
 public:
  TileMask(const Call& call, BatchIndex batch, QueryTile tile)
      : call_(call), batch_(batch), tile_(tile) {}

  /// The `EntryFlags` of all the tile's heads.
  [[nodiscard]] u32 flags(Range keys) const {
    if (!call_.problem.mask) return kAnyVisible;
    const MaskBits& mask = call_.mask;
    const SparseMask sparse{mask};
    const int row = tile_.rows.begin / kTile;
    const int column = keys.begin / kTile;
    u32 flags = 0;
    for (int head = tile_.heads.begin; head < tile_.heads.end; ++head) {
      const i64 matrix = mask.matrix_of(batch_, head);
      flags |= call_.problem.sparse_mask ? sparse.entry(sparse.row(matrix, row), column)
                                         : *mask.entry(matrix, row, column);
    }
    return flags;
  }

  /// Where the run of keys starts, at the end of `keys`, that the mask hides from every query.
  [[nodiscard, gnu::noinline, gnu::flatten]] int end_of_unmasked(Range keys) const {
    u32 any[LaneBits::kBlocks] = {};
    for_each_block(keys, [&](int block, int /*lane*/, const u32* words) {
      for (int word = 0; word < kBlockWords; ++word) any[block] |= words[word];
    });
    for (int block = LaneBits::kBlocks - 1; block >= 0; --block) {
      if (any[block] == 0) continue;
      int count = kBlockSide;
      while ((any[block] & (1U << bit_of(0, count - 1) | 1U << bit_of(kBlockWords, count - 1))) ==
             0)
        --count;
      return keys.begin + block * kBlockSide + count;
    }
    return keys.begin;
  }

  /// The scores that the mask leaves visible.
  [[nodiscard, gnu::noinline, gnu::flatten]] LaneBits bits(Range keys) const {
    LaneBits bits{};
    for_each_block(keys,
                   [&](int block, int lane, const u32* words) { bits.put(block, lane, words); });
    return bits;
  }

  /// The same for these slots of one query's list, whose keys may lie anywhere.
  [[nodiscard, gnu::noinline, gnu::flatten]] LaneBits bits(ChosenKeys chosen, Range slots) const {
    const MaskBits mask = call_.mask;
    const int block_row = chosen.row / kBlockSide;
    return chosen_bits(chosen, tile_.heads, slots, [&](int head, int block_column) {
      const i64 matrix = mask.matrix_of(batch_, head);
      const u32* const words = call_.problem.sparse_mask
                                   ? SparseMask{mask}.block(matrix, block_row, block_column)
                                   : mask.block(matrix, block_row, block_column);
      return words[word_of(chosen.row)];
    });
  }

 private:
  /// Calls `visit(block, lane, words)` for each bit block, with `block` counted along `keys`.
  void for_each_block(Range keys, auto visit) const {
    const MaskBits mask = call_.mask;
    const int first = keys.begin / kBlockSide;
    for_each_block_row(tile_, [&](int head, int block_row, int lane) {
      const i64 matrix = mask.matrix_of(batch_, head);
      // A tile of a sparse mask has the blocks of a row one after another.
      const u32* const in_tile =
          call_.problem.sparse_mask ? SparseMask{mask}.block(matrix, block_row, first) : nullptr;
      for (int block = 0; block * kBlockSide < keys.size(); ++block) {
        visit(block, lane,
              in_tile != nullptr ? in_tile + block * kBlockWords
                                 : mask.block(matrix, block_row, first + block));
      }
    });
  }

  const Call& call_;
  BatchIndex batch_;
  QueryTile tile_;
};

}  // namespace rapt::cpu::RAPT_ISA
