// The machine that Rapt runs on, and the compilation of kernels for other machines.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include <rapt/error.hpp>
#include <rapt/tensor.hpp>

namespace rapt {

/// The CPU, the GPUs, NVRTC and the kernel cache, a line each. A line about something that is
/// missing says what to do about it.
RAPT_API std::string describe_system();

/// A GPU that need not be in this machine, such as "h100".
///
/// Making a plan for it needs NVRTC but no driver. It puts the plan's kernels in the disk cache,
/// or throws if it cannot. The plan reports its sizes and explains itself, but does not run.
/// `append_kv` and `pack_mask` likewise only compile for it, and touch none of their tensors.
RAPT_API Device named_gpu(std::string_view name);

/// The names that `named_gpu` takes.
RAPT_API std::vector<std::string> gpu_names();

/// Asks the system for huge pages under host memory that has just been allocated for a result. That
/// makes the page faults of its first use about four times cheaper. It is only a hint.
RAPT_API void prefer_huge_pages(Buffer memory);

/// Totals since the process started.
struct KernelCounts {
  std::int64_t compiled = 0;   ///< By NVRTC, since the disk cache did not have them.
  std::int64_t loaded = 0;     ///< Onto a GPU, whether compiled or read from disk.
  double compile_seconds = 0;  ///< The wall time in which at least one was being compiled.
};

RAPT_API KernelCounts kernel_counts();

}  // namespace rapt
