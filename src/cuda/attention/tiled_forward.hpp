// The plan and launches of a forward kernel whose work tiles are tiles of queries.
#pragma once

#include "cuda/attention/schedules.hpp"
#include "cuda/plan/work.hpp"

namespace rapt::cuda {

template <class Config>
struct TiledForward {
  TiledForward(const Config& config, const Request& request, bool packs_gqa = false)
      : kernel(config),
        grid(grid_of(config, request.limits)),
        work(query_work(request.problem, request.limits, config.queries(), grid, packs_gqa)) {
    if (!request.taken) return;
    short_limits = request.taken->lengths;
    if (request.taken->most_queries > 0) work.fewest_rows = request.taken->most_queries + 1;
  }

  [[nodiscard]] Schedule schedule(const ForwardCall& forward,
                                  const VarlenSplits& splits = {}) const {
    forward.inputs.stage_bias_for(kernel);
    return Schedules(forward, short_limits).of_queries(work, {}, splits);
  }

  void bind(const ForwardCall& forward, ForwardParams& params) const {
    params.results = forward.results;
    params.max_scores = forward.operands.max_scores;
    params.batch = forward.operands.batch;
    params.status = forward.call.status();
    forward.inputs.bind(kernel, params);
  }

  /// `params` comes with its schedule.
  void launch(const ForwardCall& forward, ForwardParams& params) const {
    bind(forward, params);
    launch_blocks(forward.call, params);
  }

  void launch_blocks(Call& call, auto& params) const {
    for (int block = 0; block < column_blocks; ++block) {
      if (block > 0 && work.dynamic) call.clear(params.schedule.tile_counter, sizeof(int));
      params.column_block = block;
      call.launch(kernel, params, work.blocks);
    }
  }

  void launch(const ForwardCall& forward) const {
    ForwardParams params{};
    params.schedule = schedule(forward);
    launch(forward, params);
  }

  void describe(std::ostream& text, const Problem& /*problem*/) const {
    describe_kernel(text, "forward", kernel, work.blocks);
    if (work.dynamic) text << "; dynamic tile scheduler";
    if (work.table_entries > 0) text << "; longest sequences first";
    if (column_blocks > 1) text << "; " << column_blocks << " blocks of columns";
  }

  Config kernel;
  Grid grid;
  TiledWork work;
  int column_blocks = 1;  ///< Of the output. Each takes a launch.
  LengthLimits short_limits{};
};

}  // namespace rapt::cuda
