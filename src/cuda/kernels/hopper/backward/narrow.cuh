// The backward consumers for heads whose dK and dV fit one warpgroup's registers.
//
// Each has 64 keys, and runs four of the five products alone. Only dQ sums over all the keys, so
// dS goes through shared memory, and the consumers take turns at the slabs of 64 queries. Whoever
// has just done one is that much behind, which keeps one's exponentials under another's products.
#pragma once

#include "cuda/kernels/hopper/backward/dq_writer.cuh"
#include "cuda/kernels/hopper/backward/shared.cuh"
#include "cuda/kernels/hopper/tile.cuh"
#include "cuda/kernels/tiles/score_gradient.cuh"
#include "cuda/kernels/tiles/write_gradients.cuh"

namespace rapt::cuda::hopper {

template <BackwardConfig kConfig>
class NarrowConsumer {
 public:
  /// `warp` counts from the first consumer warp.
  RAPT_INLINE NarrowConsumer(const BackwardParams& params, int warp)
      : params_(params),
        warp_(warp),
        handoff_(warp / 4),
        own_slab_(warp / 4),
        dropout_key_(load_dropout_key<kScores>(params.scores)) {}

  RAPT_INLINE void run() {
    for_each_item(shared_.item_ring, [&](const WorkItem& item, int steps) {
      float dk[kConfig.head_dim / 2] = {};
      float dv[kConfig.value_dim / 2] = {};
      if (steps > 0) run_steps(item, steps, dk, dv);
      if constexpr (kConfig.split) {
        constexpr int kThreads = kConsumers * ptx::kWarpgroupThreads;
        const int thread = threadIdx.x - ptx::kWarpgroupThreads;
        if (!sum_over_splits<kConfig.keys(), kThreads>(params_.sums, item, thread, dk, dv)) return;
      }
      const KeyPart part{first_key(item), {0, kConfig.head_dim}, {0, kConfig.value_dim}};
      write_key_gradients<kType>(params_.sums, params_.scores, item, part, dk, dv, staging());
    });
    handoff_.close();
  }

 private:
  using Shared = BackwardShared<kConfig>;
  static constexpr ScoreOptions kScores = kConfig.scores;
  static constexpr Scalar kType = kScores.type;
  static constexpr int kConsumers = kConfig.groups.consumers;
  static constexpr int kQueries = kConfig.queries;
  using Gradient = ScoreGradient<kScores, kQueries, kQueries>;
  static_assert(kConfig.slabs() <= kConsumers);

  static constexpr bool kEarlyDv = kConfig.tune & 1;
  /// Whether dQ has registers while dK and dV are still running.
  static constexpr bool kEarlyDq = kConfig.tune & 2;

  /// This consumer's rows of K or V, as the left operand of the first two products.
  template <TileShape kShape>
  RAPT_INLINE auto own_rows(u32 tile) const {
    if constexpr (kConfig.kv_in_registers) {
      PackedFragment<round_up(kShape.columns, 16)> fragment;
      read_fragment<kShape>(fragment.pairs, tile, warp_ * kWarpRows);
      return fragment;
    } else {
      return Operand<kShape, Over::columns>(tile, warp_ / 4 * kSlabRows);
    }
  }

  template <class Dk, class Dv>
  RAPT_INLINE void run_steps(const WorkItem& item, int steps, Dk& dk, Dv& dv) {
    const Slot v_slot = shared_.v_ring.next_full();
    const auto v = own_rows<Shared::kV>(shared_.v(v_slot));
    if constexpr (kConfig.kv_in_registers) v_slot.release();
    const Slot k_slot = shared_.k_ring.next_full();
    const auto k = own_rows<Shared::kK>(shared_.k(k_slot));

#pragma unroll 1
    for (int left = steps; left > 0; --left) {
      const Slot slot = shared_.step_ring.next_full();
      float scores[kQueries / 2];
      float dp[kQueries / 2];
      ptx::wgmma_fence();
      multiply<kType, kConfig.head_dim>(scores, k,
                                        Operand<Shared::kQ, Over::columns>(shared_.q(slot)), false);
      ptx::wgmma_commit();
      multiply<kType, kConfig.value_dim>(
          dp, v, Operand<Shared::kDout, Over::columns>(shared_.dout(slot)), false);
      ptx::wgmma_commit();

      const QueryStep step = slot.message<QueryStep>();
      const auto& record = ptx::shared_object<const typename Shared::Record>(shared_.record(slot));
      const typename Gradient::Rules rules(params_.scores, item.sequence, step.head,
                                           first_key(item), step.query, ptx::uniform(step.flags),
                                           dropout_key_);
      const Gradient gradient(rules, record, 0);
      ptx::wgmma_wait<kScores.softcap ? 0 : 1>();
      ptx::pin(scores);
      if constexpr (kScores.softcap) ptx::pin(dp);
      gradient.probabilities(scores, dp, {Shared::kBias, shared_.bias(slot), 0, warp_ * kWarpRows},
                             params_.scores.to_exponent);

      PackedFragment<kQueries> kept;
      const auto start_dv = [&] {
        ptx::pin(kept.pairs);
        ptx::pin(dv);
        ptx::wgmma_fence();
        multiply<kType, kQueries>(dv, kept, Operand<Shared::kDout, Over::rows>(shared_.dout(slot)),
                                  true);
        ptx::wgmma_commit();
      };
      if constexpr (kEarlyDv) {
        gradient.pack_kept(scores, kept.pairs);
        start_dv();
      } else {
        ptx::pin(scores);
      }
      ptx::wgmma_wait<kEarlyDv ? 1 : 0>();
      ptx::pin(dp);
      if constexpr (!kConfig.kv_in_registers) v_slot.release(left == 1);

      PackedFragment<kQueries> ds;
      gradient.gradients(scores, dp, ds.pairs);
      if constexpr (!kEarlyDv) gradient.pack_kept(scores, kept.pairs);
      const Slot ds_slot = shared_.ds_ring.next_empty();
      write_fragment<Shared::kDs>(ds.pairs, shared_.ds(ds_slot), warp_ * kWarpRows, 0);
      ptx::fence_proxy_async();
      ds_slot.publish();

      if constexpr (!kEarlyDv) start_dv();
      ptx::pin(ds.pairs);
      ptx::pin(dk);
      ptx::wgmma_fence();
      multiply<kType, kQueries>(dk, ds, Operand<Shared::kQ, Over::rows>(shared_.q(slot)), true);
      ptx::wgmma_commit();

      const auto finish_dk_and_dv = [&] {
        ptx::wgmma_wait<0>();
        ptx::pin(dk);
        ptx::pin(dv);
        slot.release();
      };
      const auto release_operands = [&] {
        ds_slot.release();
        k_slot.release(left == 1);
      };
      const int slab = take_slab();
      if (slab >= kConfig.slabs()) {
        release_operands();
        finish_dk_and_dv();
        continue;
      }

      const QueryStep again = slot.message<QueryStep>();
      const Turn turn = turn_at(record, item.tile, params_.sums.repeatable, again.rank());
      if constexpr (!kEarlyDq) finish_dk_and_dv();
      float dq[kConfig.head_dim / 2];
      const int sum = again.number * kConfig.slabs() + slab;
      start_dq(dq, ds_slot, k_slot, slab, sum, turn);
      if constexpr (kEarlyDq) finish_dk_and_dv();
      ptx::wgmma_wait<0>();
      ptx::pin(dq);
      release_operands();

      handoff_.send(dq, sum, turn);
      if (turn.last) {
        const int row = again.query + slab * kSlabRows + warp_ % 4 * kWarpRows;
        write_query_gradient<kType>(params_.sums, params_.scores, item.sequence, again.head, row,
                                    {0, kConfig.head_dim}, dq, staging());
      }
    }
  }

  /// The last contributor starts from the sum of the others.
  template <int kCount>
  RAPT_INLINE void start_dq(float (&dq)[kCount], const Slot& ds_slot, const Slot& k_slot, int slab,
                            i64 sum, Turn turn) const {
    if (turn.last && !turn.first) {
      const SumScratch& scratch = params_.sums.dq;
      wait_for_count(scratch.counters + sum, turn.after);
      SumPart<ptx::kWarpgroupThreads>(scratch.sums + sum * kConfig.dq_slab_floats(),
                                      threadIdx.x % ptx::kWarpgroupThreads)
          .template collect<false>(dq);
    } else {
#pragma unroll
      for (float& value : dq) value = 0;
    }
    ds_slot.wait_until_full();
    ptx::pin(dq);
    ptx::wgmma_fence();
    multiply<kType, kConfig.keys()>(
        dq, Operand<Shared::kDs, Over::rows>(shared_.ds(ds_slot), 0, slab * kSlabRows),
        Operand<Shared::kK, Over::rows>(shared_.k(k_slot)), true);
    ptx::wgmma_commit();
  }

  /// This consumer's slab of the step, or a number past the last if it has none.
  RAPT_INLINE int take_slab() {
    const int slab = own_slab_;
    own_slab_ += (slab < kConfig.slabs() ? kConsumers : 0) - kConfig.slabs();
    return slab;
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
  int own_slab_;
  u64 dropout_key_;
};

}  // namespace rapt::cuda::hopper
