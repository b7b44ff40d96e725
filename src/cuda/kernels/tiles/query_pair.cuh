// P and dS of a fragment whose rows are queries. score_gradient.cuh has the transposed form.
#pragma once

#include "cuda/kernels/tiles/row_stats.cuh"
#include "cuda/kernels/tiles/scores.cuh"

namespace rapt::cuda {

/// The LSE and delta of a lane's two queries.
class QueryPair {
 public:
  /// `tiles` cover `rows` queries, at least one.
  RAPT_INLINE QueryPair(const LseDeltaTile* tiles, int rows, int first_row) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int wanted = first_row + lane_row(ptx::lane_here()) + 8 * half;
      const u32 row = min(wanted, rows - 1);
      const LseDeltaTile& tile = tiles[row / LseDeltaTile::kQueries];
      const int index = lse_delta_index(row % LseDeltaTile::kQueries);
      exists_[half] = wanted < rows;
      stats_[half] = {tile.shift[index], tile.offset[index]};
      delta_[half] = tile.delta[index];
    }
  }

  RAPT_INLINE QueryPair(const GradientSums& sums, const Sequence& sequence, int head, int first_row)
      : QueryPair(sums.lse_delta + sums.number(sequence, head, 0), sequence.q_rows, first_row) {}

  template <class Rules, int kCount>
  RAPT_INLINE void subtract_delta(const Rules& rules, float (&dp)[kCount]) const {
    rules.subtract_delta(dp, [&](int i) { return delta_[half_of(i)]; });
  }

  /// Turns scores, their rules applied, into probabilities.
  template <int kCount>
  RAPT_INLINE void exponentials(float (&scores)[kCount], float scale_log2) const {
    if (ptx::any(stats_[0].shift != 0 || stats_[1].shift != 0)) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        scores[i] = shifted_score(scores[i], stats_[half_of(i)], scale_log2);
      }
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      scores[i] = ptx::ex2(fmaf(scores[i], scale_log2, -stats_[half_of(i)].offset));
    }
  }

  [[nodiscard]] RAPT_INLINE bool exists(int half) const { return exists_[half]; }

 private:
  RowStats stats_[2];
  float delta_[2];
  bool exists_[2];
};

}  // namespace rapt::cuda
