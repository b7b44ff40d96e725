// The elementwise part of backward: from fragments of Q K^T and dO V^T to P and dS.
#pragma once

#include "cuda/kernels/gradient_params.hpp"
#include "cuda/kernels/tiles/row_stats.cuh"
#include "cuda/kernels/tiles/scores.cuh"

namespace rapt::cuda {

/// Rows are keys, and columns `kQueries` queries of an `LseDeltaTile`, from `first` on. Call
/// `probabilities` and then `gradients`. The GEMM of dP may still be running during the
/// first. If `kFolded`, the GEMMs have added their `LseDeltaOperand`.
template <ScoreOptions kOptions, int kQueries, bool kFolded = false>
class ScoreGradient {
 public:
  using Rules = ScoreRules<kOptions, kQueries, true>;
  static constexpr int kCount = Rules::kCount;
  static constexpr bool kNeedsDpFirst = !kOptions.program.has_unit_derivative();

  RAPT_INLINE ScoreGradient(const Rules& rules, const LseDeltaTile& tile, bool shifted,
                            int first = 0)
      : rules_(rules),
        lse_delta_(ptx::shared_address(&tile) + 4 * (first + ptx::lane_here() % 4 * 4)),
        shifted_(shifted) {}

  /// Leaves the probabilities, before dropout, in `scores`.
  RAPT_INLINE void probabilities(float (&scores)[kCount], const BiasTile& bias,
                                 float scale_log2) const {
    rules_.apply(scores, bias);
    exponentials(scores, scale_log2);
  }

  /// The same, with the slots that a `LookupGradients` wants.
  template <class Lookups>
  RAPT_INLINE void probabilities(float (&scores)[kCount], const BiasTile& bias, float scale_log2,
                                 Lookups& lookups) const {
    static_assert(!kNeedsDpFirst);
    rules_.template apply<Lookups::kVariable>(
        scores, bias, [&](int i, float, int slot) { lookups.note(i, slot); });
    exponentials(scores, scale_log2);
  }

  /// The same, for a kernel that goes on to `gradients`. If it needs dP, it calls `wait_for_dp()`
  /// as late as it can.
  template <class WaitForDp>
  RAPT_INLINE void probabilities(float (&scores)[kCount], float (&dp)[kCount], const BiasTile& bias,
                                 float scale_log2, WaitForDp wait_for_dp) const {
    // Multiplying the program's derivative into dP at once saves keeping a third fragment.
    bool has_dp = false;
    rules_.apply(
        scores, bias, [&](int i, float factor, int) __attribute__((always_inline)) {
          if (i == 0 && !has_dp) {
            wait_for_dp();
            subtract_delta(dp);
            has_dp = true;
          }
          dp[i] *= factor;
        });
    exponentials(scores, scale_log2);
  }

  /// The probabilities after dropout, as dV needs them.
  RAPT_INLINE void pack_kept(const float (&probabilities)[kCount], u32 (&kept)[kCount / 2]) const {
    pack_fragment<kOptions.type>(probabilities, kept);
    rules_.drop(kept);
  }

  /// Leaves the gradient of q . k, without the scale, in `dp`.
  RAPT_INLINE void gradients(const float (&probabilities)[kCount], float (&dp)[kCount]) const {
    if constexpr (!kNeedsDpFirst) subtract_delta(dp);
#pragma unroll
    for (int i = 0; i < kCount; ++i) dp[i] = Rules::times(probabilities[i], dp[i]);
  }

 private:
  /// The byte at which each array of `LseDeltaTile` starts.
  enum Array : u32 { kOffsets = 0, kShifts = sizeof(LseDeltaTile::offset), kDeltas = 2 * kShifts };

  /// One of those arrays, for this lane's queries. `lse_delta_index` makes four adjacent.
  struct Columns {
    ptx::Words fours[kQueries / 16];

    /// The value for the query of register `i`.
    RAPT_INLINE float operator[](int i) const {
      return __uint_as_float(fours[i / 8].word[i / 4 % 2 * 2 + i % 2]);
    }
  };

  [[nodiscard]] RAPT_INLINE Columns columns(Array array) const {
    Columns loaded;
#pragma unroll
    for (int i = 0; i < kQueries / 16; ++i) {
      loaded.fours[i] = ptx::ld_shared_v4(lse_delta_ + array + 64 * i);
    }
    return loaded;
  }

  RAPT_INLINE void exponentials(float (&scores)[kCount], float scale_log2) const {
    float factor = scale_log2;
    if (shifted_) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (half_of(i) == 1) continue;
        const u32 query = lse_delta_ + 64 * (i / 8) + 4 * (i / 4 % 2 * 2 + i % 2);
        const RowStats stats{__uint_as_float(ptx::ld_shared(query + kShifts)),
                             __uint_as_float(ptx::ld_shared(query + kOffsets))};
#pragma unroll
        for (int j = i; j < i + 4; j += 2) {
          scores[j] = shifted_score(scores[j], stats, scale_log2);
          if constexpr (kFolded) scores[j] = fmaf(scores[j], scale_log2, -stats.offset);
        }
      }
      if constexpr (kFolded) factor = 1;
    }
    if constexpr (kFolded) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) scores[i] = ptx::ex2(scores[i] * factor);
    } else {
      const Columns offsets = columns(kOffsets);
#pragma unroll
      for (int i = 0; i < kCount; ++i) scores[i] = ptx::ex2(fmaf(scores[i], factor, -offsets[i]));
    }
  }

  RAPT_INLINE void subtract_delta(float (&dp)[kCount]) const {
    if constexpr (!kFolded) {
      const Columns deltas = columns(kDeltas);
      rules_.subtract_delta(dp, [&](int i) { return deltas[i]; });
    }
  }

  const Rules& rules_;
  u32 lse_delta_;  ///< In shared memory, moved on to this lane's first query.
  bool shifted_;
};

/// Turns scores, their rules applied, into probabilities. The fragment's rows are queries, and
/// `stats` are those of the lane's two.
template <int kCount>
RAPT_INLINE void to_probabilities(float (&scores)[kCount], const RowStats (&stats)[2],
                                  float scale_log2) {
  if (ptx::any(stats[0].shift != 0 || stats[1].shift != 0)) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      scores[i] = shifted_score(scores[i], stats[half_of(i)], scale_log2);
    }
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    scores[i] = ptx::ex2(fmaf(scores[i], scale_log2, -stats[half_of(i)].offset));
  }
}

/// For a fragment whose rows are queries: the LSE and delta of a lane's two.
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

  template <int kCount>
  RAPT_INLINE void exponentials(float (&scores)[kCount], float scale_log2) const {
    to_probabilities(scores, stats_, scale_log2);
  }

  /// Leaves the probabilities, before dropout, in `scores`, and dS, without the scale, in `dp`.
  template <class Rules, int kCount>
  RAPT_INLINE void gradients(const Rules& rules, float (&scores)[kCount], float (&dp)[kCount],
                             float scale_log2) const {
    subtract_delta(rules, dp);
    rules.apply(scores, {}, [&](int i, float factor, int) { dp[i] *= factor; });
    exponentials(scores, scale_log2);
#pragma unroll
    for (int i = 0; i < kCount; ++i) dp[i] = rules.times(scores[i], dp[i]);
  }

  [[nodiscard]] RAPT_INLINE bool exists(int half) const { return exists_[half]; }

 private:
  RowStats stats_[2];
  float delta_[2];
  bool exists_[2];
};

}  // namespace rapt::cuda
