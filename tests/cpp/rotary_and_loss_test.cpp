// What only a C++ caller of `rotary` and `cross_entropy` can do, or get wrong.
#include <cmath>
#include <vector>

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <rapt/cross_entropy.hpp>
#include <rapt/rotary.hpp>

namespace rapt {
namespace {

using testing::FloatNear;
using testing::HasSubstr;
using testing::Pointwise;
using testing::ThrowsMessage;

using Floats = std::vector<float>;

View floats(Floats& values, const Extents& shape, const Extents& strides = {}) {
  return {values.data(), DType::float32, shape, strides};
}

auto refused(const char* words) { return ThrowsMessage<Error>(HasSubstr(words)); }

TEST(RotaryCall, WritesAStridedResultAndTurnsBackWithoutX) {
  Floats x{1, 2, 3};
  Floats cos{0};
  Floats sin{1};
  Floats y(6, -1);
  RotaryInputs inputs{floats(x, {1, 1, 3}), floats(cos, {1, 1}), floats(sin, {1, 1})};
  const View result = floats(y, {1, 1, 3}, {0, 0, 2});
  rotary(inputs, result, {});
  EXPECT_EQ(y, (Floats{-2, -1, 1, -1, 3, -1}));
  EXPECT_THAT([&] { rotary(inputs, inputs.x, {}); }, refused("y is x"));

  Floats dx(3);
  inputs.x.data = nullptr;
  RotaryGradients gradients{result, floats(dx, {1, 1, 3})};
  rotary_backward(inputs, gradients, {});
  EXPECT_EQ(dx, x);
  EXPECT_THAT([&] { rotary_backward(inputs, gradients, {.eps = 0}); }, refused("x has shape"));
  gradients.dnorm_weight = floats(dx, {3});
  EXPECT_THAT([&] { rotary_backward(inputs, gradients, {}); }, refused("no norm_weight"));
}

TEST(CrossEntropyCall, NeedsSavedOnlyForBackwardAndWritesNothingOnABadTarget) {
  Floats logits{0, std::log(3.0F)};
  int target = 2;
  Floats loss{-1};
  const CrossEntropyInputs inputs{floats(logits, {2}), {&target, DType::int32}};
  EXPECT_THAT([&] { cross_entropy(inputs, {floats(loss, {})}, {}); }, refused("target is 2"));
  EXPECT_EQ(loss[0], -1);
  target = 0;
  cross_entropy(inputs, {floats(loss, {})}, {});
  EXPECT_FLOAT_EQ(loss[0], std::log(4.0F));

  Floats dloss{4};
  Floats dlogits(2);
  const CrossEntropyGradients gradients{floats(dloss, {}), floats(dlogits, {2})};
  EXPECT_THAT([&] { cross_entropy_backward(inputs, {}, gradients, {}); }, refused("saved is null"));
  std::vector<std::byte> memory(cross_entropy_saved_bytes(inputs));
  const Buffer saved{memory.data(), memory.size()};
  cross_entropy(inputs, {floats(loss, {}), saved}, {});
  cross_entropy_backward(inputs, saved, gradients, {});
  EXPECT_THAT(dlogits, Pointwise(FloatNear(1e-6F), Floats{-3, 3}));
}

}  // namespace
}  // namespace rapt
