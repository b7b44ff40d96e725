// The warp that finds work tiles, describes each in a `Work`, and feeds its keys to the loaders.
#pragma once

#include "cuda/families/latent/shared.cuh"
#include "cuda/kernels/tiles/tile_iterator.cuh"

namespace rapt::cuda::hopper::latent {

/// One of the parts into which split-KV divides a work tile's keys.
struct Split {
  u32 own = 0;
  u32 count = 1;

  [[nodiscard]] RAPT_INLINE Range of(Range tiles) const {
    const int size = ceil_div<u32>(tiles.size(), count);
    const int begin = tiles.begin + static_cast<int>(own) * size;
    return tiles.intersect({begin, begin + size});
  }
};

struct SplitTiles : KeyTiles<kScores, kConfig.queries(), kKeys> {
  RAPT_INLINE SplitTiles(const ScoreParams& params, const WorkTile& work_tile, Split split)
      : KeyTiles(params, work_tile) {
    candidates_ = split.of(candidates_);
  }
};

class Scheduler {
 public:
  explicit RAPT_INLINE Scheduler(const LatentParams& params) : params_(params) {}

  RAPT_INLINE void run() {
    const Schedule& schedule = params_.schedule;
    u32 index = blockIdx.x < preassigned_blocks(schedule) ? blockIdx.x : next_index();
#pragma unroll 1
    while (true) {
      const Stage stage = shared_.work_pipeline.next_empty();
      Work& work = stage.message<Work>();
      state().index = index;
      if (!ptx::any(find(index, work))) return end_work<Work>(stage);
      describe(work);
      stage.publish();
      feed_keys(work, state().split);
      index = schedule.tile_counter != nullptr ? next_index() : state().index + gridDim.x;
      __syncwarp();
    }
  }

 private:
  /// In shared memory, for want of registers.
  struct State {
    u32 index;
    Split split;
  };
  static_assert(sizeof(State) <= ForwardConfig::kSchedulerBytes);

  [[nodiscard]] RAPT_INLINE State& state() const {
    return ptx::shared_object<State>(shared_.base + kMap.scheduler);
  }

  [[nodiscard]] RAPT_INLINE u32 next_index() const {
    return next_work_index(params_.schedule, preassigned_blocks(params_.schedule));
  }

  /// `index` counts every split as a work tile. The schedule's heads are tiles of heads.
  RAPT_INLINE bool find(u32 index, Work& work) const {
    Split split;
    const Schedule& schedule = params_.schedule;
    const LastWave& last_wave = params_.last_wave;
    int result = last_wave.split() ? static_cast<int>(index) - last_wave.first : -1;
    if (result >= 0) {
      u32 rank = result;
      split.count = last_wave.splits;
      split.own = divmod(rank, split.count);
      index = last_wave.first + rank;
    }
    WorkTile& found = work.work_tile;
    if (!find_work_tile(schedule, index, found)) return false;
    __syncwarp();
    u32 tile = found.tile;
    if (schedule.table != nullptr) {
      const TileEntry& entry = schedule.table[index / schedule.heads];
      split = {tile, static_cast<u32>(entry.splits)};
      tile = divmod(split.own, entry.count / split.count);
      if (split.count > 1)
        result =
            entry.first_result + (tile * schedule.heads + found.head) * split.count + split.own;
    }
    work.split = result;
    state().split = split;
    __syncwarp();
    found.tile = tile;
    __syncwarp();
    return true;
  }

  RAPT_INLINE void describe(Work& work) const {
    constexpr int kTileHeads = kRowsAreHeads ? kWarpRows * kConfig.head_warps : 1;
    const Sequence& sequence = work.work_tile.sequence;
    u32 kv_head = work.work_tile.head;
    const int first = divmod(kv_head, params_.head_tiles) * kTileHeads;
    const int query = work.work_tile.tile * kConfig.queries();
    const Rows rows{static_cast<int>(kv_head) * params_.group + first, query, params_.group - first,
                    sequence.q_rows - query};
    work.rows = rows;
    work.kv_head = kv_head;
    __syncwarp();
    prefetch_rows<kConfig.head_dim>(work.rows.locator(params_.q.layout, sequence));

    const int warp = ptx::lane_here() % 4;
    const Rows own = work.rows.from(warp * kWarpRows);
    RowTargets targets = RowTargets::of<kType, kScores.mask == kSparseMask>(
        params_.results, params_.scores, sequence, own.heads > 0 ? own.head : work.rows.head,
        own.query, 0);
    targets.rows = own.count();
    if constexpr (kConfig.fp8_kv) targets.scale *= work.descale(params_, 2);
    work.targets[warp] = targets;
  }

  RAPT_INLINE void feed_keys(const Work& work, Split split) {
    const Sequence& sequence = work.work_tile.sequence;
    Feed<kConfig.paged, !kConfig.by_tma, decltype(shared_.feed_pipeline)> feed(
        shared_.feed_pipeline, params_.pages, sequence);
    if constexpr (kListed) {
      const KeyChoice choice{params_.entries, kConfig.index_block};
      const KeyList list(params_.key_indices, choice, sequence, work.kv_head, work.rows.query);
      const Range tiles = split.of(Range{0, sequence.index < 0 ? 0 : choice.slots()}.tiles(kKeys));
      const Range slots{tiles.begin * kKeys, min(tiles.end * kKeys, choice.slots())};
      prefetch_list(list, slots);
      feed.add_list<2>(list, slots, work.rows.query, {0, kMaxRows});
      feed.end_list(params_.status);
    } else {
      feed.walk_tiles(TileIterator<SplitTiles>(params_.scores, work.work_tile, split));
    }
  }

  const LatentParams& params_;
  Shared shared_;
};

}  // namespace rapt::cuda::hopper::latent
