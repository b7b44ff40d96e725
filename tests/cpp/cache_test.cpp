// Caches through the C++ API, and the conversions and page lookups beneath it.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <cstdint>
#include <limits>
#include <vector>

#include <rapt/attention.hpp>
#include <rapt/cache.hpp>

#include "rules/floats.hpp"
#include "rules/pages.hpp"

namespace rapt {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr Scalar kFp8 = Scalar::float8_e4m3;

/// Each value up to `largest` survives a round trip, and the floats between two of them go to the
/// nearer, or from the very middle to the even one.
template <Scalar kType>
void expect_nearest_even(u32 largest) {
  for (u32 bits = 0; bits < largest; ++bits) {
    const float low = to_float<kType>(bits);
    const float high = to_float<kType>(bits + 1);
    const float middle = low + (high - low) / 2;
    const std::array<u32, 5> found{
        from_float<kType>(low), from_float<kType>(std::nextafter(middle, low)),
        from_float<kType>(middle), from_float<kType>(std::nextafter(middle, high)),
        from_float<kType>(high)};
    ASSERT_THAT(found, ElementsAre(bits, bits, bits + bits % 2, bits + 1, bits + 1));
    ASSERT_EQ(to_float<kType>(from_float<kType>(-high)), -high);
  }
  EXPECT_TRUE(std::isnan(to_float<kType>(from_float<kType>(std::nanf("")))));
}

TEST(Floats, RoundToNearestEven) {
  expect_nearest_even<kFp8>(0x7e);
  expect_nearest_even<Scalar::float16>(0x7bff);
  expect_nearest_even<Scalar::bfloat16>(0x7f7f);
}

TEST(Floats, HaveTheirStandardRanges) {
  EXPECT_EQ(to_float<kFp8>(1), 0x1p-9F);
  EXPECT_EQ(to_float<kFp8>(from_float<kFp8>(470)), 448);
  EXPECT_EQ(to_float<kFp8>(from_float<kFp8>(-kInfinity)), -448);
  EXPECT_EQ(to_float<Scalar::float16>(1), 0x1p-24F);
  EXPECT_EQ(to_float<Scalar::float16>(from_float<Scalar::float16>(65519)), 65504);
  EXPECT_EQ(to_float<Scalar::float16>(from_float<Scalar::float16>(65520)), kInfinity);
}

TEST(Pages, OnlyThoseThatHoldTheRowsAreChecked) {
  std::array<i64, 4> entries{-1, 6, 0, 7};
  const PageTable pages{contiguous(entries.data(), {.columns = 4}, Scalar::int64), 7, 3};
  EXPECT_TRUE(pages.covers({}, {3, 9}));
  EXPECT_TRUE(pages.covers({}, {10, 10}));
  EXPECT_FALSE(pages.covers({}, {2, 9}));
  EXPECT_FALSE(pages.covers({}, {3, 10}));
  EXPECT_EQ(pages.offset({.inner = i64{1} << 32, .head = 1, .row = 10}, {}, 1, 5),
            (i64{6} << 32) + 21);
}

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
  std::int32_t status = 0;
  AppendInputs in{.k = {zeros.data(), DType::float32, {1, 2, 1, 1}},
                  .v = {fresh.data(), DType::float32, {1, 2, 1, 1}},
                  .seqlens_k = {&length, DType::int32, {1}},
                  .page_table = View{table.data(), DType::int32, {1, 2}}};
  AppendOutputs out{.k_cache = {keys.data(), DType::float32, {2, 2, 1, 1}},
                    .v_cache = {values.data(), DType::float32, {2, 2, 1, 1}},
                    .seqlens_k = View{&new_length, DType::int32, {1}}};

  void append() { append_kv(in, out, {}, {.status = &status}); }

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
  EXPECT_EQ(status, 0);
  EXPECT_FLOAT_EQ(attend(), 5);
}

TEST_F(Cache, ABadSequenceIsNotWrittenAndThenEmpty) {
  table[1] = 2;
  append();
  EXPECT_THAT(values, ElementsAre(9, 9, 3, 9));
  EXPECT_NE(status, 0);
  EXPECT_EQ(attend(), 0);
}

TEST_F(Cache, LengthsAreNotUpdatedInPlace) {
  out.seqlens_k = in.seqlens_k;
  EXPECT_THAT([&] { append(); }, ThrowsMessage<Error>(HasSubstr("needs memory of its own")));
  out.seqlens_k.reset();
  append();
  EXPECT_EQ(length, 1);
  EXPECT_THAT(values, ElementsAre(7, 9, 3, 5));
}

}  // namespace
}  // namespace rapt
