// Recomputes the softmax in the backward kernels, from whole rows of scores.
//
// Each warpgroup sums over its own keys. If there are two, they exchange their sums in shared
// memory and combine them. They cannot use `Combiner`, whose factors are for a rounded row maximum.
#pragma once

#include "cuda/families/short/warp_tile.cuh"
#include "cuda/kernels/tiles/residual.cuh"
#include "cuda/kernels/tiles/row_stats.cuh"

namespace rapt::cuda::short_keys {

/// What dS = `factor` P (dP - `delta`) needs of a row, where P is not yet normalised.
struct RowFactors {
  float factor;
  float delta;
};

/// A caller who merges results over several blocks of keys, as in ring attention, passes the merged
/// O and LSE, which these keys do not determine. One who differentiates the LSE passes dLSE.
RAPT_INLINE bool has_given_rows(const BackwardParams& params) {
  return params.lse.present || params.dlse.present;
}

RAPT_INLINE GivenRow& given_row(int query) {
  return ptx::shared_object<GivenRow>(ptx::dynamic_shared() + kShared.given +
                                      query * sizeof(GivenRow));
}

/// Fills in `given_row`, a thread for each. The CTA must synchronise before it reads them.
RAPT_INLINE void read_given_rows(const BackwardParams& params, const Sequence& sequence,
                                 QueryTile q_tile) {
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
      const u8* const residual = params.residual.at<u8>(element(params.residual));
#pragma unroll 2
      for (int column = 0; column < kConfig.value_dim; column += 8) {
        const ptx::Words a = ptx::ld_global_v4(out + column);
        const ptx::Words b = ptx::ld_global_v4(dout + column);
        const ptx::Words bytes =
            params.residual.present ? load_eight_residuals(residual, column) : ptx::Words{};
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          float value = ptx::unpack<kType>(a.word[i / 2], i % 2);
          if (params.residual.present) value = with_residual<kType>(value, residual_of(bytes, i));
          row.delta = fmaf(value, ptx::unpack<kType>(b.word[i / 2], i % 2), row.delta);
        }
      }
    }
  }
  if (thread < kWarpgroupRows) given_row(thread) = row;
  __syncwarp();
}

/// A lane's two rows. Call `exponentiate` and `sum_dp`, synchronise the CTA, then `normalise`.
class RowSoftmax {
 public:
  /// `keys` are those that the sequence has from the warp's first on.
  RAPT_INLINE RowSoftmax(const BackwardParams& params, WarpTile warp, int keys)
      : params_(params), warp_(warp), keys_(keys) {}

  /// Turns scores into unnormalised probabilities. The maximum is subtracted before anything is
  /// rounded, so the largest is exactly 1, and a row that attends to one key gets the gradient 0.
  RAPT_INLINE void exponentiate(Scores& scores) {
    float max[4] = {scores[0], scores[1], scores[2], scores[3]};
    for_each_register(keys_, [&](int i) { max[i % 4] = fmaxf(max[i % 4], scores[i]); });
    sums_[0].max = max_across_row(fmaxf(max[0], max[1]));
    sums_[1].max = max_across_row(fmaxf(max[2], max[3]));
    sum_into(&RowSums::sum, [&](int i, float sum) {
      scores[i] = exp_below(scores[i], sums_[half_of(i)].max);
      return sum + scores[i];
    });
  }

  RAPT_INLINE void sum_dp(const Scores& p, const Scores& dp) {
    sum_into(&RowSums::sum_p_dp, [&](int i, float sum) { return fmaf(p[i], dp[i], sum); });
    if constexpr (kConfig.warpgroups > 1) {
      exchanged(warp_.group(), 0) = sums_[0];
      exchanged(warp_.group(), 1) = sums_[1];
    }
  }

  /// Leaves P in `p` and dS in `dp`. Calls `done(first register)` after each chunk.
  template <class Done>
  RAPT_INLINE void normalise(Scores& p, Scores& dp, Done done) const {
    const RowFactors rows[2] = {factors(0), factors(1)};
    for_each_chunk(keys_, [&](int first) {
#pragma unroll
      for (int j = 0; j < kChunk; ++j) {
        const int i = first + j;
        p[i] *= rows[half_of(i)].factor;
        dp[i] = p[i] * (dp[i] - rows[half_of(i)].delta);
      }
      done(first);
    });
  }

 private:
  [[nodiscard]] RAPT_INLINE RowFactors factors(int half) const {
    const RowSums& own = sums_[half];
    RowSums all = own;
    float own_factor = 1;
    if constexpr (kConfig.warpgroups > 1) {
      const RowSums other = exchanged(1 - warp_.group(), half);
      all.max = fmaxf(own.max, other.max);
      own_factor = exp_below(own.max, all.max);
      const float other_factor = exp_below(other.max, all.max);
      all.sum = fmaf(own.sum, own_factor, other.sum * other_factor);
      all.sum_p_dp = fmaf(own.sum_p_dp, own_factor, other.sum_p_dp * other_factor);
    }
    const float inverse = ptx::rcp(all.sum);
    RowFactors row{own_factor * inverse, all.sum_p_dp * inverse};
    if (has_given_rows(params_)) {
      const GivenRow given = given_row(warp_.query(half));
      if (params_.lse.present) {
        // More keys can only lower a probability, however the LSE was rounded. A NaN must stay.
        const float exponent =
            fmaf(own.max - given.shift, params_.scores.scale_log2, -given.offset);
        row = {min(ptx::ex2(exponent), row.factor), 0};
      }
      row.delta += given.delta;
    }
    // A row that sees nothing has no gradient, whatever arrives for its LSE of -inf.
    return all.sum == 0 ? RowFactors{0, 0} : row;
  }

  /// A row that sees nothing has no maximum to subtract.
  [[nodiscard]] RAPT_INLINE float exp_below(float score, float max) const {
    return ptx::ex2((score - (max == -kInfinity ? 0 : max)) * params_.scores.scale_log2);
  }

  /// `add(i, sum)` returns `sum` with the term of register `i` added.
  template <class Add>
  RAPT_INLINE void sum_into(float RowSums::*field, Add add) {
    float own[2] = {-0.0F, -0.0F};  // Adding to this is free.
    for_each_register(keys_, [&](int i) { own[half_of(i)] = add(i, own[half_of(i)]); });
#pragma unroll
    for (int half = 0; half < 2; ++half) sums_[half].*field = sum_across_row(own[half]);
  }

  [[nodiscard]] RAPT_INLINE RowSums& exchanged(int group, int half) const {
    const int row = group * kWarpgroupRows + warp_.query(half);
    return ptx::shared_object<RowSums>(ptx::dynamic_shared() + kShared.sums +
                                       row * sizeof(RowSums));
  }

  const BackwardParams& params_;
  WarpTile warp_;
  int keys_;
  RowSums sums_[2];
};

}  // namespace rapt::cuda::short_keys
