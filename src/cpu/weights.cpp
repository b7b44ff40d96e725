// Schedules `attention_weights` on threads.
#include "cpu/weights.hpp"

#include "cpu/batch.hpp"
#include "cpu/scratch.hpp"

namespace rapt::cpu {

void attention_weights(const WeightsCall& weights, const Context& context) {
  const Batch batch(weights.problem, weights.operands, context);
  Call call = batch.call;
  bool fault = false;
  call.fault = &fault;

  const Shape& shape = weights.shape;
  const int tiles = ceil_div(shape.rows, kTile);
  const Scratch scratch(batch.threads, floats_for<WeightsBuffers>(weights));
  const auto kernel = dispatch([]<Isa isa> { return &write_weights<isa>; });
  parallel_for(shape.matrices() * tiles, batch.threads, [&](i64 index, int thread) {
    const i64 matrix = index / tiles;
    const int row = static_cast<int>(index % tiles) * kTile;
    const WeightsTask task{*batch.by_size[matrix / shape.heads],
                           static_cast<int>(matrix % shape.heads),
                           {row, min(row + kTile, shape.rows)}};
    Arena arena(scratch[thread]);
    kernel(call, weights, task, WeightsBuffers(arena, weights));
  });
  check_no_fault(fault);
}

}  // namespace rapt::cpu
