// The warps that find the backward kernel's items and load their tiles.
//
// Beside the consumers a warp gets an instruction in about every eighth cycle, so that with narrow
// heads finding an item takes as long as several steps. Two producers then take items in turn, and
// one gets ready while the other loads. Its lanes look up 32 steps at once, which leaves the loop
// over those little to do but wait for slots.
#pragma once

#include "cuda/families/hopper/backward/shared.cuh"
#include "cuda/kernels/hopper/tile.cuh"
#include "cuda/kernels/tiles/walk.cuh"

namespace rapt::cuda::hopper {

template <BackwardConfig kConfig>
class BackwardProducer {
 public:
  RAPT_INLINE BackwardProducer(const BackwardParams& params, int which)
      : params_(params), items_(kProducers > 1 ? which : 0) {}

  /// An item may wait for an earlier one, which must then be with a block that is running. So even
  /// the first is claimed.
  RAPT_INLINE void run() {
#pragma unroll 1
    for (;; items_ += kProducers) {
      if (items_ > 0) wait_for_twin(kMayClaim);
      const Slot slot = use_of(shared_.item_ring, items_);
      slot.wait_until_empty();
      WorkItem& item = slot.message<ItemMessage>().item;
      const bool found = find_item(params_.schedule, claim_item(params_.schedule, 0), item);
      __syncwarp();
      if (!ptx::any(found)) {
        tell_twin(kMayClaim);
        return publish_item(slot, ItemMessage::kNoMoreItems);
      }
      load_item(slot);
    }
  }

 private:
  using Shared = BackwardShared<kConfig>;
  static constexpr bool kMask = kConfig.scores.mask;
  static constexpr int kQueries = BackwardConfig::kQueries;
  static constexpr int kProducers = kConfig.producers();
  /// Whether there are registers for each lane to hold a step. If not, the steps are long.
  static constexpr bool kByLanes = kConfig.groups.producer_registers > 24;
  /// The steps of an item yet to be loaded when the next is claimed. An item claimed long before it
  /// starts would hold up those that wait for it, but a mask or a bias takes longer to look up.
  static constexpr int kClaimAhead = kMask || Shared::kBias.bytes() > 0 ? 3 : 1;
  using Tiles = Walk<QueryTiles<kMask, kQueries, kConfig.keys()>>;

  /// What differs between the steps of an item.
  struct Candidate {
    int query = 0;
    int number = 0;
    int head = 0;
    Turn turn = Turn::only();
    StepFlags flags;
    MappedRows::Place q{};
    MappedRows::Place dout{};

    [[nodiscard]] RAPT_INLINE Candidate of_lane(int lane, int first_row) const {
      const auto from = [&](auto value) { return ptx::shfl(value, lane); };
      return {from(query),
              from(number),
              from(head),
              turn.of_lane(lane),
              {from(flags.bits)},
              {first_row, from(q.fine), from(q.coarse)},
              {first_row, from(dout.fine), from(dout.coarse)}};
    }
  };

  RAPT_INLINE void tell_twin(NamedBarrier signal) const {
    if constexpr (kProducers > 1) ptx::bar_arrive(signal + 1 - items_ % 2, 2 * ptx::kWarpThreads);
  }
  RAPT_INLINE void wait_for_twin(NamedBarrier signal) const {
    if constexpr (kProducers > 1) ptx::bar_sync(signal + items_ % 2, 2 * ptx::kWarpThreads);
  }

  RAPT_INLINE void load_item(const Slot& item_slot) const {
    const WorkItem& item = item_slot.message<ItemMessage>().item;
    const Tiles tiles(params_.scores.mask_cells, item, params_.sums);
    int steps = tiles.steps();
    publish_item(item_slot, steps);
    if (steps > 0) prefetch_keys(item);

    bool has_keys = false;
    int first = 0;
#pragma unroll 1
    do {
      const int index = first + ptx::lane_here();
      const bool exists = index < tiles.candidates().end && (!kMask || tiles.flags_of(index) != 0);
      u32 left = ptx::ballot(exists);
      Candidate mine;
      if (kByLanes && left != 0) mine = look_up(item, tiles, exists ? index : first);
      if (first == 0) {
        if (items_ > 0) wait_for_twin(kMayLoad);
        if (steps < kClaimAhead) tell_twin(kMayClaim);
      }

#pragma unroll 1
      for (; left != 0; left &= left - 1) {
        if (steps-- == kClaimAhead) tell_twin(kMayClaim);
        const int lane = __ffs(left) - 1;
        Candidate step = kByLanes ? mine.of_lane(lane, Source::kRows - item.sequence.q_rows)
                                  : look_up(item, tiles, first + lane);
        // Under a mask it takes the whole warp to count the earlier contributors.
        if (kMask && params_.sums.repeatable && ptx::any(!step.turn.first() && !step.turn.last())) {
          step.turn = Turn::of(false, false, 0, true, tiles.rank(tiles.step(first + lane, 0)));
        }
        load_step(item, step, has_keys);
        has_keys = true;
      }
      first += ptx::kWarpThreads;
    } while (steps > 0);
    tell_twin(kMayLoad);
  }

  /// A whole warp calls it. A look at the sum's counter now often spares its writer a wait for
  /// global memory.
  RAPT_INLINE Candidate look_up(const WorkItem& item, const Tiles& tiles, int index) const {
    constexpr int kPieces = kConfig.dq_pieces();
    const Step step = tiles.step(index, 0);
    const u32 flags = tile_flags(item, step);
    const int number = tiles.number(step);
    const QuerySummary& published = params_.sums.records[number].summary;
    while (params_.concurrent && ptx::any(ptx::ld_acquire(&published.shifted) < 0)) {
    }
    const QuerySummary summary = published;
    int landed = 0;
    if (kConfig.makes_dk_dq && item.tile > 0) {
      const int* const counters = params_.sums.dq.counters + number * kPieces;
      landed = ptx::ld_acquire(counters);
      if constexpr (kPieces > 1) landed = lesser(landed, ptx::ld_acquire(counters + 1));
    }
    __syncwarp();
    ptx::fence_proxy_async_global();

    const int rank = kMask ? 1 : tiles.rank(step);
    const Turn turn = turn_at(summary, item.tile, params_.sums.repeatable, rank).given(landed);
    return {step.tile * kQueries,
            number,
            step.head,
            turn,
            StepFlags::with(flags, summary.shifted != 0, turn),
            query_rows(params_.q, item.sequence, step.head).place(),
            query_rows(params_.dout, item.sequence, step.head).place()};
  }

  /// Those of each consumer in turn, whose scores are one cell of a mask. Queries past the end have
  /// an infinite offset. They are hidden as well where an option may bring in anything there.
  [[nodiscard]] RAPT_INLINE u32 tile_flags(const WorkItem& item, const Step& step) const {
    static_assert(MaskBits::kCellSide == kSlabRows);
    constexpr bool kHidesTail = kMask || kConfig.scores.scaled;
    const Sequence& sequence = item.sequence;
    const Strided& cells = params_.scores.mask_cells;
    const Range queries = tile_range(step.tile, kQueries);
    u32 flags = 0;
#pragma unroll 1
    for (int consumer = kConfig.groups.consumers - 1; consumer >= 0; --consumer) {
      const int slab = item.tile * kConfig.groups.consumers + consumer;
      u32 own = classify<false>(cells, sequence, 0, queries, tile_range(slab, kSlabRows));
      if (kHidesTail && own != 0 && queries.end > sequence.q_rows) own |= kCutByBand;
      if (kMask && own != 0) {
        const u8 cell = *cells.at<u8>(cells.offset(sequence.batch, step.head, step.tile, slab));
        own = (cell & kAnyVisible) == 0 ? 0 : (cell & kAnyHidden) == 0 ? own : own | kCutByMask;
      }
      flags = flags << kTileFlagBits | own;
    }
    return flags;
  }

  /// K and V come after the first step's tiles, whose slots are free sooner.
  RAPT_INLINE void load_step(const WorkItem& item, const Candidate& step, bool has_keys) const {
    LoadCounts& counts = shared_.load_counts();
    const u32 count = ptx::uniform(counts.steps);
    const Sequence& sequence = item.sequence;
    const Slot note = use_of(shared_.note_ring, count);
    note.message<QueryStep>() = {.query = step.query,
                                 .number = step.number,
                                 .head = step.head,
                                 .turn = step.turn,
                                 .batch = sequence.batch,
                                 .rows = {sequence.q_start, sequence.q_start + sequence.q_rows},
                                 .flags = step.flags};
    note.publish();
    counts.steps = count + 1;

    load_queries(item, step, count);
    if (has_keys) return;
    const u32 keys = ptx::uniform(counts.keys);
    const Slot k_slot = use_of(shared_.k_ring, keys);
    const Slot v_slot = use_of(shared_.v_ring, keys);
    if constexpr (kConfig.makes_dk_dq) {
      load_once<Shared::kV>(v_slot, shared_.v(v_slot), params_.v, item);
    }
    load_once<Shared::kK>(k_slot, shared_.k(k_slot), params_.k, item);
    counts.keys = keys + 1;
  }

  RAPT_INLINE void load_queries(const WorkItem& item, const Candidate& step, u32 count) const {
    static constexpr TileShape kQ = Shared::kQ;
    static constexpr TileShape kDout = Shared::kDout;
    static constexpr TileShape kBias = Shared::kBias;
    constexpr int kRecordBytes = sizeof(QueryRecord);
    constexpr int kTermsBytes = kConfig.terms_bytes();
    constexpr int kBytes = kQ.bytes() + kBias.bytes() + kRecordBytes + kTermsBytes +
                           (kConfig.joint() ? kDout.bytes() : 0);
    const MappedRows q(params_.q, step.q);
    const MappedRows dout(params_.dout, step.dout);

    // In the order in which the consumers need them.
    const StepSlots slots = shared_.step(count);
    const auto load_dout = [&] {
      slots.dout.wait_until_empty();
      fill<kDout>(slots.dout, shared_.dout(slots.dout), dout, step.query);
    };
    if constexpr (kConfig.dp_first()) load_dout();
    const Slot& slot = slots.q;
    slot.wait_until_empty();
    in_one_lane([&] {
      ptx::mbarrier_arrive_expect_tx(slot.full(), kBytes);
      q.load<kQ>(shared_.q(slot), step.query, slot.full());
      if constexpr (kConfig.joint()) dout.load<kDout>(shared_.dout(slot), step.query, slot.full());
      ptx::cp_async_bulk(shared_.record(slot), params_.sums.records + step.number, kRecordBytes,
                         slot.full());
      if constexpr (kTermsBytes > 0) {
        ptx::cp_async_bulk(shared_.terms(slot), params_.sums.terms + step.number, kTermsBytes,
                           slot.full());
      }
      if constexpr (kBias.bytes() > 0) {
        bias_rows(params_.bias, kBias, item.sequence, step.head)
            .template load<kBias>(shared_.bias(slot), step.query, slot.full(),
                                  item.tile * kConfig.keys());
      }
    });
    if constexpr (!kConfig.dp_first() && !kConfig.joint()) load_dout();
  }

  [[nodiscard]] RAPT_INLINE MappedRows own_rows(const Source& tensor, const WorkItem& item) const {
    return key_rows(tensor, item.sequence, static_cast<u32>(item.head) / params_.sums.splits);
  }

  RAPT_INLINE void prefetch_keys(const WorkItem& item) const {
    const int key = item.tile * kConfig.keys();
    in_one_lane([&] {
      own_rows(params_.k, item).template prefetch<Shared::kK>(key);
      if (kConfig.makes_dk_dq) own_rows(params_.v, item).template prefetch<Shared::kV>(key);
    });
  }

  /// Nobody will want these rows again, and L2 has Q, dO and the sums of dQ to keep.
  template <TileShape kShape>
  RAPT_INLINE void load_once(const Slot& slot, u32 tile, const Source& tensor,
                             const WorkItem& item) const {
    MappedRows::Place place = own_rows(tensor, item).place();
    place.first_row += item.tile * kConfig.keys();
    slot.wait_until_empty();
    in_one_lane([&] {
      ptx::mbarrier_arrive_expect_tx(slot.full(), kShape.bytes());
      MappedRows(tensor, place).load<kShape>(tile, 0, slot.full(), 0, ptx::kEvictFirst);
    });
  }

  const BackwardParams& params_;
  u32 items_;  ///< The block's, before this producer's own.
  Shared shared_;
};

}  // namespace rapt::cuda::hopper
