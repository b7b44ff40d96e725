#pragma once

namespace rapt::cuda {

/// All that planning may know of a GPU.
struct DeviceLimits {
  int architecture = 0;  ///< Compute capability times ten: 90 for an H100.
  int multiprocessors = 0;
  int shared_bytes = 0;  ///< The most that one block can opt in to.
  int l2_bytes = 0;
  bool portable_only = false;  ///< Leaves the Hopper attention kernels out.
};

}  // namespace rapt::cuda
