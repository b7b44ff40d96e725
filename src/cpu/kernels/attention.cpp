// The entry points of attention for one instruction set.
#include "cpu/kernels/backward.hpp"
#include "cpu/kernels/forward.hpp"

namespace rapt::cpu {

using RAPT_ISA::kIsa;

template <>
void run_forward<kIsa>(const Call& call, const ForwardTask* tasks, i64 count, Arena scratch) {
  const RAPT_ISA::EngineScope engine(call.engine);
  RAPT_ISA::Prefetcher prefetcher;
  RAPT_ISA::ForwardTile tiles[RAPT_ISA::ForwardKernel::kMostTiles];
  for (i64 index = 0; index < count; ++index) {
    const ForwardTask* next = index + 1 < count ? &tasks[index + 1] : nullptr;
    Arena memory = scratch;
    RAPT_ISA::ForwardKernel(call, tasks[index], next, prefetcher, tiles, memory)
        .run(tasks[index].partial);
  }
}

template <>
void merge_forward<kIsa>(const Call& call, const Block& block, const Partial* partials, int count) {
  const RAPT_ISA::TileRules rules(call, block, RAPT_ISA::BlockRows(call, block).tile(0));
  for (int index = 1; index < count; ++index) {
    RAPT_ISA::merge(partials[0], partials[index], rules.lanes(), call.problem.value_dim,
                    rules.unit());
  }
  RAPT_ISA::finish(call, rules, partials[0]);
}

template <>
void run_backward<kIsa>(const BackwardCall& call, const BackwardTask* tasks, i64 count,
                        Arena scratch, float* own_sums) {
  const RAPT_ISA::EngineScope engine(call.engine);
  RAPT_ISA::Prefetcher prefetcher;
  RAPT_ISA::BackwardTile tiles[kMaxBlockTiles];
  for (i64 index = 0; index < count; ++index) {
    const BackwardTask* next = index + 1 < count ? &tasks[index + 1] : nullptr;
    Arena memory = scratch;
    RAPT_ISA::BackwardKernel(call, tasks[index], next, prefetcher, tiles, memory).run(own_sums);
  }
}

template <>
void store_floats<kIsa>(const float* from, int count, const Strided& to, i64 offset, i64 stride) {
  RAPT_ISA::with_element(to.type, [&]<class T> {
    for (int first = 0; first < count; first += RAPT_ISA::kLanes) {
      RAPT_ISA::store(to.at<T>(offset + first * stride), stride, count - first,
                      RAPT_ISA::load(from + first, 1, count - first));
    }
  });
}

}  // namespace rapt::cpu
