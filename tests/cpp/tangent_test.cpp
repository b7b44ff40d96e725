// Forward mode through the C++ API.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <vector>

#include <rapt/tangent.hpp>

namespace rapt {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

using Floats = std::vector<float>;

View rows(Floats& values) { return {values.data(), DType::float32, {1, std::ssize(values), 1, 1}}; }

/// One query of 0, so that two keys have a probability of 1/2 each.
class Tangents : public testing::Test {
 protected:
  Floats q{0}, k{1, 3}, v{2, 6};
  Floats q_tangent{1}, v_tangent{10, 20};
  Floats out{0}, out_tangent{0}, lse_tangent{0};
  AttentionInputs inputs{.q = rows(q), .k = rows(k), .v = rows(v)};
  AttentionTangents tangents{.q = rows(q_tangent),
                             .v = rows(v_tangent),
                             .out = rows(out_tangent),
                             .lse = View{lse_tangent.data(), DType::float32, {1, 1, 1}}};
  AttentionTangentPlan plan{inputs, tangents, {}};

  void run() { plan.forward(inputs, {.out = rows(out)}, tangents); }
  void expect_error(const char* message) {
    EXPECT_THAT([&] { run(); }, ThrowsMessage<Error>(HasSubstr(message)));
  }
};

TEST_F(Tangents, ComeWithTheOutput) {
  run();
  EXPECT_FLOAT_EQ(out[0], 4);
  EXPECT_FLOAT_EQ(lse_tangent[0], 2);
  EXPECT_FLOAT_EQ(out_tangent[0], 15 + 2);
}

TEST_F(Tangents, APlanKnowsWhichThereAre) {
  EXPECT_TRUE(plan.matches(inputs, tangents, {}));
  tangents.k = rows(k);
  EXPECT_FALSE(plan.matches(inputs, tangents, {}));
  expect_error("the tangent of k is given, but the plan was made without it");
}

TEST_F(Tangents, HaveTheShapesOfTheirTensors) {
  tangents.out = rows(v);
  expect_error("the tangent of out has shape");
  tangents.v = rows(q);
  expect_error("the tangent of v has shape");
}

TEST_F(Tangents, NeedTheirTensors) {
  tangents.bias = rows(q);
  EXPECT_THAT([&] { AttentionTangentPlan(inputs, tangents, {}); },
              ThrowsMessage<Error>(HasSubstr("the tangent of bias is given, but bias is not")));
}

}  // namespace
}  // namespace rapt
