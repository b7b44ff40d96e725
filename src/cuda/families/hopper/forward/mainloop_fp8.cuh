// A consumer's mainloop and epilogue, for fp8 inputs.
//
// fp8 MMAs keep only about 14 bits of their sums and truncate, so over thousands of keys the small
// terms would vanish. Each tile's P V therefore starts from zero, and is added to O in float32. The
// second accumulator takes the registers of a third consumer, so each of the two overlaps its own
// work, as in FlashAttention-3: the softmax starts while P V runs. Rows of ones appended to V^T
// make the same GEMM return the row sums of P, as it was rounded.
#pragma once

#include "cuda/families/hopper/forward/consumer.cuh"
#include "cuda/families/hopper/forward/speculative_softmax.cuh"

namespace rapt::cuda::hopper {

/// fp8 spans only 2^-9 to 448. Relative to the running row maximum, all the keys after a dominant
/// one, such as a model's first token, would round to zero. So probabilities are relative to a
/// pivot that follows each tile's own maximum, down as well as up. It stays where it is while the
/// tile makes good use of the range.
class Float8Softmax {
 public:
  explicit RAPT_INLINE Float8Softmax(u32 stash) : floor_(stash, -kInfinity) {}

  /// Turns scores into probabilities. Returns the factors that bring earlier sums to the new pivot.
  template <int kCount>
  RAPT_INLINE float2 exponentiate(float (&scores)[kCount], float scale_log2) {
    float top[2] = {positive_max(scores, 0), positive_max(scores, 1)};
    float offset[2] = {pivot_[0] * scale_log2, pivot_[1] * scale_log2};
    const auto fills_range = [&](int half) {
      const float exponent = fmaf(top[half], scale_log2, -offset[half]);
      return needs_no_shift<kOutType>(offset[half]) & (top[half] > 0) & (exponent > kLowestTop) &
             (exponent < kHighestTop);
    };
    float2 rescale{1, 1};
    if (ptx::any(!fills_range(0) | !fills_range(1))) {
      rescale = move_pivot(scores, top, scale_log2);
      adopt_row_max<kOutType>(pivot_, offset, scores, scale_log2);
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      scores[i] = ptx::ex2(fmaf(scores[i], scale_log2, -offset[half_of(i)]));
    }
    return rescale;
  }

  [[nodiscard]] RAPT_INLINE float max(int half) const { return pivot_[half]; }

 private:
  // In log2: the range in which a tile's largest probability may lie, where a new pivot puts it,
  // and how far below the running row maximum a tile adds nothing anyway.
  static constexpr float kLowestTop = 1;
  static constexpr float kNewTop = 6;
  static constexpr float kHighestTop = 8.8F;
  static constexpr float kDeepest = 24;

  template <int kCount>
  RAPT_INLINE float2 move_pivot(const float (&scores)[kCount], float (&top)[2], float scale_log2) {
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
    float rescale[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float before = pivot_[half];
      pivot_[half] = fmaxf(half == 0 ? floor.x : floor.y, __fmaf_ru(-kNewTop, octave, top[half]));
      rescale[half] = rescale_factor<kOutType>(before, pivot_[half], scale_log2);
    }
    return {rescale[0], rescale[1]};
  }

  float pivot_[2] = {-kInfinity, -kInfinity};  ///< The score whose probability is 1.
  SharedPair floor_;                           ///< The lowest that the pivot may go.
};

template <Scalar kType = kScores.type>
class Float8Mainloop {
 public:
  RAPT_INLINE Float8Mainloop(Consumer& consumer, const WarpState& state)
      : consumer_(consumer), state_(state), softmax_(consumer.staging()) {}

  RAPT_INLINE void run() {
    consumer_.prologue(state_, [&](Scores& scores, const Rules& /*rules*/) {
      softmax_.exponentiate(scores, state_.scale_log2);
      pack(scores);
    });
    consumer_.values().wait_until_full();
#pragma unroll 1
    for (int iteration = state_.iterations.begin + 1; iteration < state_.iterations.end;
         ++iteration) {
      Scores scores;
      TileOutput tile_out = {};
      const Stage v_stage = consumer_.values();
      const IterationMessage tile = consumer_.next_keys(state_, iteration);
      ptx::pin(probs_.pairs);
      consumer_.begin_gemms();
      consumer_.issue_qk(scores);
      issue_pv(tile_out, v_stage);
      consumer_.end_gemms();
      const MaskFragment visible = consumer_.visible(state_, tile);
      const Rules rules = consumer_.rules(state_, tile.key, state_.program.at(tile.key));
      consumer_.wait_qk<1>(scores, iteration == state_.iterations.end - 1);
      if (kScores.scaled || !state_.full.contains(iteration)) {
        consumer_.adjust(rules, scores, state_.work_tile.descale);
        consumer_.apply_mask(state_, tile, visible, scores);
      }
      const float2 rescale = softmax_.exponentiate(scores, state_.scale_log2);
      ptx::pin(scores);
      // For the next iteration. Its loop also keeps ptxas 13.0 from waiting for P V any earlier.
      consumer_.values().wait_until_full();
      wait_pv(tile_out, v_stage);
      rescale_ = rescale;
      pack(scores);
    }

    TileOutput tile_out = {};
    ptx::pin(probs_.pairs);
    const Stage v_stage = consumer_.begin_last_gemm();
    issue_pv(tile_out, v_stage);
    consumer_.end_gemms();
    wait_pv(tile_out, v_stage);
    ptx::pin(out_);
    if (ptx::any(state_.work.targets.rows <= 0)) return;
    consumer_.epilogue(state_.work_tile, *this, out_, [] {});
  }

  // For `RowWriter`.
  [[nodiscard]] RAPT_INLINE RowTotals totals_by_parity(int half, float /*scale_log2*/) const {
    const float sum = half == 0 ? sum_.x : sum_.y;
    return {half == 0 ? softmax_.max(0) : softmax_.max(1), sum, sum};
  }

 private:
  static constexpr int kCount = kConfig.value_dim / 2;
  using TileOutput = float[kVOperand.rows / 2];

  /// In the order of keys that transposer.cuh describes.
  RAPT_INLINE void pack(const Scores& probs) {
#pragma unroll
    for (int word = 0; word < kKeys / 8; ++word) {
      const int i = word / 2 * 8 + word % 2 * 2;
      probs_.pairs[word] = ptx::pack_e4m3({probs[i], probs[i + 1], probs[i + 4], probs[i + 5]});
    }
  }

  RAPT_INLINE void issue_pv(TileOutput& tile_out, const Stage& v_stage) {
    gemm<kType, kKeys>(tile_out, probs_, Operand<kVOperand, Over::columns>(Shared().v(v_stage)),
                       false);
    ptx::wgmma_commit();
  }

  RAPT_INLINE void wait_pv(TileOutput& tile_out, const Stage& v_stage) {
    ptx::wgmma_wait<0>();
    v_stage.release();
    ptx::pin(probs_.pairs);
    ptx::pin(tile_out);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      out_[i] = fmaf(out_[i], half_of(i) == 0 ? rescale_.x : rescale_.y, tile_out[i]);
    }
    constexpr int kOnes = kVOperand.rows / 2 - 4;
    sum_ = {fmaf(sum_.x, rescale_.x, tile_out[kOnes]),
            fmaf(sum_.y, rescale_.y, tile_out[kOnes + 2])};
  }

  Consumer& consumer_;
  const WarpState& state_;
  Output out_ = {};
  float2 sum_{};
  float2 rescale_{};  ///< Brings `out_` and `sum_` to the pivot of `probs_`.
  PackedFragment<kKeys / 2> probs_{};
  Float8Softmax softmax_;
};

}  // namespace rapt::cuda::hopper
