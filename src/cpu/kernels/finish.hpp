// From a tile's sums over all its keys to the output, the LSE and what backward needs.
#pragma once

#include <cmath>

#include "cpu/kernels/residual.hpp"
#include "cpu/kernels/scores.hpp"
#include "rules/lse.hpp"

namespace rapt::cpu::RAPT_ISA {

/// Adds a sink to one query's softmax, and returns its LSE. In double precision, where the product
/// of the maximum and the unit is exact.
inline LseTerms add_sink(SavedRow& row, float sum, float unit, double sink) {
  const double score = sum == 0 ? -kInfinity : static_cast<double>(row.maximum) * unit;
  const double top = max(score, sink);
  const double keys = exp(score - top);
  const double extra = exp(sink - top);
  const double total = keys * sum + extra;
  row.weight = static_cast<float>(keys / total);
  row.sink_probability = static_cast<float>(extra / total);
  const auto lse = static_cast<float>(top + log(total));
  const auto log_sum = static_cast<float>(log(total));
  return sink > score ? LseTerms::of(lse, static_cast<float>(sink), 1, log_sum)
                      : LseTerms::of(lse, row.maximum, unit, log_sum);
}

/// Writes each row times its factor to the output, and what rounding takes from it to its residual,
/// unless that is null. Only the lanes that are `wanted` are written, or all if that is null.
/// Returns whether all that it wrote was finite.
[[gnu::noinline, gnu::flatten]] inline bool store_output(Matrix from, const float* factors,
                                                         u8* const* residuals, const bool* wanted,
                                                         const Rows& out) {
  const RowStarts starts(out);
  const int count = out.count();
  const int columns = out.columns;
  const i64 stride = out.tensor.column;
  Floats poison{};
  with_element(out.tensor.type, [&]<class T> {
    for (int lane = 0; lane < count; ++lane) {
      if (wanted != nullptr && !wanted[lane]) continue;
      Words not_finite{};
      const float factor = factors[lane];
      float* row = from[lane];
      T* to = starts.at<T>(lane);
      u8* residual = residuals[lane];
      // A query that sees nothing gives zeros, even beside a NaN in V.
      if (factor == 0) clear({row, round_up(columns, kLanes)}, 1);
      for_each_vector(columns, stride, [=, &not_finite](int column, i64 stride, int left) {
        const Floats exact = load(row + column) * factor;
        not_finite |= bits_of(exact * 0.0F);
        store(to + column * stride, stride, left, exact);
        if constexpr (sizeof(T) == 2) {
          if (residual != nullptr) store_residual<T>(residual + column, left, exact);
        }
      });
      poison += floats_of(not_finite);
    }
  });
  return sum_of_lanes(poison) == 0;
}

/// Calls `visit(lane, flag)` with each query's place in `Call::overflowed`.
template <class Visit>
void for_each_overflow_flag(const Call& call, const TileRules& rules, Visit visit) {
  const QueryTile tile = rules.tile();
  int lane = 0;
  for (int head = tile.heads.begin; head < tile.heads.end; ++head) {
    for (int row = tile.rows.begin; row < tile.rows.end; ++row) {
      visit(lane++, call.overflowed[call.row_index(rules.sequence(), head, row)]);
    }
  }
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
      LseTerms lse;
      if (sink != -kInfinity) {
        lse = add_sink(saved, sums.exact[lane], unit, sink);
        weights[lane] = saved.weight;
      } else if (operands.lse.present) {
        const float log_sum = logf(sums.exact[lane]);
        lse = LseTerms::of(saved.maximum * unit + log_sum, saved.maximum, unit, log_sum);
      }
      if (const Strided& to = operands.lse; to.present) {
        lse.store(to.at<float>(to.offset(sequence.batch, head, sequence.q_start + row)), to.column);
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
    store(factors + lane,
          weight == 0 ? Floats{} : weight * (rules.value_scale() / call.weight_scale));
  }
  const Rows out = Rows::of_queries(operands.out, sequence, tile, problem.value_dim);
  if (call.weight_scale != 1) {
    bool wanted[kTile];
    for_each_overflow_flag(call, rules, [&](int query, u8 flag) { wanted[query] = flag != 0; });
    store_output(result.out, factors, residuals, wanted, out);
  } else if (!store_output(result.out, factors, residuals, nullptr, out)) {
    for_each_overflow_flag(call, rules, [&](int query, u8& flag) {
      // A factor of NaN comes from the scores, which a second pass would not change.
      if (__builtin_isnan(factors[query])) return;
      for (int column = 0; column < problem.value_dim; ++column) {
        if (!__builtin_isfinite(result.out[query][column])) flag = 1;
      }
    });
  }
}

}  // namespace rapt::cpu::RAPT_ISA
