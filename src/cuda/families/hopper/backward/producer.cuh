// The warps that fetch the backward kernel's work tiles and load their operands.
//
// Next to busy consumers a warp issues about one instruction in eight cycles, so with narrow heads
// setting up a work tile takes as long as several iterations. Two producers then alternate: one
// sets up while the other loads. Its lanes look up 32 iterations at once, which leaves the load
// loop little to do but wait for empty stages.
#pragma once

#include "cuda/families/hopper/backward/shared.cuh"
#include "cuda/kernels/tiles/tile_iterator.cuh"

namespace rapt::cuda::hopper {

class Producer {
 public:
  RAPT_INLINE Producer(const BackwardParams& params, int which)
      : params_(params), count_(kProducers > 1 ? which : 0) {}

  /// A work tile may wait for an earlier one, whose CTA must then be running. So even the first
  /// comes from the atomic counter, and not from `blockIdx`.
  RAPT_INLINE void run() {
#pragma unroll 1
    for (;; count_ += kProducers) {
      if (count_ > 0) wait_for_peer(kMayFetch);
      const Stage stage = shared_.work_pipeline.nth(count_);
      stage.wait_until_empty();
      WorkTile& work_tile = stage.message<WorkTileMessage>().work_tile;
      u32 index = next_work_index(params_.schedule, 0);
      if constexpr (kIndexed) index = params_.last_wave.in_order(index);
      const bool found = find_work_tile(params_.schedule, index, work_tile);
      __syncwarp();
      if (!ptx::any(found)) {
        signal_peer(kMayFetch);
        return publish_work_tile(stage, WorkTileMessage::kNoMoreWork);
      }
      load_work_tile(stage);
    }
  }

 private:
  static constexpr bool kSparse = TileSource<kScores>::kSparse;
  static constexpr bool kIndexed = kConfig.indexed();
  static constexpr int kProducers = kConfig.producers();
  /// Whether each lane has the registers to hold an iteration. If not, heads are wide, and there is
  /// time to look them up one by one.
  static constexpr bool kByLanes = kConfig.groups.producer_registers > 24;
  /// The next work tile is fetched when this many iterations are left to load. Any sooner would
  /// delay the CTAs that wait for its dQ, but a mask or a bias takes longer to look up.
  static constexpr int kFetchAhead = kSparse || kBiasTile.bytes() > 0 ? 3 : 1;
  using Tiles = TileIterator<QueryTiles<kScores, kQueries, kConfig.keys(), kIndexed>>;

  /// What is needed to load one iteration.
  struct Load {
    int query = 0;
    int number = 0;
    int head = 0;
    SumOrder order = SumOrder::only();
    IterationFlags flags;
    MappedRows::Place q{};
    MappedRows::Place dout{};
    u32 mask_tiles[3] = {};

    [[nodiscard]] RAPT_INLINE Load of_lane(int lane, int first_row) const {
      const auto from = [&](auto value) { return ptx::shfl(value, lane); };
      const auto mask_tile = [&](int consumer) {
        return kIndexed && consumer < kConsumers ? from(mask_tiles[consumer]) : 0;
      };
      return {from(query),
              from(number),
              from(head),
              order.of_lane(lane),
              {from(flags.bits)},
              {first_row, from(q.fine), from(q.coarse)},
              {first_row, from(dout.fine), from(dout.coarse)},
              {mask_tile(0), mask_tile(1), mask_tile(2)}};
    }
  };

  RAPT_INLINE void signal_peer(NamedBarrier signal) const {
    if constexpr (kProducers > 1) ptx::bar_arrive(signal + 1 - count_ % 2, 2 * ptx::kWarpThreads);
  }
  RAPT_INLINE void wait_for_peer(NamedBarrier signal) const {
    if constexpr (kProducers > 1) ptx::bar_sync(signal + count_ % 2, 2 * ptx::kWarpThreads);
  }

  RAPT_INLINE void load_work_tile(const Stage& work_stage) const {
    const WorkTile& work_tile = work_stage.message<WorkTileMessage>().work_tile;
    const Tiles tiles(params_.scores, work_tile, params_.sums, &params_.index);
    int iterations = tiles.iterations();
    publish_work_tile(work_stage, iterations);
    if (iterations > 0) prefetch_keys(work_tile);

    bool has_keys = false;
    int first = 0;
#pragma unroll 1
    do {
      const int index = first + ptx::lane_here();
      const bool exists =
          index < tiles.candidates().end && (!Tiles::kSparse || tiles.flags_of(index) != 0);
      u32 left = ptx::ballot(exists);
      Load mine;
      if (kByLanes && left != 0) mine = look_up(work_tile, tiles, exists ? index : first);
      if (first == 0) {
        if (count_ > 0) wait_for_peer(kMayLoad);
        if (iterations < kFetchAhead) signal_peer(kMayFetch);
        if (kConfig.split && takes_tickets() && count_ > 0) wait_for_previous_work_tile();
      }

#pragma unroll 1
      for (; left != 0; left &= left - 1) {
        if (iterations-- == kFetchAhead) signal_peer(kMayFetch);
        const int lane = __ffs(left) - 1;
        Load load = kByLanes ? mine.of_lane(lane, Source::kRows - work_tile.sequence.q_rows)
                             : look_up(work_tile, tiles, first + lane);
        // Under a packed mask it takes the whole warp to count the earlier contributors.
        if (Tiles::kSparse && params_.sums.repeatable &&
            ptx::any(!load.order.first() && !load.order.last())) {
          load.order =
              SumOrder::of(false, false, 0, true, tiles.rank(tiles.iteration(first + lane, 0)));
        }
        if (takes_tickets()) take_ticket(load);
        load_iteration(work_tile, load, has_keys);
        has_keys = true;
      }
      first += ptx::kWarpThreads;
    } while (iterations > 0);
    signal_peer(kMayLoad);
  }

  [[nodiscard]] RAPT_INLINE bool takes_tickets() const {
    return kIndexed && kDk && !params_.sums.repeatable;
  }

  /// The sum of a split's dK waits for other CTAs. They must not be waiting for its next tickets.
  RAPT_INLINE void wait_for_previous_work_tile() const {
    const Stage stage = shared_.work_pipeline.nth(count_ - 1);
    ptx::mbarrier_wait(stage.empty(), stage.phase);
  }

  RAPT_INLINE void take_ticket(Load& load) const {
    int* const counter = params_.sums.dq.counters + (load.number * kConfig.dq_counters() + kSlices);
    int ticket = 0;
    if (ptx::lane_here() == 0) ticket = atomicAdd(counter, 1);
    load.order = load.order.with_ticket(ptx::uniform(ticket));
    load.flags = load.flags.in(load.order);
  }

  /// A whole warp calls it. Reading dQ's counter now often spares the writer a wait for it later.
  RAPT_INLINE Load look_up(const WorkTile& work_tile, const Tiles& tiles, int index) const {
    const Iteration iteration = tiles.iteration(index, 0);
    Load load{.query = iteration.tile * kQueries, .head = iteration.head};
    const u32 flags = tile_flags(work_tile, iteration, load.mask_tiles);
    const int number = tiles.number(iteration);
    const QuerySummary& published = params_.sums.lse_delta[number].summary;
    while (params_.concurrent && ptx::any(ptx::ld_acquire(&published.shifted) < 0)) {
    }
    const QuerySummary summary = published;
    int finished = 0;
    if (kDk && !kIndexed && work_tile.tile > 0) {
      const int* const counters = params_.sums.dq.counters + number * kConfig.dq_counters();
      finished = ptx::ld_acquire(counters);
      if constexpr (kSlices > 1) finished = min(finished, ptx::ld_acquire(counters + 1));
    }
    __syncwarp();
    ptx::fence_proxy_async_global();

    const int rank = Tiles::kSparse ? 1 : tiles.rank(iteration);
    load.number = number;
    load.order =
        takes_tickets()
            ? SumOrder::of(false, true, summary.key_tiles, false, 0)
                  .tiny_if(summary.may_be_tiny != 0)
            : sum_order_at(summary, work_tile.tile, params_.sums.repeatable, rank).given(finished);
    load.flags = IterationFlags::with(flags, summary.shifted != 0).in(load.order);
    load.q = query_rows(params_.q, work_tile.sequence, iteration.head).place();
    load.dout = query_rows(params_.dout, work_tile.sequence, iteration.head).place();
    return load;
  }

  /// Each consumer's `TileFlags`; its 64 x 64 scores are one block-mask entry. Queries past the end
  /// have an infinite LSE, so P = 0. They are masked only if an option could make a score NaN.
  template <ScoreOptions kOptions = kScores>
  [[nodiscard]] RAPT_INLINE u32 tile_flags(const WorkTile& work_tile, const Iteration& iteration,
                                           u32 (&mask_tiles)[3]) const {
    static_assert(MaskBits::kEntrySide == kWarpgroupRows);
    constexpr bool kMasksQueries = kSparse || kScores.scaled;
    const Sequence& sequence = work_tile.sequence;
    const Range queries = tile_range(iteration.tile, kQueries);
    u32 flags = 0;
#pragma unroll 1
    for (int consumer = kConsumers - 1; consumer >= 0; --consumer) {
      const int key_tile = work_tile.tile * kConsumers + consumer;
      u32 own = BandTiles::classify(sequence, 0, queries, tile_range(key_tile, kWarpgroupRows));
      if (kMasksQueries && own != 0 && queries.end > sequence.q_rows) own |= kPartialByBand;
      if constexpr (kOptions.mask == kSparseMask) {
        const SparseMask& mask = params_.scores.sparse_mask;
        mask_tiles[2] = mask_tiles[1];
        mask_tiles[1] = mask_tiles[0];
        mask_tiles[0] = mask.tile(
            mask.row(mask.matrix_of(sequence.batch, iteration.head), iteration.tile), key_tile);
        if (own != 0) own = with_entries(own, SparseMask::flags_of_tile(mask_tiles[0]));
      } else if (own != 0) {
        own = tile_source<kOptions>(params_.scores)
                  .refine(own, sequence.batch, iteration.head, iteration.tile, key_tile);
      }
      flags = flags << kTileFlagBits | own;
    }
    return flags;
  }

  /// K and V are loaded after the first iteration's Q and dO, whose stages are free sooner.
  RAPT_INLINE void load_iteration(const WorkTile& work_tile, const Load& load,
                                  bool has_keys) const {
    LoadCounts& counts = shared_.load_counts();
    const u32 count = ptx::uniform(counts.iterations);
    const Sequence& sequence = work_tile.sequence;
    const Stage info = shared_.info_pipeline.nth(count);
    info.message<IterationInfo>() = {
        .query = load.query,
        .number = load.number,
        .head = load.head,
        .order = load.order,
        .batch = sequence.batch,
        .rows = {sequence.q_start, sequence.q_start + sequence.q_rows},
        .flags = load.flags,
        .mask_tiles = {load.mask_tiles[0], load.mask_tiles[1], load.mask_tiles[2]}};
    info.publish();
    counts.iterations = count + 1;

    load_queries(work_tile, load, count);
    if (has_keys) return;
    const u32 keys = ptx::uniform(counts.keys);
    const Stage k_stage = shared_.k_pipeline.nth(keys);
    const Stage v_stage = shared_.v_pipeline.nth(keys);
    if constexpr (kDk) load_keys<kVTile>(v_stage, shared_.v(v_stage), params_.v, work_tile);
    load_keys<kKTile>(k_stage, shared_.k(k_stage), params_.k, work_tile);
    counts.keys = keys + 1;
  }

  RAPT_INLINE void load_queries(const WorkTile& work_tile, const Load& load, u32 count) const {
    constexpr int kLseBytes = sizeof(LseDeltaTile);
    constexpr int kOperandBytes = kConfig.lse_operand_bytes();
    constexpr int kBytes = kQTile.bytes() + kBiasTile.bytes() + kLseBytes + kOperandBytes +
                           (kConfig.dout_with_q() ? kDoutTile.bytes() : 0);
    const MappedRows q(params_.q, load.q);
    const MappedRows dout(params_.dout, load.dout);

    // In the order in which the consumers need them.
    const QueryStages stages = shared_.stages_of(count);
    const auto load_dout = [&] {
      stages.dout.wait_until_empty();
      fill<kDoutTile>(stages.dout, shared_.dout(stages.dout), dout, load.query);
    };
    if constexpr (kConfig.dp_first()) load_dout();
    const Stage& stage = stages.q;
    stage.wait_until_empty();
    in_one_lane([&] {
      ptx::mbarrier_arrive_expect_tx(stage.full(), kBytes);
      q.load<kQTile>(shared_.q(stage), load.query, stage.full());
      if constexpr (kConfig.dout_with_q()) {
        dout.load<kDoutTile>(shared_.dout(stage), load.query, stage.full());
      }
      ptx::cp_async_bulk(shared_.lse_delta(stage), params_.sums.lse_delta + load.number, kLseBytes,
                         stage.full());
      if constexpr (kOperandBytes > 0) {
        ptx::cp_async_bulk(shared_.lse_operand(stage), params_.sums.lse_operands + load.number,
                           kOperandBytes, stage.full());
      }
      if constexpr (kBiasTile.bytes() > 0) {
        bias_rows(params_.bias, kBiasTile, work_tile.sequence, load.head)
            .load<kBiasTile>(shared_.bias(stage), load.query, stage.full(),
                             work_tile.tile * kConfig.keys());
      }
    });
    if constexpr (!kConfig.dp_first() && !kConfig.dout_with_q()) load_dout();
  }

  [[nodiscard]] RAPT_INLINE MappedRows kv_rows(const Source& tensor,
                                               const WorkTile& work_tile) const {
    return key_rows(tensor, work_tile.sequence,
                    static_cast<u32>(work_tile.head) / params_.sums.splits);
  }

  RAPT_INLINE void prefetch_keys(const WorkTile& work_tile) const {
    const int key = work_tile.tile * kConfig.keys();
    in_one_lane([&] {
      kv_rows(params_.k, work_tile).prefetch<kKTile>(key);
      if (kDk) kv_rows(params_.v, work_tile).prefetch<kVTile>(key);
    });
  }

  /// Evict-first, since K and V are read once, and L2 is better spent on Q, dO and the sums of dQ.
  template <TileShape kShape>
  RAPT_INLINE void load_keys(const Stage& stage, u32 tile, const Source& tensor,
                             const WorkTile& work_tile) const {
    MappedRows::Place place = kv_rows(tensor, work_tile).place();
    place.first_row += work_tile.tile * kConfig.keys();
    stage.wait_until_empty();
    fill<kShape>(stage, tile, MappedRows(tensor, place), 0, 0, ptx::kEvictFirst);
  }

  const BackwardParams& params_;
  u32 count_;  ///< The CTA's work tiles before this producer's current one.
  Shared shared_;
};

}  // namespace rapt::cuda::hopper
