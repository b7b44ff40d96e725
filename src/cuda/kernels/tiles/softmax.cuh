// Softmax over tiles of keys, for the two rows that a lane has.
//
// Any reference point gives the same softmax; the running maximum only keeps the exponentials in
// range. So a tile first tries the reference it inherits, and skips the maximum, its shuffles and
// the rescaling of the output. The row sums, needed anyway, show whether that went well. If not,
// the scores are still intact: the tile is done again the careful way. After the second time so are
// all later ones, which bounds the waste on inputs whose scores keep climbing.
//
// Weights and the output are scaled by `kMaxProbability`. The sums that this class reports are not.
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

/// Sets the `offset` that gives the score `max` a weight of 1, and subtracts any shift from the
/// scores. Returns whether some row of the warp has a shift, or no reference at all.
template <Scalar kType, int kCount>
RAPT_INLINE bool adopt_row_max(const float (&max)[2], float (&offset)[2], float (&scores)[kCount],
                               float scale_log2) {
  float shift[2];
  bool unusual = false;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const RowStats reference = stats_for_max<kType>(max[half], scale_log2);
    offset[half] = reference.offset;
    shift[half] = reference.shift;
    unusual |= reference.shift != 0 || max[half] == -kInfinity;
  }
  unusual = ptx::any(unusual);
  if (unusual) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) scores[i] -= shift[half_of(i)];
  }
  return unusual;
}

template <Scalar kType>
class OnlineSoftmax {
 public:
  // Both of these turn a tile's scores into packed weights: unnormalised probabilities.

  template <int kCount>
  RAPT_INLINE void first_tile(float (&scores)[kCount], u32 (&weights)[kCount / 2],
                              float scale_log2) {
    update_row_max(scores, scale_log2);
    weigh(scores, weights, sum_, scale_log2);
  }

  /// Rescales `out`, the sum of the earlier tiles' weighted values, if the reference moves.
  template <int kCount, int kOutCount>
  RAPT_INLINE void next_tile(float (&scores)[kCount], u32 (&weights)[kCount / 2],
                             float (&out)[kOutCount], float scale_log2) {
    float tile_sum[2];
    bool careful = !may_speculate();
#pragma unroll 1
    while (true) {
      if (careful) update_row_max(scores, out, scale_log2);
      weigh(scores, weights, tile_sum, scale_log2);
      if (careful || !ptx::any(fmaxf(tile_sum[0], tile_sum[1]) > kDominance * kUnit)) break;
      note_failure();
      careful = true;
    }
    add(tile_sum);
  }

  /// Always careful, and leaves the weights in `scores`.
  template <int kCount, int kOutCount>
  RAPT_INLINE void exact_tile(float (&scores)[kCount], float (&out)[kOutCount], float scale_log2) {
    update_row_max(scores, out, scale_log2);
    float tile_sum[2] = {};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      scores[i] = ptx::ex2(exponent(scores[i], half_of(i), scale_log2));
      tile_sum[half_of(i)] += scores[i];
    }
    add(tile_sum);
  }

  /// Whether the next tile may try the reference as it is.
  [[nodiscard]] RAPT_INLINE bool may_speculate() const { return mood_ <= kFailure; }

  // A row's reference and its sum. All four lanes of the row call these.

  [[nodiscard]] RAPT_INLINE float max(int half) const { return max_[half]; }
  [[nodiscard]] RAPT_INLINE float sum(int half) const { return sum_across_row(sum_[half]) / kUnit; }
  /// The same in half the shuffles, where `half` is the lane's parity.
  [[nodiscard]] RAPT_INLINE float sum_by_parity(int half) const {
    return summed_by_parity(sum_, half) / kUnit;
  }
  /// What that row's output is divided by.
  static RAPT_INLINE float divisor_by_parity(int /*half*/, float sum) { return sum * kUnit; }

 protected:
  static constexpr float kUnit = kMaxProbability<kType>;
  /// A key that outweighs the rest of its row by more than this must get a weight of exactly
  /// `kUnit`, or its rounding would spoil the row's small gradients.
  static constexpr float kDominance = 256;

  static RAPT_INLINE float summed_by_parity(const float (&own)[2], int half) {
    const float pair =
        (half == 0 ? own[0] : own[1]) + ptx::shfl_xor(half == 0 ? own[1] : own[0], 1);
    return pair + ptx::shfl_xor(pair, 2);
  }

  [[nodiscard]] RAPT_INLINE bool unsettled() const { return (mood_ & kUnsettled) != 0; }
  RAPT_INLINE void note_failure() { mood_ = (mood_ + kFailure) | kUnsettled; }

  [[nodiscard]] RAPT_INLINE float exponent(float score, int half, float scale_log2) const {
    return fmaf(score, scale_log2, -offset_[half]);
  }

  template <int kCount>
  RAPT_INLINE void weigh(const float (&scores)[kCount], u32 (&weights)[kCount / 2],
                         float (&sums)[2], float scale_log2) const {
#pragma unroll
    for (int pair = 0; pair < kCount / 2; ++pair) {
      const int half = pair % 2;
      const float first = ptx::ex2(exponent(scores[2 * pair], half, scale_log2));
      const float second = ptx::ex2(exponent(scores[2 * pair + 1], half, scale_log2));
      sums[half] = pair < 2 ? first + second : sums[half] + (first + second);
      weights[pair] = ptx::pack<kType>(first, second);
    }
  }

  RAPT_INLINE void add(const float (&tile_sum)[2]) {
    sum_[0] += tile_sum[0];
    sum_[1] += tile_sum[1];
  }

  /// Takes the true maximum as the reference.
  template <int kCount>
  RAPT_INLINE void update_row_max(float (&scores)[kCount], float scale_log2) {
    max_[0] = fmaxf(max_[0], row_max(scores, 0));
    max_[1] = fmaxf(max_[1], row_max(scores, 1));
    const bool unusual = adopt_row_max<kType>(max_, offset_, scores, scale_log2);
    if constexpr (kHeadroom < kType >> 0) {
      offset_[0] += kHeadroom<kType>;
      offset_[1] += kHeadroom<kType>;
    }
    mood_ = (mood_ & ~kUnsettled) | (unusual ? kUnsettled : 0);
  }

  /// The same after the first tile. Returns the factors by which it rescaled the two rows.
  template <int kCount, int kOutCount>
  RAPT_INLINE float2 update_row_max(float (&scores)[kCount], float (&out)[kOutCount],
                                    float scale_log2) {
    const float before[2] = {max_[0], max_[1]};
    update_row_max(scores, scale_log2);
    if (!ptx::any(max_[0] != before[0] || max_[1] != before[1])) return {1, 1};
    const float factor[2] = {rescale_factor<kType>(before[0], max_[0], scale_log2),
                             rescale_factor<kType>(before[1], max_[1], scale_log2)};
    sum_[0] *= factor[0];
    sum_[1] *= factor[1];
#pragma unroll
    for (int i = 0; i < kOutCount; ++i) out[i] *= factor[half_of(i)];
    return {factor[0], factor[1]};
  }

  float max_[2] = {-kInfinity, -kInfinity};  ///< As of the last move.

 private:
  // The mood is the same in the whole warp. It counts the failures of hope, under one flag.
  static constexpr u32 kFailure = 1;
  static constexpr u32 kUnsettled = 4;  ///< Some row has no fit reference, or needs a shift.

  float offset_[2] = {};
  float sum_[2] = {};  ///< This lane's part.
  u32 mood_ = kUnsettled;
};

}  // namespace rapt::cuda
