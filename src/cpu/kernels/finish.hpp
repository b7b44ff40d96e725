// From a tile's sums over all its keys to the output, the LSE and what backward needs.
#pragma once

#include <cmath>

#include "cpu/kernels/residual.hpp"
#include "cpu/kernels/scores.hpp"

namespace rapt::cpu::RAPT_ISA {

/// One query's softmax, complete.
struct FinishedRow {
  SavedRow saved;
  float lse = 0;

  FinishedRow(float maximum, float sum, float unit, bool wants_lse)
      : saved{sum == 0 ? 0 : maximum, sum == 0 ? 0 : 1 / sum, 0} {
    if (wants_lse) lse = maximum * unit + logf(sum);
  }

  /// In double precision, where the product of the maximum and the unit is exact.
  void add_sink(float sum, float unit, double sink) {
    if (sink == -kInfinity) return;
    const double score = sum == 0 ? -kInfinity : static_cast<double>(saved.maximum) * unit;
    const double top = greater(score, sink);
    const double keys = exp(score - top);
    const double extra = exp(sink - top);
    const double total = keys * sum + extra;
    saved.weight = static_cast<float>(keys / total);
    saved.sink_probability = static_cast<float>(extra / total);
    lse = static_cast<float>(top + log(total));
  }
};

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
  const float value_scale = rules.value_scale();
  float factors[kTile];
  u8* residuals[kTile];
  int lane = 0;
  for (int head = tile.heads.begin; head < tile.heads.end; ++head) {
    const float sink =
        problem.has_sinks ? element_of(operands.sinks, head * operands.sinks.head) : 0;
    const i64 first = call.row_index(sequence, head, 0);
    u8* const residual = call.residual(first);
    for (int row = tile.rows.begin; row < tile.rows.end; ++row, ++lane) {
      const float sum = result.sums.exact[lane];
      FinishedRow finished(result.sums.maximum[lane], sum, unit, operands.lse.present);
      if (problem.has_sinks) finished.add_sink(sum, unit, sink);
      if (operands.lse.present) {
        *operands.lse.at<float>(operands.lse.offset(sequence.batch, head, sequence.q_start + row)) =
            finished.lse;
      }
      if (operands.saved != nullptr) call.saved_row(first + row) = finished.saved;
      residuals[lane] = residual == nullptr ? nullptr : residual + i64{row} * problem.value_dim;
      // Where the product rounded the weights, dividing by their own sum keeps the output a true
      // mean of V, so that a large mean in V costs no accuracy.
      const float rounded = result.sums.rounded[lane];
      const float weight = finished.saved.weight * (rounded > 0 ? sum / rounded : 1);
      factors[lane] = weight == 0 ? 0 : weight * value_scale;
    }
  }
  store_output(result.out, factors, residuals,
               Rows::of_queries(operands.out, sequence, tile, problem.value_dim));
}

}  // namespace rapt::cpu::RAPT_ISA
