// Loading and launching, with the real NVRTC and a fake driver.
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <thread>

#include <rapt/system.hpp>

#include "cuda/runtime/runtime.hpp"
#include "fake_driver.hpp"
#include "support.hpp"

namespace rapt::cuda {

// Defined here, so the linker leaves out the library's own kernels.
std::span<const SourceFile> embedded_sources() { return kFillSources; }

namespace {

namespace fs = std::filesystem;
using testing::ExitedWithCode;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::SizeIs;

constexpr int kHopper = 0;
constexpr int kSecondHopper = 1;
constexpr int kAmpere = 2;
constexpr int kTuring = 3;
constexpr int kFuture = 4;
constexpr int kParams = 42;

class Runtime : public testing::Test {
 protected:
  Runtime() {
    setenv("RAPT_CACHE_DIR", cache.path().c_str(), 1);
    driver.loads = 0;
    driver.capturing = false;
    driver.launches.clear();
  }

  /// A configuration that this process has not loaded yet.
  static FillConfig fresh() {
    static int value = 0;
    return {.value = ++value};
  }

  /// Changes whenever the only cache entry is published anew.
  [[nodiscard]] ino_t entry_inode() const {
    struct stat status {};
    stat(cache.files().at(0).c_str(), &status);
    return status.st_ino;
  }

  /// Since the test began.
  [[nodiscard]] std::int64_t compiled() const { return kernel_counts().compiled - before.compiled; }

  KernelCounts before = kernel_counts();
  TemporaryFolder cache;
  fake::State& driver = fake::state();
  FillConfig config = fresh();
  KernelSpec spec = spec_of(config);
};

TEST_F(Runtime, ReportsLimitsOrSaysWhyNot) {
  EXPECT_EQ(limits_of(kAmpere).architecture, 86);
  EXPECT_EQ(limits_of(kAmpere).shared_bytes, fake::kSharedBytes);
  EXPECT_THAT([] { limits_of(kTuring); }, fails_with("capability 7.5, but Rapt needs 8.0"));
  EXPECT_THAT([] { limits_of(5); }, fails_with("cuda:5, but the number of GPUs is 5"));
  EXPECT_THAT([] { limits_of(-1); }, fails_with("cuda:-1"));
}

TEST_F(Runtime, KeysKernelsByValueAndDevice) {
  const Kernel* first = &load_kernel(kHopper, spec);
  const FillConfig copy = config;
  config = fresh();
  EXPECT_EQ(&load_kernel(kHopper, spec_of(copy)), first);
  EXPECT_NE(&load_kernel(kHopper, spec_of(config)), first);
  EXPECT_NE(&load_kernel(kAmpere, spec_of(copy)), first);
  EXPECT_EQ(driver.loads, 3);
  EXPECT_THAT(cache.files(), SizeIs(3));
}

TEST_F(Runtime, RacingThreadsLoadOnce) {
  {
    std::array<std::jthread, 8> threads;
    for (auto& thread : threads) thread = std::jthread([&] { load_kernel(kHopper, spec); });
  }
  EXPECT_EQ(driver.loads, 1);
}

TEST_F(Runtime, SecondGpuOfAKindReadsTheDiskCache) {
  load_kernel(kHopper, spec);
  const ino_t first = entry_inode();
  load_kernel(kSecondHopper, spec);
  EXPECT_EQ(driver.loads, 2);
  EXPECT_EQ(entry_inode(), first);
}

TEST_F(Runtime, EntryThatTheDriverRefusesIsRebuilt) {
  load_kernel(kHopper, spec);
  const ino_t first = entry_inode();
  driver.loads_to_refuse = 1;
  load_kernel(kSecondHopper, spec);
  EXPECT_NE(entry_inode(), first);
}

TEST_F(Runtime, LoadsWithoutAUsableCache) {
  setenv("RAPT_CACHE_DIR", "/dev/null/rapt", 1);
  load_kernel(kHopper, spec);
  EXPECT_EQ(driver.loads, 1);
}

TEST_F(Runtime, TruncatedEntryIsRebuilt) {
  load_kernel(kHopper, spec);
  const auto whole = fs::file_size(cache.files().at(0));
  fs::resize_file(cache.files().at(0), whole / 2);
  load_kernel(kSecondHopper, spec);
  EXPECT_EQ(compiled(), 2);
  EXPECT_EQ(fs::file_size(cache.files().at(0)), whole);
}

TEST_F(Runtime, LoadsWithAReadOnlyOrFullCache) {
  load_kernel(kAmpere, spec);  // Opens NVRTC, which the user below may not be able to reach.
  const auto load_after = [&](auto spoil) {
    const bool spoiled = spoil();
    load_kernel(kHopper, spec);
    const auto warm = [&] { load_kernel(named_gpu("h100").index, spec); };
    const bool told = testing::Matches(fails_with("set RAPT_CACHE_DIR"))(warm);
    std::_Exit(spoiled && told && driver.loads == 2 ? 0 : 1);
  };
  const auto fill = [] {
    const rlimit limit{.rlim_cur = 100, .rlim_max = 100};
    return setrlimit(RLIMIT_FSIZE, &limit) == 0;
  };
  const auto protect = [&] {
    const fs::path folder = cache.path() / "read-only";
    setenv("RAPT_CACHE_DIR", folder.c_str(), 1);
    fs::permissions(cache.path(), fs::perms::others_exec, fs::perm_options::add);
    return mkdir(folder.c_str(), 0555) == 0 && (geteuid() != 0 || seteuid(kNobody) == 0);
  };
  EXPECT_EXIT(load_after(fill), ExitedWithCode(0), "");
  EXPECT_EXIT(load_after(protect), ExitedWithCode(0), "");
  EXPECT_THAT(cache.files(), SizeIs(1));
}

TEST_F(Runtime, SixteenProcessesShareAColdCacheAndOneDiesCompiling) {
  load_kernel(kAmpere, spec);  // So that the victim's first milliseconds are spent compiling.
  const std::array configs{fresh(), fresh()};
  const auto load_all = [&] {
    for (const FillConfig& each : configs) load_kernel(kHopper, spec_of(each));
  };
  std::array<pid_t, 16> children{};
  for (pid_t& child : children) {
    child = fork();
    ASSERT_GE(child, 0);
    if (child != 0) continue;
    if (&child == children.data()) {
      const itimerval processor_time{.it_value = {.tv_usec = 2000}};
      setitimer(ITIMER_PROF, &processor_time, nullptr);
      load_all();
      while (true) load_kernel(kHopper, spec_of(fresh()));
    }
    load_all();
    std::_Exit(0);
  }
  for (const pid_t child : children) {
    int status = 0;
    waitpid(child, &status, 0);
    EXPECT_EQ(status, child == children[0] ? SIGPROF : 0);
  }
  load_all();
  EXPECT_EQ(compiled(), 1);
}

TEST_F(Runtime, NamedGpuFillsTheCacheForARealOne) {
  const int named = named_gpu("h100").index;
  EXPECT_EQ(limits_of(named).multiprocessors, 132);
  load_kernel(named, spec);
  EXPECT_EQ(driver.loads, 0);
  load_kernel(kHopper, spec);
  EXPECT_EQ(driver.loads, 1);
  EXPECT_EQ(compiled(), 1);
  EXPECT_THAT([&] { Queue(named, nullptr); }, fails_with("'h100', which only compiles"));
  EXPECT_THAT([] { named_gpu("t4"); }, fails_with("gpu is 't4', but must be one of a100, "));
}

TEST_F(Runtime, DescribesEveryGpuAndTheCache) {
  load_kernel(kHopper, spec);
  const std::string text = describe_system();
  EXPECT_THAT(text, HasSubstr("GPU 2: Card 2, compute capability 8.6"));
  EXPECT_THAT(text, HasSubstr("GPU 3: Card 3 is unusable: cuda:3 has compute capability 7.5"));
  EXPECT_THAT(text, HasSubstr("Kernel cache: 1 kernel(s)"));
}

TEST_F(Runtime, FailedLoadCanBeRetried) {
  driver.loads_to_refuse = 1;
  EXPECT_THAT([&] { load_kernel(kHopper, spec); }, fails_with("loading fill"));
  EXPECT_THAT(cache.files(), IsEmpty());
  load_kernel(kHopper, spec);
  EXPECT_EQ(driver.loads, 1);
}

TEST_F(Runtime, LoadsSeveralDuringGraphCapture) {
  driver.capturing = true;
  const FillConfig other = fresh();
  const std::array specs{spec, spec_of(other), spec};
  load_kernels(kHopper, specs);
  EXPECT_EQ(driver.loads, 2);
  for (const KernelSpec& each : specs) load_kernel(kHopper, each);
  EXPECT_EQ(driver.loads, 2);
}

TEST_F(Runtime, CompileErrorReachesTheCaller) {
  const FillConfig bad{.value = -1};
  const std::array specs{spec, spec_of(bad)};
  EXPECT_THAT([&] { load_kernels(kHopper, specs); }, fails_with("negative value"));
}

TEST_F(Runtime, UnknownGpuGetsPtx) {
  load_kernel(kFuture, spec);
  EXPECT_TRUE(driver.loaded_ptx);
  load_kernel(kAmpere, spec);
  EXPECT_FALSE(driver.loaded_ptx);
}

TEST_F(Runtime, QueueRestoresTheThreadsContext) {
  {
    const Queue outer(kAmpere, nullptr);
    {
      const Queue inner(kHopper, nullptr);
      const Queue same(kHopper, nullptr);
      EXPECT_EQ(fake::current_device(), kHopper);
    }
    EXPECT_EQ(fake::current_device(), kAmpere);
  }
  EXPECT_EQ(fake::current_device(), -1);
}

TEST_F(Runtime, LaunchesInTheCallersContextIfItIsOfThatGpu) {
  const fake::CallersContext callers(kHopper, 16);
  Queue(kHopper, nullptr).launch(load_kernel(kHopper, spec), &kParams, {});
  Queue(kSecondHopper, nullptr).launch(load_kernel(kSecondHopper, spec), &kParams, {});
  ASSERT_THAT(driver.launches, SizeIs(2));
  EXPECT_EQ(driver.launches[0].context, callers.handle());
  EXPECT_EQ(driver.launches[1].device, kSecondHopper);
  EXPECT_EQ(fake::current_device(), kHopper);
}

TEST_F(Runtime, LaunchCarriesItsOptions) {
  config.shared = 70000;
  int stream = 0;
  const Queue queue(kSecondHopper, &stream);
  queue.launch(load_kernel(kSecondHopper, spec_of(config)), &kParams,
               {.blocks = 6, .cluster = 2, .early = true});

  ASSERT_THAT(driver.launches, SizeIs(1));
  const fake::Launch& launch = driver.launches[0];
  EXPECT_EQ(launch.device, kSecondHopper);
  EXPECT_EQ(launch.first_word, kParams);
  EXPECT_EQ(launch.config.gridDimX, 6);
  EXPECT_EQ(launch.config.blockDimX, 128);
  EXPECT_EQ(launch.config.sharedMemBytes, 70000);
  EXPECT_EQ(static_cast<void*>(launch.config.hStream), &stream);
  ASSERT_THAT(launch.attributes, SizeIs(3));
  EXPECT_EQ(launch.attributes[0].value.clusterDim.x, 2);
  EXPECT_EQ(launch.attributes[1].value.clusterSchedulingPolicyPreference,
            CU_CLUSTER_SCHEDULING_POLICY_LOAD_BALANCING);
  EXPECT_EQ(launch.attributes[2].id, CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION);
}

TEST_F(Runtime, SkipsEmptyWorkAndDependentLaunchBeforeHopper) {
  const Kernel& kernel = load_kernel(kAmpere, spec);
  const Queue queue(kAmpere, nullptr);
  queue.clear(nullptr, 0);
  queue.launch(kernel, &kParams, {.blocks = 0});
  queue.launch(kernel, &kParams, {.early = true});
  ASSERT_THAT(driver.launches, SizeIs(1));
  EXPECT_THAT(driver.launches[0].attributes, IsEmpty());
}

TEST_F(Runtime, RefusedTensorMapIsDescribed) {
  const Queue queue(kHopper, nullptr);
  TensorMapSpec map{.data = nullptr,
                    .element_bytes = 2,
                    .extents = {64, 8, 1, 1},
                    .byte_strides = {128, 1024, 1024},
                    .box = {64, 8, 1, 1},
                    .swizzle_bytes = 128};
  EXPECT_NO_THROW(encode_tensor_map(map));
  map.byte_strides[0] = 130;
  EXPECT_THAT([&] { encode_tensor_map(map); }, fails_with("byte strides 130 1024 1024"));
}

}  // namespace
}  // namespace rapt::cuda
