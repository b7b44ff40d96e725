// The tile scheduler: one warp that finds work tiles, writes a `WorkDescriptor` for each, and loads
// Q. Lane i works for consumer warp i, so the address arithmetic that would cost each of those some
// two hundred instructions for a work tile is done once, ahead of time.
#pragma once

#include "cuda/families/hopper/forward/sparse_walk.cuh"
#include "cuda/kernels/ptx/cp_async.cuh"
#include "cuda/kernels/tiles/tile_iterator.cuh"
#include "cuda/kernels/tiles/varlen.cuh"
#include "rules/floats.hpp"

namespace rapt::cuda::hopper {

/// `find_work_tile` for a varlen batch of up to 32 sequences, from its lengths, with a lane for
/// each sequence. That is slower than reading a table, but saves the launch that would build one.
/// The sequence goes to `shared`.
RAPT_INLINE bool find_work_tile_by_lengths(const ForwardParams& params, u32 index,
                                           WorkTile& work_tile, Sequence& shared) {
  work_tile.head = divmod(index, params.schedule.heads);
  const Segments segments = read_segments(
      params.batch, false, ptx::lane_here(), params.status, [](int /*side*/, int own) {
        const int before = __shfl_up_sync(ptx::kAllLanes, own, 1);
        return ptx::scan_through_lane(ptx::lane() > 0 ? before : 0, max<int>);
      });
  const auto tiles_in = [&](int rows) {
    return static_cast<int>(
        ceil_div(ceil_div<u32>(rows, kWarpgroupRows) * params.group, kConsumers));
  };
  const OwnedRows& owned = segments.owned;
  const int own = tiles_in(owned.used.begin - owned.all.begin) + tiles_in(owned.used.size()) +
                  tiles_in(owned.all.end - owned.used.end);
  int rank = static_cast<int>(index) + own -
             ptx::scan_through_lane(own, [](int a, int b) { return a + b; });
  const u32 owners = ptx::ballot(0 <= rank && rank < own);
  int tile = 0;
  segments.for_each(false, [&](const Sequence& sequence, int rows, int /*keys*/) {
    if (0 <= rank && rank < tiles_in(rows)) {
      shared = sequence;
      tile = rank;
    }
    rank -= tiles_in(rows);
  });
  __syncwarp();
  work_tile.tile = __reduce_max_sync(ptx::kAllLanes, tile);
  return owners != 0;
}

/// For a `TileIterator` over a packed mask: the key tiles that any consumer needs.
class SparseTiles {
 public:
  RAPT_INLINE SparseTiles(const ForwardParams& params, const WorkDescriptor& work_tile)
      : source_(tile_source<kScores>(params.scores)), work_tile_(work_tile), order_(params.order) {}

  [[nodiscard]] RAPT_INLINE Range candidates() const { return work_tile_.candidates; }
  [[nodiscard]] RAPT_INLINE Iteration iteration(int candidate, u32 flags) const {
    return {order_.tile_of(candidate), 0, flags};
  }

  /// As in `IterationMessage`.
  [[nodiscard]] RAPT_INLINE u32 flags_of(int candidate) const {
    u32 flags = 0;
#pragma unroll 1
    for (int consumer = 0; consumer < kConsumers; ++consumer) {
      const WarpWork& work = work_tile_.warps[4 * consumer];
      flags |=
          source_.classify(work_tile_.sequence, work.head, {work.row, work.row + kWarpgroupRows},
                           tile_range(order_.tile_of(candidate), kKeys))
          << (kTileFlagBits * consumer);
    }
    return flags;
  }

 private:
  TileSource<kScores> source_;
  const WorkDescriptor& work_tile_;
  const KeyOrder& order_;
};

class Scheduler {
 public:
  explicit RAPT_INLINE Scheduler(const ForwardParams& params) : params_(params) {}

  RAPT_INLINE void run() {
    const Schedule& schedule = params_.schedule;
    // Until sort_last_wave has cleared the counter, no CTA may take a work tile from it.
    const bool sorted = kSparse && params_.last_wave.sorted();
    const u32 preassigned = sorted ? gridDim.x : preassigned_blocks(schedule);
    u32 index = blockIdx.x;
    // If the first work tile needs no global memory, it is found before the previous kernel ends.
    if (kSparse || kConfig.descales() || kConfig.reads_lengths || kConfig.redoes_fp8 ||
        schedule.table != nullptr || params_.scores.sinks.present || index >= preassigned) {
      follow_previous_kernel(params_);
    }
    if (kConfig.redoes_fp8 && ptx::any(!params_.guard.passes())) {
      index = kPastAllWorkTiles;
    } else if (index >= preassigned) {
      index = next_work_index(schedule, preassigned);
    }
#pragma unroll 1
    while (true) {
      const Stage stage = shared_.work_pipeline.peek();
      stage.wait_until_empty();
      WorkDescriptor& work_tile = stage.message<WorkDescriptor>();
      WorkTile found;
      work_tile.exists = find(index, work_tile, found);
      if (!ptx::any(work_tile.exists)) {
        stage.publish();
        return ptx::follow_previous_kernel();  // A concurrent predecessor has to end first.
      }
      if (assign_rows(work_tile, found.head, found.tile) && is_own(index, work_tile)) {
        describe_warps(work_tile);
        find_iterations(work_tile, tile_source<kScores>(params_.scores));
        shared_.work_pipeline.next().publish();
        follow_previous_kernel(params_);
        if (ptx::any(!work_tile.iterations.empty())) load_queries(work_tile);
        // Waits for the loader: a work tile taken too early could sit here while other CTAs idle.
        ptx::bar_sync(kWakeSchedulerBarrier, 2 * ptx::kWarpThreads);
      }
      // sort_last_wave has been running concurrently with the first work tile.
      if (sorted) ptx::follow_previous_kernel();
      index = schedule.tile_counter != nullptr ? next_work_index(schedule, preassigned)
                                               : index + gridDim.x;
    }
  }

 private:
  static constexpr u32 kPastAllWorkTiles = 1U << 30;

  /// Divides the heads between the fp8 kernel and the one that follows it. The first leaves out
  /// those already known to exceed the limit, which in its first wave is not worth a load.
  [[nodiscard]] RAPT_INLINE bool is_own(u32 index, const WorkDescriptor& work_tile) const {
    if constexpr (!kFp8 && !kConfig.redoes_fp8) return true;
    const Sequence& sequence = work_tile.sequence;
    bool exceeded = false;
    if (sequence.index >= 0 && (!kFp8 || index >= gridDim.x)) {
      const volatile RowNorms& norms =
          params_.norms[RowNorms::index(params_.schedule, sequence, work_tile.kv_head)];
      exceeded = norms.exceeded != 0;
    }
    return ptx::any(exceeded) == kConfig.redoes_fp8;
  }

  /// Sets the descriptor's `sequence` and `split`. `index` counts every split as a work tile.
  RAPT_INLINE bool find(u32 index, WorkDescriptor& work_tile, WorkTile& found) const {
    if constexpr (kConfig.splits_varlen) return find_in_split_table(index, work_tile, found);
    const LastWave& last_wave = params_.last_wave;
    const int rank = static_cast<int>(index) - last_wave.first;
    work_tile.split = last_wave.split() ? rank : -1;
    if constexpr (kConfig.reads_lengths)
      return find_work_tile_by_lengths(params_, index, found, work_tile.sequence);
    // Under a branch, this division makes ptxas 13.0 spill.
    const u32 into_last_wave = max(rank, 0);
    index += into_last_wave / last_wave.splits - into_last_wave;
    if constexpr (kSparse) index = last_wave.in_order(index);
    if (!find_work_tile(params_.schedule, index, found)) return false;
    work_tile.sequence = found.sequence;
    return true;
  }

  /// The same where a table has each tile of a sequence once for each of its splits. Those of a
  /// surplus work tile (see `assign_rows`) get the index of another's result, and are dropped.
  RAPT_INLINE bool find_in_split_table(u32 index, WorkDescriptor& work_tile,
                                       WorkTile& found) const {
    const Schedule& schedule = params_.schedule;
    if (!find_work_tile(schedule, index, found)) return false;
    work_tile.sequence = found.sequence;
    const TileEntry& entry = schedule.table[index / schedule.heads];
    const u32 splits = entry.splits;
    u32 split = found.tile;
    found.tile = divmod(split, entry.count / splits);
    work_tile.splits = splits;
    work_tile.own_split = split;
    const u32 group = params_.group;
    u32 kv_head = found.head;
    const u32 packed_tile = found.tile * group + divmod(kv_head, group);
    const u32 rank = (packed_tile * (schedule.heads / group) + kv_head) * splits + split;
    work_tile.split = splits > 1 ? entry.first_result + static_cast<int>(rank) : -1;
    return true;
  }

  static RAPT_INLINE bool is_split(const WorkDescriptor& work_tile) {
    return kConfig.splits() && work_tile.split >= 0;
  }

  /// The key tiles that fall to this split.
  [[nodiscard]] RAPT_INLINE Range own_split(const WorkDescriptor& work_tile, Range tiles) const {
    const u32 splits = kConfig.splits_varlen ? work_tile.splits : params_.last_wave.splits;
    const int size = ceil_div<u32>(tiles.size(), splits);
    const int begin =
        tiles.begin +
        (kConfig.splits_varlen ? work_tile.own_split : work_tile.split % splits) * size;
    return tiles.intersect({begin, begin + size});
  }

  /// The consumer warp that this lane works for. Spare lanes repeat the last one's work.
  static RAPT_INLINE int own_warp() { return min(ptx::lane_here(), 4 * kConsumers - 1); }

  /// Gives each consumer its head and rows. The Q tiles of a GQA group are packed heads first:
  /// consumers with the same rows need the same keys, so none idles along the band's edge. A varlen
  /// table has an entry for each query head and tile, which can be more than this packing needs.
  /// Returns false for such a surplus work tile.
  RAPT_INLINE bool assign_rows(WorkDescriptor& work_tile, u32 head, u32 tile) const {
    if (params_.schedule.table != nullptr)
      tile = tile * params_.group + divmod(head, params_.group);
    const int warp = own_warp();
    u32 q_tile = tile * kConsumers + warp / 4;
    WarpWork& work = work_tile.warps[warp];
    work_tile.kv_head = head;
    work.head = head * params_.group + divmod(q_tile, params_.group);
    work.row = q_tile * kWarpgroupRows + warp % 4 * kWarpRows;
    __syncwarp();
    return ptx::any(work.row < work_tile.sequence.q_rows);
  }

  RAPT_INLINE void describe_warps(WorkDescriptor& work_tile) const {
    const Sequence& sequence = work_tile.sequence;
    WarpWork& work = work_tile.warps[own_warp()];
    if constexpr (kTiledBias) {
      work.bias = bias_rows(params_.bias, kBiasTile, sequence, work.head).place();
    }
    if constexpr (kScores.mask == kSparseMask) {
      const SparseMask& mask = params_.scores.sparse_mask;
      work.mask = &mask.row(mask.matrix_of(sequence.batch, work.head),
                            static_cast<u32>(work.row) / SparseMask::kSide);
    } else if constexpr (kScores.mask == kMaskBits) {
      const MaskBits& mask = params_.scores.mask;
      work.mask = mask.block(mask.matrix_of(sequence.batch, work.head),
                             static_cast<u32>(work.row) / kBlockSide, 0);
    }
    RowTargets targets = RowTargets::of<kOutType, kScores.mask == kSparseMask>(
        params_.results, params_.scores, sequence, work.head, work.row, first_column(params_));
    if constexpr (kConfig.descales()) {
      const auto descale = [&](int which) {
        return descale_at(params_.descale[which], sequence.batch, work_tile.kv_head);
      };
      // A positive factor of moderate size is folded into the softmax scale, at no cost.
      const float qk_descale = descale(0) * descale(1);
      const float scale_log2 = qk_descale * targets.scale_log2;
      const bool folded = !kScores.scaled && scale_log2 > 1e-20F && scale_log2 < 1e20F;
      work_tile.descale = folded ? 1 : qk_descale;
      if (folded) targets.scale_log2 = scale_log2;
      targets.scale *= sequence.k_rows > 0 ? descale(2) : 1;
    }
    work.targets = targets;
  }

  static RAPT_INLINE Range q_tile_of(const WarpWork& work) {
    return tile_range(static_cast<u32>(work.row) / kWarpgroupRows, kWarpgroupRows);
  }

  /// The smallest range that covers every lane's.
  static RAPT_INLINE Range hull(Range own) {
    const Range all{Lanes::least(own.empty() ? kMaxRows : own.begin),
                    Lanes::greatest(own.empty() ? 0 : own.end)};
    return all.empty() ? Range{} : all;
  }

  RAPT_INLINE void find_iterations(WorkDescriptor& work_tile, BandTiles /*source*/) const {
    WarpWork& work = work_tile.warps[own_warp()];
    Range tiles = work_tile.sequence.keys_of_any(q_tile_of(work)).tiles(kKeys);
    if (ptx::any(is_split(work_tile))) tiles = tiles.intersect(own_split(work_tile, hull(tiles)));
    const Range full = work_tile.sequence.keys_of_all({work.row, work.row + kWarpRows});
    work.iterations = params_.order.numbers_of(tiles);
    work.full =
        params_.order.numbers_of(tiles.intersect({ceil_div(full.begin, kKeys), full.end / kKeys}));
    work_tile.iterations = params_.order.numbers_of(hull(tiles));
  }

  RAPT_INLINE void find_iterations(WorkDescriptor& work_tile, SparseMaskTiles /*source*/) const {
    constexpr int kSide = SparseMask::kSide;
    WarpWork& work = work_tile.warps[own_warp()];
    const Range columns = static_cast<const SparseMask::Row*>(work.mask)->columns;
    const Range tiles = hull(work_tile.sequence.keys_of_any(q_tile_of(work))
                                 .intersect({columns.begin * kSide, columns.end * kSide})
                                 .tiles(kKeys));
    const Range full = work_tile.sequence.keys_of_all(q_tile_of(work));
    work.full = {ceil_div(full.begin, kKeys), full.end / kKeys};
    work_tile.candidates = is_split(work_tile) ? own_split(work_tile, tiles) : tiles;
    __syncwarp();
    Range own;
    const int count = SparseWalk(params_.scores.sparse_mask, work_tile).count(own_warp() / 4, own);
    work.iterations = own;
    work_tile.iterations = {0, count};
  }

  RAPT_INLINE void find_iterations(WorkDescriptor& work_tile, BlockMaskTiles source) const {
    const Sequence& sequence = work_tile.sequence;
    WarpWork& work = work_tile.warps[own_warp()];
    // The loops below would otherwise wait for one cache miss after another.
    source.prefetch(sequence, work, own_warp() % 4, ptx::prefetch_l1);

    Range tiles;
#pragma unroll 1
    for (int consumer = 0; consumer < kConsumers; ++consumer) {
      const WarpWork& first = work_tile.warps[4 * consumer];
      const Range rows = q_tile_of(first).intersect({0, sequence.q_rows});
      const Range keys =
          source.trim<false, Lanes>(sequence.batch, first.head, sequence.keys_of_any(rows), rows);
      if (own_warp() == consumer) tiles = keys.tiles(kKeys);
    }
    tiles = hull(tiles);
    work_tile.candidates =
        params_.order.numbers_of(is_split(work_tile) ? own_split(work_tile, tiles) : tiles);
    __syncwarp();

    int count = 0;
    int run_begin = 0;
    Range iterations{kMaxRows, 0};
    Range full;
#pragma unroll 1
    for (int first = work_tile.candidates.begin; first < work_tile.candidates.end;
         first += ptx::kWarpThreads) {
      const int tile = first + ptx::lane();
      const u32 flags =
          tile < work_tile.candidates.end ? SparseTiles(params_, work_tile).flags_of(tile) : 0;
      // Each lane finds its own consumer's iterations, and their longest run of full tiles.
#pragma unroll 1
      for (u32 left = ptx::ballot(flags != 0); left != 0; left &= left - 1, ++count) {
        const u32 own = flags_of_consumer(ptx::shfl(flags, __ffs(left) - 1), own_warp() / 4);
        if (own != 0) iterations = {min(iterations.begin, count), count + 1};
        run_begin = own == kVisible ? run_begin : count + 1;
        if (count + 1 - run_begin > full.size()) full = {run_begin, count + 1};
      }
    }
    work.iterations = iterations;
    work.full = full;
    work_tile.iterations = {0, count};
  }

  RAPT_INLINE void load_queries(const WorkDescriptor& work_tile) {
    const Sequence& sequence = work_tile.sequence;
    const Stage stage = shared_.q_pipeline.next_empty();
    in_one_lane([&] {
      ptx::mbarrier_arrive_expect_tx(stage.full(), kConsumers * kQTile.bytes());
#pragma unroll 1
      for (int consumer = 0; consumer < kConsumers; ++consumer) {
        const WarpWork& work = work_tile.warps[4 * consumer];
        query_rows(params_.q, sequence, work.head, kQTile.element_bytes)
            .load<kQTile>(shared_.q(stage, consumer), work.row, stage.full());
      }
    });
  }

  const ForwardParams& params_;
  Shared shared_;
};

}  // namespace rapt::cuda::hopper
