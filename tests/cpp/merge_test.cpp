// Merging partial results through the C++ API.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <vector>

#include <rapt/merge.hpp>

namespace rapt {
namespace {

using testing::ElementsAre;
using testing::FloatNear;
using testing::HasSubstr;
using testing::Pointwise;
using testing::ThrowsMessage;

using Floats = std::vector<float>;

View view(Floats& values, const Extents& shape) { return {values.data(), DType::float32, shape}; }

auto near(const Floats& values) { return Pointwise(FloatNear(1e-6F), values); }

/// One row of two columns. All its scores are -1e9, over one key and then over three.
class Merging : public testing::Test {
 protected:
  Floats first{4, 0};
  Floats second{0, 8};
  Floats first_lse{-1e9F, 0, 0};
  Floats second_lse{-1e9F, 0, std::log(3.0F)};
  std::vector<View> outs{view(first, {1, 1, 2}), view(second, {1, 1, 2})};
  std::vector<View> lses{view(first_lse, {1, 1, 3}), view(second_lse, {1, 1, 3})};

  void merge_in_place() { merge({outs, lses}, {outs[0], lses[0]}, {}); }
};

TEST_F(Merging, TheWeightsSurviveAHugeMaximum) {
  merge_in_place();
  EXPECT_THAT(first, near({1, 6}));
  EXPECT_THAT(first_lse, near({-1e9F, 0, std::log(4.0F)}));
}

TEST_F(Merging, AHugeLseOfOneTermGivesNan) {
  lses[1].shape = {1, 1};
  merge_in_place();
  EXPECT_THAT(first, ElementsAre(testing::IsNan(), testing::IsNan()));
}

TEST_F(Merging, BackwardGivesTheGradientOfTheTermsToTheFirst) {
  Floats dout{1, 1};
  Floats dlse{2};
  std::vector<Floats> results{{9, 9}, {9, 9}, {9, 9, 9}, {9, 9, 9}};
  const std::vector<View> douts{view(results[0], {1, 1, 2}), view(results[1], {1, 1, 2})};
  const std::vector<View> dlses{view(results[2], {1, 1, 3}), view(results[3], {1, 1, 3})};
  MergeGradients gradients{view(dout, {1, 1, 2}), view(dlse, {1, 1}), douts, dlses};
  merge_backward({outs, lses}, gradients, {});
  EXPECT_THAT(results, ElementsAre(near({0.25F, 0.25F}), near({0.75F, 0.75F}), near({-0.25F, 0, 0}),
                                   near({2.25F, 0, 0})));

  gradients.dlses = gradients.dlses.first(1);
  EXPECT_THAT(
      [&] {
        merge_backward({outs, lses}, gradients, {});
      },
      ThrowsMessage<Error>(HasSubstr("douts and dlses hold 2 and 1 tensors")));
}

TEST_F(Merging, ErrorsNameTheArgument) {
  const auto expect_error = [&](const char* text) {
    EXPECT_THAT([&] { merge_in_place(); }, ThrowsMessage<Error>(HasSubstr(text)));
  };
  lses[1].shape = {1, 1, 2};
  expect_error("lses[1] has shape (1, 1, 2), but must be (1, 1)");
  outs[1].dtype = DType::int32;
  expect_error("outs[1] has dtype int32");
  outs[0].shape = {1, 2};
  expect_error("outs[0] has shape (1, 2), but must have 3 to 5 axes");
  lses.pop_back();
  expect_error("but hold 2 and 1");
}

}  // namespace
}  // namespace rapt
