// GPUs that are known by name, so that kernels can be planned and compiled in their absence.
//
// Each has a device index far above those of real GPUs, so planning need not tell them apart.
#pragma once

#include <array>
#include <cstddef>
#include <string_view>

#include "cuda/runtime/limits.hpp"

namespace rapt::cuda {

struct NamedGpu {
  std::string_view name;
  int architecture;
  int multiprocessors;
  int shared_kib;
  int l2_mib;

  [[nodiscard]] constexpr DeviceLimits limits() const {
    return {.architecture = architecture,
            .multiprocessors = multiprocessors,
            .shared_bytes = shared_kib << 10,
            .l2_bytes = l2_mib << 20};
  }
};

inline constexpr auto kNamedGpus = std::to_array<NamedGpu>({
    {"a100", 80, 108, 163, 40},
    {"a10", 86, 72, 99, 6},
    {"a40", 86, 84, 99, 6},
    {"rtx3090", 86, 82, 99, 6},
    {"l4", 89, 58, 99, 48},
    {"l40s", 89, 142, 99, 96},
    {"rtx4090", 89, 128, 99, 72},
    {"h100", 90, 132, 227, 50},
    {"h100-pcie", 90, 114, 227, 50},
    {"h200", 90, 132, 227, 60},
    {"b200", 100, 148, 227, 126},
    {"rtx5090", 120, 170, 99, 96},
});

inline constexpr int kFirstNamedGpu = 1 << 20;

/// Null for the index of a real GPU.
constexpr const NamedGpu* named_gpu_at(int device) {
  const std::size_t index = static_cast<std::size_t>(device) - kFirstNamedGpu;
  return index < kNamedGpus.size() ? &kNamedGpus[index] : nullptr;
}

}  // namespace rapt::cuda
