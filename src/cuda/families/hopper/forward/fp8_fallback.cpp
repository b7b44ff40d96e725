#include "cuda/families/hopper/forward/fp8_fallback.hpp"

#include <algorithm>
#include <utility>

#include "cuda/families/hopper/forward/plan.hpp"

namespace rapt::cuda::hopper {
namespace {

/// The kernel can widen K and V itself, but is then much slower. Copies pay if they are read often,
/// and are not mostly of unused slots.
bool gains_by_wide_keys(const Problem& problem) {
  constexpr int kFewestRows = 512;
  const i64 queries = mean_rows(problem, problem.q);
  return !problem.paging && queries * problem.group() >= kFewestRows &&
         (!problem.k.has_used_lengths || 2 * queries >= mean_rows(problem, problem.k));
}

/// It splits no keys, and shares its table of work tiles with the auxiliary kernels.
ForwardConfig redoing_config(const Problem& wide, const DeviceLimits& limits) {
  ForwardConfig config = widened_config(wide, limits, /*takes_all=*/false);
  config.splits_varlen = false;
  config.redoes_fp8 = true;
  return config;
}

Strided take_wide(Call& call, Shape shape) {
  shape.columns = padded_columns(shape.columns);
  return contiguous(call.take<u16>(shape.elements()), shape, Scalar::bfloat16);
}

}  // namespace

Problem widened_problem(const Problem& problem) {
  Problem wide = problem;
  wide.type = Scalar::bfloat16;
  // A sequence's kernel must not depend on the rest of the batch.
  if (!wide.deterministic && gains_by_wide_keys(wide)) wide.kv_type = wide.type;
  return wide;
}

ForwardConfig widened_config(const Problem& wide, const DeviceLimits& limits, bool takes_all) {
  // Only fp8 queries are ever refused.
  ForwardConfig config = forward_config(wide, limits, takes_all).value_or(ForwardConfig{});
  config.widened = wide.has_descale && !config.fp8_kv;
  return config;
}

Fp8Fallback::Fp8Fallback(const Request& request, const Problem& wide)
    : pass_(redoing_config(wide, request.limits), {wide, request.limits, 1, false, request.taken},
            /*packs_gqa=*/true),
      rows_(query_work(request.problem, request.limits, pass_.work.tile_rows, pass_.grid)),
      multiprocessors_(request.limits.multiprocessors),
      dynamic_(pass_.work.work_tiles > pass_.work.blocks) {
  pass_.work.dynamic = false;
}

Fp8Fallback::Buffers Fp8Fallback::prepare(const ForwardCall& forward) const {
  struct Counters {
    int any_exceeded;
    int work_tiles;
  };
  // One buffer, so that one memset clears it all.
  const i64 heads = i64{forward.problem.sequences()} * forward.problem.kv_heads;
  const auto bytes = static_cast<i64>(sizeof(Counters) + heads * sizeof(RowNorms));
  auto* const counters = reinterpret_cast<Counters*>(forward.call.take<std::byte>(bytes));
  forward.call.clear(counters, bytes);
  Schedule schedule = pass_.schedule(forward);
  if (dynamic_) schedule.tile_counter = &counters->work_tiles;
  return {schedule, reinterpret_cast<RowNorms*>(counters + 1), &counters->any_exceeded};
}

HeadParts Fp8Fallback::parts(const ForwardCall& forward, const Buffers& buffers, int blocks,
                             int fewest) const {
  Schedule schedule = rows_.schedule;
  schedule.shape = buffers.schedule.shape;
  schedule.table = buffers.schedule.table;
  schedule.table_size = buffers.schedule.table_size;
  constexpr i64 kMostParts = i64{1} << 30;  // In all, since they are counted in 32 bits.
  const i64 wanted = std::max<i64>(i64{blocks} * HeadParts::kWarps / rows_.work_tiles, fewest);
  return {.schedule = schedule,
          .tile_rows = rows_.tile_rows,
          .parts = static_cast<int>(std::min(wanted, kMostParts / rows_.work_tiles)),
          .group = forward.problem.group()};
}

const RowNorms* Fp8Fallback::measure(const ForwardCall& forward, const Buffers& buffers) const {
  if (rows_.work_tiles == 0) return buffers.norms;
  const Problem& problem = forward.problem;
  // The fp8 kernel's last quarter of CTAs can start late: see `preassigned_blocks`.
  const int blocks = std::max(multiprocessors_ / 4, 1);
  forward.call.launch(
      RowNormsConfig{ceil_div(problem.head_dim, 16), problem.paging ? 1 : 0},
      RowNormsParams{.parts = parts(forward, buffers, blocks, 1),
                     .q = forward.inputs.q(),
                     .k = forward.inputs.k(),
                     .pages = forward.operands.pages,
                     .descale = {forward.operands.descale[0], forward.operands.descale[1]},
                     .scale = forward.inputs.scores().rule.scale,
                     .norms = buffers.norms,
                     .any_exceeded = buffers.any_exceeded},
      blocks);
  return buffers.norms;
}

void Fp8Fallback::redo(const ForwardCall& forward, const Buffers& buffers, KeyOrder order) const {
  if (rows_.work_tiles == 0) return;
  const auto& [call, problem, operands, narrow, results] = forward;
  const ForwardConfig& kernel = pass_.kernel;
  const Shapes shapes(problem);
  // Enough parts that a few marked heads keep many warps busy.
  constexpr int kFewestParts = 8;
  WidenHeadsParams widen{.guard = {buffers.any_exceeded, 1},
                         .parts = parts(forward, buffers, multiprocessors_, kFewestParts),
                         .norms = buffers.norms,
                         .narrow = {narrow.q(), narrow.k(), narrow.v()}};
  // A query can wait in its own row of the output: the CTA that writes that has read it by then.
  widen.wide[0] = kernel.head_dim <= kernel.value_dim ? results.out : take_wide(call, shapes.q);
  if (!kernel.fp8_kv) {
    widen.wide[1] = take_wide(call, shapes.k);
    widen.wide[2] = take_wide(call, shapes.v);
  }
  call.launch(WidenHeadsConfig{kernel.head_dim, kernel.fp8_kv ? 0 : kernel.value_dim}, widen,
              multiprocessors_);

  const Strided(&cache)[3] = kernel.fp8_kv ? widen.narrow : widen.wide;
  Inputs inputs = narrow.replaced({widen.wide[0], cache[1], cache[2]}, widen.guard);
  ForwardParams params{};
  params.schedule = buffers.schedule;
  params.norms = buffers.norms;
  params.order = order;
  pass_.launch({call, problem, operands, inputs, results}, params);
}

}  // namespace rapt::cuda::hopper
