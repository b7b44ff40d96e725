// Recomputes the softmax in the backward kernel, from whole rows of scores.
//
// Each warpgroup sums over its own keys. If there are two, they exchange their sums in shared
// memory and combine them. They cannot use `Combiner`, whose factors are for a rounded row maximum.
#pragma once

#include "cuda/families/short/loader.cuh"
#include "cuda/families/short/warp_tile.cuh"

namespace rapt::cuda::short_keys {

/// What dS = `factor` P (dP - `delta`) needs of a row, where P is not yet normalised.
struct RowFactors {
  float factor;
  float delta;
};

/// What the caller may give. One who merges results over several blocks of keys passes the merged
/// output and LSE, which these keys do not determine. One who differentiates the LSE passes dLSE.
template <BackwardConfig kConfig>
class GivenRows {
 public:
  explicit RAPT_INLINE GivenRows(const BackwardParams& params) : params_(params) {}

  [[nodiscard]] RAPT_INLINE bool any() const { return params_.lse.present || params_.dlse.present; }

  /// Reads the rows into shared memory, a thread for each. The CTA must synchronise before `apply`.
  RAPT_INLINE void read(const Sequence& sequence, QueryTile q_tile, u32 iteration) const {
    const BackwardParams& params = reread(params_, iteration);
    const int thread = ptx::thread_here();
    const auto element = [&](const Strided& tensor) {
      return tensor.offset(sequence.batch, q_tile.head, sequence.q_start + q_tile.row + thread);
    };
    GivenRow row{0, kInfinity, 0};
    if (thread < min(kWarpgroupRows, sequence.q_rows - q_tile.row)) {
      if (params.dlse.present) row.delta = -*params.dlse.at<float>(element(params.dlse));
      if (params.lse.present) {
        const u16* const out = params.out.at<u16>(element(params.out));
        const u16* const dout = params.dout.layout.at<u16>(element(params.dout.layout));
        const RowStats stats = given_stats<kType, kConfig.value_dim>(
            LseTerms::load(params.lse.at<float>(element(params.lse)), params.lse.column),
            params.scores.scale_log2, reinterpret_cast<const u32*>(dout), row.delta);
        row.shift = stats.shift;
        row.offset = stats.offset;
#pragma unroll 4
        for (int column = 0; column < kConfig.value_dim; column += 8) {
          row.delta =
              dot(ptx::ld_global_v4(out + column), ptx::ld_global_v4(dout + column), row.delta);
        }
      }
    }
    if (thread < kWarpgroupRows) given(thread) = row;
    __syncwarp();
  }

  /// Corrects `row`, which was computed from this kernel's keys alone, with maximum `max`.
  RAPT_INLINE void apply(RowFactors& row, int query, float max) const {
    const GivenRow known = given(query);
    if (params_.lse.present) {
      // More keys can only lower a probability, however the LSE was rounded. A NaN must stay.
      const float exponent = fmaf(max - known.shift, params_.scores.scale_log2, -known.offset);
      row = {min(ptx::ex2(exponent), row.factor), 0};
    }
    row.delta += known.delta;
  }

 private:
  static constexpr Scalar kType = kConfig.scores.type;
  static constexpr u32 kGiven = kConfig.shared_map().given;

  static RAPT_INLINE float dot(const ptx::Words& a, const ptx::Words& b, float sum) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      sum = fmaf(ptx::unpack<kType>(a.word[i / 2], i % 2), ptx::unpack<kType>(b.word[i / 2], i % 2),
                 sum);
    }
    return sum;
  }

  static RAPT_INLINE GivenRow& given(int query) {
    return ptx::shared_object<GivenRow>(ptx::dynamic_shared() + kGiven + query * sizeof(GivenRow));
  }

  const BackwardParams& params_;
};

/// A lane's two rows. Call `exponentiate` and `sum_dp`, synchronise the CTA, then call `factors`.
template <BackwardConfig kConfig>
class RowSoftmax {
 public:
  /// `keys` are those that the sequence has from the warp's first on.
  RAPT_INLINE RowSoftmax(const ScoreParams& params, WarpTile<kConfig> warp, int keys)
      : params_(params), warp_(warp), keys_(keys) {}

  /// Turns scores into unnormalised probabilities. The maximum is subtracted before anything is
  /// rounded, so the largest is exactly 1, and a row that attends to one key gets the gradient 0.
  template <int kCount>
  RAPT_INLINE void exponentiate(float (&scores)[kCount]) {
    float max[4] = {scores[0], scores[1], scores[2], scores[3]};
    Warp::for_each_register(keys_, [&](int i) { max[i % 4] = fmaxf(max[i % 4], scores[i]); });
    sums_[0].max = max_across_row(fmaxf(max[0], max[1]));
    sums_[1].max = max_across_row(fmaxf(max[2], max[3]));
    sum_into(&RowSums::sum, [&](int i, float sum) {
      scores[i] = exp_below(scores[i], sums_[half_of(i)].max);
      return sum + scores[i];
    });
  }

  template <int kCount>
  RAPT_INLINE void sum_dp(const float (&p)[kCount], const float (&dp)[kCount]) {
    sum_into(&RowSums::sum_p_dp, [&](int i, float sum) { return fmaf(p[i], dp[i], sum); });
    if constexpr (kExchanges) {
      exchanged(warp_.group(), 0) = sums_[0];
      exchanged(warp_.group(), 1) = sums_[1];
    }
  }

  [[nodiscard]] RAPT_INLINE RowFactors factors(int half, const GivenRows<kConfig>& given) const {
    const RowSums& own = sums_[half];
    RowSums all = own;
    float own_factor = 1;
    if constexpr (kExchanges) {
      const RowSums other = exchanged(1 - warp_.group(), half);
      all.max = fmaxf(own.max, other.max);
      own_factor = exp_below(own.max, all.max);
      const float other_factor = exp_below(other.max, all.max);
      all.sum = fmaf(own.sum, own_factor, other.sum * other_factor);
      all.sum_p_dp = fmaf(own.sum_p_dp, own_factor, other.sum_p_dp * other_factor);
    }
    const float inverse = ptx::rcp(all.sum);
    RowFactors row{own_factor * inverse, all.sum_p_dp * inverse};
    if (given.any()) given.apply(row, warp_.query(half), own.max);
    // A row that sees nothing has no gradient, whatever arrives for its LSE of -inf.
    return all.sum == 0 ? RowFactors{0, 0} : row;
  }

 private:
  using Warp = WarpTile<kConfig>;
  static constexpr bool kExchanges = kConfig.warpgroups > 1;
  static constexpr u32 kSums = kConfig.shared_map().sums;

  /// A row that sees nothing has no maximum to subtract.
  static RAPT_INLINE float finite_max(float max) { return max == -kInfinity ? 0 : max; }

  [[nodiscard]] RAPT_INLINE float exp_below(float score, float max) const {
    return ptx::ex2((score - finite_max(max)) * params_.scale_log2);
  }

  /// `add(i, sum)` returns `sum` with the term of register `i` added.
  template <class Add>
  RAPT_INLINE void sum_into(float RowSums::*field, Add add) {
    float own[2] = {-0.0F, -0.0F};  // Adding to this is free.
    Warp::for_each_register(keys_, [&](int i) { own[half_of(i)] = add(i, own[half_of(i)]); });
#pragma unroll
    for (int half = 0; half < 2; ++half) sums_[half].*field = sum_across_row(own[half]);
  }

  [[nodiscard]] RAPT_INLINE RowSums& exchanged(int group, int half) const {
    return ptx::shared_object<RowSums>(ptx::dynamic_shared() + kSums +
                                       (group * kWarpgroupRows + warp_.query(half)) *
                                           sizeof(RowSums));
  }

  const ScoreParams& params_;
  Warp warp_;
  int keys_;
  RowSums sums_[2];
};

}  // namespace rapt::cuda::short_keys
