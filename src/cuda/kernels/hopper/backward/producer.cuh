// The warp that loads the backward kernel's tiles.
#pragma once

#include "cuda/kernels/hopper/backward/shared.cuh"
#include "cuda/kernels/hopper/tile.cuh"
#include "cuda/kernels/tiles/walk.cuh"

namespace rapt::cuda::hopper {

template <BackwardConfig kConfig>
class BackwardProducer {
 public:
  explicit RAPT_INLINE BackwardProducer(const BackwardParams& params) : params_(params) {}

  RAPT_INLINE void run() {
    publish_items(shared_.item_ring, params_.schedule, true,
                  [&](const Slot& slot) { load_item(slot); });
  }

 private:
  using Shared = BackwardShared<kConfig>;
  using Steps = Walk<QueryTiles<kConfig.scores.mask, BackwardConfig::kQueries, kConfig.keys()>>;

  RAPT_INLINE void load_item(const Slot& item_slot) {
    const WorkItem& item = item_slot.message<ItemMessage>().item;
    Steps walk(params_.scores.mask_cells, item, params_.sums);
    publish_item(item_slot, walk.steps());

#pragma unroll 1
    for (bool first = true;; first = false) {
      const Step step = walk.next();
      if (step.flags == 0) return;
      const int number = walk.number(step);
      write_note(item, step, number, walk.rank(step));
      load_step(item, step.tile * BackwardConfig::kQueries, step.head, number);
      // K and V come after the first step's tiles, whose slots are free long before theirs.
      if (first) load_keys(item);
    }
  }

  /// Looks at the sum's counter now, while there is time. That usually spares the others a wait
  /// for global memory.
  RAPT_INLINE void write_note(const WorkItem& item, const Step& step, int number, int rank) {
    constexpr int kPieces = kConfig.dq_pieces();
    const QuerySummary summary = record(number).summary;
    int landed = 0;
    if (kConfig.makes_dk_dq && item.tile > 0) {
      landed = ptx::ld_acquire(params_.sums.dq.counters + number * kPieces + ptx::lane() % kPieces);
      if constexpr (kConfig.stages_dq) ptx::fence_proxy_async_global();
      landed = __reduce_min_sync(ptx::kAllLanes, landed);
    }
    shared_.note(count_++) = {
        step.tile * BackwardConfig::kQueries, number,
        step.flags | (summary.shifted + 2 * step.head) * QueryStep::kShifted,
        turn_at(summary, item.tile, params_.sums.repeatable, rank).given(landed)};
  }

  [[nodiscard]] RAPT_INLINE const QueryRecord& record(int number) const {
    return params_.sums.records[number];
  }

  RAPT_INLINE void load_keys(const WorkItem& item) {
    const int kv_head = static_cast<u32>(item.head) / params_.sums.splits;
    const int key = item.tile * kConfig.keys();
    if constexpr (kConfig.kv_slots == 1) {
      in_one_lane(
          [&] { key_rows(params_.k, item.sequence, kv_head).template prefetch<Shared::kK>(key); });
    }
    const Slot k_slot = shared_.k_ring.next();
    if constexpr (kConfig.makes_dk_dq) {
      const Slot v_slot = shared_.v_beside(k_slot);
      v_slot.wait_until_empty();
      fill<Shared::kV>(v_slot, shared_.v(v_slot), key_rows(params_.v, item.sequence, kv_head), key);
    }
    k_slot.wait_until_empty();
    fill<Shared::kK>(k_slot, shared_.k(k_slot), key_rows(params_.k, item.sequence, kv_head), key);
  }

  RAPT_INLINE void load_step(const WorkItem& item, int query, int head, int number) {
    static constexpr TileShape kQ = Shared::kQ;
    static constexpr TileShape kDout = Shared::kDout;
    static constexpr TileShape kBias = Shared::kBias;
    constexpr int kRecordBytes = sizeof(QueryRecord);
    const Sequence& sequence = item.sequence;

    // In the order in which the consumers free them.
    const Slot slot = shared_.step_ring.next();
    const auto load_dout = [&] {
      const Slot dout_slot = shared_.dout_beside(slot);
      dout_slot.wait_until_empty();
      fill<kDout>(dout_slot, shared_.dout(dout_slot), query_rows(params_.dout, sequence, head),
                  query);
    };
    if constexpr (!kConfig.makes_dv) load_dout();
    slot.wait_until_empty();
    in_one_lane([&] {
      ptx::mbarrier_arrive_expect_tx(slot.full(), kQ.bytes() + kBias.bytes() + kRecordBytes);
      query_rows(params_.q, sequence, head).template load<kQ>(shared_.q(slot), query, slot.full());
      ptx::cp_async_bulk(shared_.record(slot), &record(number), kRecordBytes, slot.full());
      if constexpr (kBias.bytes() > 0) {
        bias_rows(params_.bias, kBias, sequence, head)
            .template load<kBias>(shared_.bias(slot), query, slot.full(),
                                  item.tile * kConfig.keys());
      }
    });
    if constexpr (kConfig.makes_dv) load_dout();
  }

  const BackwardParams& params_;
  Shared shared_;
  u32 count_ = 0;  ///< Of steps.
};

}  // namespace rapt::cuda::hopper
