// The rules that every back end shares.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <random>
#include <set>
#include <vector>

#include "rules/dropout.hpp"
#include "rules/floats.hpp"
#include "rules/pages.hpp"
#include "rules/residual.hpp"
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

std::vector<OwnedRows> claims_of(std::vector<i64> offsets, int rows, int limit = kMaxRows) {
  const SideLayout side{
      .offsets = {.data = offsets.data(), .inner = 1, .type = Scalar::int64, .present = true},
      .used = {},
      .rows = rows,
      .limit = limit};
  const int count = static_cast<int>(offsets.size()) - 1;
  std::vector<OwnedRows> claims;
  int floor = 0;
  for (int index = 0; index < count; ++index) {
    claims.push_back(side.claim({0, index}, floor, index == count - 1));
    floor = max(floor, side.reach({0, index}));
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
    for (const OwnedRows& claim : claims_of(offsets, kRows)) {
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

constexpr Scalar kFp8 = Scalar::float8_e4m3;

/// Each value up to `largest` survives a round trip, and the floats between two of them go to the
/// nearer, or from the very middle to the even one.
template <Scalar kType>
void expect_nearest_even(u32 largest) {
  for (u32 bits = 0; bits < largest; ++bits) {
    const float low = to_float<kType>(bits);
    const float high = to_float<kType>(bits + 1);
    const float middle = low + (high - low) / 2;
    const std::array<u32, 5> found{
        from_float<kType>(low), from_float<kType>(std::nextafter(middle, low)),
        from_float<kType>(middle), from_float<kType>(std::nextafter(middle, high)),
        from_float<kType>(high)};
    ASSERT_THAT(found, ElementsAre(bits, bits, bits + bits % 2, bits + 1, bits + 1));
    ASSERT_EQ(to_float<kType>(from_float<kType>(-high)), -high);
  }
  EXPECT_TRUE(std::isnan(to_float<kType>(from_float<kType>(std::nanf("")))));
}

TEST(Floats, RoundToNearestEven) {
  expect_nearest_even<kFp8>(0x7e);
  expect_nearest_even<Scalar::float16>(0x7bff);
  expect_nearest_even<Scalar::bfloat16>(0x7f7f);
}

TEST(Floats, HaveTheirStandardRanges) {
  EXPECT_EQ(to_float<kFp8>(1), 0x1p-9F);
  EXPECT_EQ(to_float<kFp8>(from_float<kFp8>(470)), 448);
  EXPECT_EQ(to_float<kFp8>(from_float<kFp8>(-kInfinity)), -448);
  EXPECT_EQ(to_float<Scalar::float16>(1), 0x1p-24F);
  EXPECT_EQ(to_float<Scalar::float16>(from_float<Scalar::float16>(65519)), 65504);
  EXPECT_EQ(to_float<Scalar::float16>(from_float<Scalar::float16>(65520)), kInfinity);
}

TEST(Pages, OnlyThoseThatHoldTheRowsAreChecked) {
  std::array<i64, 4> entries{-1, 6, 0, 7};
  const PageTable pages{contiguous(entries.data(), {.columns = 4}, Scalar::int64), 7, 3};
  EXPECT_TRUE(pages.covers({}, {3, 9}));
  EXPECT_TRUE(pages.covers({}, {10, 10}));
  EXPECT_FALSE(pages.covers({}, {2, 9}));
  EXPECT_FALSE(pages.covers({}, {3, 10}));
  EXPECT_EQ(pages.offset({.inner = i64{1} << 32, .head = 1, .row = 10}, {}, 1, 5),
            (i64{6} << 32) + 21);
}

template <Scalar kType>
float round_to(float value) {
  return to_float<kType>(from_float<kType>(value));
}

/// What backward makes of an output that forward computed as `exact`.
template <Scalar kType>
float restored(float exact) {
  return with_residual<kType>(round_to<kType>(exact),
                              residual_in_third_byte<kType>(bits_from_float(exact)) >> 16);
}

TEST(Residual, AddsSevenBitsToAnOutput) {
  for (u32 bits = bits_from_float(-0.5F); bits < bits_from_float(-2); bits += 61) {
    const float exact = float_from_bits(bits);
    ASSERT_NEAR(restored<Scalar::bfloat16>(exact), exact, -exact * 0x1p-15F);
    ASSERT_NEAR(restored<Scalar::float16>(exact), exact, -exact * 0x1p-18F);
  }
}

template <Scalar kType>
void expect_kept_values_exact() {
  for (const double p : {1e-5, 0.001, 0.1, 0.3, 0.5, 0.9, 0.999}) {
    const float scale = DropoutRule::with_rate(p).keep_scale;
    for (u32 bits = 0; std::isfinite(round_to<kType>(to_float<kType>(bits) * scale)); ++bits) {
      const float exact = to_float<kType>(bits) * scale;
      ASSERT_EQ(snapped_to_kept_value<kType>(round_to<kType>(exact), restored<kType>(exact), scale,
                                             1 / scale, round_to<kType>),
                exact)
          << "p = " << p;
    }
  }
}

TEST(Residual, RestoresEveryValueThatDropoutKept) {
  expect_kept_values_exact<Scalar::float16>();
  expect_kept_values_exact<Scalar::bfloat16>();
}

}  // namespace
}  // namespace rapt
