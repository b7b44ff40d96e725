// Runs the launches of an operation that has no plan object.
#pragma once

#include <vector>

#include "core/check.hpp"
#include "cuda/launch/call.hpp"

namespace rapt::cuda {

/// Calls `launch(call, workspace)`. A named GPU has no queue, so there it only compiles the
/// kernels.
void launch_on(int device, const Context& context, std::size_t workspace_bytes,
               const auto& launch) {
  if (named_gpu_at(device) == nullptr) {
    check_buffer("workspace", context.workspace, workspace_bytes);
    Call call(device, context);
    return launch(call, static_cast<std::byte*>(context.workspace.data));
  }
  Trace trace;  // NOLINT(misc-const-correctness): launches add to it.
  Call dry_run;
  launch(dry_run, dry_run.take<std::byte>(static_cast<i64>(workspace_bytes)));
  std::vector<KernelSpec> specs;
  specs.reserve(trace.launches.size());
  for (const Trace::Launch& traced : trace.launches) specs.push_back(traced.kernel.spec());
  load_kernels(device, specs);
}

}  // namespace rapt::cuda
