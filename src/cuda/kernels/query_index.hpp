// The transpose of a sparse mask, which backward needs. Host and device both include this file.
#pragma once

#include "rules/sparse_mask.hpp"

namespace rapt::cuda {

/// For each tile of keys, the iterations in which the mask shows it a score.
///
/// An iteration is a pair of a tile of 64 queries and a head of the GQA group, numbered with heads
/// innermost. A tile of keys has a line of bits, with running counts, so that its visible pairs can
/// be counted (`rank`) and picked by number (`select`) without a scan. Heads that share their mask
/// share their bits too.
struct QueryIndex {
  static constexpr int kWordBits = 32;

  struct alignas(8) Word {
    u32 bits;
    u32 before;  ///< The set bits in the line's earlier words.
  };

  Word* words = nullptr;
  int line_words = 0;  ///< One more than the bits fill, so that `rank` can be asked about the end.
  int key_tiles = 0;
  int heads_apart = 1;    ///< The bits for a tile of queries.
  int heads_sharing = 1;  ///< The pairs for a bit.

  /// `matrix` is that of the group's first head.
  [[nodiscard]] Word* line(i64 matrix, int key_tile) const {
    const i64 number = i64{static_cast<u32>(matrix) / heads_apart} * key_tiles + key_tile;
    return words + number * line_words;
  }

  /// How many pairs are visible before this tile of queries.
  [[nodiscard]] u32 rank(const Word* line, u32 query_tile) const {
    const u32 bit = query_tile * heads_apart;
    const Word word = line[bit / kWordBits];
    return (word.before + count_bits(word.bits & ((1U << bit % kWordBits) - 1))) * heads_sharing;
  }

  /// The visible pair that has `rank` others before it.
  [[nodiscard]] u32 select(const Word* line, u32 rank) const {
    const u32 head = divmod(rank, heads_sharing);
    u32 first = 0;
#pragma unroll 1
    for (u32 size = line_words; size > 1; size -= size / 2) {
      if (line[first + size / 2].before <= rank) first += size / 2;
    }
    const Word word = line[first];
    rank -= word.before;
    u32 bit = 0;
#pragma unroll
    for (u32 step = kWordBits / 2; step > 0; step /= 2) {
      if (static_cast<u32>(count_bits(word.bits & ((1U << (bit + step)) - 1))) <= rank) bit += step;
    }
    return (first * kWordBits + bit) * heads_sharing + head;
  }
};

}  // namespace rapt::cuda
