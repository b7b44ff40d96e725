// The plan and launches of the Hopper forward kernel, with the kernels that even out its last wave.
#pragma once

#include "cuda/attention/tiled_forward.hpp"
#include "cuda/families/hopper/forward/plan.hpp"
#include "cuda/plan/tail.hpp"

namespace rapt::cuda::hopper {

struct ForwardPass : TiledForward<ForwardConfig> {
  ForwardPass(const ForwardConfig& config, const Request& request)
      : TiledForward(config, request, /*joins_heads=*/true), order(key_order(request.problem)) {
    const Problem& problem = request.problem;
    if (config.splits()) tail = plan_tail(problem, request.limits, grid, work);
    if (config.reads_lengths) {
      work.schedule.heads = problem.kv_heads;
      work.table_entries = 0;
      work.claims = false;
    }
    column_blocks = padded_columns(problem.value_dim) / config.value_dim;
  }

  void launch(const ForwardCall& forward) const {
    Call& call = forward.call;
    ForwardParams params{};
    params.tail = tail;
    params.order = order;
    params.schedule = tail.sorted() ? sort_tail(forward, params.tail) : schedule(forward);
    const int warps = work.tile_rows / Tail::kPartRows;
    if (tail.split()) {
      params.tail.results = call.take<char>(i64{tail.items} * tail.parts * warps *
                                            Tail::warp_bytes(kernel.value_dim));
    }
    TiledForward::launch(forward, params);
    if (!tail.split()) return;
    const int pieces = warps * ceil_div(kernel.value_dim, MergePartsConfig::kColumns);
    call.launch(MergePartsConfig{forward.problem.type},
                MergePartsParams{params.tail, params.results, kernel.value_dim, warps},
                ceil_div(tail.items * pieces, MergePartsConfig::kWarps));
  }

  void describe(std::ostream& text, const Problem& problem) const {
    TiledForward::describe(text, problem);
    if (tail.split()) {
      text << "; the keys of " << tail.items << " item(s) split " << tail.parts
           << " ways to fill the GPU";
    } else if (tail.sorted()) {
      text << "; the last " << tail.items << " longest first";
    }
  }

  Tail tail{};  ///< Without its pointers.
  KeyOrder order;

 private:
  /// Launches the kernel that fills in `sorted.order`, and clears the schedule's counter.
  Schedule sort_tail(const ForwardCall& forward, Tail& sorted) const {
    forward.inputs.stage_bias_for(kernel);
    Schedule result = work.schedule;
    result.shape = Schedules(forward).common_sequence();
    result.claimed = forward.call.take<int>(1);
    sorted.order = forward.call.take<int>(tail.items);
    forward.call.launch(SortTailConfig{},
                        SortTailParams{result, sorted, forward.inputs.scores().mask_cells,
                                       work.tile_rows / kSlabRows, forward.problem.group()},
                        1);
    return result;
  }
};

}  // namespace rapt::cuda::hopper
