#include "cuda/attention/inputs.hpp"

#include "cuda/plan/scores.hpp"

namespace rapt::cuda {

Shapes::Shapes(const Problem& problem)
    : q(problem.shape_on(problem.q, problem.heads, problem.head_dim)),
      k(problem.shape_on(problem.k, problem.kv_heads, problem.head_dim)),
      v(problem.shape_on(problem.k, problem.kv_heads, problem.value_dim)),
      out(problem.shape_on(problem.q, problem.heads, problem.value_dim)) {}

Saved::Saved(const Problem& problem)
    : stats_(problem.shape_on(problem.q, problem.heads, 1)),
      residual_(problem.shape_on(problem.q, problem.heads, round_up(problem.value_dim, 16))) {}

i64 Saved::stats_bytes() const { return round_up(stats_.elements() * i64{sizeof(RowStats)}, 256); }

std::size_t Saved::bytes() const { return stats_bytes() + residual_.elements(); }

void Saved::locate(void* saved, RowResults& results) const {
  if (saved == nullptr) return;
  results.stats = contiguous(saved, stats_, Scalar::int64);
  results.residual =
      contiguous(static_cast<std::byte*>(saved) + stats_bytes(), residual_, Scalar::boolean);
}

Inputs::Inputs(Call& call, const Problem& problem, const Operands& operands)
    : call_(call),
      problem_(problem),
      scores_{.rule = problem.score,
              .to_exponent = scales_first(problem) ? kLog2E : problem.score.scale * kLog2E,
              .mask = operands.mask_bits,
              .bias = {operands.bias[0], operands.bias[1]},
              .alibi_slopes = operands.alibi_slopes,
.sinks = operands.sinks,
              .dropout = problem.dropout.value_or(DropoutRule{}),
              .dropout_key = operands.dropout_key} {
  const Shapes shapes(problem);
  q_ = call.input(operands.q, shapes.q);
  k_ = call.input(operands.k, shapes.k);
  v_ = call.input(operands.v, shapes.v);
  if (problem.mask && !problem.mask_is_packed) {
    scores_.mask.shape = *problem.mask;
    scores_.mask.data = call.take<std::byte>(scores_.mask.bytes());
    launch_pack_mask(call, operands.mask, scores_.mask);
  }
  if (problem.mask && !call.rehearsal()) scores_.mask_cells = scores_.mask.cells();
}

hopper::MappedTensor Inputs::map_bias(int which, const TileShape& tile) {
  Shape shape = problem_.bias.at(which).value_or(BiasSpec{}).shape;
  Strided& aligned = aligned_bias_.at(which);
  if (!aligned.present) {
    // A bias that was expanded over the batch or the heads is copied, if at all, only once.
    const Strided& bias = scores_.bias[which];
    if (bias.outer == 0) shape.outer = 1;
    if (bias.inner == 0) shape.inner = 1;
    if (bias.head == 0) shape.heads = 1;
    aligned = call_.input(bias, shape);
  }
  return call_.map(aligned, shape.columns, tile);
}

void launch_pack_mask(const Call& call, const Strided& mask, const MaskBits& bits) {
  call.launch(kPackMaskConfig, PackMaskParams{mask, bits, has_aligned_rows(mask)},
              ceil_div(bits.cell_count() * 32, PackMaskConfig::kThreads));
}

Sequence common_sequence(const Problem& problem, const Operands& operands) {
  if (problem.ragged() || problem.sequences() == 0) return {};
  return operands.batch.sequence(0, {0, problem.q.rows}, {0, problem.k.rows});
}

Schedule place_schedule(Call& call, const TiledWork& work, const Sequence& common,
                        TileTable& table) {
  Schedule schedule = work.schedule;
  schedule.shape = common;
  if (work.table_entries > 0) {
    table = {call.take<TileEntry>(work.table_entries), call.take<int>(1), work.tile_rows};
    schedule.table = table.entries;
    schedule.table_size = table.size;
  }
  return schedule;
}

}  // namespace rapt::cuda
