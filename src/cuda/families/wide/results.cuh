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
  const LseDeltaTile& record;
  const int& tile;  ///< Of the streamed queries.
};

template <WideConfig kConfig>
struct WideOutput {
  using Params = ForwardParams;
  static constexpr Scalar kType = kConfig.scores.type;

  const Params& params;
  const WorkTile& work_tile;
  OnlineSoftmax<kType> softmax;

  RAPT_INLINE auto weigher(int /*row*/) {
    return [this](const WideStep<kConfig>& step, auto& sums, auto& weights) {
      const float scale_log2 = params.scores.scale_log2;
      step.rules.apply(step.scores);
      softmax.next_tile(step.scores, weights, sums, scale_log2);
      step.rules.drop(weights);
    };
  }

  template <int kCount>
  RAPT_INLINE void write(int row, Range columns, float (&sums)[kCount]) const {
    RowWriter<kType>(params.results, params.scores, work_tile, row, columns, softmax)
        .write(sums, Unstaged{});
  }
};

template <WideConfig kConfig>
struct WideQueryGradient {
  using Params = BackwardParams;
  static constexpr Scalar kType = kConfig.scores.type;

  const Params& params;
  const WorkTile& work_tile;

  [[nodiscard]] RAPT_INLINE auto weigher(int row) const {
    const QueryPair queries(params.sums, work_tile.sequence, work_tile.head, row);
    return [this, queries](const WideStep<kConfig>& step, auto& /*sums*/, auto& weights) {
      const float scale_log2 = params.scores.scale_log2;
      queries.centre(step.rules, step.dp);
      step.rules.apply(step.scores, {}, [&](int i, float factor) { step.dp[i] *= factor; });
      queries.exponentials(step.scores, scale_log2);
#pragma unroll
      for (int i = 0; i < kConfig.step_rows / 2; ++i) step.dp[i] *= step.scores[i];
      pack_fragment<kType>(step.dp, weights);
    };
  }

  template <int kCount>
  RAPT_INLINE void write(int row, Range columns, const float (&sums)[kCount]) const {
    write_query_gradient<kType>(params.sums, params.scores, work_tile.sequence, work_tile.head, row,
                                columns, sums, Unstaged{});
  }
};

/// dK or dV.
template <WideConfig kConfig>
struct WideKeyGradient {
  using Params = BackwardParams;
  static constexpr Scalar kType = kConfig.scores.type;
  static constexpr bool kIsDk = kConfig.result == WideConfig::Result::dk;

  const Params& params;
  const WorkTile& work_tile;

  [[nodiscard]] RAPT_INLINE auto weigher(int /*row*/) const {
    return [this](const WideStep<kConfig>& step, auto& /*sums*/, auto& weights) {
      const float scale_log2 = params.scores.scale_log2;
      const int query = step.tile * kConfig.step_rows % LseDeltaTile::kQueries;
      const ScoreGradient<kConfig.scores, kConfig.step_rows> gradient(
          step.rules, step.record, ptx::any(step.record.summary.shifted != 0), query);
      if constexpr (kIsDk) {
        gradient.probabilities(step.scores, step.dp, {}, scale_log2);
        gradient.gradients(step.scores, step.dp);
        pack_fragment<kType>(step.dp, weights);
      } else {
        gradient.probabilities(step.scores, {}, scale_log2);
        gradient.pack_kept(step.scores, weights);
      }
    };
  }

  template <int kCount>
  RAPT_INLINE void write(int row, Range columns, const float (&sums)[kCount]) const {
    write_key_gradient<kType, kIsDk>(params.sums, params.scores, work_tile, row, columns, sums,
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
