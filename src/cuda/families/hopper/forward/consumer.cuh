// A warpgroup that attends for 64 queries of each item: its way through the rings and the turns,
// and its scores. attend.cuh and attend_float8.cuh put these together.
#pragma once

#include "cuda/families/hopper/forward/shared.cuh"
#include "cuda/kernels/tiles/scores.cuh"
#include "cuda/kernels/tiles/split_result.cuh"

namespace rapt::cuda::hopper {

using Scores = float[kKeys / 2];
using Output = float[kConfig.value_dim / 2];

/// A mask is not left to the rules: the scheduler has already found the row of its bits.
using Rules = ScoreRules<without_mask(kScores), kKeys, false>;
using Visible = FragmentBits<kKeys, false>;

/// A warp's share of an item, with what every step needs of it in uniform registers.
struct Slab {
  const Item& work_tile;
  const Share& share;
  Range steps;
  Range whole;  ///< The steps whose scores need nothing hidden, and no `descale` unless all do.
  int head;
  int row;
  float scale_log2;
};

class Consumer {
 public:
  /// `warp` counts from the first consumer warp.
  RAPT_INLINE Consumer(const ForwardParams& params, int warp)
      : params_(params), warp_(warp), dropout_key_(load_dropout_key<kScores>(params.scores)) {
    if (number() == kConsumers - 1) end_turn();
  }

  /// An item of n steps takes n + 1 turns. A consumer sits out the steps before and after those
  /// that its own rows see.
  template <class Attention>
  RAPT_INLINE void run() {
    shared_.for_each_work_tile([&](const Item& work_tile) {
      const Share& share = work_tile.shares[warp_];
      const Range steps = uniform(work_tile.steps);
      const Range own = uniform(share.steps);
      if (own.empty()) return write_zeros(work_tile, steps.size());
      const float descale = kConfig.fp8_kv ? ptx::uniform(work_tile.descale) : 1;
      const Slab slab{.work_tile = work_tile,
                      .share = share,
                      .steps = own,
                      .whole = kScores.scaled || descale == 1 ? uniform(share.whole) : Range{},
                      .head = ptx::uniform(share.head),
                      .row = ptx::uniform(share.row),
                      .scale_log2 = kConfig.fp8_kv ? ptx::uniform(share.targets.scale_log2)
                                                   : params_.scores.scale_log2};
      q_stage_ = shared_.q_pipeline.next_full();
      sit_out(own.begin - steps.begin);
      Attention(*this, slab).run();
      sit_out(ptx::uniform(work_tile.steps.end - share.steps.end));
    });
  }

  // Consumers start their products one after another, so that they stay out of phase.

  RAPT_INLINE void begin_turn() const {
    // Gathered tiles were written by ordinary stores.
    if constexpr (kConfig.gathers()) ptx::fence_proxy_async();
    wait_for_turn();
    ptx::wgmma_fence();
  }

  RAPT_INLINE void end_turn() const {
    const int next = static_cast<u32>(number() + 1) % kConsumers;
    if constexpr (kConfig.takes_turns) ptx::bar_arrive(kFirstTurnBarrier + next, kTurnThreads);
  }

  /// Returns the slot of the last values, which have arrived.
  RAPT_INLINE Stage begin_last_turn() const {
    if constexpr (!kFreesQueriesAtOnce) q_stage_.release();
    values().wait_until_full();
    begin_turn();
    return values();
  }

  /// Waits for a step's keys, and says what they are.
  RAPT_INLINE IterationMessage next_keys(const Slab& slab, int step) {
    k_stage_ = shared_.k_pipeline.next_full();
    if constexpr (kScores.mask) return k_stage_.message<IterationMessage>();
    return {params_.order.tile_of(step) * kKeys,
            slab.whole.contains(step) ? 0 : u32{kPartialByBand}};
  }

  /// The slot of the values that belong to those keys.
  [[nodiscard]] RAPT_INLINE Stage values() const { return shared_.beside(k_stage_); }

  RAPT_INLINE void start_scores(Scores& scores) const {
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) scores[i] = 0;
    gemm<kScores.type, kConfig.head_dim>(
        scores, Operand<kQTile, Over::columns>(shared_.q(q_stage_, number())),
        Operand<kKTile, Over::columns>(shared_.k(k_stage_)), false);
    ptx::wgmma_commit();
  }

  template <int kLaterProducts>
  RAPT_INLINE void finish_scores(Scores& scores, bool last_step) const {
    ptx::wgmma_wait<kLaterProducts>();
    ptx::pin(scores);
    k_stage_.release();
    if constexpr (kFreesQueriesAtOnce) q_stage_.release(last_step);
  }

  [[nodiscard]] RAPT_INLINE Rules rules(const Slab& slab, int key, u32 flags = 0) const {
    return {params_.scores, slab.work_tile.sequence, slab.head, slab.row, key, flags, dropout_key_};
  }

  /// Starts to load the mask's bits for a step, if there is a mask.
  [[nodiscard]] RAPT_INLINE Visible visible(const Slab& slab, int key) const {
    Visible bits;
    if constexpr (kScores.mask) {
      const u32 last = (static_cast<u32>(params_.scores.mask.shape.columns) - 1) / kBlockSide;
      bits.fetch(0, key, [&](int /*block_row*/, u32 block_column, int word) {
        return ptx::ld_global(slab.share.mask + (min(block_column, last) * kBlockWords + word));
      });
    }
    return bits;
  }

  RAPT_INLINE void apply_mask(const Slab& slab, IterationMessage tile, const Visible& visible,
                              Scores& scores) const {
    if constexpr (kScores.mask) {
      tile.flags = flags_of_consumer(ptx::uniform(tile.flags), number());
      // Between two tiles that it sees, a consumer works through any other, and hides it all.
      if (tile.flags == 0) tile.flags = kPartialByBand | kPartialByMask;
      if ((tile.flags & kPartialByMask) != 0) visible.apply_mask(scores);
    }
    rules(slab, tile.key, tile.flags).apply_mask(scores);
  }

  /// Turns products into scores, with none hidden yet.
  RAPT_INLINE void adjust(const Rules& rules, Scores& scores, float descale) {
    if (kConfig.fp8_kv && (kScores.scaled || ptx::any(descale != 1))) {
#pragma unroll
      for (int i = 0; i < kKeys / 2; ++i) scores[i] *= descale;
    }
    Stage stage{};
    if constexpr (kTiledBias) stage = shared_.bias_pipeline.next_full();
    rules.adjust(scores, {kBiasTile, shared_.bias(stage, number()), warp_ % 4 * kWarpRows, 0},
                 [](int, float) {});
    if constexpr (kTiledBias) stage.release();
  }

  /// Takes the turn that has no values yet, and calls `weigh(scores, rules)`.
  template <class Weigh>
  RAPT_INLINE void first_step(const Slab& slab, Weigh weigh) {
    Scores scores;
    const IterationMessage tile = next_keys(slab, slab.steps.begin);
    begin_turn();
    start_scores(scores);
    end_turn();
    const Visible bits = visible(slab, tile.key);
    const Rules first = rules(slab, tile.key);
    finish_scores<0>(scores, slab.steps.size() == 1);
    adjust(first, scores, slab.work_tile.descale);
    apply_mask(slab, tile, bits, scores);
    weigh(scores, first);
  }

  /// Writes the warp's rows. `finish_output()` is called when they are needed.
  template <class Softmax, class FinishOutput>
  RAPT_INLINE void write(const Item& work_tile, const Softmax& softmax, Output& out,
                         FinishOutput finish_output) const {
    const RowTargets& targets = work_tile.shares[warp_].targets;
    const bool whole = !kConfig.splits() || work_tile.part < 0;
    const RowWriter<kOutType> writer(params_.results, targets, kConfig.value_dim, softmax, whole);
    finish_output();
    if (ptx::any(whole)) return writer.write(out, staging());
    SplitResult(params_.last_wave, kConfig.value_dim, work_tile.part * 4 * kConsumers + warp_)
        .write(targets, out, softmax);
  }

  /// It is free for other uses until the output is written.
  [[nodiscard]] RAPT_INLINE u32 staging() const {
    return shared_.base + kShared.staging + warp_ * kStoreStaging.bytes();
  }
  [[nodiscard]] RAPT_INLINE const Shared& shared() const { return shared_; }

 private:
  static constexpr int kTurnThreads = 2 * ptx::kWarpgroupThreads;
  /// With a second slot, the next item's queries need not wait for this one's.
  static constexpr bool kFreesQueriesAtOnce = kConfig.q_stages == 1;

  [[nodiscard]] RAPT_INLINE int number() const { return warp_ / 4; }

  RAPT_INLINE void wait_for_turn() const {
    if constexpr (kConfig.takes_turns) ptx::bar_sync(kFirstTurnBarrier + number(), kTurnThreads);
  }

  RAPT_INLINE void sit_out(int steps) {
#pragma unroll 1
    for (; steps > 0; --steps) {
      const Stage k_stage = shared_.k_pipeline.next_full();
      k_stage.release();
      wait_for_turn();
      end_turn();
      shared_.beside(k_stage).wait_until_full();
      shared_.beside(k_stage).release();
      if constexpr (kTiledBias) shared_.bias_pipeline.next_full().release();
    }
  }

  RAPT_INLINE void write_zeros(const Item& work_tile, int steps) {
    if (steps > 0) {
      shared_.q_pipeline.next_full().release();
      sit_out(steps);
      wait_for_turn();
      end_turn();
    }
    if (ptx::any(work_tile.shares[warp_].targets.rows <= 0 && work_tile.part < 0)) return;
    Output zeros = {};
    write(work_tile, OnlineSoftmax<kOutType>{}, zeros, [] {});
  }

  const ForwardParams& params_;
  int warp_;
  u64 dropout_key_;
  Shared shared_;
  Stage q_stage_{};
  Stage k_stage_{};
};

}  // namespace rapt::cuda::hopper
