// The warp that finds work items, describes them for the others, and loads their queries.
//
// Its lanes stand for the consumer warps, so what would cost each of those some two hundred
// instructions an item is done once here, ahead of time.
#pragma once

#include "cuda/families/hopper/forward/few_sequences.cuh"
#include "cuda/families/hopper/forward/masked_tiles.cuh"
#include "cuda/kernels/ptx/stream.cuh"
#include "rules/floats.hpp"

namespace rapt::cuda::hopper {

class Scheduler {
 public:
  explicit RAPT_INLINE Scheduler(const ForwardParams& params) : params_(params) {}

  RAPT_INLINE void run() {
    const Schedule& schedule = params_.schedule;
    // The counter of a sorted tail is not cleared until the first items are under way.
    const bool sorted = kScores.mask && params_.last_wave.sorted();
    const u32 preassigned = sorted ? gridDim.x : preassigned_blocks(schedule);
    u32 index = blockIdx.x;
    // Unless it takes a look at global memory, the first item is found without waiting.
    if (kScores.mask || kConfig.fp8_kv || kConfig.reads_lengths || schedule.table != nullptr ||
        params_.scores.sinks.present || index >= preassigned) {
      follow_previous_kernel(params_);
    }
    if (index >= preassigned) index = next_work_index(schedule, preassigned);
#pragma unroll 1
    while (true) {
      const Stage stage = shared_.work_pipeline.peek();
      stage.wait_until_empty();
      Item& work_tile = stage.message<Item>();
      WorkTile found;
      work_tile.exists = find(index, work_tile, found);
      if (!ptx::any(work_tile.exists)) {
        stage.publish();
        return ptx::follow_previous_kernel();  // If it ran beside this one, it has to end first.
      }
      if (place_shares(work_tile, found.head, found.tile)) {
        describe_shares(work_tile);
        kScores.mask ? find_masked_steps(work_tile) : find_steps(work_tile);
        shared_.work_pipeline.next().publish();
        follow_previous_kernel(params_);
        if (ptx::any(!work_tile.steps.empty())) load_queries(work_tile);
        // An item that is claimed long before its time may keep a block busy while others idle.
        ptx::bar_sync(kLeadBarrier, 2 * ptx::kWarpThreads);
      }
      // The pass that sorts the tail and clears the counter has been running beside the first item.
      if (sorted) ptx::follow_previous_kernel();
      index = schedule.tile_counter != nullptr ? next_work_index(schedule, preassigned)
                                               : index + gridDim.x;
    }
  }

 private:
  /// Sets the item's `sequence` and `part`. `index` counts each part of a split item.
  RAPT_INLINE bool find(u32 index, Item& work_tile, WorkTile& found) const {
    const LastWave& last_wave = params_.last_wave;
    const int rank = static_cast<int>(index) - last_wave.first;
    work_tile.part = last_wave.split() ? rank : -1;
    if constexpr (kConfig.reads_lengths)
      return find_item_by_lengths(params_, index, found, work_tile.sequence);
    // Under a branch, this division makes ptxas 13.0 spill.
    const u32 into_last_wave = max(rank, 0);
    index += into_last_wave / last_wave.parts - into_last_wave;
    if (kScores.mask && last_wave.sorted() && Range{0, last_wave.items}.contains(rank))
      index = last_wave.first + last_wave.order[rank];
    if (!find_work_tile(params_.schedule, index, found)) return false;
    work_tile.sequence = found.sequence;
    return true;
  }

  static RAPT_INLINE bool is_part(const Item& work_tile) {
    return kConfig.splits() && work_tile.part >= 0;
  }

  /// This part's share of an item's tiles.
  [[nodiscard]] RAPT_INLINE Range part_of(const Item& work_tile, Range tiles) const {
    const u32 parts = params_.last_wave.parts;
    const int size = ceil_div<u32>(tiles.size(), parts);
    const int begin = tiles.begin + work_tile.part % parts * size;
    return tiles.intersect({begin, begin + size});
  }

  /// Spare lanes repeat the last one's work.
  static RAPT_INLINE int own_warp() { return min(ptx::lane_here(), 4 * kConsumers - 1); }

  /// The items of a key head go through its slabs heads first: consumers with the same rows need
  /// the same keys, so none waits out a diagonal or a window's edge. A table has an item for each
  /// query head and tile instead, which may be more than that takes. Returns false for the others.
  RAPT_INLINE bool place_shares(Item& work_tile, u32 head, u32 tile) const {
    if (params_.schedule.table != nullptr)
      tile = tile * params_.group + divmod(head, params_.group);
    const int warp = own_warp();
    u32 slab = tile * kConsumers + warp / 4;
    Share& share = work_tile.shares[warp];
    work_tile.kv_head = head;
    share.head = head * params_.group + divmod(slab, params_.group);
    share.row = slab * kWarpgroupRows + warp % 4 * kWarpRows;
    __syncwarp();
    return ptx::any(share.row < work_tile.sequence.q_rows);
  }

  RAPT_INLINE void describe_shares(Item& work_tile) const {
    const Sequence& sequence = work_tile.sequence;
    Share& share = work_tile.shares[own_warp()];
    if constexpr (kTiledBias) {
      share.bias = bias_rows(params_.bias, kBiasTile, sequence, share.head).place();
    }
    if constexpr (kScores.mask) {
      const MaskBits& mask = params_.scores.mask;
      share.mask = mask.block(mask.matrix_of(sequence.batch, share.head),
                              static_cast<u32>(share.row) / kBlockSide, 0);
    }
    RowTargets targets = RowTargets::of<kOutType>(params_.results, params_.scores, sequence,
                                                  share.head, share.row, first_column());
    if constexpr (kConfig.fp8_kv) {
      const auto descale = [&](int which) {
        return descale_at(params_.descale[which], sequence.batch, work_tile.kv_head);
      };
      // A tame, positive factor rides on the exponential's multiplication, as the scale does.
      const float product = descale(0) * descale(1);
      const float scale_log2 = product * targets.scale_log2;
      const bool rides = !kScores.scaled && scale_log2 > 1e-20F && scale_log2 < 1e20F;
      work_tile.descale = rides ? 1 : product;
      if (rides) targets.scale_log2 = scale_log2;
      targets.scale *= sequence.k_rows > 0 ? descale(2) : 1;
    }
    share.targets = targets;
  }

  [[nodiscard]] RAPT_INLINE int first_column() const {
    return kFp8 ? params_.column_block * kConfig.value_dim : 0;
  }

  static RAPT_INLINE Range slab_of(const Share& share) {
    return tile_range(static_cast<u32>(share.row) / kWarpgroupRows, kWarpgroupRows);
  }

  /// The smallest range that holds those of all lanes.
  static RAPT_INLINE Range joined(Range own) {
    const Range all{__reduce_min_sync(ptx::kAllLanes, own.empty() ? kMaxRows : own.begin),
                    __reduce_max_sync(ptx::kAllLanes, own.empty() ? 0 : own.end)};
    return all.empty() ? Range{} : all;
  }

  RAPT_INLINE void find_steps(Item& work_tile) const {
    Share& share = work_tile.shares[own_warp()];
    Range steps = work_tile.sequence.keys_of_any(slab_of(share)).tiles(kKeys);
    if (ptx::any(is_part(work_tile))) steps = steps.intersect(part_of(work_tile, joined(steps)));
    const Range whole = work_tile.sequence.keys_of_all({share.row, share.row + kWarpRows});
    share.steps = params_.order.numbers_of(steps);
    share.whole = params_.order.numbers_of(
        steps.intersect({ceil_div(whole.begin, kKeys), whole.end / kKeys}));
    work_tile.steps = params_.order.numbers_of(joined(steps));
  }

  RAPT_INLINE void find_masked_steps(Item& work_tile) const {
    const Sequence& sequence = work_tile.sequence;
    const Strided& cells = params_.scores.mask_cells;
    // The loops below would otherwise wait for one line of cells after another.
    Share& share = work_tile.shares[own_warp()];
    const int line = min(share.row, sequence.q_rows - 1) / MaskBits::kCellSide;
    const int cell = min(own_warp() % 4 * 128, (sequence.k_rows - 1) / MaskBits::kCellSide);
    if (sequence.k_rows > 0)
      ptx::prefetch_l1(cells.at<u8>(cells.offset(sequence.batch, share.head, line, cell)));

    Range tiles;
#pragma unroll 1
    for (int consumer = 0; consumer < kConsumers; ++consumer) {
      const Share& first = work_tile.shares[4 * consumer];
      const Range rows = slab_of(first).intersect({0, sequence.q_rows});
      const Range keys =
          visible_span<false>(cells, sequence.batch, first.head, sequence.keys_of_any(rows), rows);
      if (own_warp() == consumer) tiles = keys.tiles(kKeys);
    }
    tiles = joined(tiles);
    work_tile.tiles =
        params_.order.numbers_of(is_part(work_tile) ? part_of(work_tile, tiles) : tiles);
    __syncwarp();

    int count = 0;
    int run_begin = 0;
    Range steps{kMaxRows, 0};
    Range whole;
#pragma unroll 1
    for (int first = work_tile.tiles.begin; first < work_tile.tiles.end;
         first += ptx::kWarpThreads) {
      const int tile = first + ptx::lane();
      const u32 flags = tile < work_tile.tiles.end
                            ? MaskedTiles(cells, work_tile, params_.order).flags_of(tile)
                            : 0;
      // Each lane goes through the visible tiles for its own consumer.
#pragma unroll 1
      for (u32 left = ptx::ballot(flags != 0); left != 0; left &= left - 1, ++count) {
        const u32 own = flags_of_consumer(ptx::shfl(flags, __ffs(left) - 1), own_warp() / 4);
        if (own != 0) steps = {min(steps.begin, count), count + 1};
        run_begin = own == kVisible ? run_begin : count + 1;
        if (count + 1 - run_begin > whole.size()) whole = {run_begin, count + 1};
      }
    }
    share.steps = steps;
    share.whole = whole;
    work_tile.steps = {0, count};
  }

  RAPT_INLINE void load_queries(const Item& work_tile) {
    const Sequence& sequence = work_tile.sequence;
    const Stage stage = shared_.q_pipeline.next_empty();
    in_one_lane([&] {
      ptx::mbarrier_arrive_expect_tx(stage.full(), kConsumers * kQTile.bytes());
#pragma unroll 1
      for (int consumer = 0; consumer < kConsumers; ++consumer) {
        const Share& share = work_tile.shares[4 * consumer];
        query_rows(params_.q, sequence, share.head, kQTile.element_bytes)
            .load<kQTile>(shared_.q(stage, consumer), share.row, stage.full());
      }
    });
  }

  const ForwardParams& params_;
  Shared shared_;
};

}  // namespace rapt::cuda::hopper
