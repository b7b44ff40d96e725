// Streams the union of a CTA's lists of blocks through shared memory, each tile of keys once.
//
// The union is numbered in ascending order. Its tile u takes two loads: 2u for K, and 2u + 1 for V.
// Each load has an mbarrier of its own, which is used once, and a count of the visits that have yet
// to read it. There is no producer warp. Whoever finishes a load's last visit starts the next load,
// into the stage that has become free, so a slow warp holds up only the stages that it still needs.
// Loads start in order and every warp visits in order, so the earliest unfinished tile can always
// go on.
#pragma once

#include "cuda/families/chosen/config.hpp"
#include "cuda/kernels/hopper/tile.cuh"
#include "cuda/kernels/tiles/schedule.cuh"

namespace rapt::cuda::chosen {

/// One of a CTA's fragments: up to 16 heads of one query. If it has no heads, it does not exist.
struct QueryHeads {
  int query;
  Range heads;

  RAPT_INLINE QueryHeads(const Params& params, const WorkTile& work_tile, u32 fragment) {
    const int first = divmod(fragment, ceil_div(params.group, kTileHeads)) * kTileHeads;
    query = work_tile.tile * params.schedule.tile_rows + fragment;
    const bool exists = fragment < params.schedule.tile_rows && query < work_tile.sequence.q_rows;
    heads.begin = work_tile.head * params.group + first;
    heads.end = heads.begin + (exists ? min(kTileHeads, params.group - first) : 0);
  }
};

/// A tile of keys in the list of one fragment. Its visits ascend.
struct Visit {
  static constexpr u32 kEnd = 0xffff;  ///< Follows the last.

  u32 word;

  static RAPT_INLINE Visit of(u32 place, bool is_partial) { return {2 * place + u32{is_partial}}; }
  [[nodiscard]] RAPT_INLINE bool exists() const { return word != kEnd; }
  [[nodiscard]] RAPT_INLINE u32 place() const { return word / 2; }  ///< In the union.
  /// Whether the query sees only some of the keys.
  [[nodiscard]] RAPT_INLINE bool is_partial() const { return word % 2 != 0; }
};

template <BlocksConfig kConfig>
class BlockStream {
 public:
  static constexpr int kKeys = BlocksConfig::kKeys;

  explicit RAPT_INLINE BlockStream(const Params& params) : params_(params) {}

  /// Reads the lists and starts the first loads. The whole CTA calls it. It ends with a barrier,
  /// before which it calls `meanwhile()`.
  RAPT_INLINE void start(const WorkTile& work_tile, auto meanwhile) const {
    State& own = state();
    for_each(BlocksConfig::kMapWords, [&](int i) { scratch().map[i] = 0; });
    for_each(kWarps, [&](int i) { own.bad[i] = false; });
    for_each(2 * kVisits, [&](int i) {
      ptx::mbarrier_init(barrier(i), 1);
      own.loads[i] = 0;
    });
    if (threadIdx.x < 2) {
      const Source& source = threadIdx.x == 0 ? params_.k : params_.v;
      own.places[threadIdx.x] =
          hopper::key_rows(source, work_tile.sequence, work_tile.head).place();
    }
    ptx::fence_mbarrier_init();
    __syncthreads();
    for_each(kVisits, [&](int i) { read_list(work_tile, i); });
    __syncthreads();
    if (threadIdx.x < ptx::kWarpThreads) number_union(work_tile.sequence);
    __syncthreads();
    for_each(kVisits, [&](int i) { place_visit(i); });
    for_each(kWarps, [&](int fragment) { own.visits[fragment][kConfig.list_tiles] = kEnd; });
    meanwhile();
    ptx::fence_proxy_async();
    __syncthreads();
    if (threadIdx.x == 0) {
#pragma unroll 1
      for (int stage = 0; stage < kConfig.stages; ++stage) start_load(stage, stage);
    }
    __syncwarp();
  }

  static RAPT_INLINE Visit visit(int fragment, int index) {
    return {ptx::uniform(u32{state().visits[fragment][index]})};
  }
  static RAPT_INLINE int first_key(u32 place) { return state().tiles[place] * kKeys; }
  static RAPT_INLINE bool has_bad_entry(int fragment) { return state().bad[fragment]; }

  /// Returns where the load is, once it has arrived.
  static RAPT_INLINE u32 wait(u32 load) {
    ptx::mbarrier_wait(barrier(load), 0);
    return address(state().loads[load] >> kStageShift);
  }

  /// A warp calls it when it has read the load for one visit.
  RAPT_INLINE void release(u32 load) const {
    __syncwarp();
    if (ptx::elect()) {
      const u32 old = ptx::atom_shared_add_ordered(ptx::shared_address(&state().loads[load]), -1U);
      if (old % (1U << kStageShift) == 1)
        start_load(atomicAdd(&state().next_load, 1), old >> kStageShift);
    }
    __syncwarp();
  }

 private:
  static constexpr int kVisits = kConfig.visits();
  static constexpr int kWarps = BlocksConfig::kWarps;
  static constexpr u32 kEnd = Visit::kEnd;
  static constexpr int kStageShift = 16;
  static constexpr auto kMap = kConfig.shared_map();

  struct State {
    u64 barriers[2 * kVisits];
    u32 loads[2 * kVisits];  ///< The reads that are still to come, and above those the stage.
    u16 tiles[kVisits];      ///< Of the union.
    u16 visits[kWarps][kConfig.list_tiles + 1];
    hopper::MappedRows::Place places[2];  ///< Of K and V.
    u32 load_count;
    u32 next_load;
    bool bad[kWarps];
  };
  static_assert(sizeof(State) <= kMap.end - kMap.state);

  /// It lies in the stages, before their first loads.
  struct Scratch {
    u32 map[BlocksConfig::kMapWords];     ///< A bit for each tile in the union.
    u32 before[BlocksConfig::kMapWords];  ///< The bits in the earlier words.
    u32 tiles[kVisits];  ///< Of each visit: twice its tile, plus 1 if partial. Or `kEnd`.
  };
  static_assert(sizeof(Scratch) <= kConfig.stages * kConfig.stage_bytes());

  static RAPT_INLINE State& state() {
    return ptx::shared_object<State>(ptx::dynamic_shared() + kMap.state);
  }
  static RAPT_INLINE Scratch& scratch() { return ptx::shared_object<Scratch>(address(0)); }
  static RAPT_INLINE u32 barrier(u32 load) {
    return ptx::dynamic_shared() + kMap.state + load * ptx::kBarrierBytes;
  }
  static RAPT_INLINE u32 address(u32 stage) {
    return ptx::dynamic_shared() + kMap.stages + stage * kConfig.stage_bytes();
  }

  static RAPT_INLINE void for_each(int count, auto visit) {
#pragma unroll 1
    for (int i = threadIdx.x; i < count; i += kConfig.threads()) visit(i);
  }

  RAPT_INLINE void read_list(const WorkTile& work_tile, int index) const {
    const Sequence& sequence = work_tile.sequence;
    u32 fragment = index;
    const int slot = divmod(fragment, kConfig.list_tiles) * kKeys;
    const QueryHeads own(params_, work_tile, fragment);
    int key = kNoKey;
    if (sequence.index >= 0 && !own.heads.empty())
      key = KeyList(params_.key_indices, params_.choice, sequence, work_tile.head, own.query)
                .key(slot);
    if (key == kBadKey) {
      state().bad[fragment] = true;
      *params_.status = 1;
    }
    const Range seen = sequence.keys_of_any({own.query, own.query + 1});
    const Range keys{key, key + kKeys};
    const bool is_seen = key >= 0 && !seen.intersect(keys).empty();
    const u32 tile = static_cast<u32>(key) / kKeys;
    scratch().tiles[index] = is_seen ? 2 * tile + u32{!seen.covers(keys)} : kEnd;
    if (is_seen) atomicOr(&scratch().map[tile / 32], 1U << tile % 32);
  }

  static RAPT_INLINE void number_union(const Sequence& sequence) {
    u32 total = 0;
#pragma unroll 1
    for (int first = 0; first * 32 * kKeys < sequence.k_rows; first += ptx::kWarpThreads) {
      const u32 own = __popc(scratch().map[first + ptx::lane()]);
      const u32 through = ptx::scan_through_lane(own, [](u32 a, u32 b) { return a + b; });
      scratch().before[first + ptx::lane()] = total + through - own;
      total += ptx::shfl(through, ptx::kWarpThreads - 1);
    }
    if (ptx::lane() > 0) return;
    state().load_count = 2 * total;
    state().next_load = kConfig.stages;
  }

  /// Sorts a visit among its fragment's, by counting those that come before it.
  static RAPT_INLINE void place_visit(int index) {
    u32 fragment = index;
    const int own = divmod(fragment, kConfig.list_tiles);
    const u32 listed = scratch().tiles[index];
    const u32 tile = listed / 2;
    int rank = 0;
#pragma unroll 8
    for (int other = 0; other < kConfig.list_tiles; ++other)
      rank +=
          int{scratch().tiles[fragment * kConfig.list_tiles + other] < listed + u32{other < own}};
    u32 visit = kEnd;
    if (listed != kEnd) {
      const u32 earlier = scratch().map[tile / 32] & ((1U << tile % 32) - 1);
      const u32 place = scratch().before[tile / 32] + __popc(earlier);
      state().tiles[place] = tile;
      atomicAdd(&state().loads[2 * place], 1U);
      atomicAdd(&state().loads[2 * place + 1], 1U);
      visit = Visit::of(place, listed % 2 != 0).word;
    }
    state().visits[fragment][rank] = visit;
  }

  /// One thread calls it. Nothing else touches the load's word until its barrier has completed.
  RAPT_INLINE void start_load(u32 load, u32 stage) const {
    State& own = state();
    if (load >= own.load_count) return;
    own.loads[load] += stage << kStageShift;
    const auto fill = [&]<TileShape kTile>(const Source& source) {
      ptx::mbarrier_arrive_expect_tx(barrier(load), kTile.bytes());
      hopper::MappedRows(source, own.places[load % 2])
          .template load<kTile>(address(stage), first_key(load / 2), barrier(load));
    };
    if (load % 2 == 0) {
      fill.template operator()<kConfig.k().tile>(params_.k);
    } else {
      fill.template operator()<kConfig.v().tile>(params_.v);
    }
  }

  const Params& params_;
};

}  // namespace rapt::cuda::chosen
