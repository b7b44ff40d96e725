// What the kernels for short sequences count on their plans for.
#include <set>
#include <string>

#include <gtest/gtest.h>

#include "cases.hpp"
#include "cuda/attention/plan.hpp"
#include "cuda/families/short/plan.hpp"

namespace rapt::cuda::short_keys {
namespace {

ShortChoice planned(const std::string& line, const char* card = "sm_90a") {
  return choose_short(attention_problem(line), cards().at(card));
}

bool reads_saved(const std::string& line) {
  return plan_schemes(attention_problem(line), cards().at("sm_90a"))
      .at(0)
      .backward.at(0)
      .reads_saved;
}

TEST(ShortPlan, TakesOneLaunchEachWayAndSavesNothing) {
  for (const std::string line :
       {"d=64 q=128", "d=64 q=197", "d=32 q=49 dropout", "d=128 q=60 causal"}) {
    EXPECT_EQ(kernels_of("batch=64 " + line, cards().at("sm_90a")).size(), 2) << line;
    EXPECT_FALSE(reads_saved("batch=64 " + line)) << line;
  }
}

TEST(ShortPlan, SavesNothingAfterTheGeneralForwardEither) {
  EXPECT_FALSE(planned("batch=64 d=128 q=100").forward);
  EXPECT_FALSE(reads_saved("batch=64 d=128 q=100"));
}

TEST(ShortPlan, LeavesOtherProblemsAlone) {
  for (const char* line : {"q=257", "q=64 deterministic", "q=64 fp32", "q=300 packed"}) {
    const ShortChoice choice = planned(std::string("batch=64 d=64 ") + line);
    EXPECT_FALSE(choice.forward || choice.backward) << line;
  }
  EXPECT_FALSE(planned("batch=64 d=256 q=32", "sm_80").forward);
}

TEST(ShortPlan, TakesOneLaunchEachWayWithoutWgmmaToo) {
  for (const char* card : {"sm_80", "sm_86"}) {
    for (const std::string line :
         {"d=64 q=128", "d=64 q=77", "d=32 q=49 dropout", "d=32 q=197", "d=128 q=60 causal"}) {
      const auto kernels = kernels_of("batch=64 " + line, cards().at(card));
      ASSERT_EQ(kernels.size(), 2) << card << ": " << line;
      EXPECT_STREQ(kernels[1].spec().entry, "rapt_portable_short_backward") << card << ": " << line;
    }
  }
  EXPECT_TRUE(planned("batch=64 d=64 q=197", "sm_80").backward);
}

TEST(ShortPlan, SavesWheneverSomeBackwardWouldReadIt) {
  for (const std::string head : {"d=32", "d=64 dropout", "d=128", "d=256", "d=64 sinks"}) {
    for (const char* bias : {" shared_bias", " bias", " key_bias", " bias packed"}) {
      for (int rows = 8; rows <= 256; rows += 8) {
        const std::string line = head + bias + " batch=64 q=" + std::to_string(rows);
        const ShortChoice forward = planned(line);
        if (forward.saves) continue;
        EXPECT_TRUE(forward.backward) << line;
        EXPECT_TRUE(planned(line + " dbias").backward) << line;
      }
    }
  }
}

TEST(ShortPlan, KeepsEachBlockToOneHeadWhereItMust) {
  for (int heads = 1; heads < 700; heads += 37) {
    for (const char* options : {" shared_bias dbias", " packed"}) {
      const std::string line = "batch=512 d=32 q=49 heads=" + std::to_string(heads) + options;
      const ShortChoice choice = planned(line);
      EXPECT_EQ(choice.forward.value().grid.blocks() % heads, 0) << line;
      EXPECT_EQ(choice.backward.value().grid.blocks() % heads, 0) << line;
    }
  }
}

TEST(ShortPlan, ServesAllLengthsWithAFewKernels) {
  std::set<std::string> configs;
  for (int rows = 1; rows <= 208; ++rows) {
    for (const OwnedSpec& kernel :
         kernels_of("batch=64 d=64 q=" + std::to_string(rows), cards().at("sm_90a"))) {
      configs.emplace(reinterpret_cast<const char*>(kernel.spec().config.data()),
                      kernel.spec().config.size());
    }
  }
  EXPECT_LE(configs.size(), 12);
}

}  // namespace
}  // namespace rapt::cuda::short_keys
