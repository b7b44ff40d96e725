// Forward's epilogue: from a tile's accumulators to the output, the LSE and what backward needs.
#pragma once

#include <cmath>

#include "cpu/kernels/residual.hpp"
#include "cpu/kernels/softmax.hpp"
#include "rules/lse.hpp"

namespace rapt::cpu::RAPT_ISA {

/// Adds a sink to one query's softmax, and returns its LSE. It works in double precision, where
/// `maximum * scale` is exact.
inline LseTerms add_sink(SavedRow& row, float sum, float scale, double sink) {
  const double score = sum == 0 ? -kInfinity : static_cast<double>(row.maximum) * scale;
  const double top = max(score, sink);
  const double keys = exp(score - top);
  const double extra = exp(sink - top);
  const double total = keys * sum + extra;
  row.inverse_sum = static_cast<float>(keys / total);
  row.sink_probability = static_cast<float>(extra / total);
  const auto lse = static_cast<float>(top + log(total));
  const auto log_sum = static_cast<float>(log(total));
  return sink > score ? LseTerms::of(lse, static_cast<float>(sink), 1, log_sum)
                      : LseTerms::of(lse, row.maximum, scale, log_sum);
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

/// Normalises the result of a tile, and writes it out.
[[gnu::noinline]] inline void epilogue(const Call& call, const BlockRows& rows,
                                       const TileRules& rules, const Partial& result) {
  const Problem& problem = call.problem;
  const Operands& operands = call.operands;
  const float scale = rules.unit();
  const RowStats stats = result.stats;
  float maxima[kTile];
  float inverse_sums[kTile];
  for (int lane = 0; lane < rules.lanes(); lane += kLanes) {
    const Floats sum = load(stats.sum + lane);
    store(maxima + lane, sum == 0 ? Floats{} : load(stats.maximum + lane));
    store(inverse_sums + lane, sum == 0 ? Floats{} : 1.0F / sum);
  }

  u8* residuals[kTile];
  rules.for_each_query([&](Query query) {
    const int lane = query.lane;
    const float sink = problem.has_sinks
                           ? element_of(operands.sinks, query.head * operands.sinks.head)
                           : -kInfinity;
    SavedRow saved{maxima[lane], inverse_sums[lane], 0};
    LseTerms lse;
    if (sink != -kInfinity) {
      lse = add_sink(saved, stats.sum[lane], scale, sink);
      inverse_sums[lane] = saved.inverse_sum;
    } else if (operands.lse.present) {
      const float log_sum = logf(stats.sum[lane]);
      lse = LseTerms::of(saved.maximum * scale + log_sum, saved.maximum, scale, log_sum);
    }
    if (operands.lse.present) {
      lse.store(operands.lse.at<float>(rows.start_of(operands.lse, query)), operands.lse.column);
    }
    if (operands.max_scores.present) {
      // A maximum may drop a NaN, but the sum keeps it. A score of +inf makes the sum NaN too.
      const bool is_nan = __builtin_isnan(stats.sum[lane]) && stats.max_score[lane] != kInfinity;
      *operands.max_scores.at<float>(rows.start_of(operands.max_scores, query)) =
          is_nan ? kNan : stats.max_score[lane] * scale;
    }
    if (operands.saved != nullptr) call.saved_row(query.index) = saved;
    residuals[lane] = call.residual(rows.sequence(), query.head, query.row);
  });

  float factors[kTile];
  for (int lane = 0; lane < rules.lanes(); lane += kLanes) {
    // Where P was rounded for its GEMM, dividing by the sum of the rounded P keeps the output a
    // true mean of V, so that a large mean in V costs no accuracy.
    const Floats rounded = load(stats.rounded_sum + lane);
    const Floats inverse_sum =
        load(inverse_sums + lane) * (rounded > 0 ? load(stats.sum + lane) / rounded : splat(1));
    store(factors + lane,
          inverse_sum == 0 ? Floats{} : inverse_sum * (rules.value_scale() / call.prob_scale));
  }
  const Rows out = rows.like_out(operands.out, rules.queries());
  // Rows whose accumulators overflow are marked, and a second pass with a smaller P rewrites them.
  if (call.prob_scale != 1) {
    bool wanted[kTile];
    rules.for_each_query([&](Query query) { wanted[query.lane] = call.overflowed[query.index]; });
    store_output(result.out, factors, residuals, wanted, out);
  } else if (!store_output(result.out, factors, residuals, nullptr, out)) {
    rules.for_each_query([&](Query query) {
      // A factor of NaN comes from the scores, which a second pass would not change.
      if (__builtin_isnan(factors[query.lane])) return;
      for (int column = 0; column < problem.value_dim; ++column) {
        if (!__builtin_isfinite(result.out[query.lane][column])) call.overflowed[query.index] = 1;
      }
    });
  }
}

}  // namespace rapt::cpu::RAPT_ISA
