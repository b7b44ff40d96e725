// Finds the kernels that a server's steps reach.
#pragma once

#include <vector>

#include "cuda/attention/plan.hpp"

namespace rapt::cuda {

/// A set of kernels.
class KernelSet {
 public:
  /// Adds those that a dry run of `problem` launches. Returns whether any was new.
  bool add(const Problem& problem, const DeviceLimits& limits);

  /// They borrow from this object.
  [[nodiscard]] std::vector<KernelSpec> specs() const;

 private:
  std::vector<OwnedSpec> kernels_;
};

/// The kernels of `largest`, and of the problems with fewer sequences, queries or keys.
KernelSet serving_kernels(const Problem& largest, const DeviceLimits& limits);

}  // namespace rapt::cuda
