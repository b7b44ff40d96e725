#include "cuda/runtime/driver.hpp"

#include <array>
#include <string>

#include "cuda/runtime/named_gpus.hpp"
#include "cuda/runtime/runtime.hpp"

namespace rapt::cuda {
namespace {

constexpr int kOldestArchitecture = 80;

void* open_driver() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  if (library == nullptr) {
    throw Error(
        Error::Kind::unsupported,
        std::string("running on a GPU needs NVIDIA's driver, version 525 or later: ") + dlerror());
  }
  return library;
}

}  // namespace

Driver::Driver() : library_(open_driver()) {
  check(cuInit(0),
        "starting the driver: nvidia-smi must list a GPU, CUDA_VISIBLE_DEVICES must not hide it, "
        "and a process that has used a GPU must spawn its children, not fork them");
  int count = 0;
  check(cuDeviceGetCount(&count), "counting GPUs");
  gpus_ = std::vector<Gpu>(count);
  for (int device = 0; device < count; ++device) {
    Gpu& gpu = gpus_[device];
    check(cuDeviceGet(&gpu.handle, device), "opening a GPU");
    const auto read = [&](CUdevice_attribute attribute) {
      int value = 0;
      check(cuDeviceGetAttribute(&value, attribute, gpu.handle), "reading a GPU's limits");
      return value;
    };
    gpu.limits = {
        .architecture = 10 * read(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                        read(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
        .multiprocessors = read(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
        .shared_bytes = read(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),
        .l2_bytes = read(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE),
    };
  }
}

const Driver& Driver::get() {
  // Never destroyed: another thread may still be launching while the process exits.
  static const Driver& driver = *new Driver;
  return driver;
}

const Driver::Gpu& Driver::gpu(int device) const {
  if (device < 0 || device >= std::ssize(gpus_)) {
    throw Error(Error::Kind::value, "device is cuda:" + std::to_string(device) +
                                        ", but the number of GPUs is " +
                                        std::to_string(gpus_.size()));
  }
  const DeviceLimits& limits = gpus_[device].limits;
  if (limits.architecture < kOldestArchitecture) {
    throw Error(Error::Kind::unsupported,
                "cuda:" + std::to_string(device) + " has compute capability " +
                    limits.compute_capability() + ", but Rapt needs 8.0 (Ampere) or later");
  }
  return gpus_[device];
}

std::string Driver::name(int device) const {
  std::array<char, 256> text{};
  check(cuDeviceGetName(text.data(), text.size() - 1, gpus_.at(device).handle), "naming a GPU");
  return text.data();
}

CUcontext Driver::primary_context(int device) const {
  const Gpu& wanted = gpu(device);
  CUcontext context = wanted.context.load();
  if (context == nullptr) {
    // Threads that race here get the same context, and it is never released.
    check(cuDevicePrimaryCtxRetain(&context, wanted.handle), "creating a GPU's context");
    wanted.context.store(context);
  }
  return context;
}

std::atomic<std::int32_t*>& Driver::status_word(int device) const {
  // A GPU that Rapt does not support has a word too, which stays null.
  return (0 <= device && device < count() ? gpus_[device] : gpu(device)).status_word;
}

int Driver::major_version() const {
  int version = 0;
  check(cuDriverGetVersion(&version), "reading the driver's version");
  return version / 1000;
}

void Driver::fail(CUresult result, std::string_view action) const {
  const char* reason = nullptr;
  cuGetErrorString(result, &reason);
  throw Error(Error::Kind::runtime, "CUDA error " + std::to_string(result) + " (" +
                                        (reason == nullptr ? "unknown" : reason) + ") while " +
                                        std::string(action));
}

DeviceLimits limits_of(int device) {
  const NamedGpu* named = named_gpu_at(device);
  return named != nullptr ? named->limits() : Driver::get().limits(device);
}

}  // namespace rapt::cuda
