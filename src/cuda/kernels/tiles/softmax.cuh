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

  // These two never speculate, and leave the probabilities in `scores`, in float32.

  template <int kCount>
  RAPT_INLINE void only_tile(float (&scores)[kCount], float scale_log2) {
    update_row_max(scores, scale_log2);
    exponentiate_in_place(scores, scale_log2);
  }

  template <int kCount, int kOutCount>
  RAPT_INLINE void exact_tile(float (&scores)[kCount], float (&out)[kOutCount], float scale_log2) {
    update_row_max(scores, out, scale_log2);
    exponentiate_in_place(scores, scale_log2);
  }

  [[nodiscard]] RAPT_INLINE bool may_speculate() const { return state_ < 2 * kFailure; }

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
  static constexpr int kSpareRoom = 24;  ///< In log2, as `kHeadroom` is.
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
    if (!has_room()) return {max, scaled_sum / kScale, scaled_sum};
    const float least_offset = stats_for_max<kType>(max, scale_log2).offset + kHeadroom<kType>;
    const float room = (half == 0 ? offset_[0] : offset_[1]) - least_offset;
    return {max, scaled_sum / kScale * ptx::ex2(room), scaled_sum};
  }

  [[nodiscard]] RAPT_INLINE bool needs_row_max() const { return (state_ & kNeedsRowMax) != 0; }
  RAPT_INLINE void note_failure() {
    state_ = (state_ + (may_speculate() ? kFailure : 0)) | kNeedsRowMax;
  }
  [[nodiscard]] RAPT_INLINE bool has_failed() const { return (state_ & 3 * kFailure) != 0; }

  /// Whether some row's offset is further above its maximum than `kHeadroom`.
  [[nodiscard]] RAPT_INLINE bool has_room() const {
    return kHeadroom<kType> != 0 && (state_ & kHasRoom) != 0;
  }
  /// Whether all have `kSpareRoom` more than they need.
  [[nodiscard]] RAPT_INLINE bool has_spare_room() const {
    return kHeadroom<kType> != 0 && (state_ & kHasSpareRoom) != 0;
  }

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
    state_ = (state_ & 3 * kFailure) | (special ? kNeedsRowMax : 0);
  }

  /// The same after the first tile. Returns the factors by which it rescaled the two rows.
  template <int kCount, int kOutCount>
  RAPT_INLINE float2 update_row_max(float (&scores)[kCount], float (&out)[kOutCount],
                                    float scale_log2, bool wants_spare_room = false) {
    const float before[2] = {max_[0], max_[1]};
    const float offset_before[2] = {offset_[0], offset_[1]};
    const bool had_room = has_room();
    update_row_max(scores, scale_log2);
    if (!ptx::any((max_[0] != before[0]) | (max_[1] != before[1]) | had_room | is_full(sum_)))
      return {1, 1};
    // From the offsets as they were rounded, so that no error builds up over many updates.
    const auto factor_of = [&](int half) {
      const auto shift = [&](float max) { return stats_for_max<kType>(max, scale_log2).shift; };
      const float change = rescale_exponent({shift(before[half]), offset_before[half]},
                                            {shift(max_[half]), offset_[half]}, scale_log2);
      return ptx::ex2(before[half] == -kInfinity ? 0 : change);
    };
    if constexpr (kHeadroom<kType> != 0) {
      const float sums[2] = {sum_[0] * factor_of(0), sum_[1] * factor_of(1)};
      if (ptx::any(is_full(sums))) make_room(sums);
      if (wants_spare_room && !needs_row_max())
        take_spare_room(out, fminf(factor_of(0), factor_of(1)));
    }
    const float factor[2] = {factor_of(0), factor_of(1)};
    sum_[0] *= factor[0];
    sum_[1] *= factor[1];
#pragma unroll
    for (int i = 0; i < kOutCount; ++i) out[i] *= factor[half_of(i)];
    return {factor[0], factor[1]};
  }

  float max_[2] = {-kInfinity, -kInfinity};  ///< As of the last update.
  float sum_[2] = {};                        ///< Over this lane's columns.

 private:
  template <int kCount>
  RAPT_INLINE void exponentiate_in_place(float (&scores)[kCount], float scale_log2) {
    float tile_sum[2] = {};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      scores[i] = ptx::ex2(exponent(scores[i], half_of(i), scale_log2));
      tile_sum[half_of(i)] += scores[i];
    }
    add_to_sums(tile_sum);
  }

  /// Raises the offsets until the maximum is next updated, so that later scores can rise that much
  /// further. It does nothing if that could take digits from a tiny `out` times `factor`.
  template <int kOutCount>
  RAPT_INLINE void take_spare_room(const float (&out)[kOutCount], float factor) {
    float least = kInfinity;
#pragma unroll
    for (const float each : out) least = fminf(least, fabsf(each));
    if (ptx::any(least * factor < 0x1p-80F)) return;
    offset_[0] += kSpareRoom;
    offset_[1] += kSpareRoom;
    state_ |= kHasRoom | kHasSpareRoom;
  }

  /// Raises the offset of a row that is full, until its fullest lane has a sum of about 2^-8.
  RAPT_INLINE void make_room(const float (&lane_sums)[2]) {
    // No number of keys needs more. Speculation can, and stops until the maximum has caught up.
    constexpr float kMostRoom = 48;
    state_ |= kHasRoom;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float sum = max_across_row(lane_sums[half]);
      const float room = sum > kFullLaneSum ? floorf(ptx::lg2(sum)) + 8 : 0;
      offset_[half] += room;
      if (ptx::any(room > kMostRoom)) state_ |= kNeedsRowMax;
    }
  }

  // `state_` is warp-uniform. It counts failed speculations, up to two, just below the flag that
  // also forbids them, so that `may_speculate` is a single comparison.
  static constexpr u32 kHasRoom = 1;
  static constexpr u32 kHasSpareRoom = 2;
  static constexpr u32 kFailure = 4;
  /// The last try failed, or `adopt_row_max` returned true.
  static constexpr u32 kNeedsRowMax = 16;

  float offset_[2] = {};
  u32 state_ = kNeedsRowMax;
};

}  // namespace rapt::cuda
