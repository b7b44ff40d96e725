// The entry points of attention for one instruction set.
#include "cpu/kernels/backward.hpp"
#include "cpu/kernels/forward.hpp"

namespace rapt::cpu {

using RAPT_ISA::kIsa;

template <>
void run_forward<kIsa>(const Call& call, const ForwardTask& task, Arena scratch) {
  RAPT_ISA::ForwardKernel(call, task.region, scratch).run(task.partial);
}

template <>
void merge_forward<kIsa>(const Call& call, const Region& region, const Partial* partials,
                         int count) {
  const Sequence& sequence = *region.sequence;
  const QueryTile tile = Tiling(sequence.q_rows, call.problem.group()).tile(region.kv_head, 0);
  for (int index = 1; index < count; ++index) {
    RAPT_ISA::merge(partials[0], partials[index], tile.lanes(), call.problem.value_dim,
                    RAPT_ISA::TileRules::unit_of(call));
  }
  RAPT_ISA::finish(call, sequence, tile, partials[0]);
}

template <>
void run_backward<kIsa>(const BackwardCall& call, const BackwardTask& task, const BiasSums& dbias,
                        Arena scratch) {
  RAPT_ISA::BackwardKernel(call, task, dbias, scratch).run();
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
