// The warpgroups that compute the gradients.
//
// Each has 64 keys, and runs four of the five products alone. Only dQ sums over all the keys, so
// dS goes through shared memory, and the consumers take turns at the pieces of dQ. They do so one
// step late, when everyone's dS is long since there: no consumer waits for another, and one's
// exponentials drift under the others' products.
#pragma once

#include "cuda/kernels/hopper/backward/dq_writer.cuh"
#include "cuda/kernels/hopper/backward/shared.cuh"
#include "cuda/kernels/hopper/tile.cuh"
#include "cuda/kernels/tiles/score_gradient.cuh"
#include "cuda/kernels/tiles/write_gradients.cuh"

namespace rapt::cuda::hopper {

template <BackwardConfig kConfig>
class BackwardConsumer {
 public:
  /// `warp` counts from the first consumer warp.
  RAPT_INLINE BackwardConsumer(const BackwardParams& params, int warp)
      : params_(params),
        warp_(warp),
        handoff_(warp / 4),
        own_piece_(warp / 4),
        dropout_key_(load_dropout_key<kScores>(params.scores)) {}

  RAPT_INLINE void run() {
    for_each_item(shared_.item_ring, [&](const WorkItem& item, int steps) {
      Sums sums;
      if (steps > 0) run_steps(item, steps, sums);
      if constexpr (kConfig.split) {
        constexpr int kThreads = kConsumers * ptx::kWarpgroupThreads;
        const int thread = threadIdx.x - ptx::kWarpgroupThreads;
        if (!sums.template join_splits<kConfig.keys(), kThreads>(params_.sums, item, thread))
          return;
      }
      sums.template write<kType>(params_.sums, params_.scores, item, first_key(item),
                                 {0, kConfig.head_dim}, {0, kConfig.value_dim}, staging());
    });
    if constexpr (kDk) handoff_.close();
  }

 private:
  using Shared = BackwardShared<kConfig>;
  static constexpr ScoreOptions kScores = kConfig.scores;
  static constexpr Scalar kType = kScores.type;
  static constexpr int kConsumers = kConfig.groups.consumers;
  static constexpr int kQueries = BackwardConfig::kQueries;
  static constexpr int kPieces = kConfig.dq_pieces();
  static constexpr bool kDk = kConfig.makes_dk_dq;
  static constexpr bool kDv = kConfig.makes_dv;
  /// With one slot for Q, its last product goes first and its first one last, to leave time for
  /// the next load.
  static constexpr bool kOneSlot = kConfig.step_slots == 1;

  using Sums = KeyGradients<kDk ? kConfig.head_dim : 0, kDv ? kConfig.value_dim : 0>;
  using Gradient = ScoreGradient<kScores, kQueries>;
  using Fragment = PackedFragment<kQueries>;
  using Dq = float[kConfig.dq_piece_columns() / 2];

  /// A piece of dQ, whose dS is in the ring.
  struct Pending {
    Slot ds_slot;
    int piece;
    u32 count;  ///< Of its step.
  };

  RAPT_INLINE void run_steps(const WorkItem& item, int steps, Sums& sums) {
    const Slot k_slot = shared_.k_ring.next_full();
    const Slot v_slot = shared_.v_beside(k_slot);
    if constexpr (kDk) v_slot.wait_until_full();

#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const Slot slot = shared_.step_ring.next();
      const Slot dout_slot = shared_.dout_beside(slot);
      Fragment kept;
      Fragment ds;
      const Pending previous = latest();
      score_gradients(item, slot, dout_slot, k_slot, v_slot, kept, ds);
      if constexpr (!kDk) {
        slot.release();
        k_slot.release(step == steps - 1);
        dout_slot.wait_until_full();
        start_sums(sums, kept, ds, slot, dout_slot);
        finish_sums(sums);
        dout_slot.release();
        continue;
      }

      v_slot.release(step == steps - 1);
      if constexpr (!kDv) dout_slot.release();
      const Slot ds_slot = shared_.ds_ring.next_empty();
      write_fragment<Shared::kDs>(ds.pairs, shared_.ds(ds_slot), warp_ * kWarpRows, 0);
      const auto release_step = [&] {
        slot.release();
        if constexpr (kDv) dout_slot.release();
      };

      const bool has_piece = step > 0 && previous.piece < kPieces;
      if (kOneSlot || !has_piece) {
        start_sums(sums, kept, ds, slot, dout_slot);
        share(ds_slot);
        finish_sums(sums);
        release_step();
        if (kOneSlot && has_piece) add_dq(item, previous, k_slot, false);
      } else {
        Dq dq;
        preset_dq(dq, previous, 1);
        start_dq(dq, previous, k_slot);
        start_sums(sums, kept, ds, slot, dout_slot);
        share(ds_slot);
        finish_dq<1>(item, dq, previous, k_slot, false);
        finish_sums(sums);
        release_step();
      }
    }

    if constexpr (kDk) {
      const Pending pending = latest();
      if (pending.piece >= kPieces) return k_slot.release();
      add_dq(item, pending, k_slot, true);
    }
  }

  RAPT_INLINE void add_dq(const WorkItem& item, const Pending& pending, const Slot& k_slot,
                          bool ends_item) {
    Dq dq;
    preset_dq(dq, pending, ends_item ? 0 : 1);
    start_dq(dq, pending, k_slot);
    finish_dq<0>(item, dq, pending, k_slot, ends_item);
  }

  /// The first two products, and from them P after dropout and dS.
  RAPT_INLINE void score_gradients(const WorkItem& item, const Slot& slot, const Slot& dout_slot,
                                   const Slot& k_slot, const Slot& v_slot, Fragment& kept,
                                   Fragment& ds) {
    const int row = warp_ / 4 * kSlabRows;
    float scores[kQueries / 2] = {};
    float dp[kQueries / 2] = {};
    const auto start_dp = [&] {
      dout_slot.wait_until_full();
      ptx::wgmma_fence();
      multiply<kType, kConfig.value_dim>(
          dp, Operand<Shared::kV, Over::columns>(shared_.v(v_slot), row),
          Operand<Shared::kDout, Over::columns>(shared_.dout(dout_slot)), false);
      ptx::wgmma_commit();
    };
    if constexpr (kDk && kOneSlot) start_dp();
    slot.wait_until_full();
    ptx::wgmma_fence();
    multiply<kType, kConfig.head_dim>(scores,
                                      Operand<Shared::kK, Over::columns>(shared_.k(k_slot), row),
                                      Operand<Shared::kQ, Over::columns>(shared_.q(slot)), false);
    ptx::wgmma_commit();
    if constexpr (kDk && !kOneSlot) start_dp();

    const QueryStep step = shared_.note(count_++);
    const u32 flags = ptx::uniform(step.head_and_flags);
    continues_ = 2 * continues_ + (step.turn.last() && !step.turn.first() ? 1 : 0);
    const typename Gradient::Rules rules(params_.scores, item.sequence, step.head(),
                                         first_key(item), step.query, flags, dropout_key_);
    const Gradient gradient(rules, shared_.record_in(slot), (flags & QueryStep::kShifted) != 0);
    constexpr bool kDpLater = kDk && !kOneSlot && !kScores.softcap;
    ptx::wgmma_wait<kDpLater ? 1 : 0>();
    ptx::pin(scores);
    if constexpr (kDk && !kDpLater) ptx::pin(dp);
    const BiasTile bias{Shared::kBias, shared_.bias(slot), 0, warp_ * kWarpRows};
    if constexpr (kDk) {
      gradient.probabilities(scores, dp, bias, params_.scores.to_exponent);
      ptx::pin(scores);
      ptx::wgmma_wait<0>();
      ptx::pin(dp);
      gradient.gradients(scores, dp);
      pack_fragment<kType>(dp, ds.pairs);
    } else {
      gradient.probabilities(scores, bias, params_.scores.to_exponent);
    }
    if constexpr (kDv) gradient.pack_kept(scores, kept.pairs);
  }

  RAPT_INLINE void start_sums(Sums& sums, Fragment& kept, Fragment& ds, const Slot& slot,
                              const Slot& dout_slot) const {
    pin(sums);
    if constexpr (kDv) ptx::pin(kept.pairs);
    if constexpr (kDk) ptx::pin(ds.pairs);
    ptx::wgmma_fence();
    if constexpr (kDv) {
      multiply<kType, kQueries>(sums.dv, kept,
                                Operand<Shared::kDout, Over::rows>(shared_.dout(dout_slot)), true);
    }
    if constexpr (kDk) {
      multiply<kType, kQueries>(sums.dk, ds, Operand<Shared::kQ, Over::rows>(shared_.q(slot)),
                                true);
    }
    ptx::wgmma_commit();
  }

  static RAPT_INLINE void finish_sums(Sums& sums) {
    ptx::wgmma_wait<0>();
    pin(sums);
  }

  static RAPT_INLINE void pin(Sums& sums) {
    if constexpr (kDk) ptx::pin(sums.dk);
    if constexpr (kDv) ptx::pin(sums.dv);
  }

  /// Publishes the step's dS, and takes this consumer's turn at its pieces.
  RAPT_INLINE void share(const Slot& ds_slot) {
    ptx::fence_proxy_async();
    ds_slot.publish();

    if constexpr (kPieces < kConsumers) {
      own_piece_ += (own_piece_ < kPieces ? kConsumers : 0) - kPieces;
      ds_slot.release(own_piece_ >= kPieces);
    }
  }

  [[nodiscard]] RAPT_INLINE Pending latest() const {
    return {shared_.ds_ring.previous(), own_piece_, count_ - 1};
  }

  /// The last contributor starts from the sum of the others.
  RAPT_INLINE void preset_dq(Dq& dq, const Pending& pending, int steps_ago) const {
    if (ptx::any((continues_ >> steps_ago & 1) != 0)) {
      const QueryStep step = shared_.note(pending.count);
      const int sum = step.number * kPieces + pending.piece;
      wait_for_count(params_.sums.dq.counters + sum, step.turn.uniform().after());
      handoff_.part(params_.sums.dq, sum).template collect<false>(dq);
    } else {
#pragma unroll
      for (int i = 0; i < kConfig.dq_piece_columns() / 2; ++i) dq[i] = 0;
    }
    pending.ds_slot.wait_until_full();
    ptx::pin(dq);
  }

  RAPT_INLINE void start_dq(Dq& dq, const Pending& pending, const Slot& k_slot) const {
    ptx::wgmma_fence();
    multiply<kType, kConfig.keys()>(
        dq, Operand<Shared::kDs, Over::rows>(shared_.ds(pending.ds_slot)),
        Operand<Shared::kK, Over::rows>(shared_.k(k_slot), 0, dq_columns(pending).begin), true);
    ptx::wgmma_commit();
  }

  template <int kLaterProducts>
  RAPT_INLINE void finish_dq(const WorkItem& item, Dq& dq, const Pending& pending,
                             const Slot& k_slot, bool ends_item) {
    const QueryStep step = shared_.note(pending.count);
    const Turn turn = step.turn.uniform();
    const int sum = step.number * kPieces + pending.piece;
    handoff_.expect(params_.sums.dq, sum, turn);
    ptx::wgmma_wait<kLaterProducts>();
    ptx::pin(dq);
    pending.ds_slot.release();
    if (ends_item) k_slot.release();
    if (!turn.last()) return handoff_.send(dq, params_.sums.dq, sum, turn);
    write_query_gradient<kType>(params_.sums, params_.scores, item.sequence, step.head(),
                                step.query + warp_ % 4 * kWarpRows, dq_columns(pending), dq,
                                staging());
  }

  static RAPT_INLINE Range dq_columns(const Pending& pending) {
    const int piece = kPieces == 1 ? 0 : pending.piece;
    return tile_range(piece, kConfig.dq_piece_columns()).meet({0, kConfig.head_dim});
  }

  [[nodiscard]] RAPT_INLINE int first_key(const WorkItem& item) const {
    return item.tile * kConfig.keys() + warp_ * kWarpRows;
  }

  /// Borrows the rows to which this warp will write its next dS.
  [[nodiscard]] RAPT_INLINE u32 staging() const {
    const Slot slot = shared_.ds_ring.peek();
    slot.wait_until_empty();
    return shared_.ds(slot) + warp_ * kStoreStaging.bytes();
  }

  const BackwardParams& params_;
  int warp_;
  Shared shared_;
  DqHandoff<kConfig> handoff_;
  int own_piece_;  ///< Of the latest step, or a number past the last piece for none.
  /// A bit for each recent step: whether its dQ is the last of several contributions.
  u32 continues_ = 0;
  u32 count_ = 0;  ///< Of steps.
  u64 dropout_key_;
};

}  // namespace rapt::cuda::hopper
