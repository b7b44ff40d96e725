// Which scores dropout keeps: a pure function of the key and of (sequence, head, row, column).
//
// Two Philox4x32-7 calls give eight random words, which are read as 32 eight-bit numbers, one in
// each bit position, and compared with a threshold all at once. Eight bits alone would round the
// rate to 1/256, so a ninth, lowest digit breaks ties. It is drawn once for the word, with the
// probability that makes the rate exact.
#pragma once

#include "rules/bit_block.hpp"

namespace rapt {

struct PhiloxWords {
  u32 word[4];
};

constexpr PhiloxWords philox(PhiloxWords counter, u64 key) {
  constexpr int kRounds = 7;
  auto key_low = static_cast<u32>(key);
  auto key_high = static_cast<u32>(key >> 32);
  for (int round = 0; round < kRounds; ++round) {
    const u64 first = static_cast<u64>(counter.word[0]) * 0xD2511F53U;
    const u64 second = static_cast<u64>(counter.word[2]) * 0xCD9E8D57U;
    counter = {
        {static_cast<u32>(second >> 32) ^ counter.word[1] ^ key_low, static_cast<u32>(second),
         static_cast<u32>(first >> 32) ^ counter.word[3] ^ key_high, static_cast<u32>(first)}};
    key_low += 0x9E3779B9U;
    key_high += 0xBB67AE85U;
  }
  return counter;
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
    const u32 column = block_column + first_block_column;
    const u32 row = (block_row + first_block_row) * kBlockWords + word;
    sequence += first_sequence;
    head += first_head;

    // The tie-break decides one score in 256, so a multiplicative hash is random enough for it.
    u32 tie = column * 0x9E3779B1U + row * 0x85EBCA77U + head * 0xC2B2AE3DU +
              sequence * 0x27D4EB2FU + static_cast<u32>(key);
    tie = (tie ^ (tie >> 15)) * 0x2C1B3C6DU;
    u32 keep = tie < remainder ? ~0U : 0;

    for (u32 call = 0; call < 2; ++call) {
      const PhiloxWords random = philox({{column, row, sequence, head * 2 + call}}, key);
      for (u32 i = 0; i < 4; ++i) {
        // A digit of 1 ORs the random word in, which maps a rate r to (1 + r) / 2. A digit of 0
        // ANDs it, which gives r / 2.
        const u32 digit = digits[call * 4 + i];
        keep = (keep & random.word[i]) | (digit & (keep | random.word[i]));
      }
    }
    return keep;
  }
};

}  // namespace rapt
