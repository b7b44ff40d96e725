// The work that weights.cpp hands to its kernel.
#pragma once

#include "core/weights_backend.hpp"
#include "cpu/tasks.hpp"

namespace rapt::cpu {

/// A thread's memory. The two strips have a row for every key.
struct WeightsBuffers {
  Matrix q;
  Matrix k;
  Matrix staging;
  Matrix by_query;  ///< A tile of the result, with a row for each query.
  Matrix scores;
  Matrix sums;  ///< Over the heads.
  RowStats stats;

  WeightsBuffers(Arena& arena, const WeightsCall& call)
      : q(arena.panel(call.problem.head_dim)),
        k(arena.rows(kTile, call.problem.head_dim)),
        staging(arena.rows(kTile, call.problem.head_dim)),
        by_query(arena.panel(kTile)),
        scores(arena.panel(round_up(call.shape.columns, kTile))),
        sums(arena.panel(round_up(call.shape.columns, kTile))),
        stats(arena, kTile) {}
};

/// One tile of rows of one matrix of the weights. It may reach past the sequence's queries.
struct WeightsTask {
  const Sequence& sequence;
  int matrix;  ///< On the weights' head axis.
  Range rows;
};

template <Isa>
void write_weights(const Call& call, const WeightsCall& weights, const WeightsTask& task,
                   const WeightsBuffers& buffers);

}  // namespace rapt::cpu
