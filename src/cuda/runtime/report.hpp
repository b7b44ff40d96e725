// What `describe_system` and `kernel_counts` say about GPUs.
#pragma once

#include <string>

#include <rapt/system.hpp>

namespace rapt::cuda {

/// Whole lines on the driver, each GPU, NVRTC and the kernel cache. It creates no context.
std::string describe_runtime();

KernelCounts kernel_counts();

}  // namespace rapt::cuda
