// What only a C++ caller of `attention_weights` can do, or get wrong.
#include <vector>

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <rapt/weights.hpp>

namespace rapt {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

TEST(Weights, AreWrittenWithAnyStridesFromTheOptionsOfATrainingCall) {
  std::vector<float> zeros(4);
  const View rows{zeros.data(), DType::float32, {1, 2, 2, 1}};
  const AttentionInputs inputs{.q = rows, .k = rows};
  const AttentionOptions options{.causal = true, .training = true, .return_max_scores = true};
  std::vector<float> values(6, -1);
  const View mean{values.data(), DType::float32, {1, 1, 2, 2}, {0, 0, 1, 3}};
  EXPECT_EQ(attention_weights_workspace_bytes(inputs, mean, options), 0U);
  attention_weights(inputs, mean, options);
  EXPECT_EQ(values, (std::vector<float>{1, 0.5, -1, 0, 0.5, -1}));

  for (const View& wrong : {View{values.data(), DType::float32, {1, 1, 2, 3}},
                            View{values.data(), DType::float16, {1, 1, 2, 2}}}) {
    EXPECT_THAT([&] { attention_weights(inputs, wrong, options); },
                ThrowsMessage<Error>(HasSubstr("weights has")));
  }
}

}  // namespace
}  // namespace rapt
