// Which scores dropout keeps: a pure function of the key and of (sequence, head, row, column).
//
// One run of Philox4x32 decides 32 scores. Its states after seven and after nine rounds are eight
// random words; with fewer than seven, neighbouring words are measurably correlated. They are read
// as 32 eight-bit numbers, one in each bit position, and compared with a threshold all at once.
// Eight bits alone would round the rate to 1/256, so a ninth, lowest digit breaks ties. It is drawn
// once for the word, with the probability that makes the rate exact.
#pragma once

#include "rules/bit_block.hpp"

namespace rapt {

struct PhiloxWords {
  u32 word[4];
};

/// Takes `state` through the given rounds of Philox4x32 with the key 0. A constant key needs no
/// registers, so the seed goes into the counter.
constexpr PhiloxWords philox(PhiloxWords state, u32 first_round, u32 end_round) {
  for (u32 round = first_round; round < end_round; ++round) {
    const u64 first = static_cast<u64>(state.word[0]) * 0xD2511F53U;
    const u64 second = static_cast<u64>(state.word[2]) * 0xCD9E8D57U;
    state = {{static_cast<u32>(second >> 32) ^ state.word[1] ^ round * 0x9E3779B9U,
              static_cast<u32>(second),
              static_cast<u32>(first >> 32) ^ state.word[3] ^ round * 0xBB67AE85U,
              static_cast<u32>(first)}};
  }
  return state;
}

struct DropoutRule {
  static constexpr int kDigits = 8;

  u32 digits[kDigits] = {};  ///< Of the keep rate in binary, lowest first, each as 0 or all ones.
  u32 remainder = 0;         ///< The 32 digits below those.
  float keep_scale = 1;      ///< 1 / (1 - p), or 0 when everything is dropped.
  // The origin of a shard within the whole problem.
  u32 first_sequence = 0;
  u32 first_head = 0;
  u32 first_block_row = 0;
  u32 first_block_column = 0;

  /// Needs 0 < p <= 1.
  static constexpr DropoutRule with_rate(double p) {
    constexpr u64 kOne = 1ULL << (32 + kDigits);
    const u64 keep = lesser(static_cast<u64>((1 - p) * static_cast<double>(kOne)), kOne - 1);
    DropoutRule rule{.remainder = static_cast<u32>(keep),
                     .keep_scale = p < 1 ? static_cast<float>(1 / (1 - p)) : 0};
    for (int digit = 0; digit < kDigits; ++digit) {
      rule.digits[digit] = (keep >> (32 + digit) & 1) != 0 ? ~0U : 0;
    }
    return rule;
  }

  /// Word `word` of a bit block (see bit_block.hpp), with 1 for each score that is kept.
  [[nodiscard]] constexpr u32 keep_bits(u64 key, u32 sequence, u32 head, u32 block_row,
                                        u32 block_column, u32 word) const {
    // The multiplication puts neighbouring keys far apart, so that they share no counter.
    const u64 seed = key * 0x9E3779B97F4A7C15ULL;
    PhiloxWords random{{block_column + first_block_column,
                        (block_row + first_block_row) * kBlockWords + word,
                        sequence + first_sequence + static_cast<u32>(seed),
                        head + first_head + static_cast<u32>(seed >> 32)}};
    random = philox(random, 0, 6);
    u32 keep = random.word[0] < remainder ? ~0U : 0;

    for (u32 half = 0; half < 2; ++half) {
      random = half == 0 ? philox(random, 6, 7) : philox(random, 7, 9);
      for (u32 i = 0; i < 4; ++i) {
        // A digit of 1 ORs the random word in, which maps a rate r to (1 + r) / 2. A digit of 0
        // ANDs it, which gives r / 2.
        const u32 digit = digits[half * 4 + i];
        keep = (keep & random.word[i]) | (digit & (keep | random.word[i]));
      }
    }
    return keep;
  }
};

}  // namespace rapt
