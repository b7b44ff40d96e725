// Divides the work of a backward pass whose main kernel takes tiles of keys.
#pragma once

#include "cuda/kernels/gradient_params.hpp"
#include "cuda/plan/work.hpp"

namespace rapt::cuda {

struct BackwardWork {
  TiledWork work;
  int column_blocks = 1;
  int splits = 1;
  TiledWork dq_work{};  ///< If dQ has a kernel of its own.

  PrepareConfig prepare;
  TiledWork prepare_work;
  LateTiles late_tiles{};
  TileNumbering query_tiles;
  TileNumbering key_tiles;
  bool lse_operands = false;  ///< Whether each tile of queries has `LseDeltaOperand`.
  int dq_counters = 0;        ///< For each tile of queries.
  int dq_floats = 0;          ///< Likewise; 0 if no query can meet a second tile of keys.
};

/// Split-Q: how many work tiles share the queries of a tile of keys, so as to fill the device.
int backward_splits(const Problem& problem, int queries, int keys, int resident);

/// For the main kernel, and for the pass that prepares the queries for it.
BackwardWork plan_backward_work(const Problem& problem, const DeviceLimits& limits,
                                const ScoreOptions& scores, int keys, int splits, Grid grid);

struct BiasGradientPlan {
  BiasGradientWork work;  ///< Without its pointers and its target.
  int parts = 1;          ///< Partial sums of each element.
  int blocks = 0;
};

BiasGradientPlan plan_bias_gradient(const Problem& problem, const Shape& bias, int queries,
                                    int keys, Grid grid);

/// Where one key has nearly all of a row's probability, the row's gradient is as small as the error
/// of a delta made from a bfloat16 output and its residual. That shows only in a call of a few
/// rows. For such a call, this is the shape of a bias whose gradient is dS.
std::optional<Shape> shape_for_refining_delta(const Problem& problem);

/// A work tile for each row of tiles, or for a part of one if that leaves the device idle. The
/// partial sums are those of each sequence and head.
BiasGradientPlan plan_captured_gradient(const Problem& problem, int queries, int keys, Grid grid);

}  // namespace rapt::cuda
