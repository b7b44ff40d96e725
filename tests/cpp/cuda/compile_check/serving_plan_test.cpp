// After warming for a server's largest step, no smaller one needs another kernel.
#include <cmath>
#include <random>
#include <string>

#include <gtest/gtest.h>

#include "cases.hpp"
#include "cuda/attention/serving.hpp"

namespace rapt::cuda {
namespace {

/// Steps of decoding, of speculation, and with chunks of prompts. Sizes are log-uniform.
void check_random_steps(const std::string& line, const char* card = "sm_90a") {
  const DeviceLimits limits = cards().at(card);
  const Problem largest = attention_problem("inference causal " + line);
  KernelSet warmed = serving_kernels(largest, limits);
  std::mt19937 random(22);  // NOLINT(bugprone-random-generator-seed): the steps must repeat.
  const auto up_to = [&](int most) {
    const double exponent = std::uniform_real_distribution<>()(random);
    return std::min(static_cast<int>(std::pow(most + 1, exponent)), most);
  };
  const int page_size = largest.paging.value_or(Paging{}).page_size;
  Problem step = largest;
  for (int index = 0; index < 5000; ++index) {
    step.inner = up_to(largest.inner);
    const int even = std::min(step.inner * up_to(20), largest.q.rows);
    step.q.rows = index % 3 == 0 ? even : up_to(largest.q.rows);
    const int pages =
        index % 4 == 0 ? largest.k.rows / page_size : up_to(largest.k.rows / page_size);
    step.k.rows = pages * page_size;
    if (step.paging) step.paging->pages = pages;
    ASSERT_FALSE(warmed.add(step, limits)) << line << ": " << step.inner << " sequences, "
                                           << step.q.rows << " queries, " << step.k.rows << " keys";
  }
}

TEST(WarmServing, CoversAPagedCache) {
  check_random_steps("packed page=16 batch=256 q=32 k=32768 heads=32 kv_heads=8");
}

TEST(WarmServing, CoversLatentHeads) {
  const std::string latent = "packed page=64 batch=64 q=32 k=8192 d=576 dv=512 kv_heads=1 ";
  for (const char* heads : {"heads=16", "heads=40", "heads=128 chosen=2048"})
    check_random_steps(latent + heads);
}

TEST(WarmServing, CoversOtherCachesAndCards) {
  check_random_steps("packed page=64 batch=64 q=32 k=8192 heads=9 kv_heads=3 d=64 fp8_cache",
                     "sm_80");
  check_random_steps("seqlens batch=32 q=512 k=8192 heads=16 kv_heads=2 d=256 softcap");
}

}  // namespace
}  // namespace rapt::cuda
