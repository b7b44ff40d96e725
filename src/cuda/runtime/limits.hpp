// What planning knows of a GPU, and the GPUs that are known by name, for which kernels can be
// planned and compiled in their absence.
#pragma once

#include <array>
#include <cstddef>
#include <string>
#include <string_view>

namespace rapt::cuda {

/// All that planning may know of a GPU.
struct DeviceLimits {
  int architecture = 0;  ///< Compute capability times ten: 90 for an H100.
  int multiprocessors = 0;
  int shared_bytes = 0;  ///< The most that one CTA can opt in to.
  int l2_bytes = 0;
  bool portable_only = false;  ///< Leaves the Hopper attention kernels out.

  /// The most shared memory for each of `blocks` CTAs that share an SM.
  [[nodiscard]] constexpr int shared_bytes_each(int blocks) const {
    constexpr int kReserved = 1024;  // By the driver, for each CTA.
    return (shared_bytes + kReserved) / blocks - kReserved;
  }

  /// Such as "9.0".
  [[nodiscard]] std::string compute_capability() const {
    return std::to_string(architecture / 10) + "." + std::to_string(architecture % 10);
  }
};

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

/// Far above the indices of real GPUs, so that planning need not tell the two kinds apart.
inline constexpr int kFirstNamedGpu = 1 << 20;

/// Null for the index of a real GPU.
constexpr const NamedGpu* named_gpu_at(int device) {
  const std::size_t index = static_cast<std::size_t>(device) - kFirstNamedGpu;
  return index < kNamedGpus.size() ? &kNamedGpus[index] : nullptr;
}

}  // namespace rapt::cuda
