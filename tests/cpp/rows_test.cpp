// What only a C++ caller of the row operations can do, or get wrong.
#include <rapt/rows.hpp>

#include <cmath>
#include <vector>

#include <gmock/gmock.h>
#include <gtest/gtest.h>

namespace rapt {
namespace {

using testing::FloatNear;
using testing::HasSubstr;
using testing::Pointwise;
using testing::ThrowsMessage;

using Floats = std::vector<float>;

View view_of(Floats& values, const Extents& shape, const Extents& strides = {}) {
  return {values.data(), DType::float32, shape, strides};
}

auto near(const Floats& values) { return Pointwise(FloatNear(1e-6F), values); }

TEST(Softmax, WritesAStridedOutputAndNothingBetween) {
  Floats x{0, 9, 0, std::log(3.0F)};
  Floats y(6, -1);
  const SoftmaxInputs inputs{.x = view_of(x, {2, 2})};
  SoftmaxPlan(inputs, {.causal = true}).forward(inputs, view_of(y, {2, 2}, {1, 3}));
  EXPECT_THAT(y, near({1, 0.25F, -1, 0, 0.75F, -1}));
}

TEST(Softmax, RunsInPlace) {
  Floats values{0, std::log(3.0F)};
  Floats gradient{4, 0};
  const View x = view_of(values, {2});
  const SoftmaxPlan plan({.x = x}, {.training = true});
  plan.forward({.x = x}, x);
  plan.backward(x, {.dy = view_of(gradient, {2}), .dx = view_of(gradient, {2})});
  EXPECT_THAT(values, near({0.25F, 0.75F}));
  EXPECT_THAT(gradient, near({0.75F, -0.75F}));
}

TEST(Softmax, RefusesViewsUnlikeThosePlanned) {
  Floats x(6);
  Floats y(6, -1);
  const View planned = view_of(x, {2, 3});
  const View result = view_of(y, {2, 3});
  const SoftmaxPlan plan({.x = planned}, {});
  EXPECT_THAT(
      [&] {
        plan.forward({.x = view_of(x, {3, 2})}, result);
      },
      ThrowsMessage<Error>(HasSubstr("x has shape (3, 2), but must be (2, 3)")));
  EXPECT_THAT([&] { plan.forward({.x = planned, .mask = planned}, result); },
              ThrowsMessage<Error>(HasSubstr("mask is given")));
  EXPECT_THAT(
      [&] {
        plan.forward({.x = planned}, view_of(y, {2, 3}, {0, 1}));
      },
      ThrowsMessage<Error>(HasSubstr("no stride may be 0")));
  EXPECT_THAT([&] { plan.backward(planned, {.dy = planned, .dx = result}); },
              ThrowsMessage<Error>(HasSubstr("training is false")));
  EXPECT_EQ(y, Floats(6, -1));
}

class NormTest : public testing::TestWithParam<bool> {
 protected:
  Floats x{1, 1, 5, 5};
  Floats weight{2, 2, 2, 4};
  Floats y = Floats(4);
  Floats saved = Floats(2);
  NormInputs inputs{.x = view_of(x, {1, 4}), .weight = view_of(weight, {4})};
  NormOutputs outputs{.y = view_of(y, {1, 4}), .saved = {saved.data(), 2 * sizeof(float)}};
};

TEST_P(NormTest, SavesItsStatisticsAndDifferentiates) {
  const bool from_output = GetParam();
  const NormPlan plan(
      inputs, {.eps = 0, .training = true, .weight_gradient = true, .from_output = from_output});
  plan.forward(inputs, outputs);
  EXPECT_THAT(y, near({-2, -2, 2, 4}));
  EXPECT_THAT(saved, near({3, 0.5F}));

  (from_output ? inputs.x : outputs.y).data = nullptr;
  Floats dy{1, 0, 0, 0};
  Floats dx(4);
  Floats dweight(4);
  plan.backward(
      inputs, outputs,
      {.dy = view_of(dy, {1, 4}), .dx = view_of(dx, {1, 4}), .dweight = view_of(dweight, {4})});
  EXPECT_THAT(dx, near({0.5F, -0.5F, 0, 0}));
  EXPECT_THAT(dweight, near({-1, 0, 0, 0}));
}

INSTANTIATE_TEST_SUITE_P(FromOutput, NormTest, testing::Bool());

TEST_F(NormTest, AddsAResidualInPlaceAndModulates) {
  Floats stream{0, 0, 4, 4};
  Floats scale{0, 1, -1, 0};
  Floats shift{0, 0, 7, 1};
  x = {1, 1, 1, 1};
  outputs.sum = inputs.residual = view_of(stream, {1, 4});
  inputs.scale = view_of(scale, {1, 4});
  inputs.shift = view_of(shift, {1, 4});
  const NormPlan plan(inputs,
                      {.eps = 0, .training = true, .sum_gradient = true, .scale_gradient = true});
  plan.forward(inputs, outputs);
  EXPECT_THAT(stream, near({1, 1, 5, 5}));
  EXPECT_THAT(y, near({-2, -4, 7, 5}));

  Floats dy{1, 0, 0, 0};
  Floats dsum{1, 1, 1, 1};
  Floats dx(4);
  Floats dscale(4);
  plan.backward(inputs, outputs,
                {.dy = view_of(dy, {1, 4}),
                 .dx = view_of(dx, {1, 4}),
                 .dsum = view_of(dsum, {1, 4}),
                 .dscale = view_of(dscale, {1, 4})});
  EXPECT_THAT(dx, near({1.5F, 0.5F, 1, 1}));
  EXPECT_THAT(dscale, near({-2, 0, 0, 0}));
  EXPECT_THAT(
      [&] {
        plan.forward(inputs, {outputs.y, outputs.saved});
      },
      ThrowsMessage<Error>(HasSubstr("sum is missing")));
  EXPECT_THAT([&] { NormPlan(inputs, {.from_output = true}); },
              ThrowsMessage<Error>(HasSubstr("cannot be combined with scale")));
}

TEST_F(NormTest, RefusesWhatIsMissing) {
  EXPECT_THAT([&] { NormPlan(inputs, {.training = true, .bias_gradient = true}); },
              ThrowsMessage<Error>(HasSubstr("bias_gradient is set, but needs a bias")));
  const NormPlan plan(inputs, {.training = true, .weight_gradient = true});
  EXPECT_THAT([&] { plan.forward(inputs, {.y = outputs.y}); },
              ThrowsMessage<Error>(HasSubstr("saved is null, but must hold 8 bytes")));
  EXPECT_THAT([&] { plan.backward(inputs, outputs, {.dy = inputs.x, .dx = outputs.y}); },
              ThrowsMessage<Error>(HasSubstr("dweight is missing")));
}

}  // namespace
}  // namespace rapt
