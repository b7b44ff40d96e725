// A consumer's steps through an item, in fp8.
//
// fp8 products keep only 14 bits of their sums and truncate, so over thousands of keys the small
// terms would vanish. Each tile's P V therefore starts from zero, and is added up in float32. That
// takes the registers of a third consumer, so each of the two overlaps its own work: it checks the
// scores while P V runs, and adds that up between the exponentials. Rows of ones under V give the
// sums of the weights, as they were rounded.
#pragma once

#include "cuda/families/hopper/forward/consumer.cuh"
#include "cuda/families/hopper/forward/speculative_softmax.cuh"

namespace rapt::cuda::hopper {

/// fp8 spans only 2^-9 to 448. Against the row's maximum, a long tail of keys would round to zero
/// behind one dominant key, such as a model's first token. So the reference follows each tile's own
/// maximum, down as well as up, unless the tile already fills the range.
class Float8Weights {
 public:
  explicit RAPT_INLINE Float8Weights(u32 stash) : floor_(stash, -kInfinity) {}

  /// Turns scores into weights. Returns the factors that bring earlier sums into their units.
  template <int kCount>
  RAPT_INLINE float2 exponentiate(float (&scores)[kCount], float scale_log2) {
    float top[2] = {positive_max(scores, 0), positive_max(scores, 1)};
    float offset[2] = {level_[0] * scale_log2, level_[1] * scale_log2};
    const auto fills_range = [&](int half) {
      const float exponent = fmaf(top[half], scale_log2, -offset[half]);
      return needs_no_shift<kOutType>(offset[half]) & (top[half] > 0) & (exponent > kLowestTop) &
             (exponent < kHighestTop);
    };
    float2 change{1, 1};
    if (ptx::any(!fills_range(0) | !fills_range(1))) {
      change = follow(scores, top, scale_log2);
      adopt_row_max<kOutType>(level_, offset, scores, scale_log2);
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      scores[i] = ptx::ex2(fmaf(scores[i], scale_log2, -offset[half_of(i)]));
    }
    return change;
  }

  [[nodiscard]] RAPT_INLINE float max(int half) const { return level_[half]; }

 private:
  // Exponents. The last is how far below the row's maximum a tile adds nothing anyway.
  static constexpr float kLowestTop = 1;
  static constexpr float kNewTop = 6;
  static constexpr float kHighestTop = 8.8F;
  static constexpr float kDeepest = 24;

  template <int kCount>
  RAPT_INLINE float2 follow(const float (&scores)[kCount], float (&top)[2], float scale_log2) {
    top[0] = max_across_row(top[0]);
    top[1] = max_across_row(top[1]);
    if (ptx::any(top[0] == 0 || top[1] == 0)) {
      top[0] = row_max(scores, 0);
      top[1] = row_max(scores, 1);
    }
    const float octave = ptx::rcp(scale_log2);
    // Rounded up, since for huge scores the next float down is many octaves away.
    const float2 floor{fmaxf(floor_.own().x, __fmaf_ru(-kDeepest, octave, top[0])),
                       fmaxf(floor_.own().y, __fmaf_ru(-kDeepest, octave, top[1]))};
    floor_.own() = floor;
    float change[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float before = level_[half];
      level_[half] = fmaxf(half == 0 ? floor.x : floor.y, __fmaf_ru(-kNewTop, octave, top[half]));
      change[half] = rescale_factor<kOutType>(before, level_[half], scale_log2);
    }
    return {change[0], change[1]};
  }

  float level_[2] = {-kInfinity, -kInfinity};  ///< The score whose weight is 1.
  Stashed floor_;                              ///< The lowest that the level may go.
};

template <Scalar kType = kScores.type>
class Float8Attention {
 public:
  RAPT_INLINE Float8Attention(Consumer& consumer, const Slab& slab)
      : consumer_(consumer), slab_(slab), softmax_(consumer.staging()) {}

  RAPT_INLINE void run() {
    consumer_.first_step(slab_, [&](Scores& scores, const Rules& /*rules*/) {
      softmax_.exponentiate(scores, slab_.scale_log2);
      pack(scores);
    });
    consumer_.values().wait_until_full();
#pragma unroll 1
    for (int step = slab_.steps.begin + 1; step < slab_.steps.end; ++step) {
      Scores scores;
      Part part = {};
      const Stage v_stage = consumer_.values();
      const IterationMessage tile = consumer_.next_keys(slab_, step);
      ptx::pin(weights_.pairs);
      consumer_.begin_turn();
      consumer_.start_scores(scores);
      start_values(part, v_stage);
      consumer_.end_turn();
      const Visible visible = consumer_.visible(slab_, tile.key);
      const Rules rules = consumer_.rules(slab_, tile.key);
      consumer_.finish_scores<1>(scores, step == slab_.steps.end - 1);
      if (kScores.scaled || !slab_.whole.contains(step)) {
        consumer_.adjust(rules, scores, slab_.work_tile.descale);
        consumer_.apply_mask(slab_, tile, visible, scores);
      }
      const float2 change = softmax_.exponentiate(scores, slab_.scale_log2);
      ptx::pin(scores);
      // Needed by the next turn. Here its loop also keeps ptxas 13.0 from waiting for P V earlier.
      consumer_.values().wait_until_full();
      finish_values(part, v_stage);
      change_ = change;
      pack(scores);
    }

    Part part = {};
    ptx::pin(weights_.pairs);
    const Stage v_stage = consumer_.begin_last_turn();
    start_values(part, v_stage);
    consumer_.end_turn();
    finish_values(part, v_stage);
    ptx::pin(out_);
    if (ptx::any(slab_.share.targets.rows <= 0)) return;
    consumer_.write(slab_.work_tile, *this, out_, [] {});
  }

  // For `RowWriter`.
  [[nodiscard]] RAPT_INLINE float max(int half) const { return softmax_.max(half); }
  [[nodiscard]] RAPT_INLINE float sum_by_parity(int half) const {
    return half == 0 ? sum_.x : sum_.y;
  }
  static RAPT_INLINE float divisor_by_parity(int /*half*/, float sum) { return sum; }

 private:
  static constexpr int kCount = kConfig.value_dim / 2;
  using Part = float[kVOperand.rows / 2];

  /// In the order of keys that transposer.cuh describes.
  RAPT_INLINE void pack(const Scores& weights) {
#pragma unroll
    for (int word = 0; word < kKeys / 8; ++word) {
      const int i = word / 2 * 8 + word % 2 * 2;
      weights_.pairs[word] =
          ptx::pack_e4m3({weights[i], weights[i + 1], weights[i + 4], weights[i + 5]});
    }
  }

  RAPT_INLINE void start_values(Part& part, const Stage& v_stage) {
    gemm<kType, kKeys>(part, weights_,
                       Operand<kVOperand, Over::columns>(consumer_.shared().v(v_stage)), false);
    ptx::wgmma_commit();
  }

  RAPT_INLINE void finish_values(Part& part, const Stage& v_stage) {
    ptx::wgmma_wait<0>();
    v_stage.release();
    ptx::pin(weights_.pairs);
    ptx::pin(part);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      out_[i] = fmaf(out_[i], half_of(i) == 0 ? change_.x : change_.y, part[i]);
    }
    constexpr int kOnes = kVOperand.rows / 2 - 4;
    sum_ = {fmaf(sum_.x, change_.x, part[kOnes]), fmaf(sum_.y, change_.y, part[kOnes + 2])};
  }

  Consumer& consumer_;
  const Slab& slab_;
  Output out_ = {};
  float2 sum_{};
  float2 change_{};  ///< From the units of those two to the units of the weights.
  PackedFragment<kKeys / 2> weights_{};
  Float8Weights softmax_;
};

}  // namespace rapt::cuda::hopper
