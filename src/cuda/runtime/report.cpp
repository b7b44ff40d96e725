#include "core/backend.hpp"

#include <sstream>

#include "cuda/runtime/compiler.hpp"
#include "cuda/runtime/disk_cache.hpp"
#include "cuda/runtime/driver.hpp"
#include "cuda/runtime/limits.hpp"

namespace rapt::cuda {
namespace {

void describe_gpu(std::ostream& text, const Driver& driver, int device) {
  char name[256] = {};
  driver.check(driver.cuDeviceGetName(name, sizeof(name) - 1, driver.gpus[device].handle),
               "naming a GPU");
  text << "GPU " << device << ": " << name;
  try {
    const DeviceLimits& limits = driver.gpu(device).limits;
    text << ", compute capability " << limits.compute_capability() << ", " << limits.multiprocessors
         << " multiprocessors, " << limits.shared_bytes / 1024 << " KB of shared memory";
    for (const auto& [known_name, known] : kNamedGpus) {
      if (known.architecture == limits.architecture && known.l2_bytes == limits.l2_bytes &&
          known.multiprocessors == limits.multiprocessors) {
        text << "; its name for compiling ahead is " << known_name;
      }
    }
  } catch (const Error& error) {
    text << " is unusable: " << error.what();
  }
  text << '\n';
}

}  // namespace

std::string describe_runtime() {
  std::ostringstream text;
  int newest_nvrtc = Compiler::kNewestMajorVersion;
  try {
    const Driver& driver = Driver::get();
    newest_nvrtc = driver.major_version;
    text << "Driver: for CUDA " << driver.major_version << '\n';
    for (int gpu = 0; gpu < std::ssize(driver.gpus); ++gpu) describe_gpu(text, driver, gpu);
  } catch (const Error& error) {
    text << "GPU: none; " << error.what() << '\n';
  }
  try {
    const Compiler compiler(newest_nvrtc);
    text << "NVRTC: " << compiler.version() << ", at " << compiler.file().string() << '\n';
  } catch (const Error& error) {
    text << "NVRTC: none; " << error.what() << '\n';
  }
  text << "Kernel cache: " << DiskCache().describe() << '\n';
  return text.str();
}

}  // namespace rapt::cuda
