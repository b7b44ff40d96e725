// The warp that loads the backward kernel's tiles.
#pragma once

#include "cuda/kernels/hopper/backward/shared.cuh"
#include "cuda/kernels/hopper/tile.cuh"
#include "cuda/kernels/tiles/query_walk.cuh"

namespace rapt::cuda::hopper {

template <BackwardConfig kConfig>
class BackwardProducer {
 public:
  explicit RAPT_INLINE BackwardProducer(const BackwardParams& params) : params_(params) {}

  /// Every item is claimed, the first too. An item may wait for an earlier one, which must
  /// therefore be with a block that is running.
  RAPT_INLINE void run() {
#pragma unroll 1
    while (true) {
      const Slot slot = shared_.item_ring.next_empty();
      if (!draft_item(slot, params_.schedule, claim_item(params_.schedule, 0))) {
        return publish_item(slot, ItemMessage::kNoMoreItems);
      }
      load_item(slot);
    }
  }

 private:
  using Shared = BackwardShared<kConfig>;
  using Walk = QueryWalk<kConfig.scores.mask, BackwardConfig::kQueries, kConfig.keys()>;

  RAPT_INLINE void load_item(const Slot& item_slot) {
    const WorkItem& item = item_slot.message<ItemMessage>().item;
    const Walk walk(params_.scores.mask_cells, item, params_.sums);
    publish_item(item_slot, walk.steps());

    // K and V come after the first step's tiles, whose slot is free long before theirs.
    bool first = true;
    walk.for_each([&](int query_tile, int head, u32 flags) {
      const int rank = params_.sums.repeatable ? walk.rank(query_tile, head) : 0;
      load_step(item, query_tile, head, flags, rank);
      if (first) load_keys(item);
      first = false;
    });
  }

  RAPT_INLINE void load_keys(const WorkItem& item) {
    const int kv_head = static_cast<u32>(item.head) / params_.sums.splits;
    const int key = item.tile * kConfig.keys();
    if (kConfig.kv_slots == 1 && ptx::elect()) {
      key_rows(params_.k, item.sequence, kv_head).template prefetch<Shared::kK>(key);
    }
    if constexpr (kConfig.makes_dk_dq) {
      const Slot v_slot = shared_.v_ring.next_empty();
      fill<Shared::kV>(v_slot, shared_.v(v_slot), key_rows(params_.v, item.sequence, kv_head), key);
    }
    const Slot k_slot = shared_.k_ring.next_empty();
    fill<Shared::kK>(k_slot, shared_.k(k_slot), key_rows(params_.k, item.sequence, kv_head), key);
  }

  RAPT_INLINE void load_step(const WorkItem& item, int query_tile, int head, u32 flags, int rank) {
    constexpr TileShape kQ = Shared::kQ;
    constexpr TileShape kDout = Shared::kDout;
    constexpr TileShape kBias = Shared::kBias;
    constexpr int kRecordBytes = sizeof(typename Shared::Record);
    const Sequence& sequence = item.sequence;
    const int query = query_tile * BackwardConfig::kQueries;
    const int number = params_.sums.dq.numbering.of(
        sequence.index, static_cast<u32>(sequence.q_start) / BackwardConfig::kQueries, head, query_tile);

    const int landed = contributions_landed(number, item.tile);

    // In the order in which the consumers free them.
    const auto load_dout = [&] {
      const Slot slot = shared_.dout_ring.next_empty();
      fill<kDout>(slot, shared_.dout(slot), query_rows(params_.dout, sequence, head), query);
    };
    if constexpr (!kConfig.makes_dv) load_dout();
    const Slot slot = shared_.step_ring.next_empty();
    __syncwarp();
    if (ptx::elect()) {
    slot.message<QueryStep>() = {query, head, number, flags, rank, landed};
    ptx::mbarrier_arrive_expect_tx(slot.full(), kQ.bytes() + kBias.bytes() + kRecordBytes);
    query_rows(params_.q, sequence, head).template load<kQ>(shared_.q(slot), query, slot.full());
    ptx::cp_async_bulk(shared_.record(slot),
                       params_.sums.records + static_cast<i64>(number) * kRecordBytes, kRecordBytes,
                       slot.full());
    if constexpr (kBias.bytes() > 0) {
      bias_rows(params_.bias, kBias, sequence, head)
          .template load<kBias>(shared_.bias(slot), query, slot.full(), item.tile * kConfig.keys());
    }
    }
    if constexpr (kConfig.makes_dv) load_dout();
  }

  /// Looking early, while there is time, usually spares the others a wait for global memory.
  [[nodiscard]] RAPT_INLINE int contributions_landed(int number, int key_tile) const {
    if (!kConfig.makes_dk_dq || key_tile == 0) return 0;
    constexpr int kPieces = kConfig.dq_pieces();
    const int landed =
        ptx::ld_acquire(params_.sums.dq.counters + number * kPieces + ptx::lane() % kPieces);
    if constexpr (kConfig.stages_dq) ptx::fence_proxy_async_global();
    return __reduce_min_sync(ptx::kAllLanes, landed);
  }

  const BackwardParams& params_;
  Shared shared_;
};

}  // namespace rapt::cuda::hopper
