// From a tile's sums over all its keys to the output, the LSE and what backward needs.
#pragma once

#include <cmath>

#include "cpu/kernels/residual.hpp"
#include "cpu/kernels/scores.hpp"

namespace rapt::cpu::RAPT_ISA {

/// Adds a sink to one query's softmax, and returns its LSE. In double precision, where the product
/// of the maximum and the unit is exact.
inline float add_sink(SavedRow& row, float sum, float unit, double sink) {
  const double score = sum == 0 ? -kInfinity : static_cast<double>(row.maximum) * unit;
  const double top = greater(score, sink);
  const double keys = exp(score - top);
  const double extra = exp(sink - top);
  const double total = keys * sum + extra;
  row.weight = static_cast<float>(keys / total);
  row.sink_probability = static_cast<float>(extra / total);
  return static_cast<float>(top + log(total));
}

/// Writes each row times its factor to the output, and what rounding takes from it to its residual,
/// unless that is null.
[[gnu::noinline, gnu::flatten]] inline void store_output(Matrix from, const float* factors,
                                                         u8* const* residuals, const Rows& out) {
  const RowStarts starts(out);
  const int count = out.count();
  const int columns = out.columns;
  const i64 stride = out.tensor.column;
  with_element(out.tensor.type, [&]<class T> {
    for (int lane = 0; lane < count; ++lane) {
      const float factor = factors[lane];
      float* row = from[lane];
      T* to = starts.at<T>(lane);
      u8* residual = residuals[lane];
      // A query that sees nothing gives zeros, even beside a NaN in V.
      if (factor == 0) clear({row, round_up(columns, kLanes)}, 1);
      for_each_vector(columns, stride, [=](int column, i64 stride, int left) {
        const Floats exact = load(row + column) * factor;
        store(to + column * stride, stride, left, exact);
        if constexpr (sizeof(T) == 2) {
          if (residual != nullptr) store_residual<T>(residual + column, left, exact);
        }
      });
    }
  });
}

/// Normalises the result of a tile, and writes it out.
[[gnu::noinline]] inline void finish(const Call& call, const TileRules& rules,
                                     const Partial& result) {
  const Problem& problem = call.problem;
  const Operands& operands = call.operands;
  const Sequence& sequence = rules.sequence();
  const QueryTile tile = rules.tile();
  const float unit = rules.unit();
  const Sums sums = result.sums;
  float maxima[kTile];
  float weights[kTile];
  for (int lane = 0; lane < tile.lanes(); lane += kLanes) {
    const Floats sum = load(sums.exact + lane);
    store(maxima + lane, sum == 0 ? Floats{} : load(sums.maximum + lane));
    store(weights + lane, sum == 0 ? Floats{} : 1.0F / sum);
  }

  u8* residuals[kTile];
  int lane = 0;
  for (int head = tile.heads.begin; head < tile.heads.end; ++head) {
    const float sink =
        problem.has_sinks ? element_of(operands.sinks, head * operands.sinks.head) : -kInfinity;
    const i64 first = call.row_index(sequence, head, 0);
    u8* const residual = call.residual(first);
    for (int row = tile.rows.begin; row < tile.rows.end; ++row, ++lane) {
      SavedRow saved{maxima[lane], weights[lane], 0};
      float lse = 0;
      if (sink != -kInfinity) {
        lse = add_sink(saved, sums.exact[lane], unit, sink);
        weights[lane] = saved.weight;
      } else if (operands.lse.present) {
        lse = saved.maximum * unit + logf(sums.exact[lane]);
      }
      if (operands.lse.present) {
        *operands.lse.at<float>(operands.lse.offset(sequence.batch, head, sequence.q_start + row)) =
            lse;
      }
      if (operands.saved != nullptr) call.saved_row(first + row) = saved;
      residuals[lane] = residual == nullptr ? nullptr : residual + i64{row} * problem.value_dim;
    }
  }

  float factors[kTile];
  for (lane = 0; lane < tile.lanes(); lane += kLanes) {
    // Where the product rounded the weights, dividing by their own sum keeps the output a true
    // mean of V, so that a large mean in V costs no accuracy.
    const Floats rounded = load(sums.rounded + lane);
    const Floats weight =
        load(weights + lane) * (rounded > 0 ? load(sums.exact + lane) / rounded : splat(1));
    store(factors + lane, weight == 0 ? Floats{} : weight * rules.value_scale());
  }
  store_output(result.out, factors, residuals,
               Rows::of_queries(operands.out, sequence, tile, problem.value_dim));
}

}  // namespace rapt::cpu::RAPT_ISA
