// The bit blocks of a mask or of dropout, rearranged for a tile with a lane for each query.
#pragma once

#include "cpu/kernels/simd.hpp"
#include "cpu/tasks.hpp"

namespace rapt::cpu::RAPT_ISA {

/// For each 16 keys, a word for each query, with that query's bits placed as a bit block's row 0.
struct LaneBits {
  static constexpr int kBlocks = kTile / kBlockSide;
  u32 words[kBlocks][kTile + kBlockSide];  ///< A whole block of rows can be put at any lane.

  /// Which lanes of a vector of scores have a bit of 0.
  [[nodiscard, gnu::always_inline]] Ints unset(int key, int lane) const {
    static constexpr u32 kBits[kBlockSide] = {
        1U << bit_of(0, 0),  1U << bit_of(0, 1),  1U << bit_of(0, 2),  1U << bit_of(0, 3),
        1U << bit_of(0, 4),  1U << bit_of(0, 5),  1U << bit_of(0, 6),  1U << bit_of(0, 7),
        1U << bit_of(0, 8),  1U << bit_of(0, 9),  1U << bit_of(0, 10), 1U << bit_of(0, 11),
        1U << bit_of(0, 12), 1U << bit_of(0, 13), 1U << bit_of(0, 14), 1U << bit_of(0, 15)};
    const auto index = static_cast<u32>(key);
    return (read<Words>(words[index / kBlockSide] + lane) & kBits[index % kBlockSide]) == 0;
  }

  /// Takes the words of a bit block, and gives each of its rows a word from `lane` on.
  void put(int block, int lane, const u32* from) {
    static_assert(word_of(1) == 1 && bit_of(1, 0) == 0);
    u32* to = words[block] + lane;
    u32 both[kBlockWords];
    std::memcpy(both, from, sizeof both);
    std::memcpy(to, both, sizeof both);
#pragma omp simd
    for (int word = 0; word < kBlockWords; ++word) {
      to[kBlockWords + word] = both[word] >> bit_of(kBlockWords, 0);
    }
  }

  /// Puts `value` wherever the bit is 0.
  [[gnu::noinline]] void fill_unset(Matrix tile, int keys, int lanes, float value) const {
    for (int key = 0; key < keys; ++key) {
      for (int lane = 0; lane < lanes; lane += kLanes) {
        store(tile[key] + lane, unset(key, lane) ? splat(value) : load(tile[key] + lane));
      }
    }
  }
};

/// Stands for `LaneBits` that are all set.
struct AllSet {
  static constexpr bool unset(int /*key*/, int /*lane*/) { return false; }
};

/// Calls `body(head, block_row, lane)` for each row of bit blocks in a tile, in order.
template <class Body>
[[gnu::always_inline]] inline void for_each_block_row(QueryTile tile, Body body) {
  int lane = 0;
  for (int head = tile.heads.begin; head < tile.heads.end; ++head) {
    for (int row = tile.rows.begin; row < tile.rows.end; row += kBlockSide) {
      body(head, row / kBlockSide, lane);
      lane += min(tile.rows.end - row, kBlockSide);
    }
  }
}

/// The bits of one query's heads, at these slots of its list. `word_at(head, block_column)` gives
/// the word of that bit block which holds the query's row.
[[gnu::always_inline]] inline LaneBits chosen_bits(ChosenKeys chosen, Range heads, Range slots,
                                                   auto word_at) {
  LaneBits bits{};
  for (int lane = 0; lane < heads.size(); ++lane) {
    int block_column = -1;
    u32 word = 0;
    for (int i = 0; i < slots.size(); ++i) {
      const int key = chosen.keys[slots.begin + i];
      if (key / kBlockSide != block_column) {
        block_column = key / kBlockSide;
        word = word_at(heads.begin + lane, block_column);
      }
      bits.words[i / kBlockSide][lane] |= (word >> bit_of(chosen.row, key) & 1) << bit_of(0, i);
    }
  }
  return bits;
}

/// The chosen scores that dropout keeps.
[[gnu::noinline, gnu::flatten]] inline LaneBits chosen_dropout_bits(const DropoutRule rule, u64 key,
                                                                    u32 sequence, ChosenKeys chosen,
                                                                    Range heads, Range slots) {
  return chosen_bits(chosen, heads, slots, [&](int head, int block_column) {
    return rule.keep_bits(key, sequence, head, chosen.row / kBlockSide, block_column,
                          word_of(chosen.row));
  });
}

/// The scores that dropout keeps.
[[gnu::noinline, gnu::flatten]] inline LaneBits dropout_bits(const DropoutRule rule, u64 key,
                                                             u32 sequence, QueryTile tile,
                                                             Range keys) {
  constexpr int kWordsInBlockRow = LaneBits::kBlocks * kBlockWords;
  const u32 first_column = keys.begin / kBlockSide;
  LaneBits bits{};
  for_each_block_row(tile, [&](int head, int block_row, int lane) {
    u32 words[kWordsInBlockRow];
#pragma GCC unroll 2
    for (u32 first = 0; first < kWordsInBlockRow; first += kLanes) {
      const Words i = std::bit_cast<Words>(lane_numbers()) + first;
      write(words + first,
            rule.keep_words<high_products>(key, sequence, head, block_row,
                                           first_column + i / kBlockWords, i % kBlockWords));
    }
    for (int block = 0; block < LaneBits::kBlocks; ++block) {
      bits.put(block, lane, words + block * kBlockWords);
    }
  });
  return bits;
}

}  // namespace rapt::cpu::RAPT_ISA
