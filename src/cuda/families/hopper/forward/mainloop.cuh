// A consumer's mainloop and epilogue, for 16-bit inputs.
//
// An iteration issues S = Q K^T for its own tile and O += P V for the previous one, then computes
// the softmax of S while the other consumers use the tensor cores. FlashAttention-3 starts the
// softmax as soon as S is ready, and overwrites S. Here it also waits for P V, which costs nothing
// while other consumers have GEMMs to run. The new P can then take the old one's registers, and S
// stays intact in case the speculative softmax has to redo the tile.
#pragma once

#include "cuda/families/hopper/forward/consumer.cuh"
#include "cuda/families/hopper/forward/speculative_softmax.cuh"

namespace rapt::cuda::hopper {

template <Scalar kType = kScores.type>
class Mainloop {
 public:
  RAPT_INLINE Mainloop(Consumer& consumer, const WarpState& state)
      : consumer_(consumer), state_(state), softmax_(consumer.staging()) {}

  RAPT_INLINE void run() {
    ptx::pin(out_);  // Zeroed any later, it is moved by ptxas 13.0 before the last GEMM.
    if constexpr (kScores.max_scores) max_scores() = {};
    consumer_.prologue(state_, [&](Scores& scores, const Rules& rules) {
      track_max(scores);
      softmax_.first_tile(scores, probs_.pairs, state_.scale_log2);
      rules.drop(probs_.pairs);
    });
#pragma unroll 1
    for (int iteration = state_.iterations.begin + 1; iteration < state_.iterations.end;)
      run_iterations(iteration);
    if constexpr (kScores.max_scores) consumer_.write_max_scores(state_.work_tile, max_scores());

    pin();
    const Stage v_stage = consumer_.begin_last_gemm();
    issue_pv(v_stage);
    consumer_.end_gemms();
    consumer_.epilogue(state_.work_tile, softmax_, out_, [&] { wait_pv(v_stage); });
  }

 private:
  /// Runs iterations until one has needed masking or failed its speculation. A branch costs a warp
  /// some 20 cycles, so the common case has a tight loop. The slow path cannot have its own copy of
  /// the GEMMs: each warp chooses its path, but all four must run the same wgmma.
  RAPT_INLINE void run_iterations(int& iteration) {
    Scores scores;
    IterationMessage tile{};
    float tile_sum[2] = {};
    bool speculative = false;
    bool accepted = false;
#pragma unroll 1
    do {
      const Stage v_stage = consumer_.values();
      v_stage.wait_until_full();
      tile = consumer_.next_keys(state_, iteration);
      pin();
      // The program's loads start first, since little of the GEMMs is left once they are issued.
      const Rules::Program program = state_.program.at(tile.key);
      consumer_.begin_gemms();
      consumer_.issue_qk(scores);
      issue_pv(v_stage);
      consumer_.end_gemms();
      // Under a sparse mask, partial tiles are common enough to speculate on too.
      speculative = kConfig.speculative &&
                    softmax_.may_speculate() & (kWalks || state_.full.contains(iteration));
      const Rules rules = consumer_.rules(state_, tile.key, program);
      MaskFragment visible;
      if constexpr (kWalks) visible = consumer_.visible(state_, tile);
      consumer_.wait_qk<1>(scores, ++iteration == state_.iterations.end);
      wait_pv(v_stage);
      // A program is too long to have a copy on each path.
      constexpr bool kAdjustsFirst = kConfig.speculative && !kScores.program.is_identity();
      if (kAdjustsFirst) consumer_.adjust(rules, scores, state_.work_tile.descale);
      if (kWalks || !speculative) {
        if constexpr (!kWalks) visible = consumer_.visible(state_, tile);
        if (!kAdjustsFirst) consumer_.adjust(rules, scores, state_.work_tile.descale);
        consumer_.apply_mask(state_, tile, visible, scores);
        track_max(scores);
        if (!speculative) break;
      } else {
        if (kScores.scaled && !kAdjustsFirst)
          consumer_.adjust(rules, scores, state_.work_tile.descale);
        track_max(scores);
      }
      accepted = softmax_.try_tile(scores, probs_.pairs, tile_sum, state_.scale_log2);
      rules.drop(probs_.pairs);
    } while (accepted & (iteration < state_.iterations.end));

    if (speculative && (accepted || softmax_.accept_tile(scores, tile_sum, state_.scale_log2)))
      return;
    // Generated there, dropout's bits fill the issue slots between the exponentials.
    softmax_.checked_tile(scores, probs_.pairs, out_, state_.scale_log2,
                          [&] { consumer_.masking_rules(state_, tile.key).drop(probs_.pairs); });
  }

  /// In shared memory, after the softmax's values, for want of registers.
  [[nodiscard]] RAPT_INLINE MaxScores<kScores>& max_scores() const {
    return ptx::shared_object<MaxScores<kScores>>(consumer_.staging() + softmax_.kStashBytes +
                                                  sizeof(MaxScores<kScores>) * ptx::lane_here());
  }

  RAPT_INLINE void track_max(const Scores& scores) const {
    if constexpr (kScores.max_scores) max_scores().add(scores);
  }

  /// Keeps the compiler from moving work on the registers of P V across a wgmma or its wait.
  RAPT_INLINE void pin() {
    ptx::pin(out_);
    ptx::pin(probs_.pairs);
  }

  RAPT_INLINE void issue_pv(const Stage& v_stage) {
    gemm<kType, kKeys>(out_, probs_, Operand<kVOperand, Over::rows>(Shared().v(v_stage)), true);
    ptx::wgmma_commit();
  }

  RAPT_INLINE void wait_pv(const Stage& v_stage) {
    ptx::wgmma_wait<0>();
    v_stage.release();
    pin();
  }

  Consumer& consumer_;
  const WarpState& state_;
  Output out_ = {};
  PackedFragment<kKeys> probs_{};
  SpeculativeSoftmax<kType> softmax_;
};

}  // namespace rapt::cuda::hopper
