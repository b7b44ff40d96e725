// The checks that stand on the random calls are worth only what these reach and record.
#include "random_calls.hpp"

#include <gmock/gmock.h>

#include <map>
#include <set>
#include <string_view>

#include "cuda/runtime/compiler.hpp"

namespace random_calls {
namespace {

constexpr int kSeeds = 5000;

void for_each_gpu_call(int seeds, const std::function<void(const Call&)>& visit) {
  for (int seed = 0; seed < seeds; ++seed) {
    for (int gpu = 0; gpu < std::ssize(kGpus); ++gpu) run(seed, rapt::Device::cuda(gpu), visit);
  }
}

TEST(RandomCalls, ReachEveryKernelOftenAndEveryResult) {
  std::map<std::string, int> launches;
  for_each_gpu_call(kSeeds, [&](const Call& call) {
    std::set<const Range*> used;
    for (const fake::Launch& launch : call.launches) {
      ++launches[launch.source];
      for (const std::uint64_t word : launch.parameters) used.insert(call.range_of(word));
    }
    for (const Range& range : call.ranges) {
      const bool is_optional =
          range.name == "workspace" || range.name == "status" || range.name == "saved";
      if (!range.writable || range.bytes == 0 || is_optional) continue;
      EXPECT_TRUE(used.contains(&range))
          << call.operation << " is given no " << range.name << ": " << call.problem;
    }
  });
  for (const rapt::cuda::SourceFile& file : rapt::cuda::embedded_sources()) {
    if (!std::string_view(file.path).ends_with(".cu")) continue;
    EXPECT_GE(launches[file.path], 5) << file.path;
  }
}

TEST(RandomCalls, RecordTheSameLaunchesWhateverRanBefore) {
  const auto record = [](int seed) {
    std::vector<std::string> lines;
    run(seed, rapt::Device::cuda(), [&](const Call& call) {
      for (const fake::Launch& launch : call.launches) lines.push_back(describe(call, launch));
    });
    return lines;
  };
  std::vector<std::vector<std::string>> first(200);
  for (int seed = 0; seed < std::ssize(first); ++seed) first[seed] = record(seed);
  for (int seed = std::ssize(first) - 1; seed >= 0; --seed) ASSERT_EQ(record(seed), first[seed]);
}

TEST(RandomCalls, AreValidOnTheCpu) {
  for (int seed = 0; seed < 100; ++seed) {
    EXPECT_NO_THROW(run(seed, rapt::Device::cpu(), [](const Call&) {}));
  }
}

}  // namespace
}  // namespace random_calls
