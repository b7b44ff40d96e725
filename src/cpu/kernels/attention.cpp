// The entry points of attention for one instruction set.
#include "cpu/kernels/backward.hpp"
#include "cpu/kernels/forward.hpp"

namespace rapt::cpu {

using namespace RAPT_ISA;

/// Runs a `Kernel` on each task. The tasks share a prefetcher, so each can fetch for the next.
template <class Kernel, class Tile>
static void run_tasks(const auto& call, const auto* tasks, i64 count, Arena scratch,
                      auto... arguments) {
  const bool uses_amx = kHasPairs && call.gemm_kind == GemmKind::amx;
  if (uses_amx) amx::configure();
  Prefetcher prefetcher;
  Tile tiles[Kernel::kMaxTiles];
  for (i64 index = 0; index < count; ++index) {
    const Block* next = index + 1 < count ? &tasks[index + 1].block : nullptr;
    Kernel(call, tasks[index], next, prefetcher, tiles, scratch).run(arguments...);
  }
  if (uses_amx) amx::release();
}

template <>
void run_forward<kIsa>(const Call& call, const ForwardTask* tasks, i64 count, Arena scratch) {
  run_tasks<ForwardKernel, ForwardTile>(call, tasks, count, scratch);
}

template <>
void combine_forward<kIsa>(const Call& call, const Block& block,
                           std::span<const Partial> partials) {
  const BlockRows rows(call, block);
  const TileRules rules(call, rows, rows.tile(0));
  for (const Partial& other : partials.subspan(1)) {
    combine(partials[0], other, rules.lanes(), call.problem.value_dim, rules.unit());
  }
  epilogue(call, rows, rules, partials[0]);
}

template <>
void run_backward<kIsa>(const BackwardCall& call, const BackwardTask* tasks, i64 count,
                        Arena scratch, float* own_sums) {
  run_tasks<BackwardKernel, BackwardTile>(call, tasks, count, scratch, own_sums);
}

}  // namespace rapt::cpu
