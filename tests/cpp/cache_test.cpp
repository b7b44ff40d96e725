// Caches through the C++ API.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <cstdint>
#include <limits>
#include <vector>

#include <rapt/attention.hpp>
#include <rapt/cache.hpp>
#include <rapt/serving.hpp>

namespace rapt {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

/// One sequence, which holds a token and appends two, in pages of two slots of one channel.
class Cache : public testing::Test {
 protected:
  std::vector<float> keys{0, 0, 0, 0};
  std::vector<float> values{9, 9, 3, 9};
  std::vector<float> zeros{0, 0};
  std::vector<float> fresh{5, 7};
  std::vector<int> table{1, 0};
  int length = 1;
  int new_length = 0;
  AppendInputs in{.k = {zeros.data(), DType::float32, {1, 2, 1, 1}},
                  .v = {fresh.data(), DType::float32, {1, 2, 1, 1}},
                  .seqlens_k = {&length, DType::int32, {1}},
                  .page_table = View{table.data(), DType::int32, {1, 2}}};
  AppendOutputs out{.k_cache = {keys.data(), DType::float32, {2, 2, 1, 1}},
                    .v_cache = {values.data(), DType::float32, {2, 2, 1, 1}},
                    .seqlens_k = View{&new_length, DType::int32, {1}}};

  void append() { append_kv(in, out, {}); }

  float attend() {
    float result = std::numeric_limits<float>::quiet_NaN();
    const AttentionInputs inputs{.q = {zeros.data(), DType::float32, {1, 1, 1, 1}},
                                 .k = out.k_cache,
                                 .v = out.v_cache,
                                 .seqlens_k = out.seqlens_k,
                                 .page_table = in.page_table};
    AttentionPlan(inputs, {}).forward(inputs, {{&result, DType::float32, {1, 1, 1, 1}}});
    return result;
  }
};

TEST_F(Cache, AttentionReadsWhatWasAppended) {
  append();
  EXPECT_THAT(values, ElementsAre(7, 9, 3, 5));
  EXPECT_FLOAT_EQ(attend(), 5);
}

TEST_F(Cache, ABadPageThrowsAndNothingIsWritten) {
  table[1] = 2;
  const auto names_the_page = ThrowsMessage<Error>(HasSubstr("page_table has 2 in entry 1"));
  EXPECT_THAT([&] { append(); }, names_the_page);
  EXPECT_THAT(values, ElementsAre(9, 9, 3, 9));
  new_length = 3;
  EXPECT_THAT([&] { attend(); }, names_the_page);
}

TEST_F(Cache, LengthsAreNotUpdatedInPlace) {
  out.seqlens_k = in.seqlens_k;
  EXPECT_THAT([&] { append(); }, ThrowsMessage<Error>(HasSubstr("needs memory of its own")));
  out.seqlens_k.reset();
  append();
  EXPECT_EQ(length, 1);
  EXPECT_THAT(values, ElementsAre(7, 9, 3, 5));
}

TEST_F(Cache, TakesSlotNumbersAndKeysAlone) {
  std::vector<int> slots{-1, 2};
  append_kv({.k = {fresh.data(), DType::float32, {2, 1, 1}},
             .slots = View{slots.data(), DType::int32, {2}}},
            {.k_cache = out.k_cache}, {});
  EXPECT_THAT(keys, ElementsAre(0, 0, 7, 0));
}

TEST_F(Cache, ATreeHidesASibling) {
  append();
  std::array<bool, 4> tree{true, false, false, true};
  AttentionInputs inputs{.q = in.k,
                         .k = out.k_cache,
                         .v = out.v_cache,
                         .seqlens_k = out.seqlens_k,
                         .page_table = in.page_table};
  inputs.score_tensors = {View{tree.data(), DType::boolean, {1, 2, 2}}, in.seqlens_k};
  const AttentionPlan plan(inputs, {.score_mod = compile(mod::tree_mask(mod::score(), 0, 1, 2))});
  std::vector<std::byte> workspace(plan.forward_workspace_bytes());
  std::vector<float> result(2);
  plan.forward(inputs, {.out = {result.data(), DType::float32, {1, 2, 1, 1}}},
               {.workspace = {workspace.data(), workspace.size()}});
  EXPECT_THAT(result, ElementsAre(testing::FloatEq(4), testing::FloatEq(5)));
}

}  // namespace
}  // namespace rapt
