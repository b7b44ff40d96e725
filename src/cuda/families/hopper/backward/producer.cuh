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
      const Stage stage = use_of(shared_.work_pipeline, items_);
      stage.wait_until_empty();
      WorkTile& work_tile = stage.message<WorkTileMessage>().work_tile;
      const bool found =
          find_work_tile(params_.schedule, next_work_index(params_.schedule, 0), work_tile);
      __syncwarp();
      if (!ptx::any(found)) {
        tell_twin(kMayClaim);
        return publish_work_tile(stage, WorkTileMessage::kNoMoreWork);
      }
      load_item(stage);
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
  using Tiles = TileIterator<QueryTiles<kMask, kQueries, kConfig.keys()>>;

  /// What differs between the steps of an item.
  struct Candidate {
    int query = 0;
    int number = 0;
    int head = 0;
    SumOrder turn = SumOrder::only();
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

  RAPT_INLINE void load_item(const Stage& work_stage) const {
    const WorkTile& work_tile = work_stage.message<WorkTileMessage>().work_tile;
    const Tiles tiles(params_.scores.mask_cells, work_tile, params_.sums);
    int steps = tiles.steps();
    publish_work_tile(work_stage, steps);
    if (steps > 0) prefetch_keys(work_tile);

    bool has_keys = false;
    int first = 0;
#pragma unroll 1
    do {
      const int index = first + ptx::lane_here();
      const bool exists = index < tiles.candidates().end && (!kMask || tiles.flags_of(index) != 0);
      u32 left = ptx::ballot(exists);
      Candidate mine;
      if (kByLanes && left != 0) mine = look_up(work_tile, tiles, exists ? index : first);
      if (first == 0) {
        if (items_ > 0) wait_for_twin(kMayLoad);
        if (steps < kClaimAhead) tell_twin(kMayClaim);
      }

#pragma unroll 1
      for (; left != 0; left &= left - 1) {
        if (steps-- == kClaimAhead) tell_twin(kMayClaim);
        const int lane = __ffs(left) - 1;
        Candidate step = kByLanes ? mine.of_lane(lane, Source::kRows - work_tile.sequence.q_rows)
                                  : look_up(work_tile, tiles, first + lane);
        // Under a mask it takes the whole warp to count the earlier contributors.
        if (kMask && params_.sums.repeatable && ptx::any(!step.turn.first() && !step.turn.last())) {
          step.turn = SumOrder::of(false, false, 0, true, tiles.rank(tiles.step(first + lane, 0)));
        }
        load_step(work_tile, step, has_keys);
        has_keys = true;
      }
      first += ptx::kWarpThreads;
    } while (steps > 0);
    tell_twin(kMayLoad);
  }

  /// A whole warp calls it. A look at the sum's counter now often spares its writer a wait for
  /// global memory.
  RAPT_INLINE Candidate look_up(const WorkTile& work_tile, const Tiles& tiles, int index) const {
    constexpr int kPieces = kConfig.dq_pieces();
    const Iteration step = tiles.step(index, 0);
    const u32 flags = tile_flags(work_tile, step);
    const int number = tiles.number(step);
    const QuerySummary& published = params_.sums.records[number].summary;
    while (params_.concurrent && ptx::any(ptx::ld_acquire(&published.shifted) < 0)) {
    }
    const QuerySummary summary = published;
    int landed = 0;
    if (kConfig.makes_dk_dq && work_tile.tile > 0) {
      const int* const counters = params_.sums.dq.counters + number * kPieces;
      landed = ptx::ld_acquire(counters);
      if constexpr (kPieces > 1) landed = min(landed, ptx::ld_acquire(counters + 1));
    }
    __syncwarp();
    ptx::fence_proxy_async_global();

    const int rank = kMask ? 1 : tiles.rank(step);
    const SumOrder turn =
        sum_order_at(summary, work_tile.tile, params_.sums.repeatable, rank).given(landed);
    return {step.tile * kQueries,
            number,
            step.head,
            turn,
            StepFlags::with(flags, summary.shifted != 0, turn),
            query_rows(params_.q, work_tile.sequence, step.head).place(),
            query_rows(params_.dout, work_tile.sequence, step.head).place()};
  }

  /// Those of each consumer in turn, whose scores are one cell of a mask. Queries past the end have
  /// an infinite offset. They are hidden as well where an option may bring in anything there.
  [[nodiscard]] RAPT_INLINE u32 tile_flags(const WorkTile& work_tile, const Iteration& step) const {
    static_assert(MaskBits::kCellSide == kWarpgroupRows);
    constexpr bool kHidesTail = kMask || kConfig.scores.scaled;
    const Sequence& sequence = work_tile.sequence;
    const Strided& cells = params_.scores.mask_cells;
    const Range queries = tile_range(step.tile, kQueries);
    u32 flags = 0;
#pragma unroll 1
    for (int consumer = kConfig.groups.consumers - 1; consumer >= 0; --consumer) {
      const int slab = work_tile.tile * kConfig.groups.consumers + consumer;
      u32 own = classify<false>(cells, sequence, 0, queries, tile_range(slab, kWarpgroupRows));
      if (kHidesTail && own != 0 && queries.end > sequence.q_rows) own |= kPartialByBand;
      if (kMask && own != 0) {
        const u8 cell = *cells.at<u8>(cells.offset(sequence.batch, step.head, step.tile, slab));
        own = (cell & kAnyVisible) == 0 ? 0 : (cell & kAnyHidden) == 0 ? own : own | kPartialByMask;
      }
      flags = flags << kTileFlagBits | own;
    }
    return flags;
  }

  /// K and V come after the first step's tiles, whose slots are free sooner.
  RAPT_INLINE void load_step(const WorkTile& work_tile, const Candidate& step,
                             bool has_keys) const {
    LoadCounts& counts = shared_.load_counts();
    const u32 count = ptx::uniform(counts.steps);
    const Sequence& sequence = work_tile.sequence;
    const Stage note = use_of(shared_.note_pipeline, count);
    note.message<QueryStep>() = {.query = step.query,
                                 .number = step.number,
                                 .head = step.head,
                                 .turn = step.turn,
                                 .batch = sequence.batch,
                                 .rows = {sequence.q_start, sequence.q_start + sequence.q_rows},
                                 .flags = step.flags};
    note.publish();
    counts.steps = count + 1;

    load_queries(work_tile, step, count);
    if (has_keys) return;
    const u32 keys = ptx::uniform(counts.keys);
    const Stage k_stage = use_of(shared_.k_pipeline, keys);
    const Stage v_stage = use_of(shared_.v_pipeline, keys);
    if constexpr (kConfig.makes_dk_dq) {
      load_once<Shared::kV>(v_stage, shared_.v(v_stage), params_.v, work_tile);
    }
    load_once<Shared::kK>(k_stage, shared_.k(k_stage), params_.k, work_tile);
    counts.keys = keys + 1;
  }

  RAPT_INLINE void load_queries(const WorkTile& work_tile, const Candidate& step, u32 count) const {
    static constexpr TileShape kQ = Shared::kQ;
    static constexpr TileShape kDout = Shared::kDout;
    static constexpr TileShape kBias = Shared::kBias;
    constexpr int kRecordBytes = sizeof(LseDeltaTile);
    constexpr int kTermsBytes = kConfig.terms_bytes();
    constexpr int kBytes = kQ.bytes() + kBias.bytes() + kRecordBytes + kTermsBytes +
                           (kConfig.joint() ? kDout.bytes() : 0);
    const MappedRows q(params_.q, step.q);
    const MappedRows dout(params_.dout, step.dout);

    // In the order in which the consumers need them.
    const StepStages stages = shared_.step(count);
    const auto load_dout = [&] {
      stages.dout.wait_until_empty();
      fill<kDout>(stages.dout, shared_.dout(stages.dout), dout, step.query);
    };
    if constexpr (kConfig.dp_first()) load_dout();
    const Stage& stage = stages.q;
    stage.wait_until_empty();
    in_one_lane([&] {
      ptx::mbarrier_arrive_expect_tx(stage.full(), kBytes);
      q.load<kQ>(shared_.q(stage), step.query, stage.full());
      if constexpr (kConfig.joint())
        dout.load<kDout>(shared_.dout(stage), step.query, stage.full());
      ptx::cp_async_bulk(shared_.record(stage), params_.sums.records + step.number, kRecordBytes,
                         stage.full());
      if constexpr (kTermsBytes > 0) {
        ptx::cp_async_bulk(shared_.terms(stage), params_.sums.terms + step.number, kTermsBytes,
                           stage.full());
      }
      if constexpr (kBias.bytes() > 0) {
        bias_rows(params_.bias, kBias, work_tile.sequence, step.head)
            .template load<kBias>(shared_.bias(stage), step.query, stage.full(),
                                  work_tile.tile * kConfig.keys());
      }
    });
    if constexpr (!kConfig.dp_first() && !kConfig.joint()) load_dout();
  }

  [[nodiscard]] RAPT_INLINE MappedRows own_rows(const Source& tensor,
                                                const WorkTile& work_tile) const {
    return key_rows(tensor, work_tile.sequence,
                    static_cast<u32>(work_tile.head) / params_.sums.splits);
  }

  RAPT_INLINE void prefetch_keys(const WorkTile& work_tile) const {
    const int key = work_tile.tile * kConfig.keys();
    in_one_lane([&] {
      own_rows(params_.k, work_tile).template prefetch<Shared::kK>(key);
      if (kConfig.makes_dk_dq) own_rows(params_.v, work_tile).template prefetch<Shared::kV>(key);
    });
  }

  /// Nobody will want these rows again, and L2 has Q, dO and the sums of dQ to keep.
  template <TileShape kShape>
  RAPT_INLINE void load_once(const Stage& stage, u32 tile, const Source& tensor,
                             const WorkTile& work_tile) const {
    MappedRows::Place place = own_rows(tensor, work_tile).place();
    place.first_row += work_tile.tile * kConfig.keys();
    stage.wait_until_empty();
    in_one_lane([&] {
      ptx::mbarrier_arrive_expect_tx(stage.full(), kShape.bytes());
      MappedRows(tensor, place).load<kShape>(tile, 0, stage.full(), 0, ptx::kEvictFirst);
    });
  }

  const BackwardParams& params_;
  u32 items_;  ///< The block's, before this producer's own.
  Shared shared_;
};

}  // namespace rapt::cuda::hopper
