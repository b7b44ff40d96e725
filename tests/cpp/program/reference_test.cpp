#include "reference.hpp"

#include <gtest/gtest.h>

#include <limits>

namespace {

TEST(ProgramReference, AcceptsOnlyTheRightOutput) {
  std::mt19937 random;
  const Batch batch({.sequences = 1, .heads = 1, .head_dim = 1, .queries = 2}, random);
  const Expected out =
      reference_attention(batch, {{"q", {0, 0}}, {"k", {1, 2}}, {"v", {1, 3}}}).at("out");
  const auto error = [&](float second) {
    return out.worst_error(std::vector{1.0F, second}, rapt::DType::float16);
  };
  EXPECT_EQ(error(2), 0);
  EXPECT_GT(error(2.01F), 1);
  EXPECT_GT(error(std::numeric_limits<float>::quiet_NaN()), 1);
}

}  // namespace
