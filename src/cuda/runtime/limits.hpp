#pragma once

#include <string>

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

}  // namespace rapt::cuda
