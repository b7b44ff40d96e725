// The backward consumers for heads too wide for one warpgroup's registers.
//
// The two share 64 keys. Each computes the scores of half the queries and leaves P and dS in
// shared memory, and then computes half the columns of dV, dK and dQ. No room is left to stage dQ,
// so it leaves straight from the registers.
#pragma once

#include "cuda/kernels/hopper/backward/shared.cuh"
#include "cuda/kernels/hopper/tile.cuh"
#include "cuda/kernels/tiles/score_gradient.cuh"
#include "cuda/kernels/tiles/write_gradients.cuh"

namespace rapt::cuda::hopper {

template <BackwardConfig kConfig>
class WideConsumer {
 public:
  /// `warp` counts from the first consumer warp.
  RAPT_INLINE WideConsumer(const BackwardParams& params, int warp)
      : params_(params), warp_(warp), dropout_key_(load_dropout_key<kScores>(params.scores)) {}

  RAPT_INLINE void run() {
    for_each_item(shared_.item_ring, [&](const WorkItem& item, int steps) {
      float dk[kKeyColumns / 2] = {};
      float dv[kValueColumns / 2] = {};
      if (steps > 0) run_steps(item, steps, dk, dv);
      if constexpr (kConfig.split) {
        if (!sum_over_splits<kSlabRows, kThreads>(params_.sums, item, thread(), dk, dv)) return;
      }
      const KeyPart part{item.tile * kSlabRows + row(), columns_of(kConfig.head_dim),
                         columns_of(kConfig.value_dim)};
      write_key_gradients<kType>(params_.sums, params_.scores, item, part, dk, dv, staging());
    });
  }

 private:
  using Shared = BackwardShared<kConfig>;
  static constexpr ScoreOptions kScores = kConfig.scores;
  static constexpr Scalar kType = kScores.type;
  static constexpr int kThreads = 2 * ptx::kWarpgroupThreads;
  static constexpr int kOwnQueries = kSlabRows / 2;
  static constexpr int kKeyColumns = kConfig.own_columns(kConfig.head_dim);
  static constexpr int kValueColumns = kConfig.own_columns(kConfig.value_dim);
  static constexpr auto kMap = kConfig.shared_map();
  using Gradient = ScoreGradient<kScores, kOwnQueries, kSlabRows>;
  static_assert(kConfig.groups.consumers == 2 && kConfig.queries == kSlabRows);

  template <class Dk, class Dv>
  RAPT_INLINE void run_steps(const WorkItem& item, int steps, Dk& dk, Dv& dv) {
    const Slot v_slot = shared_.v_ring.next_full();
    const Slot k_slot = shared_.k_ring.next_full();
    int unreported = -1;  // Reporting waits for memory, so it is put off to the next step.

#pragma unroll 1
    for (int left = steps; left > 0; --left) {
      const Slot slot = shared_.step_ring.next_full();
      const Slot ds_slot = share_scores(item, slot, k_slot, v_slot);
      v_slot.release(left == 1);

      const QueryStep step = slot.message<QueryStep>();
      const Turn turn = turn_at(record_in(slot), item.tile, params_.sums.repeatable, step.rank());
      const int key_column = consumer() * kKeyColumns;
      float dq[kKeyColumns / 2];
      ds_slot.wait_until_full();
      ptx::pin(dk);
      ptx::pin(dv);
      ptx::wgmma_fence();
      multiply<kType, kSlabRows>(
          dv, Operand<Shared::kDs, Over::columns>(shared_.base + kMap.p),
          Operand<Shared::kDout, Over::rows>(shared_.dout(slot), 0, consumer() * kValueColumns),
          true);
      multiply<kType, kSlabRows>(dk, Operand<Shared::kDs, Over::columns>(shared_.ds(ds_slot)),
                                 Operand<Shared::kQ, Over::rows>(shared_.q(slot), 0, key_column),
                                 true);
      ptx::wgmma_commit();
      multiply<kType, kSlabRows>(dq, Operand<Shared::kDs, Over::rows>(shared_.ds(ds_slot)),
                                 Operand<Shared::kK, Over::rows>(shared_.k(k_slot), 0, key_column),
                                 false);
      ptx::wgmma_commit();

      const SumScratch& scratch = params_.sums.dq;
      report(unreported);
      ptx::wgmma_wait<1>();
      slot.release();
      if (!turn.first) {
        wait_for_count(scratch.counters + step.number,
                       turn.after * kConfig.groups.consumer_warps());
      }
      ptx::wgmma_wait<0>();
      ptx::pin(dq);
      ptx::pin(dk);
      ptx::pin(dv);
      ds_slot.release();
      k_slot.release(left == 1);

      const SumPart<kThreads> sum(
          scratch.sums + static_cast<i64>(step.number) * kConfig.dq_slab_floats(), thread());
      unreported = turn.last ? -1 : step.number;
      if (turn.last) {
        if (!turn.first) sum.template collect<true>(dq);
        write_query_gradient<kType>(params_.sums, params_.scores, item.sequence, step.head,
                                    step.query + row(), columns_of(kConfig.head_dim), dq,
                                    staging());
      } else {
        sum.contribute(dq, turn.first);
      }
    }
    report(unreported);
  }

  /// Computes this consumer's half of P and dS, and publishes it in the slot that it returns.
  RAPT_INLINE Slot share_scores(const WorkItem& item, const Slot& slot, const Slot& k_slot,
                                const Slot& v_slot) {
    const int query = consumer() * kOwnQueries;
    float scores[kOwnQueries / 2];
    float dp[kOwnQueries / 2];
    ptx::wgmma_fence();
    multiply<kType, kConfig.head_dim>(scores, Operand<Shared::kK, Over::columns>(shared_.k(k_slot)),
                                      Operand<Shared::kQ, Over::columns>(shared_.q(slot), query),
                                      false);
    ptx::wgmma_commit();
    multiply<kType, kConfig.value_dim>(
        dp, Operand<Shared::kV, Over::columns>(shared_.v(v_slot)),
        Operand<Shared::kDout, Over::columns>(shared_.dout(slot), query), false);
    ptx::wgmma_commit();

    const QueryStep step = slot.message<QueryStep>();
    const typename Gradient::Rules rules(params_.scores, item.sequence, step.head,
                                         item.tile * kSlabRows + row(), step.query + query,
                                         ptx::uniform(step.flags), dropout_key_);
    const Gradient gradient(rules, record_in(slot), query);
    ptx::wgmma_wait<kScores.softcap ? 0 : 1>();
    ptx::pin(scores);
    if constexpr (kScores.softcap) ptx::pin(dp);
    gradient.probabilities(scores, dp, {Shared::kBias, shared_.bias(slot), query, row()},
                           params_.scores.to_exponent);
    PackedFragment<kOwnQueries> packed;
    gradient.pack_kept(scores, packed.pairs);
    const Slot ds_slot = shared_.ds_ring.next_empty();
    write_fragment<Shared::kDs>(packed.pairs, shared_.base + kMap.p, row(), query);

    ptx::wgmma_wait<0>();
    ptx::pin(dp);
    gradient.gradients(scores, dp, packed.pairs);
    write_fragment<Shared::kDs>(packed.pairs, shared_.ds(ds_slot), row(), query);
    ptx::fence_proxy_async();
    ds_slot.publish();
    return ds_slot;
  }

  RAPT_INLINE void report(int number) const {
    if (ptx::any(number >= 0)) report_warp(params_.sums.dq.counters + number);
  }

  [[nodiscard]] RAPT_INLINE const auto& record_in(const Slot& slot) const {
    return ptx::shared_object<const typename Shared::Record>(shared_.record(slot));
  }
  [[nodiscard]] RAPT_INLINE int consumer() const { return warp_ / 4; }
  [[nodiscard]] RAPT_INLINE int row() const { return warp_ % 4 * kWarpRows; }
  [[nodiscard]] static RAPT_INLINE int thread() { return threadIdx.x - ptx::kWarpgroupThreads; }
  [[nodiscard]] RAPT_INLINE Range columns_of(int dim) const {
    return tile_range(consumer(), kConfig.own_columns(dim)).meet({0, dim});
  }
  [[nodiscard]] RAPT_INLINE u32 staging() const {
    return shared_.base + kMap.staging + warp_ * kStoreStaging.bytes();
  }

  const BackwardParams& params_;
  int warp_;
  Shared shared_;
  u64 dropout_key_;
};

}  // namespace rapt::cuda::hopper
