// An online softmax that almost never moves its reference.
//
// One warp that stops to rescale holds up the whole block, and on scores as wide as a trained
// model's some warp would at most steps. Floats have the range to let the weights grow instead. The
// one harm is to a key that outweighs the rest of its row: unless its weight is a power of two,
// rounding it for P V leaves an error in the output that swamps the row's small gradients. So where
// such a key may be, its rounding error is added to the sum that the output is divided by.
#pragma once

#include "cuda/kernels/tiles/softmax.cuh"

namespace rapt::cuda::hopper {

/// The greatest of a lane's scores in one row, and 0. Positive floats are ordered as their bits
/// are, and Hopper takes the greatest of three integers at once.
template <int kCount>
RAPT_INLINE float positive_max(const float (&scores)[kCount], int half) {
  int bits[2] = {};
#pragma unroll
  for (int i = 2 * half; i < kCount; i += 4) {
    int& most = bits[i / 4 % 2];
    most = max(most, max(__float_as_int(scores[i]), __float_as_int(scores[i + 1])));
  }
  return __int_as_float(max(bits[0], bits[1]));
}

/// A float for each of a lane's two rows, kept in shared memory for want of registers.
class Stashed {
 public:
  static constexpr int kBytes = 8 * ptx::kWarpThreads;  ///< For the warp.

  explicit RAPT_INLINE Stashed(u32 address) : address_(address) {}
  RAPT_INLINE Stashed(u32 address, float initial) : address_(address) {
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
  explicit RAPT_INLINE SpeculativeSoftmax(u32 stash)
      : rounding_(stash, 0), reference_(stash + Stashed::kBytes) {}

  template <int kCount>
  RAPT_INLINE void first_tile(float (&scores)[kCount], u32 (&weights)[kCount / 2],
                              float scale_log2) {
    Base::first_tile(scores, weights, scale_log2);
    reference_.own() = {this->max_[0], this->max_[1]};
  }

  /// For a `may_speculate` softmax. If it returns false, `finish_tried_tile` comes next.
  template <int kCount>
  RAPT_INLINE bool try_tile(const float (&scores)[kCount], u32 (&weights)[kCount / 2],
                            float (&tile_sum)[2], float scale_log2) {
    this->weigh(scores, weights, tile_sum, scale_log2);
    // The second limit may keep the first as its low bits.
    const bool usual = !ptx::any((tile_sum[0] > __uint_as_float(limits_ << 16)) |
                                 (tile_sum[1] > __uint_as_float(limits_)));
    if (usual) this->add(tile_sum);
    return usual;
  }

  /// Returns false if the tile has to be done again, by `checked_tile`.
  template <int kCount>
  RAPT_INLINE bool finish_tried_tile(const float (&scores)[kCount], const float (&tile_sum)[2],
                                     float scale_log2) {
    if (!admit_largest(scores, scale_log2)) {
      this->note_failure();
      return false;
    }
    this->add(tile_sum);
    const auto limit = [&](int half) {
      return fminf(this->sum(half) * Base::kDominance, 1 << kHighestExponent) * Base::kUnit;
    };
    limits_ = ptx::pack<Scalar::bfloat16>(limit(0), limit(1));
    return true;
  }

  /// Looks before it weighs. Rescales `out` if the reference moves after all.
  template <int kCount, int kOutCount>
  RAPT_INLINE void checked_tile(float (&scores)[kCount], u32 (&weights)[kCount / 2],
                                float (&out)[kOutCount], float scale_log2) {
    if (this->unsettled() || !admit_largest(scores, scale_log2)) {
      this->max_[0] = reference_[0];
      this->max_[1] = reference_[1];
      const float2 factor = this->update_row_max(scores, out, scale_log2);
      reference_.own() = {this->max_[0], this->max_[1]};
      float2& rounding = rounding_.own();
      rounding = {rounding.x * factor.x, rounding.y * factor.y};
      limits_ = kFirstLimits;
    }
    float tile_sum[2];
    this->weigh(scores, weights, tile_sum, scale_log2);
    this->add(tile_sum);
  }

  [[nodiscard]] RAPT_INLINE float max(int half) const { return reference_[half]; }
  [[nodiscard]] RAPT_INLINE float divisor_by_parity(int half, float sum) const {
    const float2 rounding = rounding_.own();
    return Base::divisor_by_parity(half, sum) +
           Base::summed_by_parity({rounding.x, rounding.y}, half);
  }

 private:
  /// Of a weight over the reference's. In float16 it is the type's limit. In bfloat16 it keeps
  /// every weight under 1, so that the output cannot overflow unless the sum of |V| would.
  static constexpr int kHighestExponent = 15;
  static_assert(kHighestExponent < kHeadroom<Scalar::bfloat16>);
  static constexpr u32 kFirstLimits =
      __builtin_bit_cast(u32, Base::kDominance* Base::kUnit) / 0x10000 * 0x10001;

  /// Whether the tile can keep the reference. If so, notes what rounding does to its large weights.
  template <int kCount>
  RAPT_INLINE bool admit_largest(const float (&scores)[kCount], float scale_log2) {
    constexpr int kHarmless = 8 - kHeadroom<kType>;
    constexpr int kHighest = kHighestExponent - kHeadroom<kType>;
    static_assert(Base::kDominance == 1 << (kHarmless + kHeadroom<kType>));
    const float top[2] = {positive_max(scores, 0), positive_max(scores, 1)};
    const float exponent[2] = {this->exponent(top[0], 0, scale_log2),
                               this->exponent(top[1], 1, scale_log2)};
    if (!ptx::any(fmaxf(exponent[0], exponent[1]) > kHarmless)) return true;
    // Where all its scores are negative, a lane knows only a bound on them.
    const auto too_high = [&](int half) {
      return exponent[half] > (top[half] > 0 ? kHighest : kHarmless);
    };
    if (ptx::any(too_high(0) | too_high(1))) return false;
    const auto weight = [&](int half) { return ptx::ex2(top[half] > 0 ? exponent[half] : 0); };
    const u32 rounded = ptx::pack<kType>(weight(0), weight(1));
    float2& rounding = rounding_.own();
    rounding = {rounding.x + (ptx::unpack<kType>(rounded, 0) - weight(0)),
                rounding.y + (ptx::unpack<kType>(rounded, 1) - weight(1))};
    return true;
  }

  /// For each row, in bfloat16: a key that weighs less is not dominant.
  u32 limits_ = kFirstLimits;
  Stashed rounding_;
  Stashed reference_;  ///< Stands in for `max_` between moves.
};

}  // namespace rapt::cuda::hopper
