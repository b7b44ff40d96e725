// A consumer's steps through an item, in 16 bits.
//
// In its turn it starts Q K^T for this step and P V for the one before, and then does its softmax
// while the others have the tensor cores. It waits for both products first. That costs nothing
// while the others have work, and it leaves the scores intact beside the new weights, which is what
// lets softmax skip the maximum.
#pragma once

#include "cuda/families/hopper/forward/consumer.cuh"
#include "cuda/families/hopper/forward/speculative_softmax.cuh"

namespace rapt::cuda::hopper {

template <Scalar kType = kScores.type>
class Attention {
 public:
  RAPT_INLINE Attention(Consumer& consumer, const Slab& slab)
      : consumer_(consumer), slab_(slab), softmax_(consumer.staging()) {}

  RAPT_INLINE void run() {
    ptx::pin(out_);  // Cleared any later, ptxas 13.0 moves it to other registers for the last turn.
    consumer_.first_step(slab_, [&](Scores& scores, const Rules& rules) {
      softmax_.first_tile(scores, weights_.pairs, slab_.scale_log2);
      rules.drop(weights_.pairs);
    });
#pragma unroll 1
    for (int step = slab_.steps.begin + 1; step < slab_.steps.end;) take_steps(step);

    pin();
    const Stage v_stage = consumer_.begin_last_turn();
    start_values(v_stage);
    consumer_.end_turn();
    consumer_.write(slab_.work_tile, softmax_, out_, [&] { finish_values(v_stage); });
  }

 private:
  /// Takes steps up to the first that needs more than hope. A warp spends some 20 cycles on a
  /// branch, so the usual ones have a tight loop. The products may not be copied into a second loop
  /// for the others: all four warps must run the same wgmma.
  RAPT_INLINE void take_steps(int& step) {
    Scores scores;
    IterationMessage tile{};
    float tile_sum[2] = {};
    bool speculative = false;
    bool usual = false;
#pragma unroll 1
    do {
      const Stage v_stage = consumer_.values();
      v_stage.wait_until_full();
      tile = consumer_.next_keys(slab_, step);
      pin();
      consumer_.begin_turn();
      consumer_.start_scores(scores);
      start_values(v_stage);
      consumer_.end_turn();
      speculative = kConfig.speculative && softmax_.may_speculate() & slab_.whole.contains(step);
      const Rules rules = consumer_.rules(slab_, tile.key);
      consumer_.finish_scores<1>(scores, ++step == slab_.steps.end);
      finish_values(v_stage);
      if (!speculative) {
        const Visible visible = consumer_.visible(slab_, tile.key);
        consumer_.adjust(rules, scores, slab_.work_tile.descale);
        consumer_.apply_mask(slab_, tile, visible, scores);
        break;
      }
      if (kScores.scaled) consumer_.adjust(rules, scores, slab_.work_tile.descale);
      usual = softmax_.try_tile(scores, weights_.pairs, tile_sum, slab_.scale_log2);
      rules.drop(weights_.pairs);
    } while (usual & (step < slab_.steps.end));

    if (speculative && (usual || softmax_.finish_tried_tile(scores, tile_sum, slab_.scale_log2)))
      return;
    softmax_.checked_tile(scores, weights_.pairs, out_, slab_.scale_log2);
    // Made here, dropout's bits fill the gaps between the exponentials.
    consumer_.rules(slab_, tile.key).drop(weights_.pairs);
  }

  RAPT_INLINE void pin() {
    ptx::pin(out_);
    ptx::pin(weights_.pairs);
  }

  RAPT_INLINE void start_values(const Stage& v_stage) {
    gemm<kType, kKeys>(out_, weights_,
                       Operand<kVOperand, Over::rows>(consumer_.shared().v(v_stage)), true);
    ptx::wgmma_commit();
  }

  RAPT_INLINE void finish_values(const Stage& v_stage) {
    ptx::wgmma_wait<0>();
    v_stage.release();
    pin();
  }

  Consumer& consumer_;
  const Slab& slab_;
  Output out_ = {};
  PackedFragment<kKeys> weights_{};
  SpeculativeSoftmax<kType> softmax_;
};

}  // namespace rapt::cuda::hopper
