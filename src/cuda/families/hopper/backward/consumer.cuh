// The warpgroups that compute the gradients.
//
// Each has 64 keys, and runs four of the five products alone. Only dQ sums over all the keys, so
// dS goes through shared memory, and the consumers take turns at the pieces of dQ. They do so one
// step late, when everyone's dS is long since there: no consumer waits for another, and one's
// exponentials drift under the others' products.
#pragma once

#include "cuda/families/hopper/backward/dq_writer.cuh"
#include "cuda/families/hopper/backward/scores.cuh"

namespace rapt::cuda::hopper {

template <BackwardConfig kConfig>
class BackwardConsumer {
 public:
  /// `warp` counts from the first consumer warp.
  RAPT_INLINE BackwardConsumer(const BackwardParams& params, int warp)
      : params_(params),
        warp_(warp),
        turn_(warp / 4),
        dropout_key_(load_dropout_key<kScores>(params.scores)) {}

  RAPT_INLINE void run() {
    for_each_work_tile(shared_.work_pipeline, [&](const WorkTile& work_tile, int steps) {
      Sums sums;
      if (steps > 0) run_steps(work_tile, steps, sums);
      if constexpr (kConfig.split) {
        const int thread = threadIdx.x - ptx::kWarpgroupThreads;
        if (!sums.template join_splits<kConfig.keys(), kThreads>(params_.sums, work_tile, thread))
          return;
      }
      if constexpr (kConfig.stages_keys()) {
        stage_keys(work_tile, sums);
      } else {
        sums.template write<kType>(params_.sums, params_.scores, work_tile, first_key(work_tile),
                                   {0, kConfig.head_dim}, {0, kConfig.value_dim}, staging());
      }
    });
    wait_for_staged_keys();
    if constexpr (kDk) dismiss_writers();
  }

 private:
  using Shared = BackwardShared<kConfig>;
  using Scores = StepScores<kConfig>;
  using Piece = DqPiece<kConfig>;
  static constexpr ScoreOptions kScores = kConfig.scores;
  static constexpr Scalar kType = kScores.type;
  static constexpr int kConsumers = kConfig.groups.consumers;
  static constexpr int kThreads = kConsumers * ptx::kWarpgroupThreads;
  static constexpr int kQueries = BackwardConfig::kQueries;
  static constexpr int kLastPass = kQueries - Scores::kPassQueries;  ///< Its first query.
  static constexpr int kPieces = kConfig.dq_pieces();
  static constexpr bool kDk = kConfig.makes_dk_dq;
  static constexpr bool kDv = kConfig.makes_dv;
  /// Whether there are registers to make dQ at once with dK and dV. If not, it comes after them.
  static constexpr bool kDqBeside = kDv && !kConfig.halves;
  /// Whether the next step's tiles are likely to be there before this one ends.
  static constexpr bool kTilesEarly = kConfig.iteration_stages > 2;
  /// Whether the wait for room for dS keeps the exponentials ahead of the wait for dP. Dropout's
  /// bits take long enough without that, and three consumers have each other to fill the gap.
  static constexpr bool kEarlyDs = !kScores.dropout && kConsumers < 3;

  using Sums = KeyGradients<kDk ? kConfig.head_dim : 0, kDv ? kConfig.value_dim : 0>;
  using Fragment = typename Scores::Fragment;
  using Dq = typename Piece::Values;

  /// This consumer's piece of an earlier step's dQ, whose dS is in the ring.
  struct Pending {
    StepFlags flags;  ///< None if it has no piece.
    u32 count;        ///< Of its step.
  };

  RAPT_INLINE void run_steps(const WorkTile& work_tile, int steps, Sums& sums) {
    const Stage k_stage = shared_.k_pipeline.next();
    const Stage v_stage = shared_.v_pipeline.at(k_stage.index, k_stage.phase);
    const int first = ptx::uniform(first_key(work_tile));
    StepFlags next = look_ahead();
    StepFlags owed;
    k_stage.wait_until_full();
    if constexpr (kDk) v_stage.wait_until_full();
    const Scores scores(params_.scores, shared_, k_stage, v_stage, warp_, first, dropout_key_);

#pragma unroll 1
    for (int left = steps - 1; left >= 0; --left) {
      const u32 count = count_++;
      const StepStages stages = shared_.step(count);
      const Stage ds_stage = use_of(shared_.ds_pipeline, count);
      const StepFlags flags = next;
      const Pending pending{owed, count - 1};
      const auto end_step = [&] {
        if (left > 0) next = look_ahead();
        finish_sums(sums);
        release(stages);
      };
      if constexpr (!kTilesEarly) (kConfig.dp_first() ? stages.dout : stages.q).wait_until_full();

      if (!flags.visible(warp_ / 4)) {
        skip_step(stages, ds_stage, kDk ? v_stage : k_stage, left == 0);
        end_step();
        if constexpr (kDk) add_dq(work_tile, pending, k_stage, false);
      } else if constexpr (!kDk) {
        Fragment kept;
        scores.probabilities(work_tile, stages, shared_.note(count), flags, kept);
        k_stage.release(left == 0);
        if constexpr (!kConfig.joint()) stages.dout.wait_until_full();
        start_sums(sums, kept, kept, stages, 0);
        end_step();
      } else {
        Fragment kept;
        Fragment ds;
        const auto start_half = [&] {
          if (!kEarlyDs) ds_stage.wait_until_empty();
          store_ds(ds.pairs, ds_stage, 0);
          start_sums(sums, kept, ds, stages, 0);
        };
        scores.gradients(work_tile, stages, shared_.note(count), flags, kept, ds, start_half, [&] {
          if (kEarlyDs) ds_stage.wait_until_empty();
        });
        v_stage.release(left == 0);
        if constexpr (!kDv) stages.dout.release();
        if (!kEarlyDs && !kConfig.halves) ds_stage.wait_until_empty();
        store_ds(ds.pairs, ds_stage, kLastPass);

        if (kDqBeside && pending.flags.bits != 0) {
          Dq dq = {};
          start_dq(dq, pending, k_stage);
          start_sums(sums, kept, ds, stages, kLastPass);
          share(ds_stage);
          finish_dq<1>(dq, pending);
          send_dq(work_tile, pending, dq);
          end_step();
        } else {
          start_sums(sums, kept, ds, stages, kLastPass);
          share(ds_stage);
          end_step();
          if constexpr (!kDqBeside) add_dq(work_tile, pending, k_stage, false);
        }
      }
      owed = turn_ < kPieces ? flags : StepFlags{};
    }

    if constexpr (kDk) {
      if constexpr (kPieces < kConsumers) k_stage.release(owed.bits == 0);
      // Knowing that this is 1, ptxas 13.0 would keep the last step's parities in registers.
      add_dq(work_tile, {owed, count_ - ptx::hidden_one()}, k_stage, true);
    }
  }

  /// The flags of the next step. If `kTilesEarly`, this waits for its tiles too.
  [[nodiscard]] RAPT_INLINE StepFlags look_ahead() const {
    (kTilesEarly ? shared_.step(count_).q : use_of(shared_.note_pipeline, count_))
        .wait_until_full();
    return {ptx::uniform(shared_.note(count_).flags.bits)};
  }

  static RAPT_INLINE void release(const StepStages& stages) {
    stages.q.release();
    if constexpr (kDv && !kConfig.joint()) stages.dout.release();
  }

  /// A step in which this consumer's keys see nothing, as on the diagonal and past the last key.
  /// `keys` is the slot that the item's last scores would free.
  RAPT_INLINE void skip_step(const StepStages& stages, const Stage& ds_stage, const Stage& keys,
                             bool ends_item) {
    if constexpr (!kConfig.joint()) (kConfig.dp_first() ? stages.q : stages.dout).wait_until_full();
    keys.release(ends_item);
    if constexpr (!kDv) stages.dout.release();
    if constexpr (kDk) {
      ds_stage.wait_until_empty();
      store_ds(PackedFragment<kQueries>{}.pairs, ds_stage, 0);
      share(ds_stage);
    }
  }

  /// Over one pass's queries, from `first` on.
  RAPT_INLINE void start_sums(Sums& sums, Fragment& kept, Fragment& ds, const StepStages& stages,
                              int first) const {
    constexpr int kTerms = Scores::kPassQueries;
    pin(sums);
    if constexpr (kDv) ptx::pin(kept.pairs);
    if constexpr (kDk) ptx::pin(ds.pairs);
    ptx::wgmma_fence();
    if constexpr (kDv) {
      const Operand<Shared::kDout, Over::rows> dout(shared_.dout(stages.dout), first);
      gemm<kType, kTerms>(sums.dv, kept, dout, true);
    }
    if constexpr (kDk) {
      const Operand<Shared::kQ, Over::rows> q(shared_.q(stages.q), first);
      gemm<kType, kTerms>(sums.dk, ds, q, true);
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

  template <int kWords>
  RAPT_INLINE void store_ds(const u32 (&pairs)[kWords], const Stage& stage, int first_query) const {
    const u32 corner = shared_.ds(stage) + own_ds_;
    wait_for_staged_keys();
#pragma unroll
    for (int i = 0; i < kWords; i += 4) {
      ptx::stmatrix(Shared::kDs.moved(corner, 0, first_query + 4 * i),
                    {{pairs[i], pairs[i + 1], pairs[i + 2], pairs[i + 3]}});
    }
  }

  /// Publishes the step's dS, and takes this consumer's turn at its pieces.
  RAPT_INLINE void share(const Stage& ds_stage) {
    ptx::fence_proxy_async();
    ds_stage.publish();

    if constexpr (kPieces < kConsumers) {
      turn_ += (turn_ < kPieces ? kConsumers : 0) - kPieces;
      ds_stage.release(turn_ >= kPieces);
    }
  }

  RAPT_INLINE void add_dq(const WorkTile& work_tile, const Pending& pending, const Stage& k_stage,
                          bool ends_item) const {
    if (pending.flags.bits == 0) return;
    Dq dq = {};
    start_dq(dq, pending, k_stage);
    finish_dq<0>(dq, pending);
    if (ends_item) k_stage.release();
    send_dq(work_tile, pending, dq);
  }

  [[nodiscard]] RAPT_INLINE Piece piece_of(const Pending& pending) const {
    return {pending.count, kPieces == 1 ? 0 : warp_ / 4};
  }

  [[nodiscard]] RAPT_INLINE SumPart<ptx::kWarpgroupThreads> own_part(const Pending& pending) const {
    return {piece_of(pending).scratch(params_.sums, shared_.note(pending.count)),
            static_cast<int>(ptx::thread_here() % ptx::kWarpgroupThreads)};
  }

  RAPT_INLINE void start_dq(Dq& dq, const Pending& pending, const Stage& k_stage) const {
    const Stage ds_stage = use_of(shared_.ds_pipeline, pending.count);
    const int column = piece_of(pending).columns().begin;
    // Without a buffer, the last contributor starts from the sum of the others.
    if constexpr (!kConfig.stages_dq) {
      if (pending.flags.last() && !pending.flags.first()) {
        piece_of(pending).ready().wait_until_full();
        own_part(pending).template collect<false>(dq);
      }
      ptx::pin(dq);
    }
    ds_stage.wait_until_full();
    ptx::wgmma_fence();
    gemm<kType, kConfig.keys()>(dq, Operand<Shared::kDs, Over::rows>(shared_.ds(ds_stage)),
                                Operand<Shared::kK, Over::rows>(shared_.k(k_stage), 0, column),
                                !kConfig.stages_dq);
    ptx::wgmma_commit();
  }

  template <int kLaterProducts>
  RAPT_INLINE void finish_dq(Dq& dq, const Pending& pending) const {
    ptx::wgmma_wait<kLaterProducts>();
    ptx::pin(dq);
    use_of(shared_.ds_pipeline, pending.count).release();
  }

  RAPT_INLINE void send_dq(const WorkTile& work_tile, const Pending& pending, Dq& dq) const {
    const Piece piece = piece_of(pending);
    piece.ready().wait_until_full();
    if constexpr (kConfig.stages_dq) {
      stage_dq(piece, dq, pending.flags, params_.scores.rule.scale, kOneConsumer + warp_ / 4);
    } else if (pending.flags.last()) {
      const QueryStep& step = shared_.note(pending.count);
      write_query_gradient<kType>(params_.sums, params_.scores, work_tile.sequence, step.head,
                                  step.query + warp_ % 4 * kWarpRows, piece.columns(), dq,
                                  staging());
    } else {
      own_part(pending).contribute(dq, pending.flags.first());
    }
    piece.handover().publish();
  }

  /// The writers wait at the next step or the one after.
  RAPT_INLINE void dismiss_writers() const {
    ptx::bar_sync(kAllConsumers, kThreads);
    if (warp_ >= 2) return;
    const Stage note = use_of(shared_.note_pipeline, count_ + warp_);
    note.message<QueryStep>().flags = {};
    note.publish();
  }

  [[nodiscard]] RAPT_INLINE int first_key(const WorkTile& work_tile) const {
    return work_tile.tile * kConfig.keys() + warp_ * kWarpRows;
  }

  /// Each warp sends its own rows of dK and dV, and goes on while TMA reads them.
  RAPT_INLINE void stage_keys(const WorkTile& work_tile, const Sums& sums) const {
    const int row = ptx::uniform(first_key(work_tile));
    if (ptx::any(row >= work_tile.sequence.k_rows)) return;
    const u32 dv = staging();
    const u32 dk = staging(1);
    wait_for_staged_keys();
    write_scaled<kType, kStoreStaging>(
        sums.dv, kScores.dropout ? params_.scores.dropout.keep_scale : 1, dv, 0);
    write_scaled<kType, kStoreStaging>(sums.dk, params_.scores.rule.scale, dk, 0);
    ptx::fence_proxy_async();
    const int head =
        kConfig.split ? static_cast<u32>(work_tile.head) / params_.sums.splits : work_tile.head;
    in_one_lane([&] {
      key_rows(params_.dv, work_tile.sequence, head).store<kStoreStaging>(dv, row);
      key_rows(params_.dk, work_tile.sequence, head).store<kStoreStaging>(dk, row);
      ptx::bulk_commit_group();
    });
  }

  static RAPT_INLINE void wait_for_staged_keys() {
    if constexpr (kConfig.stages_keys()) {
      ptx::bulk_wait_group_read();
      __syncwarp();
    }
  }

  /// Borrows the rows to which this warp will write its next dS, or the one `later` steps on.
  [[nodiscard]] RAPT_INLINE u32 staging(int later = 0) const {
    const Stage stage = use_of(shared_.ds_pipeline, kDk ? count_ + later : 0);
    stage.wait_until_empty();
    return shared_.ds(stage) + warp_ * kStoreStaging.bytes();
  }

  const BackwardParams& params_;
  int warp_;
  Shared shared_;
  u32 own_ds_ = Shared::kDs.offset(warp_ * kWarpRows + matrix_lane_row(), matrix_lane_column());
  int turn_;  ///< This consumer's piece of the latest step, or a number past the last for none.
  u32 count_ = 0;  ///< Of steps.
  u64 dropout_key_;
};

}  // namespace rapt::cuda::hopper
