// The launches of `attention_weights`.
#include "cuda/attention/weights.hpp"

#include <array>

#include "core/weights_backend.hpp"
#include "cuda/attention/inputs.hpp"
#include "cuda/kernels/passes/list_sequences_config.hpp"
#include "cuda/launch/on_device.hpp"

namespace rapt::cuda {
namespace {

void run_weights(Call& call, const WeightsCall& weights) {
  const Problem& problem = weights.problem;
  const BatchLayout& batch = weights.operands.batch;
  const Shape& extents = weights.shape;
  const Shape rows = problem.shape_on(problem.q, problem.heads, 1);

  portable::WeightsParams params{};
  params.results.stats = contiguous(call.take<RowStats>(rows.elements()), rows, Scalar::int64);
  params.weights = weights.weights;
  params.extents = extents;
  if (problem.varlen()) {
    const ListSequencesParams list{batch, call.take<Sequence>(batch.sequences), call.status()};
    call.launch(ListSequencesConfig{}, ListSequencesParams(list), 1);
    params.sequences = list.sequences;
  } else {
    params.shape = batch.sequence(0, {0, problem.q.rows}, {0, problem.k.rows});
  }

  Inputs inputs(call, problem, weights.operands, {});
  inputs.for_each_scheme(std::array{weights_config(problem)}, [&](const auto& config) {
    inputs.bind(config, params);
    params.row_tiles = ceil_div(extents.rows, config.queries());
    for (const bool measures : {true, false}) {
      params.measures = measures;
      params.column_tiles = measures ? 1 : ceil_div(extents.columns, config.keys());
      params.heads_each = measures ? 1 : weights.heads_each();
      params.head_groups = problem.heads / params.heads_each;
      const i64 matrices = i64{batch.sequences} * params.head_groups;
      call.launch(config, params, matrices * params.row_tiles * params.column_tiles);
    }
  });
}

}  // namespace

/// float32 always takes the scheme that suits any range, so that one kernel is enough.
portable::WeightsConfig weights_config(const Problem& problem) {
  const int terms = problem.type == Scalar::float32 ? 3 : 1;
  const int head_dim = padded_columns(problem.head_dim);
  return {{.scores = score_options(problem, kNoTiledBias),
           .head_dim = head_dim,
           .terms = terms,
           .chunk = min(round_up(head_dim, 32), terms == 1 ? 128 : 2 * segment_depth(terms)),
           .warps = 4,
           .tile_queries = 64,
           .tile_keys = 64}};
}

std::size_t weights_workspace_bytes(const WeightsCall& call) {
  Call dry_run;
  run_weights(dry_run, call);
  return dry_run.workspace_bytes();
}

void attention_weights(const WeightsCall& weights, const Context& context) {
  launch_on(weights.problem.device.index, context, weights_workspace_bytes(weights),
            [&](Call& call, std::byte* /*workspace*/) { run_weights(call, weights); });
}

}  // namespace rapt::cuda
