#include "cuda/runtime/kernel.hpp"

#include <future>
#include <memory>
#include <shared_mutex>
#include <string_view>
#include <unordered_map>

#include "cuda/runtime/compiler.hpp"
#include "cuda/runtime/disk_cache.hpp"
#include "cuda/runtime/driver.hpp"
#include "cuda/runtime/named_gpus.hpp"
#include "cuda/runtime/report.hpp"

namespace rapt::cuda {
namespace {

/// Every kernel that has been asked for, loaded or not.
class Registry {
 public:
  static Registry& get() {
    static Registry& registry = *new Registry;  // Never destroyed, like the kernels it owns.
    return registry;
  }

  Kernel& kernel(int device, const KernelSpec& spec) {
    {
      const std::shared_lock lock(mutex_);
      const auto found = kernels_.find(key_of(device, spec));
      if (found != kernels_.end()) return *found->second;
    }
    auto kernel = std::make_unique<Kernel>(device, spec);
    const Key key = key_of(device, kernel->spec());
    const std::unique_lock lock(mutex_);
    return *kernels_.try_emplace(key, std::move(kernel)).first->second;
  }

 private:
  struct Key {
    int device;
    std::string_view config;
    std::string_view source;
    std::string_view entry;
    bool operator==(const Key&) const = default;
  };
  /// The configuration alone tells nearly all kernels apart.
  struct Hash {
    std::size_t operator()(const Key& key) const {
      return std::hash<std::string_view>{}(key.config) + key.device;
    }
  };

  static Key key_of(int device, const KernelSpec& spec) {
    return {.device = device,
            .config = {reinterpret_cast<const char*>(spec.config.data()), spec.config.size()},
            .source = spec.source,
            .entry = spec.entry};
  }

  std::shared_mutex mutex_;
  std::unordered_map<Key, std::unique_ptr<Kernel>, Hash> kernels_;
};

const Compiler& compiler() {
  static const Compiler& compiler = *new Compiler(Driver::get().major_version());
  return compiler;
}

const Compiler& driverless_compiler() {
  static const Compiler& compiler = *new Compiler;
  return compiler;
}

std::atomic<std::int64_t> compiled_count = 0;
std::atomic<std::int64_t> loaded_count = 0;

std::string compile(const Compiler& compiler, const KernelSpec& spec, int architecture) {
  std::string image = compiler.compile(spec, architecture).image;
  ++compiled_count;
  return image;
}

}  // namespace

Kernel::Kernel(int device, const KernelSpec& spec)
    : device_(device),
      architecture_(limits_of(device).architecture),
      config_(spec.config.begin(), spec.config.end()),
      spec_(spec) {
  spec_.config = config_;
}

void Kernel::load() {
  const std::lock_guard lock(loading_);
  if (loaded()) return;
  if (named_gpu_at(device_) != nullptr) return compile_to_disk();

  const DiskCache cache(DiskCache::default_root());
  const std::string key = compiler().key(spec_, architecture_);
  if (const auto image = cache.find(key); image && load_image(*image) == CUDA_SUCCESS) return;

  const std::string image = compile(compiler(), spec_, architecture_);
  Driver::get().check(load_image(image), std::string("loading ") + spec_.entry + " with " +
                                             std::to_string(spec_.shared_bytes) +
                                             " bytes of shared memory");
  cache.store(key, image);
}

void Kernel::compile_to_disk() const {
  const DiskCache cache(DiskCache::default_root());
  const std::string key = driverless_compiler().key(spec_, architecture_);
  if (cache.find(key)) return;
  if (const auto fault = cache.store(key, compile(driverless_compiler(), spec_, architecture_))) {
    throw Error(Error::Kind::runtime, "the kernel cache is unusable: " + *fault);
  }
}

CUresult Kernel::load_image(const std::string& image) {
  const Driver& driver = Driver::get();
  const RelaxedCapture relaxed;
  const CurrentContext primary(device_, CurrentContext::Choice::primary);

  CUlibrary library = nullptr;
  CUkernel kernel = nullptr;
  CUfunction in_primary = nullptr;
  CUresult result =
      driver.cuLibraryLoadData(&library, image.c_str(), nullptr, nullptr, 0, nullptr, nullptr, 0);
  if (result == CUDA_SUCCESS) result = driver.cuLibraryGetKernel(&kernel, library, spec_.entry);
  // A library is loaded lazily. This finds a bad image now, and spares the first launch the wait.
  if (result == CUDA_SUCCESS) result = driver.cuKernelGetFunction(&in_primary, kernel);
  if (result == CUDA_SUCCESS) {
    result = driver.cuKernelSetAttribute(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                         spec_.shared_bytes, kernel, driver.handle(device_));
  }
  if (result == CUDA_SUCCESS) {
    function_.store(reinterpret_cast<CUfunction>(kernel));
    ++loaded_count;
  }
  return result;
}

KernelCounts kernel_counts() { return {.compiled = compiled_count, .loaded = loaded_count}; }

const Kernel& load_kernel(int device, const KernelSpec& spec) {
  Kernel& kernel = Registry::get().kernel(device, spec);
  if (!kernel.loaded()) kernel.load();
  return kernel;
}

void load_kernels(int device, std::span<const KernelSpec> specs) {
  std::vector<std::future<void>> loads;
  for (const KernelSpec& spec : specs) {
    Kernel& kernel = Registry::get().kernel(device, spec);
    if (!kernel.loaded()) loads.push_back(std::async(std::launch::async, &Kernel::load, &kernel));
  }
  for (std::future<void>& load : loads) load.get();
}

}  // namespace rapt::cuda
