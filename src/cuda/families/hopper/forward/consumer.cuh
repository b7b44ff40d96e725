// A warpgroup that attends for 64 queries of each item: its way through the rings and the turns,
// and its scores. attend.cuh and attend_float8.cuh put these together.
#pragma once

#include "cuda/families/hopper/forward/shared.cuh"
#include "cuda/kernels/tiles/row_parts.cuh"
#include "cuda/kernels/tiles/scores.cuh"

namespace rapt::cuda::hopper {

using Scores = float[kKeys / 2];
using Output = float[kConfig.value_dim / 2];

/// A mask is not left to the rules: the scheduler has already found the row of its bits.
using Rules = ScoreRules<without_mask(kScores), kKeys, false>;
using Visible = FragmentBits<kKeys, false>;

/// A warp's share of an item, with what every step needs of it in uniform registers.
struct Slab {
  const Item& item;
  const Share& share;
  Range steps;
  Range whole;  ///< The steps whose scores need nothing hidden, and no `descale` unless all do.
  int head;
  int row;
  float to_exponent;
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
    shared_.for_each_item([&](const Item& item) {
      const Share& share = item.shares[warp_];
      const Range steps = uniform(item.steps);
      const Range own = uniform(share.steps);
      if (own.empty()) return write_zeros(item, steps.size());
      const float descale = kConfig.fp8_kv ? ptx::uniform(item.descale) : 1;
      const Slab slab{.item = item,
                      .share = share,
                      .steps = own,
                      .whole = kScores.scaled || descale == 1 ? uniform(share.whole) : Range{},
                      .head = ptx::uniform(share.head),
                      .row = ptx::uniform(share.row),
                      .to_exponent = kConfig.fp8_kv ? ptx::uniform(share.targets.to_exponent)
                                                    : params_.scores.to_exponent};
      q_slot_ = shared_.q_ring.next_full();
      sit_out(own.begin - steps.begin);
      Attention(*this, slab).run();
      sit_out(ptx::uniform(item.steps.end - share.steps.end));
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
  RAPT_INLINE Slot begin_last_turn() const {
    if constexpr (!kFreesQueriesAtOnce) q_slot_.release();
    values().wait_until_full();
    begin_turn();
    return values();
  }

  /// Waits for a step's keys, and says what they are.
  RAPT_INLINE StepMessage next_keys(const Slab& slab, int step) {
    k_slot_ = shared_.k_ring.next_full();
    if constexpr (kScores.mask) return k_slot_.message<StepMessage>();
    return {params_.order.tile_of(step) * kKeys, slab.whole.contains(step) ? 0 : u32{kCutByBand}};
  }

  /// The slot of the values that belong to those keys.
  [[nodiscard]] RAPT_INLINE Slot values() const { return shared_.beside(k_slot_); }

  RAPT_INLINE void start_scores(Scores& scores) const {
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) scores[i] = 0;
    multiply<kScores.type, kConfig.head_dim>(
        scores, Operand<kQTile, Over::columns>(shared_.q(q_slot_, number())),
        Operand<kKTile, Over::columns>(shared_.k(k_slot_)), false);
    ptx::wgmma_commit();
  }

  template <int kLaterProducts>
  RAPT_INLINE void finish_scores(Scores& scores, bool last_step) const {
    ptx::wgmma_wait<kLaterProducts>();
    ptx::pin(scores);
    k_slot_.release();
    if constexpr (kFreesQueriesAtOnce) q_slot_.release(last_step);
  }

  [[nodiscard]] RAPT_INLINE Rules rules(const Slab& slab, int key, u32 flags = 0) const {
    return {params_.scores, slab.item.sequence, slab.head, slab.row, key, flags, dropout_key_};
  }

  /// Starts to load the mask's bits for a step, if there is a mask.
  [[nodiscard]] RAPT_INLINE Visible visible(const Slab& slab, int key) const {
    Visible bits;
    if constexpr (kScores.mask) {
      const u32 last = (static_cast<u32>(params_.scores.mask.shape.columns) - 1) / kBlockSide;
      bits.fetch(0, key, [&](int /*block_row*/, u32 block_column, int word) {
        return ptx::ld_global(slab.share.mask + (lesser(block_column, last) * kBlockWords + word));
      });
    }
    return bits;
  }

  RAPT_INLINE void hide(const Slab& slab, StepMessage tile, const Visible& visible,
                        Scores& scores) const {
    if constexpr (kScores.mask) {
      tile.flags = flags_of_consumer(ptx::uniform(tile.flags), number());
      // Between two tiles that it sees, a consumer works through any other, and hides it all.
      if (tile.flags == 0) tile.flags = kCutByBand | kCutByMask;
      if ((tile.flags & kCutByMask) != 0) visible.hide(scores);
    }
    rules(slab, tile.key, tile.flags).hide(scores);
  }

  /// Turns products into scores, with none hidden yet.
  RAPT_INLINE void adjust(const Rules& rules, Scores& scores, float descale) {
    if (kConfig.fp8_kv && (kScores.scaled || ptx::any(descale != 1))) {
#pragma unroll
      for (int i = 0; i < kKeys / 2; ++i) scores[i] *= descale;
    }
    Slot slot{};
    if constexpr (kTiledBias) slot = shared_.bias_ring.next_full();
    rules.adjust(scores, {kBiasTile, shared_.bias(slot, number()), warp_ % 4 * kWarpRows, 0},
                 [](int, float) {});
    if constexpr (kTiledBias) slot.release();
  }

  /// Takes the turn that has no values yet, and calls `weigh(scores, rules)`.
  template <class Weigh>
  RAPT_INLINE void first_step(const Slab& slab, Weigh weigh) {
    Scores scores;
    const StepMessage tile = next_keys(slab, slab.steps.begin);
    begin_turn();
    start_scores(scores);
    end_turn();
    const Visible bits = visible(slab, tile.key);
    const Rules first = rules(slab, tile.key);
    finish_scores<0>(scores, slab.steps.size() == 1);
    adjust(first, scores, slab.item.descale);
    hide(slab, tile, bits, scores);
    weigh(scores, first);
  }

  /// Writes the warp's rows. `finish_output()` is called when they are needed.
  template <class Softmax, class FinishOutput>
  RAPT_INLINE void write(const Item& item, const Softmax& softmax, Output& out,
                         FinishOutput finish_output) const {
    const RowTargets& targets = item.shares[warp_].targets;
    const bool whole = !kConfig.splits() || item.part < 0;
    const RowWriter<kOutType> writer(params_.results, targets, kConfig.value_dim, softmax, whole);
    finish_output();
    if (ptx::any(whole)) return writer.write(out, staging());
    RowPart(params_.tail, kConfig.value_dim, item.part * 4 * kConsumers + warp_)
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
  static constexpr bool kFreesQueriesAtOnce = kConfig.q_slots == 1;

  [[nodiscard]] RAPT_INLINE int number() const { return warp_ / 4; }

  RAPT_INLINE void wait_for_turn() const {
    if constexpr (kConfig.takes_turns) ptx::bar_sync(kFirstTurnBarrier + number(), kTurnThreads);
  }

  RAPT_INLINE void sit_out(int steps) {
#pragma unroll 1
    for (; steps > 0; --steps) {
      const Slot k_slot = shared_.k_ring.next_full();
      k_slot.release();
      wait_for_turn();
      end_turn();
      shared_.beside(k_slot).wait_until_full();
      shared_.beside(k_slot).release();
      if constexpr (kTiledBias) shared_.bias_ring.next_full().release();
    }
  }

  RAPT_INLINE void write_zeros(const Item& item, int steps) {
    if (steps > 0) {
      shared_.q_ring.next_full().release();
      sit_out(steps);
      wait_for_turn();
      end_turn();
    }
    if (ptx::any(item.shares[warp_].targets.rows <= 0 && item.part < 0)) return;
    Output zeros = {};
    write(item, OnlineSoftmax<kOutType>{}, zeros, [] {});
  }

  const ForwardParams& params_;
  int warp_;
  u64 dropout_key_;
  Shared shared_;
  Slot q_slot_{};
  Slot k_slot_{};
};

}  // namespace rapt::cuda::hopper
