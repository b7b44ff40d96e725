// The launches around the fp8 kernel that redo, in bfloat16, the heads that its MMAs are too coarse
// for. The device decides from `RowNorms`, for each sequence and KV head on its own.
#pragma once

#include <algorithm>

#include "cuda/families/portable/plan.hpp"

namespace rapt::cuda::hopper {

class Fp8Fallback {
 public:
  explicit Fp8Fallback(const Request& request)
      : pass_(portable::forward_pass(request)),
        // The main kernel's last quarter of CTAs can start late: see `preassigned_blocks`.
        measuring_blocks_(std::max(request.limits.multiprocessors / 4, 1)) {
    pass_.kernel.redoes_fp8 = true;
    // One wave, since it usually has nothing to do. An odd count spreads a head over more CTAs.
    pass_.work.blocks = std::min(pass_.work.blocks, (pass_.grid.resident - 1) | 1);
  }

  /// Comes before the main kernel's other launches. Returns the parameters for the next two steps.
  [[nodiscard]] ForwardParams prepare(const ForwardCall& forward) const {
    const i64 heads = i64{forward.problem.sequences()} * forward.problem.kv_heads;
    ForwardParams params{};
    params.norms = forward.call.take<RowNorms>(heads);
    forward.call.clear(params.norms, heads * sizeof(RowNorms));
    params.schedule = pass_.schedule(forward);
    return params;
  }

  /// Comes right before the main kernel, which overlaps it.
  void measure(const ForwardCall& forward, const ForwardParams& params) const {
    const Problem& problem = forward.problem;
    const TiledWork& work = pass_.work;
    if (work.work_tiles == 0) return;
    const i64 warps = i64{measuring_blocks_} * RowNormsConfig::kWarps;
    forward.call.launch(
        RowNormsConfig{ceil_div(problem.head_dim, 16), problem.paging ? 1 : 0},
        RowNormsParams{.schedule = params.schedule,
                       .tile_rows = work.tile_rows,
                       .parts = static_cast<int>(std::max<i64>(warps / work.work_tiles, 1)),
                       .group = problem.group(),
                       .q = forward.inputs.q(),
                       .k = forward.inputs.k(),
                       .pages = forward.operands.pages,
                       .norms = params.norms},
        measuring_blocks_);
  }

  /// Comes after the main kernel has written all its results.
  void redo(const ForwardCall& forward, ForwardParams& params) const {
    pass_.launch(forward, params);
  }

 private:
  TiledForward<portable::ForwardConfig> pass_;
  int measuring_blocks_;
};

}  // namespace rapt::cuda::hopper
