// Which calls reach the decode kernel, and what their plans must satisfy.
#include <optional>
#include <set>
#include <string>
#include <tuple>

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "cases.hpp"
#include "cuda/families/decode/plan.hpp"

namespace rapt::cuda::decode {
namespace {

std::optional<DecodeChoice> decode_of(const std::string& space, const char* card = "sm_90a") {
  const auto choices = choose_decode(attention_problem(space), cards().at(card));
  return choices.empty() ? std::nullopt : std::optional(choices.front());
}

DecodeChoice chosen(const std::string& space, const char* card = "sm_90a") {
  const auto choice = decode_of("inference " + space, card);
  EXPECT_TRUE(choice) << space;
  return choice.value_or(DecodeChoice{});
}

TEST(DecodePlan, TakesFewQueriesInInference) {
  for (const char* space :
       {"q=1 k=8192", "q=1 k=5", "q=8 k=900 causal", "q=1 k=64 page=16 packed"}) {
    EXPECT_EQ(chosen(space).schedule.most_queries, 0) << space;
  }
  EXPECT_GT(chosen("q=500 k=512 page=16 packed").schedule.most_queries, 0);
  for (const char* space : {"q=1 k=8192", "inference fp32 q=512", "inference q=4096",
                            "inference q=100 packed", "inference q=16 k=16"}) {
    EXPECT_FALSE(decode_of(space)) << space;
  }
}

TEST(DecodePlan, ReadsAKvHeadOnceForItsWholeGroup) {
  for (const int group : {1, 3, 8, 32, 64}) {
    const auto choice = chosen("q=1 k=8192 kv_heads=1 heads=" + std::to_string(group));
    EXPECT_EQ(choice.schedule.heads, group);
    EXPECT_EQ(choice.blocks, choice.schedule.partitions);
  }
}

TEST(DecodePlan, FillsEveryCardWithOneSequence) {
  for (const auto& [card, limits] : cards()) {
    for (const char* head : {"d=64", "d=128 fp8_cache", "d=256", "d=576 dv=512"}) {
      const auto choice =
          chosen(std::string(head) + " batch=1 q=1 k=131072 kv_heads=2", card.c_str());
      EXPECT_GE(choice.blocks, limits.multiprocessors * 3 / 4) << card << ": " << head;
      EXPECT_LE(choice.kernel.shared_bytes(), limits.shared_bytes) << card << ": " << head;
      EXPECT_TRUE(choice.combine) << card << ": " << head;
    }
  }
}

std::vector<DecodeChoice> sharing_rows(const std::string& space, const DeviceLimits& limits) {
  return choose_decode(attention_problem("inference q=1 k=8192 " + space), limits,
                       /*shares_rows=*/true);
}

TEST(DecodePlan, ReadsLatentRowsOnceFor32HeadsOnEveryCard) {
  for (const auto& [card, limits] : cards()) {
    for (const std::string head : {"d=576 dv=512", "d=576 dv=512 fp8_cache", "d=512 alibi"}) {
      const auto choices = sharing_rows(head + " heads=32 kv_heads=1", limits);
      ASSERT_EQ(choices.size(), 1) << card << ": " << head;
      const Config& kernel = choices.front().kernel;
      EXPECT_EQ(choices.front().schedule.heads, 32) << card << ": " << head;
      EXPECT_EQ(kernel.stage_bytes(), kernel.k().bytes()) << card << ": " << head;
      EXPECT_LE(kernel.shared_bytes(), limits.shared_bytes) << card << ": " << head;
    }
  }
}

TEST(DecodePlan, SharesRowsOnlyForFewWideKeyHeads) {
  for (const char* space : {"d=256 kv_heads=1", "d=512 kv_heads=8", "d=320 dv=384 kv_heads=1",
                            "d=320 kv_heads=1 fp32"}) {
    EXPECT_THAT(sharing_rows(space, cards().at("sm_90a")), testing::IsEmpty()) << space;
  }
}

TEST(DecodePlan, KeepsItsOrderOfSumsForSharedRowsWhenDeterministic) {
  const auto order = [](const DecodeChoice& choice) {
    const Config& kernel = choice.kernel;
    return std::tuple(kernel.slices(), kernel.slice_keys, kernel.column_warps,
                      choice.schedule.heads, choice.schedule.fixed_split);
  };
  const std::string space = "d=576 dv=512 heads=32 kv_heads=1 deterministic";
  const auto shared = sharing_rows(space, cards().at("sm_90a"));
  ASSERT_EQ(shared.size(), 1);
  EXPECT_EQ(order(shared.front()), order(chosen("q=1 k=8192 " + space)));
}

TEST(DecodePlan, TakesOneLaunchForAShortCache) {
  EXPECT_THAT(explain("inference q=1 k=128 page=16", cards().at("sm_90a")),
              testing::EndsWith("launches of forward: rapt_decode"));
}

TEST(DecodePlan, KeepsNoMorePartialResultsForALargerBatchOrCache) {
  const auto partials = [](int batch, int keys) {
    const std::string sizes = " batch=" + std::to_string(batch) + " k=" + std::to_string(keys);
    return chosen("q=1 page=16 kv_heads=4" + sizes).schedule.partials(batch);
  };
  EXPECT_EQ(partials(500, 1 << 20), partials(100, 1 << 12));
}

TEST(DecodePlan, ReadsFloat32AsItIs) {
  for (const auto& [card, limits] : cards()) {
    EXPECT_THAT(explain("inference fp32 batch=1 q=1 k=32768 heads=32 kv_heads=8", limits),
                testing::EndsWith("launches of forward: rapt_decode, rapt_decode_combine"))
        << card;
    EXPECT_THAT(explain("inference fp32 batch=2 heads=4 q=50 d=64 bias", limits),
                testing::EndsWith("launches of forward: rapt_decode"))
        << card;
  }
}

TEST(DecodePlan, SplitsSeveralQueriesByTheirOwnKeysWhenDeterministic) {
  std::set<std::tuple<int, int, int, int>> orders;
  for (const char* sizes : {"batch=1 q=8 k=65536", "batch=64 q=5 k=4096",
                            "batch=3 q=16 k=4096 seqlens", "batch=3 q=300 k=4096 packed"}) {
    const std::string line = "inference deterministic heads=32 kv_heads=8 " + std::string(sizes);
    const auto choices = choose_decode(attention_problem(line), cards().at("sm_90a"));
    ASSERT_FALSE(choices.empty()) << sizes;
    const DecodeChoice& last = choices.back();
    EXPECT_TRUE(last.combine) << sizes;
    if (choices.size() > 1) {
      EXPECT_EQ(last.schedule.fewest_queries, choices.front().schedule.most_queries + 1) << sizes;
    }
    orders.emplace(last.kernel.slices(), last.kernel.slice_keys, last.schedule.heads,
                   last.schedule.fixed_split);
  }
  EXPECT_EQ(orders.size(), 1);
}

TEST(DecodePlan, StartsFewCombinersForSeveralQueriesAmongSingleOnes) {
  const Problem problem =
      attention_problem("inference deterministic heads=32 kv_heads=8 batch=256 q=1 k=4096 packed");
  const auto choices = choose_decode(problem, cards().at("sm_90a"));
  ASSERT_EQ(choices.size(), 2);
  EXPECT_LT(choices[1].combine_blocks, choices[0].combine_blocks / 16);
}

TEST(DecodePlan, KeepsItsOrderOfSumsWhateverTheBatchWhenDeterministic) {
  for (const std::string space : {"kv_heads=16", "kv_heads=2 fp8_cache", "heads=71 kv_heads=1"}) {
    std::set<std::tuple<int, int, int, int, int>> orders;
    for (const char* sizes : {" batch=1 q=1 k=4096", " batch=64 q=1 k=65536",
                              " batch=3 q=300 k=4096 packed", " batch=900 q=1 k=2048 packed"}) {
      const auto choice = chosen(space + " deterministic page=16" + sizes);
      orders.emplace(choice.kernel.slices(), choice.kernel.slice_keys, choice.schedule.heads,
                     choice.schedule.fixed_split, choice.combine.value_or(CombineConfig{}).lanes);
    }
    EXPECT_EQ(orders.size(), 1) << space;
  }
}

}  // namespace
}  // namespace rapt::cuda::decode
