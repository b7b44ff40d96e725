// Distributes mask or dropout bits (rules/bit_block.hpp) to the lanes that hold their scores.
#pragma once

#include "cuda/kernels/tiles/fragment.cuh"
#include "rules/bit_block.hpp"

namespace rapt::cuda {

/// One bit for each score of a warp's 16 x `kColumns` fragment. Each lane fetches one word for
/// every four blocks, so no word is made or loaded twice, and shuffles do the rest.
///
/// In a transposed fragment, rows are keys and columns are queries.
template <int kColumns, bool kTransposed>
class FragmentBits {
 public:
  static constexpr int kBlocks = kColumns / kBlockSide;

  /// A lane's eight bits of one block. `i` counts its registers within the block.
  class Block {
   public:
    explicit RAPT_INLINE Block(u32 word) : word_(word) {}

    [[nodiscard]] RAPT_INLINE bool test(int i) const {
      return (word_ & 1U << (16 * pair_of(i) + 8 * (i % 2) + 4 * nibble_of(i) + 3)) != 0;
    }

    [[nodiscard]] RAPT_INLINE u32 own_bits() const { return word_ & 0x88888888U; }
    /// The register whose bit is in the word's `nibble`th nibble.
    static constexpr int register_of(int nibble) {
      const int across = kTransposed ? nibble / 4 : nibble % 2;
      const int half = kTransposed ? nibble % 2 : nibble / 4;
      return 4 * across + 2 * half + nibble / 2 % 2;
    }

    /// All ones in each half of the packed pair (i, i + 1) whose bit is set.
    [[nodiscard]] RAPT_INLINE u32 pair_mask(int i) const {
      return ptx::prmt(nibble_of(i) == 1 ? word_ : word_ << 4, 0,
                       pair_of(i) == 0 ? 0x9988 : 0xbbaa);
    }

   private:
    static constexpr int pair_of(int i) { return kTransposed ? i / 4 : half_of(i); }
    static constexpr int nibble_of(int i) { return kTransposed ? half_of(i) : i / 4; }

    u32 word_;  ///< This lane's bits are the top ones of the eight nibbles.
  };

  /// For `word_at(block_row, block_column, word)`, rows are queries even if `kTransposed`.
  template <class WordAt>
  RAPT_INLINE void fetch(int first_row, int first_column, WordAt word_at) {
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      const int down = static_cast<u32>(first_row) / kBlockSide;
      const int across =
          static_cast<u32>(first_column) / kBlockSide + 4 * i + ptx::lane() / kBlockWords;
      words_[i] = word_at(kTransposed ? across : down, kTransposed ? down : across,
                          ptx::lane() % kBlockWords);
    }
  }

  /// Keeps the compiler from sinking the work of `fetch` to the first use of its result.
  RAPT_INLINE void finish_now() {
#pragma unroll
    for (int i = 0; i < kWords; ++i) asm volatile("" : "+r"(words_[i]));
  }

  [[nodiscard]] RAPT_INLINE Block block(int index) const {
    const u32 mine = words_[index / 4];
    const int first_lane = index % 4 * kBlockWords;
    if constexpr (kTransposed) {
      const u32 even = ptx::shfl(mine, first_lane + lane_column());
      const u32 odd = ptx::shfl(mine, first_lane + lane_column() + 1);
      const u32 key_parity = lane_row() % 2;
      return Block(ptx::prmt(even, odd, 0x6240 + 0x1111 * key_parity) << (3 - lane_row() / 2));
    } else {
      return Block(ptx::shfl(mine, first_lane + lane_row()) << (3 - lane_column() / 2));
    }
  }

  /// Calls `apply(i, bit)` for every register `i` of the fragment.
  template <class Apply>
  RAPT_INLINE void for_each(Apply apply) const {
#pragma unroll
    for (int index = 0; index < kBlocks; ++index) {
      const Block bits = block(index);
#pragma unroll
      for (int i = 0; i < 8; ++i) apply(8 * index + i, bits.test(i));
    }
  }

  /// Sets the scores whose bit is clear to -inf. The bits of four blocks are first gathered in one
  /// word, since the hardware unpacks neighbouring bits into predicates seven at a time.
  RAPT_INLINE void apply_mask(float (&scores)[kColumns / 2]) const {
#pragma unroll
    for (int first = 0; first < kBlocks; first += 4) {
      u32 bits = 0;
#pragma unroll
      for (int i = 0; i < min(kBlocks - first, 4); ++i) bits |= block(first + i).own_bits() >> i;
      asm("" : "+r"(bits));
#pragma unroll
      for (int bit = 0; bit < 32; ++bit) {
        const int i = 8 * (first + 3 - bit % 4) + Block::register_of(bit / 4);
        if (i < kColumns / 2) scores[i] = (bits & 1U << bit) != 0 ? scores[i] : -kInfinity;
      }
    }
  }

  /// Zeroes the packed values whose bit is clear.
  RAPT_INLINE void select(u32 (&pairs)[kColumns / 4]) const {
#pragma unroll
    for (int index = 0; index < kBlocks; ++index) {
      const Block bits = block(index);
#pragma unroll
      for (int i = 0; i < 4; ++i) pairs[4 * index + i] &= bits.pair_mask(2 * i);
    }
  }

 private:
  static constexpr int kWords = ceil_div(kBlocks, 4);
  static_assert(kColumns % kBlockSide == 0);

  u32 words_[kWords] = {};
};

}  // namespace rapt::cuda
