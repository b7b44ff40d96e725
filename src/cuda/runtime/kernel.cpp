// Loads kernels and launches them.
#include <array>
#include <chrono>
#include <future>
#include <memory>
#include <mutex>
#include <shared_mutex>
#include <unordered_map>

#include "core/backend.hpp"
#include "cuda/runtime/compiler.hpp"
#include "cuda/runtime/disk_cache.hpp"
#include "cuda/runtime/driver.hpp"
#include "cuda/runtime/limits.hpp"

namespace rapt::cuda {

/// One configuration of one kernel on one GPU.
struct Kernel {
  Kernel(int device, const KernelSpec& spec)
      : device(device), architecture(limits_of(device).architecture), owned(spec) {}

  int device;
  int architecture;
  OwnedSpec owned;
  /// Null until it is loaded. It belongs to no context: a launch takes that of its stream, or the
  /// current one.
  std::atomic<CUfunction> function = nullptr;
  std::mutex loading;  ///< Threads that want this kernel wait for one another; no others do.
};

namespace {

constexpr int kFirstWithDependentLaunch = 90;

std::atomic<std::int64_t> compiled_count = 0;
std::atomic<std::int64_t> loaded_count = 0;

/// While any of these exists, the clock of `KernelCounts::compile_seconds` runs.
class CompileTimer {
 public:
  CompileTimer() {
    const std::lock_guard lock(mutex_);
    if (running_++ == 0) start_ = Clock::now().time_since_epoch();
  }
  CompileTimer(const CompileTimer&) = delete;
  CompileTimer& operator=(const CompileTimer&) = delete;
  ~CompileTimer() {
    const std::lock_guard lock(mutex_);
    if (--running_ == 0) total_ += Clock::now().time_since_epoch() - start_;
  }

  static double seconds() {
    const std::lock_guard lock(mutex_);
    return std::chrono::duration<double>(total_).count();
  }

 private:
  using Clock = std::chrono::steady_clock;
  static inline std::mutex mutex_;
  static inline int running_ = 0;
  static inline Clock::duration start_{};
  static inline Clock::duration total_{};
};

struct Key {
  Key(int device, const KernelSpec& spec)
      : device(device),
        config(reinterpret_cast<const char*>(spec.config.data()), spec.config.size()),
        source(spec.source),
        entry(spec.entry) {}
  bool operator==(const Key&) const = default;

  int device;
  std::string_view config;
  std::string_view source;
  std::string_view entry;
};

/// The process's one `Kernel` for these, loaded or not.
Kernel& find_kernel(int device, const KernelSpec& spec) {
  // The configuration alone tells nearly all kernels apart.
  const auto hash = [](const Key& key) {
    return std::hash<std::string_view>{}(key.config) + key.device;
  };
  // Never destroyed, like the driver.
  static auto& kernels = *new std::unordered_map<Key, std::unique_ptr<Kernel>, decltype(hash)>;
  static auto& mutex = *new std::shared_mutex;
  {
    const std::shared_lock lock(mutex);
    if (const auto found = kernels.find({device, spec}); found != kernels.end())
      return *found->second;
  }
  auto kernel = std::make_unique<Kernel>(device, spec);
  const Key key(device, kernel->owned.spec());
  const std::unique_lock lock(mutex);
  return *kernels.try_emplace(key, std::move(kernel)).first->second;
}

const Compiler& compiler_for(int device) {
  if (named_gpu_at(device) != nullptr) {
    static const Compiler& driverless = *new Compiler;
    return driverless;
  }
  static const Compiler& compiler = *new Compiler(Driver::get().major_version);
  return compiler;
}

CUresult load_image(Kernel& kernel, const std::string& image) {
  const Driver& driver = Driver::get();
  const RelaxedCapture relaxed;
  const CurrentContext primary(kernel.device, CurrentContext::Choice::primary);
  const KernelSpec spec = kernel.owned.spec();

  CUlibrary library = nullptr;
  CUkernel handle = nullptr;
  CUfunction in_primary = nullptr;
  CUresult result =
      driver.cuLibraryLoadData(&library, image.c_str(), nullptr, nullptr, 0, nullptr, nullptr, 0);
  if (result == CUDA_SUCCESS) result = driver.cuLibraryGetKernel(&handle, library, spec.entry);
  // A library is loaded lazily. This finds a bad image now, and spares the first launch the wait.
  if (result == CUDA_SUCCESS) result = driver.cuKernelGetFunction(&in_primary, handle);
  if (result != CUDA_SUCCESS) return result;
  result = driver.cuKernelSetAttribute(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                       spec.shared_bytes, handle, driver.gpu(kernel.device).handle);
  if (result != CUDA_SUCCESS) return result;
  kernel.function = reinterpret_cast<CUfunction>(handle);
  ++loaded_count;
  return CUDA_SUCCESS;
}

/// For a named GPU it only fills the disk cache, and the kernel never counts as loaded.
void load(Kernel& kernel) {
  const std::lock_guard lock(kernel.loading);
  if (kernel.function != nullptr) return;
  const bool named = named_gpu_at(kernel.device) != nullptr;
  const KernelSpec spec = kernel.owned.spec();
  const Compiler& compiler = compiler_for(kernel.device);

  const DiskCache cache;
  const std::string key = compiler.key(spec, kernel.architecture);
  const auto cached = cache.find(key);
  if (cached && (named || load_image(kernel, *cached) == CUDA_SUCCESS)) return;

  const CompileTimer timer;
  const std::string image = compiler.compile(spec, kernel.architecture).image;
  ++compiled_count;
  if (!named) {
    Driver::get().check(load_image(kernel, image), "loading ", spec.entry, " with ",
                        spec.shared_bytes, " bytes of shared memory");
  }
  const auto fault = cache.store(key, image);
  if (named && fault) fail(Error::Kind::runtime, "the kernel cache is unusable: ", fault->c_str());
}

CUlaunchAttribute cluster_attribute(unsigned blocks) {
  CUlaunchAttribute attribute{};
  attribute.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
  attribute.value.clusterDim = {blocks, 1, 1};
  return attribute;
}

CUlaunchConfig launch_config(const KernelSpec& spec, unsigned blocks, void* stream,
                             std::span<CUlaunchAttribute> attributes) {
  return {.gridDimX = blocks,
          .gridDimY = 1,
          .gridDimZ = 1,
          .blockDimX = static_cast<unsigned>(spec.threads),
          .blockDimY = 1,
          .blockDimZ = 1,
          .sharedMemBytes = static_cast<unsigned>(spec.shared_bytes),
          .hStream = static_cast<CUstream>(stream),
          .attrs = attributes.data(),
          .numAttrs = static_cast<unsigned>(attributes.size())};
}

}  // namespace

KernelCounts kernel_counts() {
  return {.compiled = compiled_count,
          .loaded = loaded_count,
          .compile_seconds = CompileTimer::seconds()};
}

const Kernel& load_kernel(int device, const KernelSpec& spec) {
  Kernel& kernel = find_kernel(device, spec);
  if (kernel.function == nullptr) load(kernel);
  return kernel;
}

void load_kernels(int device, std::span<const KernelSpec> specs) {
  std::vector<std::future<void>> loads;
  for (const KernelSpec& spec : specs) {
    Kernel& kernel = find_kernel(device, spec);
    if (kernel.function != nullptr) continue;
    loads.push_back(std::async(std::launch::async, load, std::ref(kernel)));
  }
  for (std::future<void>& pending : loads) pending.get();
}

void Queue::clear(void* data, std::size_t bytes) const {
  if (bytes == 0) return;
  const Driver& driver = Driver::get();
  driver.check(driver.cuMemsetD8Async(reinterpret_cast<CUdeviceptr>(data), 0, bytes,
                                      static_cast<CUstream>(stream_)),
               "clearing memory");
}

void Queue::launch(const Kernel& kernel, const void* params, const LaunchOptions& options) const {
  if (options.blocks == 0) return;
  const KernelSpec spec = kernel.owned.spec();

  std::array<CUlaunchAttribute, 3> attributes{};
  unsigned count = 0;
  if (options.cluster > 1) {
    attributes[count++] = cluster_attribute(options.cluster);
    // Otherwise a cluster's CTAs avoid sharing an SM, and fewer fit while other work holds some.
    CUlaunchAttribute& policy = attributes[count++];
    policy.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE;
    policy.value.clusterSchedulingPolicyPreference = CU_CLUSTER_SCHEDULING_POLICY_LOAD_BALANCING;
  }
  if (options.early && kernel.architecture >= kFirstWithDependentLaunch) {
    CUlaunchAttribute& dependent = attributes[count++];
    dependent.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    dependent.value.programmaticStreamSerializationAllowed = 1;
  }
  const CUlaunchConfig config =
      launch_config(spec, options.blocks, stream_, {attributes.data(), count});

  const Driver& driver = Driver::get();
  void* argument = const_cast<void*>(params);
  driver.check(driver.cuLaunchKernelEx(&config, kernel.function, &argument, nullptr), "launching ",
               spec.entry, " on ", options.blocks, " blocks of ", spec.threads, " threads");
}

int resident_clusters(int device, const KernelSpec& spec, int cluster) {
  if (const NamedGpu* named = named_gpu_at(device)) return named->limits.multiprocessors / cluster;
  const Kernel& kernel = load_kernel(device, spec);
  // Plans outlive the caller's context, so the answer is for the whole GPU.
  const CurrentContext primary(device, CurrentContext::Choice::primary);
  CUlaunchAttribute attribute = cluster_attribute(cluster);
  const CUlaunchConfig config = launch_config(spec, cluster, nullptr, {&attribute, 1});
  const Driver& driver = Driver::get();
  int clusters = 0;
  driver.check(driver.cuOccupancyMaxActiveClusters(&clusters, kernel.function, &config),
               "counting the clusters that fit");
  return clusters;
}

}  // namespace rapt::cuda
