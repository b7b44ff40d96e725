#include <rapt/system.hpp>

#include <algorithm>

#include <rapt/status.hpp>

#include "core/backend.hpp"
#include "core/check.hpp"
#include "cpu/isa.hpp"
#include "cpu/scratch.hpp"
#include "cuda/runtime/limits.hpp"

namespace rapt {
namespace {

std::string describe_cpu() {
#ifdef _OPENMP
  constexpr const char* kThreads = "with threads";
#else
  constexpr const char* kThreads = "on one thread; for more, build with RAPT_OPENMP=ON";
#endif
  try {
    return std::string(cpu::name_of(cpu::active_isa())) + " kernels, " + kThreads;
  } catch (const Error& error) {
    return std::string("unusable; ") + error.what();
  }
}

}  // namespace

std::string describe_system() {
  return "Rapt: " RAPT_VERSION "\nCPU: " + describe_cpu() + "\n" + cuda::describe_runtime();
}

Device named_gpu(std::string_view name) {
  const auto* found = std::ranges::find(cuda::kNamedGpus, name, &cuda::NamedGpu::name);
  if (found == cuda::kNamedGpus.end()) {
    std::string names;
    for (const std::string& known : gpu_names()) names.append(names.empty() ? "" : ", ") += known;
    bad_value("gpu is '", name, "', but must be one of ", std::string_view(names));
  }
  return Device::cuda(cuda::kFirstNamedGpu + static_cast<int>(found - cuda::kNamedGpus.begin()));
}

std::vector<std::string> gpu_names() {
  std::vector<std::string> names(cuda::kNamedGpus.size());
  std::ranges::transform(cuda::kNamedGpus, names.begin(), &cuda::NamedGpu::name);
  return names;
}

void prefer_huge_pages(Buffer memory) { cpu::prefer_huge_pages(memory); }

KernelCounts kernel_counts() { return cuda::kernel_counts(); }

void check_errors() { cuda::check_errors(); }

std::int32_t* status_word(Device device) {
  static std::int32_t cpu_word = 0;
  return device.kind == Device::Kind::cpu ? &cpu_word : cuda::status_word(device.index);
}

}  // namespace rapt
