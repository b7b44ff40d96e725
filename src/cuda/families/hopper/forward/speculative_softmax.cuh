// The speculative softmax of tiles/softmax.cuh, extended so that the row maximum is almost never
// updated after the first tile.
//
// Under ping-pong, one warp that stops to rescale O stalls the whole CTA, and on scores as spread
// out as a trained model's, some warp would in most iterations. So probabilities may grow to about
// 2^14 times that of the recorded maximum, where FlashAttention-4's lazy rescaling stops at 2^8. In
// bfloat16, a warp that meets more takes spare room for another 2^24. Such growth harms only a
// dominant key, one that outweighs the rest of its row. Unless its probability is a power of two,
// rounding it for P V leaves an error in O that swamps the row's small gradients. So when a key may
// be dominant, its rounding error is added to the sum that O is divided by.
//
// A tile meets up to three tests, each dearer than the one before:
//   1. `try_tile`: no lane's sum is large enough to hold a dominant key. This is the common case.
//   2. `accept_tile`: each lane's largest score is in range, and its rounding error is recorded.
//   3. `checked_tile`: the row maximum is updated and O is rescaled, as in FlashAttention.
#pragma once

#include "cuda/kernels/tiles/max_scores.cuh"
#include "cuda/kernels/tiles/softmax.cuh"

namespace rapt::cuda::hopper {

/// A float for each of a lane's two rows, kept in shared memory for want of registers.
class SharedPair {
 public:
  static constexpr int kBytes = 8 * ptx::kWarpThreads;  ///< For the warp.

  explicit RAPT_INLINE SharedPair(u32 address) : address_(address) {}
  RAPT_INLINE SharedPair(u32 address, float initial) : address_(address) {
    own() = {initial, initial};
  }

  [[nodiscard]] RAPT_INLINE float2& own() const {
    return ptx::shared_object<float2>(address_ + 8 * ptx::lane_here());
  }
  RAPT_INLINE float operator[](int half) const { return half == 0 ? own().x : own().y; }

 private:
  u32 address_;
};

template <Scalar kType>
class SpeculativeSoftmax : public OnlineSoftmax<kType> {
  using Base = OnlineSoftmax<kType>;

 public:
  static constexpr int kStashBytes = 2 * SharedPair::kBytes;

  explicit RAPT_INLINE SpeculativeSoftmax(u32 stash)
      : rounding_error_(stash, 0), saved_max_(stash + SharedPair::kBytes) {}

  template <int kCount>
  RAPT_INLINE void first_tile(float (&scores)[kCount], u32 (&probs)[kCount / 2], float scale_log2) {
    Base::first_tile(scores, probs, scale_log2);
    saved_max_.own() = {this->max_[0], this->max_[1]};
  }

  /// Needs `may_speculate()`. If it returns false, call `accept_tile` next.
  template <int kCount>
  RAPT_INLINE bool try_tile(const float (&scores)[kCount], u32 (&probs)[kCount / 2],
                            float (&tile_sum)[2], float scale_log2) {
    this->exponentiate(scores, probs, tile_sum, scale_log2);
    // The second limit keeps the first as its lowest bits, which hardly changes it.
    const bool accepted = !ptx::any((tile_sum[0] > __uint_as_float(limits_ << 16)) |
                                    (tile_sum[1] > __uint_as_float(limits_)) | overfills(tile_sum));
    if (accepted) this->add_to_sums(tile_sum);
    return accepted;
  }

  /// Keeps the probabilities of `try_tile`, or returns false: then call `checked_tile` next.
  template <int kCount>
  RAPT_INLINE bool accept_tile(const float (&scores)[kCount], const float (&tile_sum)[2],
                               float scale_log2) {
    if (!can_keep_row_max(scores, tile_sum, scale_log2)) {
      this->note_failure();
      return false;
    }
    this->add_to_sums(tile_sum);
    const auto limit = [&](int half) {
      return fminf(sum_across_row(this->sum_[half]) * Base::kDominance, kHighestProbability);
    };
    limits_ = ptx::pack<Scalar::bfloat16>(limit(0), limit(1));
    return true;
  }

  /// Tests the scores before it exponentiates. Rescales `out` if the row maximum has to move.
  template <int kCount, int kOutCount>
  RAPT_INLINE void checked_tile(float (&scores)[kCount], u32 (&probs)[kCount / 2],
                                float (&out)[kOutCount], float scale_log2) {
    const bool was_needed = this->needs_row_max();
    if (was_needed || !can_keep_row_max(scores, nullptr, scale_log2)) {
      this->max_[0] = saved_max_[0];
      this->max_[1] = saved_max_[1];
      const float2 factor =
          this->update_row_max(scores, out, scale_log2, !was_needed || this->has_failed());
      saved_max_.own() = {this->max_[0], this->max_[1]};
      float2& error = rounding_error_.own();
      error = {error.x * factor.x, error.y * factor.y};
      limits_ = this->has_spare_room() ? as_limits(kFirstLimit / (1 << Base::kSpareRoom))
                                       : as_limits(kFirstLimit);
    }
    float tile_sum[2];
    this->exponentiate(scores, probs, tile_sum, scale_log2);
    this->add_to_sums(tile_sum);
  }

  [[nodiscard]] RAPT_INLINE RowTotals totals_by_parity(int half, float scale_log2) const {
    RowTotals totals = this->totals_of(half, saved_max_[half],
                                       Base::summed_by_parity(this->sum_, half), scale_log2);
    const float2 error = rounding_error_.own();
    totals.divisor += Base::summed_by_parity({error.x, error.y}, half);
    return totals;
  }

 private:
  /// float16's limit. In bfloat16 a row is full sooner.
  static constexpr float kHighestProbability = 0x1p15F * Base::kScale;
  static constexpr float kFirstLimit = Base::kDominance * Base::kScale;

  static constexpr u32 as_limits(float both) {
    return __builtin_bit_cast(u32, both) / 0x10000 * 0x10001;
  }

  [[nodiscard]] RAPT_INLINE bool overfills(const float (&tile_sum)[2]) const {
    return Base::is_full({this->sum_[0] + tile_sum[0], this->sum_[1] + tile_sum[1]});
  }

  /// Whether the row maximum can stay. If so, records the rounding error of large probabilities.
  /// `tile_sum` is null if the lane's two sums are not known yet.
  template <int kCount>
  RAPT_INLINE bool can_keep_row_max(const float (&scores)[kCount], const float* tile_sum,
                                    float scale_log2) {
    constexpr int kHarmless = 8 - kHeadroom<kType>;
    static_assert(Base::kDominance == 1 << (kHarmless + kHeadroom<kType>));
    const float harmless = this->has_spare_room() ? kHarmless - Base::kSpareRoom : kHarmless;
    const float top[2] = {positive_max(scores, 0), positive_max(scores, 1)};
    const float exponent[2] = {this->exponent(top[0], 0, scale_log2),
                               this->exponent(top[1], 1, scale_log2)};
    constexpr int kInRow = kCount / 2;
    constexpr float kHarmlessSum = kInRow * kFirstLimit;
    const float highest_sum = fmaxf(this->sum_[0], this->sum_[1]);
    const bool may_fill = kHeadroom<kType> != 0 && highest_sum > Base::kFullLaneSum - kHarmlessSum;
    if (!ptx::any((fmaxf(exponent[0], exponent[1]) > harmless) | may_fill)) return true;

    const float probability[2] = {ptx::ex2(exponent[0]), ptx::ex2(exponent[1])};
    // If all its scores are negative, a lane knows only that 0 bounds them.
    const auto too_high = [&](int half) {
      return top[half] > 0 ? probability[half] > kHighestProbability : exponent[half] > harmless;
    };
    const auto most = [&](int half) {
      return tile_sum != nullptr ? tile_sum[half] : kInRow * probability[half];
    };
    if (ptx::any(too_high(0) | too_high(1) | overfills({most(0), most(1)}))) return false;
    const u32 rounded = ptx::pack<kType>(probability[0], probability[1]);
    const auto own_error = [&](int half) {
      return top[half] > 0 ? ptx::unpack<kType>(rounded, half) - probability[half] : 0;
    };
    float2& error = rounding_error_.own();
    error = {error.x + own_error(0), error.y + own_error(1)};
    return true;
  }

  /// For each of the two rows, in bfloat16: a key with a smaller probability is not dominant.
  u32 limits_ = as_limits(kFirstLimit);
  SharedPair rounding_error_;
  SharedPair saved_max_;  ///< Holds `max_` between updates.
};

}  // namespace rapt::cuda::hopper
