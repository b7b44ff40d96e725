// Online softmax for the two rows that a lane has in a fragment, speculating on the row maximum.
//
// FlashAttention finds each tile's row maximum, and rescales O and the row sum when it grows. But
// any value that keeps the exponentials in range gives the same softmax. FlashAttention-4's lazy
// rescaling uses that to skip the rescaling until the maximum has grown by 8 in log2, though it
// still computes every tile's maximum to find out. The speculative softmax, which is new here,
// skips the maximum and its shuffles too. It exponentiates against the maximum that it has, and
// checks the row sums, which are needed anyway. If one is too large, the scores are still in
// registers, and the tile is redone with its true maximum. After two such failures a warp stops
// speculating for this work tile, which bounds the waste where scores keep climbing.
//
// Probabilities are unnormalised. In bfloat16 they are scaled so that a row's sum stays under 1,
// and O therefore under the largest value: at first by `kHeadroom`, and further if the sum fills
// that. The sums in `RowTotals` are not scaled.
#pragma once

#include "cuda/kernels/tiles/row_stats.cuh"

namespace rapt::cuda {

template <int kCount>
RAPT_INLINE float row_max(const float (&scores)[kCount], int half) {
  float own[2] = {scores[2 * half], scores[2 * half + 1]};
#pragma unroll
  for (int i = 4; i < kCount; ++i) {
    if (half_of(i) == half) own[i % 2] = fmaxf(own[i % 2], scores[i]);
  }
  return max_across_row(fmaxf(own[0], own[1]));
}

/// Sets the `offset` that gives the score `max` a probability of 1, and subtracts any shift (see
/// `RowStats`) from the scores. Returns whether some row of the warp has a shift, or no key yet.
template <Scalar kType, int kCount>
RAPT_INLINE bool adopt_row_max(const float (&max)[2], float (&offset)[2], float (&scores)[kCount],
                               float scale_log2) {
  float shift[2];
  bool special = false;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const RowStats stats = stats_for_max<kType>(max[half], scale_log2);
    offset[half] = stats.offset;
    shift[half] = stats.shift;
    special |= stats.shift != 0 || max[half] == -kInfinity;
  }
  special = ptx::any(special);
  if (special) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) scores[i] -= shift[half_of(i)];
  }
  return special;
}

template <Scalar kType>
class OnlineSoftmax {
 public:
  // These two turn a tile's scores into probabilities, packed as the A operand of P V.

  template <int kCount>
  RAPT_INLINE void first_tile(float (&scores)[kCount], u32 (&probs)[kCount / 2], float scale_log2) {
    update_row_max(scores, scale_log2);
    exponentiate(scores, probs, sum_, scale_log2);
  }

  /// Rescales `out`, the earlier tiles' P V, if the row maximum is updated.
  template <int kCount, int kOutCount>
  RAPT_INLINE void next_tile(float (&scores)[kCount], u32 (&probs)[kCount / 2],
                             float (&out)[kOutCount], float scale_log2) {
    float tile_sum[2];
    bool exact = !may_speculate();
#pragma unroll 1
    while (true) {
      if (exact) update_row_max(scores, out, scale_log2);
      exponentiate(scores, probs, tile_sum, scale_log2);
      const bool may_dominate = fmaxf(tile_sum[0], tile_sum[1]) > kDominance * kScale;
      if (exact || !ptx::any(may_dominate | is_full(sum_))) break;
      note_failure();
      exact = true;
    }
    add_to_sums(tile_sum);
  }

  /// Never speculates, and leaves the probabilities in `scores`, in float32.
  template <int kCount, int kOutCount>
  RAPT_INLINE void exact_tile(float (&scores)[kCount], float (&out)[kOutCount], float scale_log2) {
    update_row_max(scores, out, scale_log2);
    float tile_sum[2] = {};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      scores[i] = ptx::ex2(exponent(scores[i], half_of(i), scale_log2));
      tile_sum[half_of(i)] += scores[i];
    }
    add_to_sums(tile_sum);
  }

  [[nodiscard]] RAPT_INLINE bool may_speculate() const { return state_ <= kFailure; }

  // `half` is 0 for the lane's upper row and 1 for its lower. All lanes call these together.

  [[nodiscard]] RAPT_INLINE RowTotals totals(int half, float scale_log2) const {
    return totals_of(half, max_[half], sum_across_row(sum_[half]), scale_log2);
  }
  /// Both rows' totals in half the shuffles: even lanes pass 0, and odd lanes 1.
  [[nodiscard]] RAPT_INLINE RowTotals totals_by_parity(int half, float scale_log2) const {
    return totals_of(half, half == 0 ? max_[0] : max_[1], summed_by_parity(sum_, half), scale_log2);
  }

 protected:
  /// The probability of a score that equals the row maximum, until the row's sum is full.
  static constexpr float kScale = 1.0F / (1 << kHeadroom<kType>);
  /// Under a quarter by more than a tile adds, since four lanes share a row.
  static constexpr float kFullLaneSum = 31.0F / 128;
  /// A key that outweighs the rest of its row by more than this must become the row maximum. Its
  /// probability is then exact in 16 bits; a rounded one would spoil the row's small gradients.
  static constexpr float kDominance = 256;

  static RAPT_INLINE float summed_by_parity(const float (&own)[2], int half) {
    const float pair =
        (half == 0 ? own[0] : own[1]) + ptx::shfl_xor(half == 0 ? own[1] : own[0], 1);
    return pair + ptx::shfl_xor(pair, 2);
  }

  static RAPT_INLINE bool is_full(const float (&lane_sums)[2]) {
    return kHeadroom<kType> != 0 && fmaxf(lane_sums[0], lane_sums[1]) > kFullLaneSum;
  }

  [[nodiscard]] RAPT_INLINE RowTotals totals_of(int half, float max, float scaled_sum,
                                                float scale_log2) const {
    if constexpr (kHeadroom<kType> == 0) return {max, scaled_sum, scaled_sum};
    const float least_offset = stats_for_max<kType>(max, scale_log2).offset + kHeadroom<kType>;
    const float room = (half == 0 ? offset_[0] : offset_[1]) - least_offset;
    return {max, scaled_sum / kScale * ptx::ex2(room), scaled_sum};
  }

  [[nodiscard]] RAPT_INLINE bool needs_row_max() const { return (state_ & kNeedsRowMax) != 0; }
  RAPT_INLINE void require_row_max() { state_ |= kNeedsRowMax; }
  RAPT_INLINE void note_failure() { state_ = (state_ + kFailure) | kNeedsRowMax; }

  [[nodiscard]] RAPT_INLINE float exponent(float score, int half, float scale_log2) const {
    return fmaf(score, scale_log2, -offset_[half]);
  }

  template <int kCount>
  RAPT_INLINE void exponentiate(const float (&scores)[kCount], u32 (&probs)[kCount / 2],
                                float (&sums)[2], float scale_log2) const {
#pragma unroll
    for (int pair = 0; pair < kCount / 2; ++pair) {
      const int half = pair % 2;
      const float first = ptx::ex2(exponent(scores[2 * pair], half, scale_log2));
      const float second = ptx::ex2(exponent(scores[2 * pair + 1], half, scale_log2));
      sums[half] = pair < 2 ? first + second : sums[half] + (first + second);
      probs[pair] = ptx::pack<kType>(first, second);
    }
  }

  RAPT_INLINE void add_to_sums(const float (&tile_sum)[2]) {
    sum_[0] += tile_sum[0];
    sum_[1] += tile_sum[1];
  }

  template <int kCount>
  RAPT_INLINE void update_row_max(float (&scores)[kCount], float scale_log2) {
    max_[0] = fmaxf(max_[0], row_max(scores, 0));
    max_[1] = fmaxf(max_[1], row_max(scores, 1));
    const bool special = adopt_row_max<kType>(max_, offset_, scores, scale_log2);
    if constexpr (kHeadroom<kType> != 0) {
      offset_[0] += kHeadroom<kType>;
      offset_[1] += kHeadroom<kType>;
    }
    state_ = (state_ & ~kNeedsRowMax) | (special ? kNeedsRowMax : 0);
  }

  /// The same after the first tile. Returns the factors by which it rescaled the two rows.
  template <int kCount, int kOutCount>
  RAPT_INLINE float2 update_row_max(float (&scores)[kCount], float (&out)[kOutCount],
                                    float scale_log2) {
    const float before[2] = {max_[0], max_[1]};
    const float offset_before[2] = {offset_[0], offset_[1]};
    update_row_max(scores, scale_log2);
    const auto moved = [&](int half) {
      return (max_[half] != before[half]) |
             (kHeadroom<kType> != 0 && offset_[half] != offset_before[half]);
    };
    if (!ptx::any(moved(0) | moved(1) | is_full(sum_))) return {1, 1};
    float factor[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto shift = [&](float max) { return stats_for_max<kType>(max, scale_log2).shift; };
      const float change = rescale_exponent({shift(before[half]), offset_before[half]},
                                            {shift(max_[half]), offset_[half]}, scale_log2);
      factor[half] = ptx::ex2(before[half] == -kInfinity ? 0 : change);
    }
    if (ptx::any(is_full({sum_[0] * factor[0], sum_[1] * factor[1]}))) make_room(factor);
    sum_[0] *= factor[0];
    sum_[1] *= factor[1];
#pragma unroll
    for (int i = 0; i < kOutCount; ++i) out[i] *= factor[half_of(i)];
    return {factor[0], factor[1]};
  }

  float max_[2] = {-kInfinity, -kInfinity};  ///< As of the last update.
  float sum_[2] = {};                        ///< Over this lane's columns.

 private:
  /// Raises the offset of a row that `factor` would leave full, until its sum is about what one key
  /// gives, and lowers the factor to match.
  RAPT_INLINE void make_room(float (&factor)[2]) {
    // No number of keys needs more. Speculation can, and stops until the maximum has caught up.
    constexpr float kMostRoom = 32;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float sum = max_across_row(sum_[half] * factor[half]);
      const float room = sum > kFullLaneSum ? floorf(ptx::lg2(sum)) + kHeadroom<kType> : 0;
      offset_[half] += room;
      factor[half] *= ptx::ex2(-room);
      if (ptx::any(room > kMostRoom)) require_row_max();
    }
  }

  // `state_` is warp-uniform. It counts failed speculations, below one flag, so that
  // `may_speculate` is a single comparison.
  static constexpr u32 kFailure = 1;
  /// The last try failed, or `adopt_row_max` returned true.
  static constexpr u32 kNeedsRowMax = 4;

  float offset_[2] = {};
  u32 state_ = kNeedsRowMax;
};

}  // namespace rapt::cuda
