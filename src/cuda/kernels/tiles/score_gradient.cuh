// The elementwise heart of backward: from a transposed fragment of q.k and dO.v to P and dS.
#pragma once

#include "cuda/kernels/tiles/row_stats.cuh"
#include "cuda/kernels/tiles/scores.cuh"

namespace rapt::cuda {

/// Rows are keys, and columns `kQueries` of the record's queries, from `first` on. Call
/// `probabilities` and then `gradients`. The first needs dO.v only under a softcap, so otherwise
/// that product can still be running.
template <ScoreOptions kOptions, int kQueries>
class ScoreGradient {
 public:
  using Rules = ScoreRules<kOptions, kQueries, true>;
  static constexpr int kCount = Rules::kCount;

  RAPT_INLINE ScoreGradient(const Rules& rules, const QueryRecord& record, bool shifted,
                            int first = 0)
      : rules_(rules),
        record_(record),
        first_(first + ptx::lane_here() % 4 * 4),
        shifted_(shifted) {}

  /// Leaves the probabilities, before dropout, in `scores`.
  RAPT_INLINE void probabilities(float (&scores)[kCount], const BiasTile& bias,
                                 float to_exponent) const {
    rules_.apply(scores, bias);
    exponentials(scores, to_exponent);
  }

  /// The same, for a kernel that goes on to `gradients`.
  RAPT_INLINE void probabilities(float (&scores)[kCount], float (&dp)[kCount], const BiasTile& bias,
                                 float to_exponent) const {
    // Folding the cap's slope into dP at once saves keeping a third fragment.
    if constexpr (kOptions.softcap) centre(dp);
    rules_.apply(scores, bias, [&](int i, float slope) { dp[i] *= slope; });
    exponentials(scores, to_exponent);
  }

  /// The probabilities after dropout, as dV needs them.
  RAPT_INLINE void pack_kept(const float (&probabilities)[kCount], u32 (&kept)[kCount / 2]) const {
    pack_fragment<kOptions.type>(probabilities, kept);
    rules_.drop(kept);
  }

  /// Leaves the gradient of the products, short of the scale, in `dp`.
  RAPT_INLINE void gradients(const float (&probabilities)[kCount], float (&dp)[kCount]) const {
    if constexpr (!kOptions.softcap) centre(dp);
#pragma unroll
    for (int i = 0; i < kCount; ++i) dp[i] *= probabilities[i];
  }

 private:
  /// The value for the query of register `i`. The loads of a lane's four queries in 16 merge into
  /// one, since `record_slot` puts them side by side.
  [[nodiscard]] RAPT_INLINE float of(const float (&values)[QueryRecord::kQueries], int i) const {
    const auto& four = reinterpret_cast<const ptx::Words*>(values + first_)[i / 8 * 4];
    const ptx::Words loaded = four;
    return __uint_as_float(loaded.word[i / 4 % 2 * 2 + i % 2]);
  }

  RAPT_INLINE void exponentials(float (&scores)[kCount], float to_exponent) const {
    if (shifted_) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        scores[i] =
            shifted_score(scores[i], {of(record_.shift, i), of(record_.offset, i)}, to_exponent);
      }
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      scores[i] = ptx::ex2(fmaf(scores[i], to_exponent, -of(record_.offset, i)));
  }

  RAPT_INLINE void centre(float (&dp)[kCount]) const {
    rules_.centre(dp, [&](int i) { return of(record_.delta, i); });
  }

  const Rules& rules_;
  const QueryRecord& record_;
  int first_;  ///< The slot of this lane's first query.
  bool shifted_;
};

}  // namespace rapt::cuda
