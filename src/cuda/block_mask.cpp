// Building a block mask on a GPU.

#include <algorithm>
#include <bit>

#include "core/backend.hpp"
#include "core/check.hpp"
#include "core/mask_problem.hpp"
#include "cuda/kernels/block_mask/config.hpp"
#include "cuda/launch/call.hpp"

namespace rapt::cuda {
namespace {

/// A CTA for each 32 rows or columns of entries to summarise, or else a thread for each step.
i64 start_blocks(const MaskProblem& problem) {
  const MaskBits& grid = problem.builder.mask.grid;
  if (problem.has_function() && grid.shape.elements() > 0) {
    return grid.shape.matrices() *
           (ceil_div(grid.entry_rows(), SparseMask::kGroupEntries) + problem.builder.groups());
  }
  return ceil_div(problem.builder.start_steps(), StartMaskConfig::kThreads);
}

}  // namespace

std::size_t block_mask_workspace_bytes(const MaskProblem& problem) {
  Call dry_run;
  dry_run.take<Interval>(problem.summary_count());
  return dry_run.workspace_bytes();
}

void build_block_mask(const MaskProblem& problem, const Context& context) {
  const int device = problem.function.device.index;
  const FingerprintConfig fingerprint;
  const StartMaskConfig start{problem.function.program};
  const auto rows = MaskRowsConfig::of(problem.function.program, problem.builder.lists);
  if (named_gpu_at(device) != nullptr)
    return load_kernels(device, {{spec_of(fingerprint), spec_of(start), spec_of(rows)}});

  check_buffer("workspace", context.workspace, block_mask_workspace_bytes(problem));
  Call call(device, context);
  BlockMaskParams params{problem.builder};
  params.builder.summaries = call.take<Interval>(problem.summary_count());
  params.function.rule = problem.operands.scalars;
  std::ranges::copy(problem.operands.tables, params.function.tables);
  params.function.status = call.status();
  if (problem.builder.has_fingerprint) {
    call.launch(fingerprint, FingerprintParams{problem.fingerprint, problem.builder.mask},
                SparseMask::kFingerprintWords);
  }
  // A copy is likely then. It needs the whole GPU, and the idle rows kernel should be one wave.
  const bool may_copy = problem.builder.has_previous();
  const i64 wave = i64{2} * limits_of(device).multiprocessors;
  call.launch(start, params, max(start_blocks(problem), may_copy ? wave : 0));
  call.launch(rows, params, may_copy ? min(problem.builder.rows(), wave) : problem.builder.rows());
}

}  // namespace rapt::cuda
