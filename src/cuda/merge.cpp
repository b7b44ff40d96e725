// Merging partial results on a GPU.

#include <algorithm>
#include <cstdint>

#include "core/backend.hpp"
#include "core/check.hpp"
#include "cuda/kernels/passes/config.hpp"
#include "cuda/launch/call.hpp"
#include "cuda/runtime/limits.hpp"

namespace rapt::cuda {
namespace {

using Config = MergeResultsConfig;
constexpr int kPartials = MergeResultsParams::kPartials;

bool allows_vectors(const MergeTensors& tensors) {
  const auto aligned = [](const Strided& x) {
    const i64 strides = x.outer | x.inner | x.head | x.row;
    return !x.present || (x.column == 1 && strides % Config::kVectorWidth == 0 &&
                          reinterpret_cast<std::uintptr_t>(x.data) % 16 == 0);
  };
  return aligned(tensors.out) && aligned(tensors.dout);
}

}  // namespace

std::size_t merge_workspace_bytes(std::size_t partials) {
  Call dry_run;
  if (partials > kPartials) dry_run.take<MergeTensors>(round_up(partials, kPartials));
  return dry_run.workspace_bytes();
}

void merge(const Merge& merge, std::span<const MergeTensors> partials, int device,
           const Context& context) {
  const bool has_table = merge.partials > kPartials;
  const Config scalar{1, merge.backward, has_table};
  const Config vector{Config::kVectorWidth, merge.backward, has_table};
  if (named_gpu_at(device) != nullptr) {
    // The width follows from addresses and strides, which will differ on the GPU itself.
    for (const Config& config : {scalar, vector}) load_kernel(device, spec_of(config));
    return;
  }
  check_buffer("workspace", context.workspace, merge_workspace_bytes(partials.size()));
  const bool aligned = merge.shape.columns % Config::kVectorWidth == 0 &&
                       allows_vectors(merge.merged) &&
                       std::ranges::all_of(partials, allows_vectors);
  const Config& config = aligned ? vector : scalar;
  Call call(device, context);
  MergeResultsParams params{merge};
  if (has_table) params.table = call.take<MergeTensors>(round_up(merge.partials, kPartials));
  // With a table, each of these launches only copies its partial results there.
  for (int first = 0; first < merge.partials; first += kPartials) {
    std::copy_n(&partials[first], min(kPartials, merge.partials - first), params.partials);
    params.copy_to = first;
    if (has_table) call.launch(config, params, 1);
  }
  params.copy_to = -1;
  call.launch(config, params, ceil_div(merge.rows(), Config::kThreads / Config::kRowThreads));
}

}  // namespace rapt::cuda
