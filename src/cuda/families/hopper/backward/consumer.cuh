// The warpgroups that compute the gradients.
//
// Each has 64 keys, and runs four of the five GEMMs alone. Only dQ sums over all the keys, so dS
// goes through shared memory, and the slices of dQ rotate among the consumers. They compute them
// one iteration late, when every consumer's dS has long been stored. So consumers do not wait for
// each other, and one's exponentials overlap the others' GEMMs without ping-pong barriers.
#pragma once

#include "cuda/families/hopper/backward/bias_store.cuh"
#include "cuda/families/hopper/backward/dq_writer.cuh"
#include "cuda/families/hopper/backward/scores.cuh"

namespace rapt::cuda::hopper {

class Consumer {
 public:
  /// `warp` counts from the first consumer warp.
  RAPT_INLINE Consumer(const BackwardParams& params, int warp)
      : params_(params),
        warp_(warp),
        rotation_(warp / 4),
        dropout_key_(load_dropout_key<kScores>(params.scores)) {}

  RAPT_INLINE void run() {
    for_each_work_tile(shared_.work_pipeline, [&](const WorkTile& work_tile, int iterations) {
      Dkv dkv;
      if (iterations > 0) mainloop(work_tile, iterations, dkv);
      if constexpr (kConfig.split) {
        const int thread = threadIdx.x - ptx::kWarpgroupThreads;
        if (!dkv.reduce_splits<kConfig.keys(), kThreads>(params_.sums, work_tile, thread)) return;
      }
      if constexpr (kConfig.stores_dkv_by_tma()) {
        store_dkv_by_tma(work_tile, dkv);
      } else {
        dkv.write<kType>(params_.sums, params_.scores, work_tile, first_key(work_tile),
                         {0, kConfig.head_dim}, {0, kConfig.value_dim}, staging());
      }
    });
    wait_for_dkv_store();
    if constexpr (kDk) stop_writers();
  }

 private:
  static constexpr int kThreads = kConsumers * ptx::kWarpgroupThreads;
  static constexpr int kLastPass = kQueries - kPassQueries;  ///< Its first query.
  /// Whether there are registers to run the dQ GEMM together with dK and dV, and not after them.
  static constexpr bool kDqWithDkv = kDv && !kConfig.dp_halves;
  /// Whether the next iteration's Q and dO are likely to arrive before this one ends.
  static constexpr bool kTilesEarly = kConfig.q_stages > 2;
  /// Whether to wait for dS's empty stage right after the exponentials, which keeps ptxas from
  /// waiting for dP before them. It gains nothing with dropout, or with three consumers.
  static constexpr bool kEarlyDs = !kScores.dropout && kConsumers < 3;

  using Dkv = DkvAccumulator<kDk ? kConfig.head_dim : 0, kDv ? kConfig.value_dim : 0>;
  using Dq = float[kDqTile.columns / 2];

  /// This consumer's slice of the previous iteration's dQ, whose dS is in shared memory.
  struct Pending {
    IterationFlags flags;  ///< Empty if it has no slice.
    u32 count;             ///< That iteration's number within the CTA.
  };

  RAPT_INLINE void mainloop(const WorkTile& work_tile, int iterations, Dkv& dkv) {
    const Stage k_stage = shared_.k_pipeline.next();
    const Stage v_stage = shared_.v_pipeline.at(k_stage.index, k_stage.phase);
    const int first = ptx::uniform(first_key(work_tile));
    IterationFlags next = look_ahead();
    IterationFlags pending_flags;
    k_stage.wait_until_full();
    if constexpr (kDk) v_stage.wait_until_full();
    const Scores scores(params_.scores, shared_, work_tile, k_stage, v_stage, warp_, first,
                        dropout_key_);

#pragma unroll 1
    for (int left = iterations - 1; left >= 0; --left) {
      const u32 count = count_++;
      const QueryStages stages = shared_.stages_of(count);
      const Stage ds_stage = shared_.ds_pipeline.nth(count);
      const IterationFlags flags = next;
      const Pending pending{pending_flags, count - 1};
      const auto end_iteration = [&] {
        if (left > 0) next = look_ahead();
        ptx::wgmma_wait<0>();
        pin(dkv);
        stages.q.release();
        if constexpr (kDv && !kConfig.dout_with_q()) stages.dout.release();
      };
      if constexpr (!kTilesEarly) (kConfig.dp_first() ? stages.dout : stages.q).wait_until_full();

      if ((flags.of(warp_ / 4) & kVisible) == 0) {
        skip_iteration(stages, ds_stage, kDk ? v_stage : k_stage, left == 0);
        end_iteration();
        if constexpr (kDk) add_dq(work_tile, pending, k_stage, false);
      } else if constexpr (!kDk) {
        Fragment p;
        scores.probabilities(stages, shared_.info(count), flags, p);
        k_stage.release(left == 0);
        if constexpr (!kConfig.dout_with_q()) stages.dout.wait_until_full();
        issue_dkv(dkv, p, p, stages, 0);
        end_iteration();
      } else {
        Fragment p;
        Fragment ds;
        const auto use_first = [&] {
          if (!kEarlyDs) ds_stage.wait_until_empty();
          store_ds(ds.pairs, ds_stage, 0);
          issue_dkv(dkv, p, ds, stages, 0);
        };
        const auto between = [&] {
          if (kEarlyDs) ds_stage.wait_until_empty();
        };
        const auto memory = [&] {
          static_assert(kStoreStaging.bytes() >= LookupSums::kWarpBytes);
          wait_for_dkv_store();
          return staging(-1);
        };
        scores.gradients(stages, shared_.info(count), flags, p, ds, use_first, between,
                         params_.lookups, memory, params_.bias_sums);
        v_stage.release(left == 0);
        if constexpr (!kDv) stages.dout.release();
        if (!kEarlyDs && !kConfig.dp_halves) ds_stage.wait_until_empty();
        store_ds(ds.pairs, ds_stage, kLastPass);
        const auto store_bias = [&] {
          if constexpr (kConfig.stores_bias) {
            store_bias_gradient(params_.dbias, shared_.info(count), shared_.ds(ds_stage), warp_,
                                first, work_tile.sequence.k_rows);
          }
        };

        // The previous iteration's dQ goes first, so that it is sent while dK and dV run.
        if (kDqWithDkv && pending.flags.bits != 0) {
          Dq dq = {};
          issue_dq(dq, pending, k_stage);
          issue_dkv(dkv, p, ds, stages, kLastPass);
          publish_ds(ds_stage);
          wait_for_dq<1>(dq, pending);
          send_dq(work_tile, pending, dq);
          store_bias();
          end_iteration();
        } else {
          issue_dkv(dkv, p, ds, stages, kLastPass);
          publish_ds(ds_stage);
          store_bias();
          end_iteration();
          if constexpr (!kDqWithDkv) add_dq(work_tile, pending, k_stage, false);
        }
      }
      pending_flags = rotation_ < kSlices ? flags : IterationFlags{};
    }

    if constexpr (kDk) {
      if constexpr (kSlices < kConsumers) k_stage.release(pending_flags.bits == 0);
      // If it saw a constant 1, ptxas 13.0 would keep the last iteration's phases in registers.
      add_dq(work_tile, {pending_flags, count_ - ptx::opaque_one()}, k_stage, true);
    }
  }

  /// The next iteration's flags. If `kTilesEarly`, this waits for its Q and dO too.
  [[nodiscard]] RAPT_INLINE IterationFlags look_ahead() const {
    (kTilesEarly ? shared_.stages_of(count_).q : shared_.info_pipeline.nth(count_))
        .wait_until_full();
    return {ptx::uniform(shared_.info(count_).flags.bits)};
  }

  /// For an iteration whose scores are all masked for this consumer, as on the diagonal and past
  /// the last key. `keys` is the stage, of K or V, that the last iteration has to release.
  RAPT_INLINE void skip_iteration(const QueryStages& stages, const Stage& ds_stage,
                                  const Stage& keys, bool is_last) {
    const Stage& later = kConfig.dp_first() ? stages.q : stages.dout;
    if constexpr (!kConfig.dout_with_q()) later.wait_until_full();
    keys.release(is_last);
    if constexpr (!kDv) stages.dout.release();
    if constexpr (kDk) {
      ds_stage.wait_until_empty();
      store_ds(PackedFragment<kQueries>{}.pairs, ds_stage, 0);
      publish_ds(ds_stage);
    }
  }

  /// Issues dV += P^T dO and dK += dS^T Q, over one pass's queries, from `first` on.
  RAPT_INLINE void issue_dkv(Dkv& dkv, Fragment& p, Fragment& ds, const QueryStages& stages,
                             int first) const {
    pin(dkv);
    if constexpr (kDv) ptx::pin(p.pairs);
    if constexpr (kDk) ptx::pin(ds.pairs);
    ptx::wgmma_fence();
    if constexpr (kDv) {
      const Operand<kDoutTile, Over::rows> dout(shared_.dout(stages.dout), first);
      gemm<kType, kPassQueries>(dkv.dv, p, dout, true);
    }
    if constexpr (kDk) {
      const Operand<kQTile, Over::rows> q(shared_.q(stages.q), first);
      gemm<kType, kPassQueries>(dkv.dk, ds, q, true);
    }
    ptx::wgmma_commit();
  }

  static RAPT_INLINE void pin(Dkv& dkv) {
    if constexpr (kDk) ptx::pin(dkv.dk);
    if constexpr (kDv) ptx::pin(dkv.dv);
  }

  template <int kWords>
  RAPT_INLINE void store_ds(const u32 (&pairs)[kWords], const Stage& stage, int first_query) const {
    const u32 corner = shared_.ds(stage) + own_ds_;
    wait_for_dkv_store();
#pragma unroll
    for (int i = 0; i < kWords; i += 4) {
      ptx::stmatrix(kDsTile.moved(corner, 0, first_query + 4 * i),
                    {{pairs[i], pairs[i + 1], pairs[i + 2], pairs[i + 3]}});
    }
  }

  /// Publishes the iteration's dS. A consumer that gets no slice of its dQ releases it at once.
  RAPT_INLINE void publish_ds(const Stage& ds_stage) {
    ptx::fence_proxy_async();
    ds_stage.publish();

    if constexpr (kSlices < kConsumers) {
      rotation_ += (rotation_ < kSlices ? kConsumers : 0) - kSlices;
      ds_stage.release(rotation_ >= kSlices);
    }
  }

  RAPT_INLINE void add_dq(const WorkTile& work_tile, const Pending& pending, const Stage& k_stage,
                          bool is_last) const {
    if (pending.flags.bits == 0) return;
    Dq dq = {};
    issue_dq(dq, pending, k_stage);
    wait_for_dq<0>(dq, pending);
    if (is_last) k_stage.release();
    send_dq(work_tile, pending, dq);
  }

  [[nodiscard]] RAPT_INLINE DqSlice slice_of(const Pending& pending) const {
    return {pending.count * kSlices + (kSlices == 1 ? 0 : warp_ / 4)};
  }

  [[nodiscard]] RAPT_INLINE GlobalAccumulator<ptx::kWarpgroupThreads> global_sum(
      const Pending& pending) const {
    return {slice_of(pending).scratch(params_.sums, shared_.info(pending.count)),
            static_cast<int>(ptx::thread_here() % ptx::kWarpgroupThreads)};
  }

  RAPT_INLINE void issue_dq(Dq& dq, const Pending& pending, const Stage& k_stage) const {
    const Stage ds_stage = shared_.ds_pipeline.nth(pending.count);
    const int column = slice_of(pending).columns().begin;
    // Without a buffer, the last contributor starts from the sum of the others.
    if constexpr (!kConfig.buffers_dq) {
      if (pending.flags.last() && !pending.flags.first()) {
        slice_of(pending).ready().wait_until_full();
        global_sum(pending).load<false>(dq);
      }
      ptx::pin(dq);
    }
    ds_stage.wait_until_full();
    ptx::wgmma_fence();
    gemm<kType, kConfig.keys()>(dq, Operand<kDsTile, Over::rows>(shared_.ds(ds_stage)),
                                Operand<kKTile, Over::rows>(shared_.k(k_stage), 0, column),
                                !kConfig.buffers_dq);
    ptx::wgmma_commit();
  }

  template <int kLaterGemms>
  RAPT_INLINE void wait_for_dq(Dq& dq, const Pending& pending) const {
    ptx::wgmma_wait<kLaterGemms>();
    ptx::pin(dq);
    shared_.ds_pipeline.nth(pending.count).release();
  }

  RAPT_INLINE void send_dq(const WorkTile& work_tile, const Pending& pending, Dq& dq) const {
    const DqSlice slice = slice_of(pending);
    slice.ready().wait_until_full();
    if constexpr (kConfig.buffers_dq) {
      store_dq(slice, dq, pending.flags, params_.scores.rule.scale, kOneConsumer + warp_ / 4);
    } else if (pending.flags.last()) {
      const IterationInfo& info = shared_.info(pending.count);
      write_dq<kType>(params_.sums, params_.scores, work_tile.sequence, info.head,
                      info.query + warp_ % 4 * kWarpRows, slice.columns(), dq, staging());
    } else {
      const bool may_be_tiny = ptx::any(shared_.info(pending.count).order.may_be_tiny());
      global_sum(pending).contribute(dq, pending.flags.first(), may_be_tiny);
    }
    slice.handoff().publish();
  }

  /// Tells the writers to exit. Each is waiting for the next iteration or the one after.
  RAPT_INLINE void stop_writers() const {
    ptx::bar_sync(kAllConsumers, kThreads);
    if (warp_ >= 2) return;
    const Stage stage = shared_.info_pipeline.nth(count_ + warp_);
    stage.message<IterationInfo>().flags = {};
    stage.publish();
  }

  [[nodiscard]] RAPT_INLINE int first_key(const WorkTile& work_tile) const {
    return work_tile.tile * kConfig.keys() + warp_ * kWarpRows;
  }

  /// Each warp stores its own rows of dK and dV by TMA, and does not wait for that to finish.
  RAPT_INLINE void store_dkv_by_tma(const WorkTile& work_tile, const auto& dkv) const {
    const int row = ptx::uniform(first_key(work_tile));
    if (ptx::any(row >= work_tile.sequence.k_rows)) return;
    const u32 dv = staging();
    const u32 dk = staging(1);
    wait_for_dkv_store();
    write_scaled<kType, kStoreStaging>(
        dkv.dv, kScores.dropout ? params_.scores.dropout.keep_scale : 1, dv, 0);
    write_scaled<kType, kStoreStaging>(dkv.dk, params_.scores.rule.scale, dk, 0);
    ptx::fence_proxy_async();
    const int head =
        kConfig.split ? static_cast<u32>(work_tile.head) / params_.sums.splits : work_tile.head;
    in_one_lane([&] {
      key_rows(params_.dv, work_tile.sequence, head).store<kStoreStaging>(dv, row);
      key_rows(params_.dk, work_tile.sequence, head).store<kStoreStaging>(dk, row);
      ptx::bulk_commit_group();
    });
  }

  static RAPT_INLINE void wait_for_dkv_store() {
    if constexpr (kConfig.stores_dkv_by_tma()) {
      ptx::bulk_wait_group_read();
      __syncwarp();
    }
  }

  /// The epilogue's buffer: the rows where this warp will store dS next, or `later` iterations on.
  /// During an iteration, its own are at -1.
  [[nodiscard]] RAPT_INLINE u32 staging(int later = 0) const {
    const Stage stage = shared_.ds_pipeline.nth(kDk ? count_ + later : 0);
    stage.wait_until_empty();
    return shared_.ds(stage) + warp_ * kStoreStaging.bytes();
  }

  const BackwardParams& params_;
  int warp_;
  Shared shared_;
  u32 own_ds_ = kDsTile.offset(warp_ * kWarpRows + matrix_lane_row(), matrix_lane_column());
  int rotation_;   ///< The consumer gets a slice of dQ when this is under `kSlices`.
  u32 count_ = 0;  ///< The CTA's iterations so far.
  u64 dropout_key_;
};

}  // namespace rapt::cuda::hopper
