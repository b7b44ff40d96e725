// What an attention plan accepts and refuses, when it is made and when it runs.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <functional>
#include <limits>
#include <vector>

#include <rapt/attention.hpp>
#include <rapt/shapes.hpp>
#include <rapt/tangent.hpp>
#include <rapt/weights.hpp>

#include "core/operand_table.hpp"

namespace rapt {
namespace {

using testing::Each;
using Kind = Error::Kind;

auto refuses(const std::string& words, Kind kind = Kind::value) {
  return testing::Throws<Error>(
      testing::AllOf(testing::Property(&Error::kind, kind),
                     testing::Property(&Error::what, testing::HasSubstr(words))));
}

View shaped(Extents shape, DType dtype = DType::float32) {
  return {.dtype = dtype, .shape = shape};
}

/// A valid problem, of which each test spoils one part.
class Planning : public testing::Test {
 protected:
  AttentionInputs in{shaped({2, 5, 4, 8}), shaped({2, 7, 2, 8}), shaped({2, 7, 2, 3})};
  AttentionOptions options;
  std::function<AttentionPlan()> plan = [this] { return AttentionPlan(in, options); };
};

TEST_F(Planning, ReportsTheShapesOfResults) {
  EXPECT_EQ(plan().out_shape(), Extents({2, 5, 4, 3}));
  EXPECT_EQ(plan().lse_shape(), Extents({2, 4, 5}));
  EXPECT_EQ(plan().saved_bytes(), 0);

  options.layout = Layout::bhsd;
  in = {shaped({9, 4, 8}), shaped({2, 2, 7, 8}), shaped({2, 2, 7, 3})};
  in.cu_seqlens_q = shaped({3}, DType::int32);
  EXPECT_EQ(plan().out_shape(), Extents({9, 4, 3}));
  EXPECT_EQ(plan().lse_shape(), Extents({4, 9}));
}

TEST_F(Planning, AgreesWithTheShapesThatNeedNoPlan) {
  options.training = true;
  const Extents out = attention_out_shape(in.q.shape, in.v.shape);
  EXPECT_EQ(out, plan().out_shape());
  EXPECT_EQ(attention_lse_shape(in.q.shape, /*heads_first=*/false), plan().lse_shape());
  EXPECT_GE(most_saved_bytes(out, /*is_float32=*/true), plan().saved_bytes());
  const Extents mask{2, 3, 1, 65, 17};
  EXPECT_EQ(packed_mask_size(mask), packed_mask_bytes(mask));
}

TEST_F(Planning, MatchesOnlyTheCallThatItWasMadeFor) {
  options.scale = 0.0;
  const AttentionPlan made = plan();
  EXPECT_TRUE(made.matches(in, options));
  EXPECT_FALSE(made.matches(in, {.scale = -0.0}));
  for (const Operand& row : kOperands) {
    AttentionInputs other = in;
    row.input.set(other, shaped({1}));
    EXPECT_FALSE(made.matches(other, options)) << row.name;
  }
  in.packed_mask = PackedMask{};
  EXPECT_FALSE(made.matches(in, options));
}

TEST_F(Planning, TheCacheDropsThePlanThatWasUsedLongestAgo) {
  AttentionPlanCache cache;
  for (int i = 0; i < 16; ++i) cache.insert({in, {.q_offset = i}});
  EXPECT_NE(cache.find(in, {.q_offset = 0}), nullptr);
  cache.insert({in, {.q_offset = 16}});
  for (int i = 0; i <= 16; ++i) EXPECT_EQ(cache.find(in, {.q_offset = i}) == nullptr, i == 1);
}

TEST_F(Planning, NeedsQKAndVToAgree) {
  in.v.shape[1] = 6;
  EXPECT_THAT(plan, refuses("v has shape (2, 6, 2, 3), but must match k's shape (2, 7, 2, 8)"));
  in.k = in.v = shaped({2, 7, 2, 9});
  EXPECT_THAT(plan, refuses("k has head size 9, but q has 8"));
  in.k = in.v = shaped({2, 7, 3, 8});
  EXPECT_THAT(plan, refuses("k has 3 heads, which must divide q's 4"));
  in.k = in.v = shaped({1, 7, 2, 8});
  EXPECT_THAT(plan, refuses("k has a batch of shape (1,), but q has (2,)"));
  in.k.dtype = DType::float16;
  EXPECT_THAT(plan, refuses("k has dtype float16, but q has float32", Kind::type));
}

TEST_F(Planning, BoundsEveryExtent) {
  for (const auto& [shape, words] : std::vector<std::pair<Extents, std::string>>{
           {{2, 5, 4, 1025}, "q has head size 1025, but it must be from 1 to 1024"},
           {{2, 5, 4, 0}, "q has head size 0"},
           {{2, 5, 0, 8}, "at least one head"},
           {{2, -5, 4, 8}, "no axis may be negative"},
           {{2, 1LL << 32, 4, 8}, "no axis may be longer than"},
           {{1LL << 40, 1LL << 40, 4, 8}, "at most 2^56 elements"},
           {{1 << 20, 1 << 20, 1, 4, 8}, "sequences"},
           {{5, 4, 8}, "or (T, H, D) with cu_seqlens_q"}}) {
    in = {shaped(shape), shaped(shape), shaped(shape)};
    EXPECT_THAT(plan, refuses(words));
  }
}

TEST_F(Planning, LeavesListsOfKeysToAttentionAlone) {
  in.key_indices = shaped({2, 5, 1, 3}, DType::int32);
  EXPECT_THAT([&] { return AttentionTangentPlan(in, {}, options); },
              refuses("key_indices is given", Kind::unsupported));
  EXPECT_THAT(
      [&] {
        attention_weights(in, shaped({2, 4, 5, 7}), options);
      },
      refuses("key_indices is given", Kind::unsupported));
}

TEST_F(Planning, SumsTheGradientsOfKeysAndValuesOnlyIfTheyAreOneTensor) {
  std::array<std::array<float, 2>, 7> memory{};
  std::array<int, 2> list{0, 0};
  const auto row = [&](int index, int columns) {
    return View{memory.at(index).data(), DType::float32, {1, 1, 1, columns}};
  };
  memory[1] = {3, 4};
  memory[3] = {1, 0};
  in = {.q = row(0, 2), .k = row(1, 2), .v = row(1, 1)};
  in.key_indices = View{list.data(), DType::int32, {1, 1, 1, 2}};
  options.training = true;
  const AttentionPlan made = plan();
  alignas(16) std::array<std::byte, 64> saved{};
  const AttentionOutputs outputs{.out = row(2, 1), .saved = {saved.data(), saved.size()}};
  const AttentionGradients gradients{
      .dout = row(3, 1), .dq = row(4, 2), .dk = row(5, 2), .dv = row(5, 1)};
  made.forward(in, outputs);
  made.backward(in, outputs, gradients);
  EXPECT_EQ(memory[2][0], 3);
  EXPECT_THAT(memory[5], testing::ElementsAre(1, 0));
  in.v = row(6, 1);
  EXPECT_THAT([&] { made.backward(in, outputs, gradients); }, refuses("v is not that view of k"));
}

TEST_F(Planning, RefusesNumbersOutOfRange) {
  for (const auto& [spoiled, words] : std::vector<std::pair<AttentionOptions, std::string>>{
           {{.window = {.left = -1}}, "window has left side -1"},
           {{.scale = 1e39}, "scale is 1e+39"},
           {{.scale = std::nan("")}, "scale is nan"},
           {{.softcap = 0}, "softcap is 0"},
           {{.dropout_p = 1.5}, "dropout_p is 1.5"},
           {{.dropout_p = 0.5}, "dropout_key is missing"},
           {{.training = true, .bias_gradient = true}, "the gradient of bias"}}) {
    options = spoiled;
    EXPECT_THAT(plan, refuses(words));
  }
  in.dropout_key = shaped({1}, DType::int64);
  options = {.dropout_p = 0.5, .origin = {.row = 8}};
  EXPECT_THAT(plan, refuses("origin.row is 8, but must be a multiple of 16"));
}

TEST_F(Planning, NeedsMasksAndBiasesOfFullRank) {
  in.bias = shaped({2, 1, 5, 6});
  EXPECT_THAT(plan, refuses("must be 1 or that of the scores, (2, 4, 5, 7)"));
  in.bias->dtype = DType::boolean;
  EXPECT_THAT(plan, refuses("pass a boolean one as mask", Kind::type));
  in.bias.reset();
  in.mask = shaped({5, 7}, DType::boolean);
  EXPECT_THAT(plan, refuses("mask has shape (5, 7), but needs all 4 axes"));
  in.mask->dtype = DType::float32;
  EXPECT_THAT(plan, refuses("pass an additive mask as bias", Kind::type));
}

TEST_F(Planning, NeedsOneIntegerForEachSequence) {
  in.seqlens_k = shaped({1}, DType::int32);
  EXPECT_THAT(plan,
              refuses("seqlens_k has shape (1,), but needs one value for each sequence: (2,)"));
  in.seqlens_k = shaped({2});
  EXPECT_THAT(plan, refuses("seqlens_k has dtype float32", Kind::type));
}

TEST_F(Planning, AsksHowARightPaddedBatchIsAligned) {
  in.q.shape[1] = 7;
  in.seqlens_k = shaped({2}, DType::int32);
  EXPECT_NO_THROW(plan());
  options.causal = true;
  EXPECT_THAT(plan, refuses("give seqlens_q too"));
  options.q_offset = 0;
  EXPECT_NO_THROW(plan());
}

class Running : public testing::Test {
 protected:
  static constexpr float kUntouched = 42;

  View tensor(float value) {
    return {memory.emplace_back(8, value).data(), DType::float32, {1, 2, 1, 4}};
  }

  std::vector<std::vector<float>> memory;
  AttentionOutputs out{tensor(kUntouched)};
  AttentionInputs in{tensor(0), tensor(0), tensor(3)};
  AttentionGradients gradients{
      .dout = tensor(1), .dq = tensor(0), .dk = tensor(0), .dv = tensor(0)};
  AttentionPlan plan{in, {}};
  std::function<void()> forward = [this] { plan.forward(in, out); };
  std::function<void()> backward = [this] { plan.backward(in, out, gradients); };
};

TEST_F(Running, WritesNothingUnlessTheViewsMatchThePlan) {
  const AttentionInputs good = in;
  in.k.shape[1] = 1;
  EXPECT_THAT(forward, refuses("k has shape (1, 1, 1, 4), but must be (1, 2, 1, 4)"));
  in = good;
  in.v.data = nullptr;
  EXPECT_THAT(forward, refuses("v has shape (1, 2, 1, 4), but its data is null"));
  in.v.data = static_cast<char*>(good.v.data) + 2;
  EXPECT_THAT(forward, refuses("float32 must be aligned to 4 bytes"));
  in = good;
  in.q.strides = {4, 1};
  EXPECT_THAT(forward, refuses("q has strides (4, 1)"));
  in = good;
  in.sinks = shaped({1});
  EXPECT_THAT(forward, refuses("sinks is given, but the plan was made without it"));
  EXPECT_THAT(memory[0], Each(kUntouched));
}

TEST_F(Running, AllowsStrideZeroInInputsOnly) {
  in.v.strides = {0, 0, 0, 0};
  out.out.strides = {0, 4, 0, 1};
  forward();
  EXPECT_THAT(memory[0], Each(3));
  out.out.strides[1] = 0;
  EXPECT_THAT(forward, refuses("an output needs memory of its own"));
}

TEST_F(Running, TakesTheWidestWindowAndOffset) {
  constexpr auto kMost = std::numeric_limits<std::int64_t>::max();
  plan = AttentionPlan(in, {.window = {kMost, kMost}, .q_offset = kMost});
  forward();
  EXPECT_THAT(memory[0], Each(3));
}

TEST_F(Running, GivesTheLseAsThreeTerms) {
  float bias = -1e9F;
  in.bias = View{&bias, DType::float32, {1, 1, 1, 1}};
  plan = AttentionPlan(in, {.scale = 0});
  std::vector<float> terms(6);
  out.lse = View{terms.data(), DType::float32, {1, 1, 2, 2}};
  EXPECT_THAT(forward, refuses("lse has shape (1, 1, 2, 2), but must be (1, 1, 2, 3)"));
  out.lse->shape[3] = 3;
  forward();
  EXPECT_EQ(terms, std::vector({bias, 0.0F, std::log(2.0F), bias, 0.0F, std::log(2.0F)}));
}

TEST_F(Running, GivesMaxScoresExactlyIfPlanned) {
  std::vector<float> bias{-3, -2, 5, 4};
  in.bias = View{bias.data(), DType::float32, {1, 1, 2, 2}};
  std::vector<float> maxima(3);
  plan = AttentionPlan(in, {.scale = 0, .return_max_scores = true});
  EXPECT_THAT(forward, refuses("max_scores is missing"));
  out.max_scores = View{maxima.data(), DType::float32, {1, 1, 2}, {0, 0, 2}};
  forward();
  EXPECT_EQ(maxima, std::vector<float>({-2, 0, 5}));
  plan = AttentionPlan(in, {});
  EXPECT_THAT(forward, refuses("max_scores is given"));
}

TEST_F(Running, TrainingNeedsItsBuffers) {
  EXPECT_THAT(backward, refuses("training is false"));
  plan = AttentionPlan(in, {.training = true});
  EXPECT_THAT(forward, refuses("saved is null"));
  EXPECT_THAT(backward, refuses("saved and lse are both missing"));
  std::vector<char> saved(plan.saved_bytes() + 1);
  out.saved = {saved.data(), 1};
  EXPECT_THAT(forward, refuses("saved holds 1 bytes, but needs"));
  out.saved = {saved.data() + 1, plan.saved_bytes()};
  EXPECT_THAT(forward, refuses("aligned to 16 bytes"));
  out.saved.data = saved.data();
  forward();
  backward();
  EXPECT_THAT(memory.back(), Each(1));
}

TEST(PackMask, ChecksItsArguments) {
  bool value = true;
  const View mask{&value, DType::boolean, {1, 1, 1, 1}};
  EXPECT_THAT([&] { pack_mask(mask, {}, Device::cpu()); }, refuses("buffer is null"));
  EXPECT_THAT([] { packed_mask_bytes({3, 3}); }, refuses("mask has shape (3, 3)"));
}

}  // namespace
}  // namespace rapt
