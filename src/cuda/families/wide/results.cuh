// What differs between the results of wide.cu. A warp makes one of these classes for each item.
//
// `row` is the warp's first within the sequence. `weigher(row)`, which is asked for only if the
// item has steps, returns the function that turns a step into the packed P or dS to add up. In the
// end `write` stores some columns of the sums.
#pragma once

#include "cuda/families/wide/config.hpp"
#include "cuda/kernels/tiles/query_pair.cuh"
#include "cuda/kernels/tiles/score_gradient.cuh"
#include "cuda/kernels/tiles/write_gradients.cuh"
#include "cuda/kernels/tiles/write_rows.cuh"

namespace rapt::cuda::hopper {

/// A warp's products of one step, summed over all the columns.
template <WideConfig kConfig>
struct WideStep {
  static constexpr int kRows = kConfig.step_rows;
  using Rules = ScoreRules<kConfig.scores, kRows, kConfig.owns_keys()>;

  const Rules& rules;
  float (&scores)[kRows / 2];
  float (&dp)[kRows / 2];  ///< Only if the result `needs_dp`.
  // Only if the block owns keys. Both are in shared memory.
  const QueryRecord& record;
  const int& tile;  ///< Of the streamed queries.
};

template <WideConfig kConfig>
struct WideOutput {
  using Params = ForwardParams;
  static constexpr Scalar kType = kConfig.scores.type;

  const Params& params;
  const WorkItem& item;
  OnlineSoftmax<kType> softmax;

  RAPT_INLINE auto weigher(int /*row*/) {
    return [this](const WideStep<kConfig>& step, auto& sums, auto& weights) {
      const float to_exponent = params.scores.to_exponent;
      step.rules.apply(step.scores);
      softmax.next_tile(step.scores, weights, sums, to_exponent);
      step.rules.drop(weights);
    };
  }

  template <int kCount>
  RAPT_INLINE void write(int row, Range columns, float (&sums)[kCount]) const {
    RowWriter<kType>(params.results, params.scores, item, row, columns, softmax)
        .write(sums, Unstaged{});
  }
};

template <WideConfig kConfig>
struct WideQueryGradient {
  using Params = BackwardParams;
  static constexpr Scalar kType = kConfig.scores.type;

  const Params& params;
  const WorkItem& item;

  [[nodiscard]] RAPT_INLINE auto weigher(int row) const {
    const QueryPair queries(params.sums, item.sequence, item.head, row);
    return [this, queries](const WideStep<kConfig>& step, auto& /*sums*/, auto& weights) {
      const float to_exponent = params.scores.to_exponent;
      queries.centre(step.rules, step.dp);
      step.rules.apply(step.scores, {}, [&](int i, float slope) { step.dp[i] *= slope; });
      queries.exponentials(step.scores, to_exponent);
#pragma unroll
      for (int i = 0; i < kConfig.step_rows / 2; ++i) step.dp[i] *= step.scores[i];
      pack_fragment<kType>(step.dp, weights);
    };
  }

  template <int kCount>
  RAPT_INLINE void write(int row, Range columns, const float (&sums)[kCount]) const {
    write_query_gradient<kType>(params.sums, params.scores, item.sequence, item.head, row, columns,
                                sums, Unstaged{});
  }
};

/// dK or dV.
template <WideConfig kConfig>
struct WideKeyGradient {
  using Params = BackwardParams;
  static constexpr Scalar kType = kConfig.scores.type;
  static constexpr bool kIsDk = kConfig.result == WideConfig::Result::dk;

  const Params& params;
  const WorkItem& item;

  [[nodiscard]] RAPT_INLINE auto weigher(int /*row*/) const {
    return [this](const WideStep<kConfig>& step, auto& /*sums*/, auto& weights) {
      const float to_exponent = params.scores.to_exponent;
      const int query = step.tile * kConfig.step_rows % QueryRecord::kQueries;
      const ScoreGradient<kConfig.scores, kConfig.step_rows> gradient(
          step.rules, step.record, ptx::any(step.record.summary.shifted != 0), query);
      if constexpr (kIsDk) {
        gradient.probabilities(step.scores, step.dp, {}, to_exponent);
        gradient.gradients(step.scores, step.dp);
        pack_fragment<kType>(step.dp, weights);
      } else {
        gradient.probabilities(step.scores, {}, to_exponent);
        gradient.pack_kept(step.scores, weights);
      }
    };
  }

  template <int kCount>
  RAPT_INLINE void write(int row, Range columns, const float (&sums)[kCount]) const {
    write_key_gradient<kType, kIsDk>(params.sums, params.scores, item, row, columns, sums,
                                     Unstaged{});
  }
};

/// Chooses among them.
template <WideConfig kConfig, WideConfig::Result = kConfig.result>
struct WideResult : WideKeyGradient<kConfig> {};
template <WideConfig kConfig>
struct WideResult<kConfig, WideConfig::Result::out> : WideOutput<kConfig> {};
template <WideConfig kConfig>
struct WideResult<kConfig, WideConfig::Result::dq> : WideQueryGradient<kConfig> {};

}  // namespace rapt::cuda::hopper
