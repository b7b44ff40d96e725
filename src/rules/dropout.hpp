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

/// A `Word` is a u32, or on the CPU a vector of them, which comes with its own `high_product`.
template <class Word>
struct PhiloxWords {
  Word word[4];
};

inline u32 high_product(u32 a, u32 b) {
#ifdef __CUDA_ARCH__
  return __umulhi(a, b);  // For the line below, NVRTC 13.0 multiplies and adds in 64 bits.
#else
  return static_cast<u32>(static_cast<u64>(a) * b >> 32);
#endif
}

/// Takes `state` through the given rounds of Philox4x32 with the key 0. A constant key needs no
/// registers, so the seed goes into the counter.
template <u32 kFirstRound, u32 kEndRound, auto kHighProduct = high_product, class Word = u32>
PhiloxWords<Word> philox(PhiloxWords<Word> state) {
  for (u32 round = kFirstRound; round < kEndRound; ++round) {
    constexpr u32 kFirst = 0xD2511F53U;
    constexpr u32 kSecond = 0xCD9E8D57U;
    state = {{kHighProduct(state.word[2], kSecond) ^ state.word[1] ^ round * 0x9E3779B9U,
              state.word[2] * kSecond,
              kHighProduct(state.word[0], kFirst) ^ state.word[3] ^ round * 0xBB67AE85U,
              state.word[0] * kFirst}};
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
    const u64 keep = min(static_cast<u64>((1 - p) * static_cast<double>(kOne)), kOne - 1);
    DropoutRule rule{.remainder = static_cast<u32>(keep),
                     .keep_scale = p < 1 ? static_cast<float>(1 / (1 - p)) : 0};
    for (int digit = 0; digit < kDigits; ++digit) {
      rule.digits[digit] = (keep >> (32 + digit) & 1) != 0 ? ~0U : 0;
    }
    return rule;
  }

  /// Word `word` of a bit block (see bit_block.hpp), with 1 for each score that is kept.
  [[nodiscard]] u32 keep_bits(u64 key, u32 sequence, u32 head, u32 block_row, u32 block_column,
                              u32 word) const {
    return keep_words<high_product>(key, sequence, head, block_row, block_column, word);
  }

  template <auto kHighProduct, class Word>
  [[nodiscard]] Word keep_words(u64 key, u32 sequence, u32 head, u32 block_row, Word block_column,
                                Word word) const {
    // The multiplication puts neighbouring keys far apart, so that they share no counter.
    const u64 seed = key * 0x9E3779B97F4A7C15ULL;
    PhiloxWords<Word> random{{block_column + first_block_column,
                              (block_row + first_block_row) * kBlockWords + word,
                              Word{} + (sequence + first_sequence + static_cast<u32>(seed)),
                              Word{} + (head + first_head + static_cast<u32>(seed >> 32))}};
    random = philox<0, 6, kHighProduct>(random);
    const Word tie = random.word[0] < remainder ? ~Word{} : Word{};
    random = philox<6, 7, kHighProduct>(random);
    return with_digits(with_digits(tie, random, 0), philox<7, 9, kHighProduct>(random), 4);
  }

  /// A digit of 1 ORs a random word in, which maps a rate r to (1 + r) / 2. A digit of 0 ANDs it,
  /// which gives r / 2.
  template <class Word>
  [[nodiscard]] constexpr Word with_digits(Word keep, PhiloxWords<Word> random, int first) const {
    for (int i = 0; i < 4; ++i) {
      keep = (keep & random.word[i]) | (digits[first + i] & (keep | random.word[i]));
    }
    return keep;
  }
};

}  // namespace rapt
