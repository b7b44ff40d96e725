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
  DeviceLimits limits;
};

inline constexpr auto kNamedGpus = std::to_array<NamedGpu>({
    {"a100", {80, 108, 163 << 10, 40 << 20}},
    {"a10", {86, 72, 99 << 10, 6 << 20}},
    {"a40", {86, 84, 99 << 10, 6 << 20}},
    {"rtx3090", {86, 82, 99 << 10, 6 << 20}},
    {"l4", {89, 58, 99 << 10, 48 << 20}},
    {"l40s", {89, 142, 99 << 10, 96 << 20}},
    {"rtx4090", {89, 128, 99 << 10, 72 << 20}},
    {"h100", {90, 132, 227 << 10, 50 << 20}},
    {"h100-pcie", {90, 114, 227 << 10, 50 << 20}},
    {"h200", {90, 132, 227 << 10, 60 << 20}},
    {"b200", {100, 148, 227 << 10, 126 << 20}},
    {"rtx5090", {120, 170, 99 << 10, 96 << 20}},
});

inline constexpr int kFirstNamedGpu = 1 << 20;

/// Null for the index of a real GPU.
constexpr const NamedGpu* named_gpu_at(int device) {
  const std::size_t index = static_cast<std::size_t>(device) - kFirstNamedGpu;
  return index < kNamedGpus.size() ? &kNamedGpus[index] : nullptr;
}

}  // namespace rapt::cuda
