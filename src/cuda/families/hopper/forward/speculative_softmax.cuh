// The speculative softmax of tiles/softmax.cuh, extended so that the row maximum is almost never
// updated after the first tile.
//
// Under ping-pong, one warp that stops to rescale O stalls the whole CTA, and on scores as spread
// out as a trained model's, some warp would in most iterations. So probabilities may grow to about
// 2^14 times that of the recorded maximum, where FlashAttention-4's lazy rescaling stops at 2^8.
// That harms only a dominant key, one that outweighs the rest of its row. Unless its probability is
// a power of two, rounding it for P V leaves an error in O that swamps the row's small gradients.
// So when a key may be dominant, its rounding error is added to the sum that O is divided by.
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
    // In bfloat16 the limits also keep the row from filling, so they apply to the running sums.
    const auto tested = [&](int half) {
      return kHeadroom<kType> == 0 ? tile_sum[half] : this->sum_[half] + tile_sum[half];
    };
    // The second limit keeps the first as its lowest bits, which hardly changes it.
    const bool accepted = !ptx::any((tested(0) > __uint_as_float(limits_ << 16)) |
                                    (tested(1) > __uint_as_float(limits_)));
    if (accepted) this->add_to_sums(tile_sum);
    return accepted;
  }

  /// Keeps the probabilities of `try_tile`, or returns false: then call `checked_tile` next.
  template <int kCount>
  RAPT_INLINE bool accept_tile(const float (&scores)[kCount], const float (&tile_sum)[2],
                               float scale_log2) {
    if (overfills(tile_sum) || !can_keep_row_max(scores, scale_log2)) {
      this->note_failure();
      return false;
    }
    this->add_to_sums(tile_sum);
    const auto limit = [&](int half) {
      return fminf(sum_across_row(this->sum_[half]) * Base::kDominance, kHighestLimit);
    };
    limits_ = ptx::pack<Scalar::bfloat16>(limit(0), limit(1));
    return true;
  }

  /// Tests the scores before it exponentiates. Rescales `out` if the row maximum has to move.
  /// Calls `then()` once it has the probabilities, and again if it has to redo them.
  template <int kCount, int kOutCount, class Then>
  RAPT_INLINE void checked_tile(float (&scores)[kCount], u32 (&probs)[kCount / 2],
                                float (&out)[kOutCount], float scale_log2, Then then) {
    float tile_sum[2];
    bool exact = this->needs_row_max() || !can_keep_row_max(scores, scale_log2);
#pragma unroll 1
    while (true) {
      if (exact) {
        this->max_[0] = saved_max_[0];
        this->max_[1] = saved_max_[1];
        const float2 factor = this->update_row_max(scores, out, scale_log2);
        saved_max_.own() = {this->max_[0], this->max_[1]};
        float2& error = rounding_error_.own();
        error = {error.x * factor.x, error.y * factor.y};
        limits_ = kFirstLimits;
      }
      this->exponentiate(scores, probs, tile_sum, scale_log2);
      then();
      if (exact || !overfills(tile_sum)) break;
      exact = true;
    }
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
  /// Log2 of the largest probability, relative to the recorded maximum's. It is float16's limit. In
  /// bfloat16 one such key must not fill a row, or its tile would be redone with its error
  /// recorded.
  static constexpr float kHighestExponent = kHeadroom<kType> == 0 ? 15 : 13.9F;
  static constexpr float kHighestLimit = kHeadroom<kType> == 0 ? 0x1p15F : Base::kFullLaneSum;
  static constexpr u32 kFirstLimits =
      __builtin_bit_cast(u32, Base::kDominance* Base::kScale) / 0x10000 * 0x10001;

  [[nodiscard]] RAPT_INLINE bool overfills(const float (&tile_sum)[2]) const {
    return kHeadroom<kType> != 0 &&
           ptx::any(Base::is_full({this->sum_[0] + tile_sum[0], this->sum_[1] + tile_sum[1]}));
  }

  /// Whether the row maximum can stay. If so, records the rounding error of large probabilities.
  template <int kCount>
  RAPT_INLINE bool can_keep_row_max(const float (&scores)[kCount], float scale_log2) {
    constexpr int kHarmless = 8 - kHeadroom<kType>;
    constexpr float kHighest = kHighestExponent - kHeadroom<kType>;
    static_assert(Base::kDominance == 1 << (kHarmless + kHeadroom<kType>));
    const float top[2] = {positive_max(scores, 0), positive_max(scores, 1)};
    const float exponent[2] = {this->exponent(top[0], 0, scale_log2),
                               this->exponent(top[1], 1, scale_log2)};
    if (!ptx::any(fmaxf(exponent[0], exponent[1]) > kHarmless)) return true;
    // If all its scores are negative, a lane knows only that 0 bounds them.
    const auto too_high = [&](int half) {
      return exponent[half] > (top[half] > 0 ? kHighest : kHarmless);
    };
    if (ptx::any(too_high(0) | too_high(1))) return false;
    const auto probability = [&](int half) { return ptx::ex2(top[half] > 0 ? exponent[half] : 0); };
    const u32 rounded = ptx::pack<kType>(probability(0), probability(1));
    float2& error = rounding_error_.own();
    error = {error.x + (ptx::unpack<kType>(rounded, 0) - probability(0)),
             error.y + (ptx::unpack<kType>(rounded, 1) - probability(1))};
    return true;
  }

  /// For each of the two rows, in bfloat16: a key with a smaller probability is not dominant.
  u32 limits_ = kFirstLimits;
  SharedPair rounding_error_;
  SharedPair saved_max_;  ///< Holds `max_` between updates.
};

}  // namespace rapt::cuda::hopper
