// The softmax of a step of the backward kernel, done again from whole rows of scores.
//
// Each warpgroup sums over its own keys. If there are two, they swap their sums in shared memory.
#pragma once

#include "cuda/families/short/given_rows.cuh"

namespace rapt::cuda::short_keys {

/// A lane's two rows. Call `weigh` and `sum_dp`, synchronise the block, and then ask for `terms`.
template <BackwardConfig kConfig>
class WholeRows {
 public:
  /// `keys` are those that the sequence has from the warp's first on.
  RAPT_INLINE WholeRows(const ScoreParams& params, Seat<kConfig> seat, int keys)
      : params_(params), seat_(seat), keys_(keys) {}

  /// Turns scores into weights. The maximum is subtracted before anything is rounded, so the
  /// largest weighs exactly 1, and a row that attends to one key gets the gradient 0.
  template <int kCount>
  RAPT_INLINE void weigh(float (&scores)[kCount]) {
    float max[4] = {scores[0], scores[1], scores[2], scores[3]};
    Own::for_each_register(keys_, [&](int i) { max[i % 4] = fmaxf(max[i % 4], scores[i]); });
    sums_[0].max = max_across_row(fmaxf(max[0], max[1]));
    sums_[1].max = max_across_row(fmaxf(max[2], max[3]));
    sum_into(&RowSums::weight, [&](int i, float sum) {
      scores[i] = weight(scores[i], sums_[half_of(i)].max);
      return sum + scores[i];
    });
  }

  template <int kCount>
  RAPT_INLINE void sum_dp(const float (&weights)[kCount], const float (&dp)[kCount]) {
    sum_into(&RowSums::weighted_dp, [&](int i, float sum) { return fmaf(weights[i], dp[i], sum); });
    if constexpr (kSwaps) {
      swapped(seat_.group(), 0) = sums_[0];
      swapped(seat_.group(), 1) = sums_[1];
    }
  }

  [[nodiscard]] RAPT_INLINE RowTerms terms(int half, const GivenRows<kConfig>& given) const {
    const RowSums& own = sums_[half];
    RowSums all = own;
    float own_share = 1;
    if constexpr (kSwaps) {
      const RowSums other = swapped(1 - seat_.group(), half);
      all.max = fmaxf(own.max, other.max);
      own_share = weight(own.max, all.max);
      const float other_share = weight(other.max, all.max);
      all.weight = fmaf(own.weight, own_share, other.weight * other_share);
      all.weighted_dp = fmaf(own.weighted_dp, own_share, other.weighted_dp * other_share);
    }
    const float inverse = ptx::rcp(all.weight);
    RowTerms row{own_share * inverse, all.weighted_dp * inverse};
    if (given.any()) given.amend(row, seat_.query(half), own.max);
    // A row that sees nothing has no gradient, whatever arrives for its LSE of -inf.
    return all.weight == 0 ? RowTerms{0, 0} : row;
  }

 private:
  using Own = Seat<kConfig>;
  static constexpr bool kSwaps = kConfig.warpgroups > 1;
  static constexpr u32 kSums = kConfig.shared_map().sums;

  /// A row that sees nothing has no maximum to subtract.
  static RAPT_INLINE float finite_max(float max) { return max == -kInfinity ? 0 : max; }

  [[nodiscard]] RAPT_INLINE float weight(float score, float max) const {
    return ptx::ex2((score - finite_max(max)) * params_.scale_log2);
  }

  /// `add(i, sum)` returns `sum` with the term of register `i` added.
  template <class Add>
  RAPT_INLINE void sum_into(float RowSums::*field, Add add) {
    float parts[2] = {-0.0F, -0.0F};  // Adding to this is free.
    Own::for_each_register(keys_, [&](int i) { parts[half_of(i)] = add(i, parts[half_of(i)]); });
#pragma unroll
    for (int half = 0; half < 2; ++half) sums_[half].*field = sum_across_row(parts[half]);
  }

  [[nodiscard]] RAPT_INLINE RowSums& swapped(int group, int half) const {
    return ptx::shared_object<RowSums>(ptx::dynamic_shared() + kSums +
                                       (group * kWarpgroupRows + seat_.query(half)) *
                                           sizeof(RowSums));
  }

  const ScoreParams& params_;
  Own seat_;
  int keys_;
  RowSums sums_[2];
};

}  // namespace rapt::cuda::short_keys
