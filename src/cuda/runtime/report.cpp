#include "cuda/runtime/report.hpp"

#include <sstream>

#include "cuda/runtime/compiler.hpp"
#include "cuda/runtime/disk_cache.hpp"
#include "cuda/runtime/driver.hpp"
#include "cuda/runtime/named_gpus.hpp"

namespace rapt::cuda {
namespace {

void describe_gpu(std::ostream& text, const Driver& driver, int device) {
  text << "GPU " << device << ": " << driver.name(device);
  try {
    const DeviceLimits& limits = driver.limits(device);
    text << ", compute capability " << limits.compute_capability() << ", " << limits.multiprocessors
         << " multiprocessors, " << limits.shared_bytes / 1024 << " KB of shared memory";
    for (const NamedGpu& named : kNamedGpus) {
      const DeviceLimits known = named.limits();
      if (known.architecture == limits.architecture && known.l2_bytes == limits.l2_bytes &&
          known.multiprocessors == limits.multiprocessors) {
        text << "; its name for compiling ahead is " << named.name;
      }
    }
  } catch (const Error& error) {
    text << " is unusable: " << error.what();
  }
  text << '\n';
}

/// Returns the newest major version of NVRTC that this machine can use.
int describe_driver(std::ostream& text) {
  try {
    const Driver& driver = Driver::get();
    const int major = driver.major_version();
    text << "Driver: for CUDA " << major << '\n';
    for (int device = 0; device < driver.count(); ++device) describe_gpu(text, driver, device);
    return major;
  } catch (const Error& error) {
    text << "GPU: none; " << error.what() << '\n';
    return Compiler::kNewestMajorVersion;
  }
}

void describe_compiler(std::ostream& text, int newest_major) {
  try {
    const Compiler compiler(newest_major);
    text << "NVRTC: " << compiler.version() << ", at " << compiler.file().string() << '\n';
  } catch (const Error& error) {
    text << "NVRTC: none; " << error.what() << '\n';
  }
}

}  // namespace

std::string describe_runtime() {
  std::ostringstream text;
  describe_compiler(text, describe_driver(text));
  text << "Kernel cache: " << DiskCache(DiskCache::default_root()).describe() << '\n';
  return text.str();
}

}  // namespace rapt::cuda
