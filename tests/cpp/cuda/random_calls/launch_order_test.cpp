// Which launches may overlap follows from the buffers that they declare. These tests check the
// declarations against the parameters that the driver receives, and the overlap against both.
#include <gmock/gmock.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <map>
#include <set>

#include "cuda/kernels/passes/config.hpp"
#include "cuda/launch/call.hpp"
#include "random_calls.hpp"

namespace rapt::cuda {
namespace {

using Mode = Access::Mode;
using random_calls::Range;

constexpr int kSeeds = 4000;

template <class Params>
bool says_concurrent(const fake::Launch& launch) {
  Params params;
  std::memcpy(static_cast<void*>(&params), launch.parameters.data(), sizeof(params));
  return params.concurrent;
}

/// Whether the kernel was told not to wait for its predecessor.
bool is_concurrent(const fake::Launch& launch) {
  if (launch.entry == "rapt_hopper_forward") return says_concurrent<ForwardParams>(launch);
  if (launch.entry == "rapt_hopper_backward") return says_concurrent<BackwardParams>(launch);
  return launch.entry == "rapt_index_sequences" && says_concurrent<IndexParams>(launch);
}

// The kernels of each pair were read together for their protocol. A new pair needs the same.
TEST(LaunchOrder, OnlyTheAuditedPairsOverlap) {
  std::map<std::pair<std::string, std::string>, int> pairs{
      {{"rapt_sort_last_wave", "rapt_hopper_forward"}, 0},
      {{"rapt_index_sequences", "rapt_hopper_forward"}, 0},
      {{"rapt_row_norms", "rapt_hopper_forward"}, 0},
      {{"rapt_short_forward", "rapt_index_sequences"}, 0},
      {{"rapt_short_backward", "rapt_index_sequences"}, 0},
      {{"rapt_prepare_backward", "rapt_hopper_backward"}, 0}};
  for (int seed = 0; seed < kSeeds; ++seed) {
    random_calls::run(seed, Device::cuda(), [&](const random_calls::Call& call) {
      std::string previous = "the caller's kernel";
      for (const fake::Launch& launch : call.launches) {
        if (is_concurrent(launch)) {
          const auto pair = pairs.find({previous, launch.entry});
          ASSERT_NE(pair, pairs.end())
              << launch.entry << " does not wait for " << previous << ": " << call.problem;
          ++pair->second;
        }
        previous = launch.entry;
      }
    });
  }
  for (const auto& [pair, count] : pairs) EXPECT_GT(count, 0) << pair.first << ", " << pair.second;
}

/// Follows the launches of one call, as the driver and the library's trace saw them.
class Audit {
 public:
  explicit Audit(const random_calls::Call& call) : call_(call) {}

  void memset(const fake::Launch& launch) {
    written_.insert(launch.parameters.at(0));
    running_.clear();
  }

  void kernel(const fake::Launch& launch, const Trace::Launch& traced) {
    SCOPED_TRACE(launch.entry + " in " + call_.operation + " of " + call_.problem);
    ASSERT_EQ(launch.entry, traced.kernel.spec().entry);
    ASSERT_EQ(is_concurrent(launch), traced.concurrent);
    for (const auto& [address, mode] : traced.uses) buffers_.insert(number(address));
    check_complete(launch, traced);
    if (!traced.concurrent) running_.clear();
    for (const Access::Use& use : traced.uses) check_use(number(use.address), use.mode);
    for (const auto& [address, mode] : traced.uses) {
      if (mode == Mode::ignored) continue;
      running_.emplace(number(address), mode);
      if (mode != Mode::read) written_.insert(number(address));
    }
  }

 private:
  static std::uint64_t number(const void* address) { return std::bit_cast<std::uint64_t>(address); }

  /// A caller's tensor as a whole, or one buffer of the workspace.
  [[nodiscard]] std::uint64_t buffer_of(std::uint64_t address) const {
    const Range& range = *call_.range_of(address);
    const auto next = buffers_.upper_bound(address);
    if (range.name != "workspace") return range.begin;
    return next == buffers_.begin() ? address : *std::prev(next);
  }

  /// Every address in the parameters is declared.
  void check_complete(const fake::Launch& launch, const Trace::Launch& traced) const {
    std::set<std::uint64_t> declared;
    for (const auto& [address, mode] : traced.uses) {
      if (call_.range_of(number(address)) != nullptr) declared.insert(buffer_of(number(address)));
    }
    for (const std::uint64_t word : launch.parameters) {
      const Range* const range = call_.range_of(word);
      if (range == nullptr) continue;
      EXPECT_TRUE(declared.contains(buffer_of(word)))
          << range->name << " + " << word - range->begin << " is not declared";
    }
  }

  void check_use(std::uint64_t buffer, Mode mode) const {
    const Range* const range = call_.range_of(buffer);
    if (range == nullptr || mode == Mode::ignored) return;
    if (mode != Mode::read) {
      EXPECT_TRUE(range->writable) << range->name << " is an input, but is declared as written";
    } else if (range->name == "workspace") {
      EXPECT_TRUE(written_.contains(buffer)) << "no launch has declared that it writes this";
    }
    if (mode == Mode::after_wait) return;
    const auto [first, last] = running_.equal_range(buffer);
    for (auto use = first; use != last; ++use) {
      EXPECT_TRUE(use->second == mode && mode != Mode::write)
          << "a launch that may still be running also uses " << range->name;
    }
  }

  const random_calls::Call& call_;
  std::set<std::uint64_t> buffers_;
  std::set<std::uint64_t> written_;
  std::multimap<std::uint64_t, Mode> running_;
};

TEST(LaunchOrder, EveryBufferIsDeclaredAndOverlappingLaunchesDoNotConflict) {
  Trace trace;
  for (int seed = 0; seed < kSeeds && !HasFailure(); ++seed) {
    const int gpu = seed % 4 == 0 ? 1 + seed / 4 % 2 : 0;
    random_calls::run(seed, Device::cuda(gpu), [&](const random_calls::Call& call) {
      // Dry runs come before the call itself.
      const auto is_kernel = [](const fake::Launch& it) { return it.entry != fake::kMemset; };
      auto traced = trace.launches.end() - std::ranges::count_if(call.launches, is_kernel);
      Audit audit(call);
      for (const fake::Launch& launch : call.launches) {
        is_kernel(launch) ? audit.kernel(launch, *traced++) : audit.memset(launch);
      }
      trace.launches.clear();
    });
  }
}

struct Pass {
  static constexpr const char* kSource = "";
  static constexpr const char* kEntry = "";
  static constexpr int kThreads = 32;
  static constexpr bool kCanOverlap = true;
  int unused = 0;
};

struct PassParams {
  const int* read = nullptr;
  int* written = nullptr;
  int* shared = nullptr;
  bool admits = true;
  bool concurrent = false;

  void declare(Access& access) const {
    access.reads(read);
    access.writes(written);
    access.shares(shared);
    access.admits_overlap(admits);
  }
};

TEST(LaunchOrder, ALaunchWaitsIfItConflictsWithAnyThatMayStillRun) {
  Call call;
  int* const a = call.take<int>(100);
  int* const b = call.take<int>(100);
  const auto overlaps = [&](PassParams params) {
    call.launch(Pass{}, params, 1);
    return params.concurrent;
  };
  EXPECT_FALSE(overlaps({.written = a})) << "nothing is known of the caller's kernels";
  EXPECT_TRUE(overlaps({.read = b}));
  EXPECT_FALSE(overlaps({.read = a + 50})) << "the writer of a may still be running";
  EXPECT_TRUE(overlaps({.read = a, .shared = b}));
  EXPECT_TRUE(overlaps({.shared = b}));
  EXPECT_FALSE(overlaps({.written = a})) << "its readers may still be running";
  EXPECT_FALSE(overlaps({.written = a}));
  EXPECT_TRUE(overlaps({.read = b, .admits = false}));
  EXPECT_FALSE(overlaps({.read = b}));
  call.clear(a, 4);
  EXPECT_FALSE(overlaps({.read = b}));
}

}  // namespace
}  // namespace rapt::cuda
