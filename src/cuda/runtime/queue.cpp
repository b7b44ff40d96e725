#include <array>
#include <string>

#include "cuda/runtime/driver.hpp"
#include "cuda/runtime/kernel.hpp"
#include "cuda/runtime/named_gpus.hpp"
#include "cuda/runtime/runtime.hpp"

namespace rapt::cuda {
namespace {

constexpr int kFirstWithDependentLaunch = 90;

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

void Queue::clear(void* data, std::size_t bytes) const {
  if (bytes == 0) return;
  const Driver& driver = Driver::get();
  driver.check(driver.cuMemsetD8Async(reinterpret_cast<CUdeviceptr>(data), 0, bytes,
                                      static_cast<CUstream>(stream_)),
               "clearing memory");
}

void Queue::launch_with(const Kernel& kernel, const void* params,
                        const LaunchOptions& options) const {
  if (options.blocks == 0) return;
  const KernelSpec& spec = kernel.spec();

  std::array<CUlaunchAttribute, 2> attributes{};
  unsigned count = 0;
  if (options.cluster > 1) attributes[count++] = cluster_attribute(options.cluster);
  if (options.early && kernel.architecture() >= kFirstWithDependentLaunch) {
    CUlaunchAttribute& dependent = attributes[count++];
    dependent.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    dependent.value.programmaticStreamSerializationAllowed = 1;
  }
  const CUlaunchConfig config =
      launch_config(spec, options.blocks, stream_, {attributes.data(), count});

  const Driver& driver = Driver::get();
  void* argument = const_cast<void*>(params);
  const CUresult result = driver.cuLaunchKernelEx(&config, kernel.function(), &argument, nullptr);
  if (result != CUDA_SUCCESS) {
    driver.fail(result, std::string("launching ") + spec.entry + " on " +
                            std::to_string(options.blocks) + " blocks of " +
                            std::to_string(spec.threads) + " threads");
  }
}

int resident_clusters(int device, const KernelSpec& spec, int cluster) {
  if (const NamedGpu* named = named_gpu_at(device)) return named->multiprocessors / cluster;
  const Kernel& kernel = load_kernel(device, spec);
  // Plans outlive the caller's context, so the answer is for the whole GPU.
  const CurrentContext primary(device, CurrentContext::Choice::primary);
  CUlaunchAttribute attribute = cluster_attribute(cluster);
  const CUlaunchConfig config = launch_config(spec, cluster, nullptr, {&attribute, 1});
  const Driver& driver = Driver::get();
  int clusters = 0;
  driver.check(driver.cuOccupancyMaxActiveClusters(&clusters, kernel.function(), &config),
               "counting the clusters that fit");
  return clusters;
}

}  // namespace rapt::cuda
