#include "cuda/runtime/driver.hpp"

#include "cuda/runtime/limits.hpp"

namespace rapt::cuda {

static void* open_driver() {
  if (void* library = dlopen("libcuda.so.1", RTLD_NOW)) return library;
  fail(Error::Kind::unsupported,
       "running on a GPU needs NVIDIA's driver, version 525 or later: ", dlerror());
}

Driver::Driver() : library_(open_driver()) {
  check(cuInit(0),
        "starting the driver: nvidia-smi must list a GPU, CUDA_VISIBLE_DEVICES must not hide it, "
        "and a process that has used a GPU must spawn its children, not fork them");
  int version = 0;
  check(cuDriverGetVersion(&version), "reading the driver's version");
  major_version = version / 1000;
  int count = 0;
  check(cuDeviceGetCount(&count), "counting GPUs");
  gpus = std::vector<Gpu>(count);
  for (int device = 0; device < count; ++device) {
    Gpu& gpu = gpus[device];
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
  constexpr int kOldestArchitecture = 80;
  if (device < 0 || device >= std::ssize(gpus)) {
    fail(Error::Kind::value, "device is cuda:", device, ", but the number of GPUs is ",
         gpus.size());
  }
  const DeviceLimits& limits = gpus[device].limits;
  if (limits.architecture < kOldestArchitecture) {
    fail(Error::Kind::unsupported, "cuda:", device, " has compute capability ",
         limits.compute_capability().c_str(), ", but Rapt needs 8.0 (Ampere) or later");
  }
  return gpus[device];
}

DeviceLimits limits_of(int device) {
  const NamedGpu* named = named_gpu_at(device);
  return named != nullptr ? named->limits : Driver::get().gpu(device).limits;
}

CurrentContext::CurrentContext(int device, Choice choice) {
  if (const NamedGpu* named = named_gpu_at(device)) {
    fail(Error::Kind::value, "device is the named GPU '", named->name,
         "', which only compiles; to run, use Device::cuda");
  }
  const Driver& driver = Driver::get();
  const Driver::Gpu& gpu = driver.gpu(device);
  CUcontext primary = gpu.primary_context;
  if (primary == nullptr) {
    // Threads that race here get the same context, and it is never released.
    driver.check(driver.cuDevicePrimaryCtxRetain(&primary, gpu.handle), "creating a GPU's context");
    gpu.primary_context = primary;
  }
  CUcontext current = nullptr;  // A thread of autograd may have none.
  driver.check(driver.cuCtxGetCurrent(&current), "reading the current context");
  if (current == primary) return;
  if (current != nullptr && choice == Choice::callers) {
    CUdevice owner = 0;
    driver.check(driver.cuCtxGetDevice(&owner), "reading the current context's GPU");
    if (owner == gpu.handle) return;
  }
  driver.check(driver.cuCtxPushCurrent(primary), "making a GPU current");
  pushed_on_ = &driver;
}

CurrentContext::~CurrentContext() {
  CUcontext popped = nullptr;
  if (pushed_on_ != nullptr) pushed_on_->cuCtxPopCurrent(&popped);
}

}  // namespace rapt::cuda
