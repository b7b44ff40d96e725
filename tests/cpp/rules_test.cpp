// The rules that every back end shares.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <limits>
#include <random>
#include <set>
#include <vector>

#include "rules/dropout.hpp"
#include "rules/sequence.hpp"

namespace rapt {
namespace {

using testing::Each;
using testing::ElementsAre;

TEST(Philox, GivesTheKnownAnswerOfSevenRounds) {
  EXPECT_THAT((philox<3, 7>(philox<0, 3>({})).word),
              ElementsAre(0x5f6fb709, 0x0d893f64, 0x4f121f81, 0x4f730a48));
}

constexpr u32 kWords = 1 << 19;
constexpr double kBits = 32.0 * kWords;

/// The share of bits set in `bits(block_row, block_column, word)`, over 4096 x 4096 scores.
template <class Bits>
double share_set(Bits bits) {
  i64 set = 0;
  for (u32 index = 0; index < kWords; ++index) {
    set += std::popcount(bits(index >> 11, index >> 3 & 255, index & 7));
  }
  return static_cast<double>(set) / kBits;
}

TEST(Dropout, DropsTheShareAskedForAndNotAMultipleOf256ths) {
  for (const double p : {0.001, 0.1, 0.5, 0.999, 1.0}) {
    const DropoutRule rule = DropoutRule::with_rate(p);
    const double kept = share_set(
        [&](u32 row, u32 column, u32 word) { return rule.keep_bits(7, 1, 2, row, column, word); });
    EXPECT_NEAR(1 - kept, p, 5 * std::sqrt(p * (1 - p) / kBits)) << "p = " << p;
  }
}

TEST(Dropout, KeysSequencesAndHeadsAreIndependent) {
  const DropoutRule rule = DropoutRule::with_rate(0.5);
  const auto differing = [&](u64 key, u32 sequence, u32 head) {
    return share_set([&](u32 row, u32 column, u32 word) {
      return rule.keep_bits(0, 0, 0, row, column, word) ^
             rule.keep_bits(key, sequence, head, row, column, word);
    });
  };
  EXPECT_THAT((std::vector{differing(1, 0, 0), differing(1ULL << 32, 0, 0), differing(0, 1, 0),
                           differing(0, 0, 1)}),
              Each(testing::DoubleNear(0.5, 2.5 / std::sqrt(kBits))));
}

// At a small rate the low digits, which have had the fewest rounds, decide the most.
TEST(Dropout, NoTwoScoresOfNeighbouringWordsAreCorrelated) {
  constexpr double kRate = 0.03;
  constexpr double kExpected = kWords * kRate * kRate;
  const DropoutRule rule = DropoutRule::with_rate(kRate);
  for (int axis = 0; axis < 4; ++axis) {
    std::vector<double> together(1024);
    for (u32 index = 0; index < kWords; ++index) {
      const auto dropped = [&](int moved) {
        const auto at = [&](int which, u32 even) { return 2 * even + u32{which == moved}; };
        return ~rule.keep_bits(7, at(0, 0), at(1, 0), index >> 11, at(2, index >> 2 & 511),
                               at(3, index & 3));
      };
      const u32 neighbour = dropped(axis);
      for (u32 own = dropped(-1); own != 0; own &= own - 1) {
        for (u32 other = neighbour; other != 0; other &= other - 1) {
          ++together.at(std::countr_zero(own) * 32 + std::countr_zero(other));
        }
      }
    }
    EXPECT_THAT(together, Each(testing::DoubleNear(kExpected, 5 * std::sqrt(kExpected)))) << axis;
  }
}

TEST(Dropout, AShardDropsWhatTheWholeWould) {
  const DropoutRule whole = DropoutRule::with_rate(0.3);
  DropoutRule shard = whole;
  shard.first_sequence = 1;
  shard.first_head = 2;
  shard.first_block_row = 3;
  shard.first_block_column = 4;
  EXPECT_EQ(shard.keep_bits(9, 10, 20, 30, 40, 5), whole.keep_bits(9, 11, 22, 33, 44, 5));
}

TEST(BitBlock, GivesEachScoreABitOfItsOwn) {
  std::set<int> places;
  for (int row = 0; row < kBlockSide; ++row) {
    for (int column = 0; column < kBlockSide; ++column) {
      places.insert(word_of(row) * 32 + bit_of(row, column));
    }
  }
  EXPECT_EQ(places.size(), kBlockWords * 32);
  EXPECT_EQ(*places.rbegin(), kBlockWords * 32 - 1);
}

std::vector<Claim> claims_of(std::vector<i64> offsets, int rows, int limit = kMaxRows) {
  const SideLayout side{
      .offsets = {.data = offsets.data(), .inner = 1, .type = Scalar::int64, .present = true},
      .used = {},
      .rows = rows,
      .limit = limit};
  const int count = static_cast<int>(offsets.size()) - 1;
  std::vector<Claim> claims;
  int floor = 0;
  for (int index = 0; index < count; ++index) {
    claims.push_back(side.claim({0, index}, floor, index == count - 1));
    floor = greater(floor, side.reach({0, index}));
  }
  return claims;
}

MATCHER_P2(Uses, begin, end, "") {
  return !arg.bad && arg.used.begin == begin && arg.used.end == end;
}
MATCHER(IsBad, "") { return arg.bad && arg.used.empty(); }

TEST(Claims, ABadSequenceUsesNoRowsAndSparesTheOthers) {
  EXPECT_THAT(claims_of({0, 30, 81}, 96), ElementsAre(Uses(0, 30), Uses(30, 81)));
  EXPECT_THAT(claims_of({0, 9, 4}, 9), ElementsAre(Uses(0, 9), IsBad()));
  EXPECT_THAT(claims_of({0, 4, 10}, 9), ElementsAre(Uses(0, 4), IsBad()));
  EXPECT_THAT(claims_of({-1, 4, 9}, 9), ElementsAre(IsBad(), Uses(4, 9)));
  EXPECT_THAT(claims_of({0, 6, 9}, 9, /*limit=*/5), ElementsAre(IsBad(), Uses(6, 9)));
}

TEST(Claims, CoverEveryRowOnceWhateverTheOffsetsHold) {
  constexpr int kRows = 12;
  std::vector<i64> values{std::numeric_limits<i64>::min(), std::numeric_limits<i64>::max(),
                          (1LL << 32) + 3};
  for (int value = -1; value <= kRows + 1; ++value) values.push_back(value);
  std::mt19937 random(1);
  for (int trial = 0; trial < 5000; ++trial) {
    std::vector<i64> offsets(2 + trial % 5);
    for (i64& offset : offsets) offset = values[random() % values.size()];
    int next = 0;
    for (const Claim& claim : claims_of(offsets, kRows)) {
      ASSERT_TRUE(claim.all.begin == next && claim.all.covers(claim.used))
          << testing::PrintToString(offsets);
      next = claim.all.end;
    }
    ASSERT_EQ(next, kRows) << testing::PrintToString(offsets);
  }
}

Sequence sequence_of(int queries, int keys, Band band) {
  BatchLayout layout;
  layout.band = band;
  return layout.sequence(0, {0, queries}, {0, keys});
}

TEST(Band, AlignsBottomRightByDefault) {
  const Band causal{.right = 0};
  EXPECT_EQ(sequence_of(2, 6, causal).keys_of_any({0, 1}).end, 5);
  EXPECT_TRUE(sequence_of(7, 3, causal).keys_of_any({0, 4}).empty());
  EXPECT_EQ(sequence_of(7, 3, causal).queries_of_any({0, 1}).begin, 4);
}

TEST(Band, IncludesBothEdgesOfAWindow) {
  const Range keys = sequence_of(20, 20, {3, 0}).keys_of_all({10, 11});
  EXPECT_EQ(keys.begin, 7);
  EXPECT_EQ(keys.end, 11);
  const Band wide{.right = std::numeric_limits<int>::max()};
  EXPECT_EQ(sequence_of(6, 2, wide).keys_of_all({0, 6}).size(), 2);
}

}  // namespace
}  // namespace rapt
