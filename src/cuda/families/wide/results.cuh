// What differs between the four kernels of kernel.cu: the elementwise work, and the epilogue.
#pragma once

#include "cuda/families/wide/config.hpp"
#include "cuda/kernels/tiles/query_pair.cuh"
#include "cuda/kernels/tiles/score_gradient.cuh"
#include "cuda/kernels/tiles/write_gradients.cuh"
#include "cuda/kernels/tiles/write_rows.cuh"

namespace rapt::cuda::hopper {

template <bool kForward>
struct WideParams {
  using Type = BackwardParams;
};
template <>
struct WideParams<true> {
  using Type = ForwardParams;
};

/// A warp has one for each work tile. `row` is always the warp's first, within the sequence.
template <WideConfig kConfig>
struct WideResult {
  using Result = WideConfig::Result;
  static constexpr Result kResult = kConfig.result;
  static constexpr Scalar kType = kConfig.scores.type;
  static constexpr int kRows = kConfig.stream_rows;
  using Params = typename WideParams<kResult == Result::out>::Type;
  using Rules = ScoreRules<kConfig.scores, kRows, kConfig.owns_keys()>;
  using Fragment = float[kRows / 2];

  const Params& params;
  const WorkTile& work_tile;
  OnlineSoftmax<kType> softmax;  ///< Only for O.

  /// For dQ, loads the LSE and delta of the resident queries. The work tile must not be empty.
  [[nodiscard]] RAPT_INLINE auto load_queries(int row) const {
    if constexpr (kResult == Result::dq) {
      return QueryPair(params.sums, work_tile.sequence, work_tile.head, row);
    } else {
      return nullptr;
    }
  }

  /// Turns S and dP into the packed P or dS that the last GEMM takes. `queries` is the result of
  /// `load_queries`. For dK and dV, `lse_delta` covers the streamed `query_tile`.
  template <class Queries, int kCount>
  RAPT_INLINE void elementwise(const Rules& rules, const Queries& queries,
                               const LseDeltaTile& lse_delta, const int& query_tile,
                               Fragment& scores, Fragment& dp, float (&acc)[kCount],
                               u32 (&packed)[kRows / 4]) {
    const float scale_log2 = params.scores.scale_log2;
    if constexpr (kResult == Result::out) {
      rules.apply(scores);
      softmax.next_tile(scores, packed, acc, scale_log2);
      rules.drop(packed);
    } else if constexpr (kResult == Result::dq) {
      queries.subtract_delta(rules, dp);
      rules.apply(scores, {}, [&](int i, float factor) { dp[i] *= factor; });
      queries.exponentials(scores, scale_log2);
#pragma unroll
      for (int i = 0; i < kRows / 2; ++i) dp[i] *= scores[i];
      pack_fragment<kType>(dp, packed);
    } else {
      const int query = query_tile * kRows % LseDeltaTile::kQueries;
      const ScoreGradient<kConfig.scores, kRows> gradient(
          rules, lse_delta, ptx::any(lse_delta.summary.shifted != 0), query);
      if constexpr (kResult == Result::dk) {
        gradient.probabilities(scores, dp, {}, scale_log2);
        gradient.gradients(scores, dp);
        pack_fragment<kType>(dp, packed);
      } else {
        gradient.probabilities(scores, {}, scale_log2);
        gradient.pack_kept(scores, packed);
      }
    }
  }

  template <int kCount>
  RAPT_INLINE void write(int row, Range columns, float (&acc)[kCount]) const {
    if constexpr (kResult == Result::out) {
      RowWriter<kType>(params.results, params.scores, work_tile, row, columns, softmax)
          .write(acc, Unstaged{});
    } else if constexpr (kResult == Result::dq) {
      write_dq<kType>(params.sums, params.scores, work_tile.sequence, work_tile.head, row, columns,
                      acc, Unstaged{});
    } else {
      write_dkv<kType, kResult == Result::dk>(params.sums, params.scores, work_tile, row, columns,
                                              acc, Unstaged{});
    }
  }
};

}  // namespace rapt::cuda::hopper
