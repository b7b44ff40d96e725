// Chooses the kernel families for an attention problem, and runs that choice. Planning is a pure
// function of the problem and the device's limits.
#pragma once

#include <string>
#include <vector>

#include "cuda/families/family.hpp"

namespace rapt::cuda {

/// The passes for inputs of a given number of terms. In each list, only the last offer takes
/// whatever sequences are left.
struct Scheme {
  int terms = 1;
  std::vector<ForwardOffer> forward;
  std::vector<ForwardOffer> forward_with_lse{};  ///< Empty unless such calls need other kernels.
  std::vector<BackwardOffer> backward{};
};

/// float32 may have a second scheme, for inputs of a wide range. The device decides which runs.
using Schemes = std::vector<Scheme>;

/// Those of a device, less what the environment takes away.
DeviceLimits planning_limits(int device);

/// Throws `Error::Kind::unsupported` if no kernel can run the problem on this device.
Schemes plan_schemes(const Problem& problem, const DeviceLimits& limits);

i64 saved_bytes(const Problem& problem);
/// Points `results` into `saved`, unless that is null.
void locate_saved(const Problem& problem, void* saved, RowResults& results);

void run_forward(Call& call, const Problem& problem, const Schemes& schemes,
                 const Operands& operands);

/// The problem is one for training.
void run_backward(Call& call, const Problem& problem, const Schemes& schemes,
                  const Operands& operands, const GradientOperands& gradients);

bool same_kernel(const KernelSpec& a, const KernelSpec& b);

/// What dry runs on contiguous tensors show.
struct DryRuns {
  DryRuns(const Problem& problem, const Schemes& schemes);

  /// Every kernel that the plan launches, once. The specs borrow from this object.
  [[nodiscard]] std::vector<KernelSpec> kernels() const;

  struct Pass {
    const char* name;
    std::vector<Trace::Launch> launches;
  };
  std::vector<Pass> passes;
  std::size_t forward_bytes = 0;  ///< Of workspace.
  std::size_t backward_bytes = 0;
};

std::string describe(const Problem& problem, const Schemes& schemes);

}  // namespace rapt::cuda
