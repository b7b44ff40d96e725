// The entry points of attention for one instruction set.
#include "cpu/kernels/backward.hpp"
#include "cpu/kernels/forward.hpp"

namespace rapt::cpu {

using namespace RAPT_ISA;

template <>
void run_forward<kIsa>(const Call& call, const ForwardTask* tasks, i64 count, Arena scratch) {
  const AmxScope scope(call.gemm_kind);
  Prefetcher prefetcher;
  ForwardTile tiles[ForwardKernel::kMaxTiles];
  for (i64 index = 0; index < count; ++index) {
    const ForwardTask* next = index + 1 < count ? &tasks[index + 1] : nullptr;
    Arena memory = scratch;
    ForwardKernel(call, tasks[index], next, prefetcher, tiles, memory).run(tasks[index].partial);
  }
}

template <>
void combine_forward<kIsa>(const Call& call, const Block& block, const Partial* partials,
                           int count) {
  const TileRules rules(call, block, BlockRows(call, block).tile(0));
  for (int index = 1; index < count; ++index) {
    combine(partials[0], partials[index], rules.lanes(), call.problem.value_dim, rules.unit());
  }
  epilogue(call, rules, partials[0]);
}

template <>
void run_backward<kIsa>(const BackwardCall& call, const BackwardTask* tasks, i64 count,
                        Arena scratch, float* own_sums) {
  const AmxScope scope(call.gemm_kind);
  Prefetcher prefetcher;
  BackwardTile tiles[kMaxBlockTiles];
  for (i64 index = 0; index < count; ++index) {
    const BackwardTask* next = index + 1 < count ? &tasks[index + 1] : nullptr;
    Arena memory = scratch;
    BackwardKernel(call, tasks[index], next, prefetcher, tiles, memory).run(own_sums);
  }
}

}  // namespace rapt::cpu
