// Finds a block's work items and keeps its tiles loaded, without a producer warp.
//
// Neighbouring blocks read the heads of the same rows at about the same time, which memory rewards.
// One warp looks up sixteen items at a time, a lane for each, down to the coordinates of their
// tiles. That costs next to nothing, even when an item is a single step.
//
// Q, dO, K, V and a tiled bias each have a ring of slots, and a warp that fills it. The rings need
// no barrier to say that a slot is empty: the kernels synchronise the block in every step anyway,
// and then refill the slots that they have finished with.
#pragma once

#include "cuda/families/short/config.hpp"
#include "cuda/families/short/varlen.cuh"
#include "cuda/kernels/hopper/tile.cuh"
#include "cuda/kernels/tiles/scores.cuh"
#include "cuda/kernels/tiles/write_rows.cuh"

namespace rapt::cuda::short_keys {

using hopper::gemm;
using hopper::Operand;
using hopper::Over;
using Place = hopper::MappedRows::Place;

enum Tensor : int { kQ, kK, kV, kBias, kDout, kDk, kDv };

/// Where an item's next tile of one tensor lies.
struct alignas(16) Transfer {
  Place place;
  int tiles;  ///< That are left.
};

/// What a block does with one load of keys and values: `steps` slabs of queries, from the head and
/// the slab in `first` on. After a head's last slab comes the first of the next head.
struct alignas(16) Item {
  WorkTile first;
  int split;  ///< Among the items that have these keys.
  int steps;  ///< 0 after the block's last item.
};

struct ForwardItem : Item {
  Transfer transfers[kBias + 1];
  RowTargets targets;  ///< Of the sequence's first row.
};

struct BackwardItem : Item {
  Transfer transfers[kDv + 1];
};

/// The same parameter, to be read only once `late` is known. ptxas 13.0 otherwise keeps the strides
/// of every tensor in registers throughout, and spills.
template <class Parameter>
RAPT_INLINE const Parameter& afresh(const Parameter& parameter, int late) {
  return (&parameter)[ptx::zero_after(__int_as_float(late))];
}

/// Items and steps are numbered in the order in which the block does them.
template <auto kConfig, class Params, class Item>
class Feed {
 public:
  /// The whole block calls it. It starts the first loads.
  explicit RAPT_INLINE Feed(const Params& params) : params_(params) {
    if (threadIdx.x == ptx::kWarpThreads) {
      for (u32 slot = 0; slot < kStepStages; ++slot) {
        ptx::mbarrier_init(q_barrier(slot), kConfig.kBackward ? 2 : 1);
      }
      for (u32 i = 0; i <= kKStages + kVStages; ++i) ptx::mbarrier_init(barrier(i), 1);
      ptx::fence_proxy_async();
      ptx::prefetch_tensormap(params.q.map);
      ptx::prefetch_tensormap(params.k.map);
      ptx::prefetch_tensormap(params.v.map);
      if constexpr (kConfig.kBackward) ptx::prefetch_tensormap(params.dout.map);
    }
    if constexpr (kConfig.varlen) {
      ptx::follow_previous_kernel();
      const u32 heads = params.schedule.heads;
      const bool any = find_run(params.batch, params.shares, heads, run());
      if (!any && threadIdx.x == 0) run() = {};
      __syncwarp();
    } else if (params.scores.sinks.present) {
      ptx::wait_for_previous_kernel();  // Without these, a look-up reads no global memory.
    }
    if (warp_ == 0) look_up(0, kItems);
    __syncthreads();

    if (blockIdx.x < params.early_blocks) {
      // The kernel before may still be writing these, but L2 is where its writes go.
      prefetch<kQ>(params.q);
      prefetch<kK>(params.k);
      prefetch<kV>(params.v);
      if constexpr (kConfig.kBackward) prefetch<kDout>(params.dout);
    }
    ptx::wait_for_previous_kernel();
    // Each ring starts as if it had just finished the lap before its first.
#pragma unroll 1
    for (int old = -kMostStages; old < 0; ++old) {
      if (old >= -kStepStages && old < -kConfig.lag()) replace_queries(old);
      if (old >= -kKStages) replace_keys(old);
      if (old >= -kVStages) replace_values(old);
    }
    replace_bias();
    ptx::launch_dependents();
  }

  /// The last warps move a tensor each, since they are the first to run out of queries. dK and dV
  /// go with K and V, and the bias with V.
  [[nodiscard]] RAPT_INLINE bool moves(Tensor tensor) const {
    return warp_ == 4 * kConfig.warpgroups - 1 - (tensor > kV ? tensor - 1 : tensor);
  }

  [[nodiscard]] RAPT_INLINE Item& item(u32 number) const {
    return ptx::shared_object<Item>(base_ + kMap.items + number % kItems * sizeof(Item));
  }

  /// Calls `work(number, item)` for each item. It has to synchronise the block at least once.
  template <class Work>
  RAPT_INLINE void for_each_work_tile(Work work) {
    constexpr u32 kHalf = kItems / 2;
#pragma unroll 1
    for (u32 number = 0; ptx::uniform(item(number).steps) > 0; ++number) {
      // All warps have reached the item before this one, so the half before that is free.
      if (warp_ == 0 && number % kHalf == 1 && number > kHalf) look_up(number - 1 + kHalf, kHalf);
      work(number, item(number));
    }
  }

  [[nodiscard]] RAPT_INLINE u32 q(u32 step) const {
    return base_ + kMap.q + step % kStepStages * kQTile.bytes();
  }
  [[nodiscard]] RAPT_INLINE u32 dout(u32 step) const {
    return base_ + kMap.dout + step % kStepStages * kDoutTile.bytes();
  }
  [[nodiscard]] RAPT_INLINE u32 k(u32 item) const {
    return base_ + kMap.k + item % kKStages * kKTile.bytes();
  }
  [[nodiscard]] RAPT_INLINE u32 v(u32 item) const {
    return base_ + kMap.v + item % kVStages * kVTile.bytes();
  }

  /// Waits for a step's tiled bias, if there is one. `row` is the warp's first within the slab.
  [[nodiscard]] RAPT_INLINE BiasTile bias(u32 step, int group, int row) const {
    if constexpr (kTiledBias) ptx::mbarrier_wait(bias_barrier(), step % 2);
    return {kBiasTile, base_ + kMap.bias + group * kBiasTile.bytes(), row, 0};
  }

  RAPT_INLINE void wait_for_queries(u32 step) const {
    ptx::mbarrier_wait(q_barrier(step), step / kStepStages % 2);
  }
  RAPT_INLINE void wait_for_keys(u32 item) const {
    ptx::mbarrier_wait(k_barrier(item), item / kKStages % 2);
  }
  RAPT_INLINE void wait_for_values(u32 item) const {
    ptx::mbarrier_wait(v_barrier(item), item / kVStages % 2);
  }

  // Every warp calls these, once all are done with the tiles of that step or item.

  RAPT_INLINE void replace_queries(u32 step) {
    step += kStepStages;
    load_slab<kQ>(params_.q, q(step), q_barrier(step));
    if constexpr (kConfig.kBackward) load_slab<kDout>(params_.dout, dout(step), q_barrier(step));
  }
  RAPT_INLINE void replace_bias() {
    if constexpr (kTiledBias) load_slab<kBias>(params_.bias, base_ + kMap.bias, bias_barrier());
  }
  RAPT_INLINE void replace_keys(u32 number) const {
    number += kKStages;
    if (moves(kK)) load<kK>(params_.k, item(number).transfers[kK], k(number), k_barrier(number));
  }
  RAPT_INLINE void replace_values(u32 number) const {
    number += kVStages;
    if (moves(kV)) load<kV>(params_.v, item(number).transfers[kV], v(number), v_barrier(number));
  }

 private:
  static constexpr FeedMap kMap = kConfig.shared_map().feed;
  static constexpr u32 kItems = FeedMap::kItems;
  static constexpr int kKStages = kConfig.k_stages;
  static constexpr int kVStages = kConfig.v_stages;
  static constexpr int kStepStages = kConfig.step_stages;
  static constexpr TileShape kQTile = kConfig.q_tile();
  static constexpr TileShape kDoutTile = kConfig.dout_tile();
  static constexpr TileShape kKTile = kConfig.k_tile();
  static constexpr TileShape kVTile = kConfig.v_tile();
  static constexpr TileShape kBiasTile = kConfig.bias_tile();
  static constexpr bool kTiledBias = kBiasTile.bytes() > 0;
  static constexpr int kMostStages = max(max(kKStages, kVStages), kStepStages);
  static_assert(kMostStages < kItems / 4, "loads must stay within the table");
  static_assert(sizeof(Item) <= FeedMap::kWorkTileBytes);

  static constexpr TileShape tile_of(Tensor tensor) {
    constexpr TileShape kTiles[] = {kQTile, kKTile, kVTile, kBiasTile, kDoutTile};
    return kTiles[tensor];
  }

  /// One warp fills in `count` items, from `number` on.
  RAPT_INLINE void look_up(u32 number, u32 count) const {
    const u32 lane = ptx::lane_here();
    if constexpr (!kConfig.varlen) {
      const StaticSchedule& shares = params_.shares;
      const i64 index = shares.first(blockIdx.x) + i64{number + lane} * shares.stride(blockIdx.x);
      WorkTile first{params_.schedule.shape};
      const bool exists =
          find_work_tile(params_.schedule, index < shares.end(blockIdx.x) ? index : ~0U, first);
      if (lane < count) complete(item(number + lane), first, exists);
    } else {
      Range left = run();
#pragma unroll 1
      for (u32 filled = 0; filled < count;) {
        const bool exists = static_cast<int>(lane) < left.size();
        const Sequence sequence = read_sequence(params_.batch, exists ? left.begin + lane : 0);
        const bool listed = !exists || params_.limits.hold(sequence);
        const u32 lanes = ptx::ballot(listed);
        const u32 place = filled + __popc(lanes & ((1U << lane) - 1));
        const int head = blockIdx.x % params_.schedule.heads;
        if (listed && place < count) complete(item(number + place), {sequence, head, 0}, exists);
        left.begin += __popc(ptx::ballot(place < count));
        filled += __popc(lanes);
      }
      __syncwarp();
      run() = left;
    }
    __syncwarp();
  }

  /// From the schedule's head and tile. Backward sums over the query heads of a key head, so its
  /// items take them all.
  RAPT_INLINE void complete(Item& entry, WorkTile first, bool exists) const {
    const Params& params = afresh(params_, first.head);
    const Sequence& sequence = first.sequence;
    const u32 heads = kConfig.kBackward ? params.group : 1;
    const u32 slabs = ceil_div<u32>(sequence.q_rows, kWarpgroupRows);
    const int kv_head =
        kConfig.kBackward ? first.head : first.head / static_cast<u32>(params.group);
    const u32 split = first.tile;
    u32 steps = slabs * heads;
    first.head *= heads;
    if (!kConfig.varlen && params.schedule.tiles > 1) {
      const u32 share = steps / params.schedule.tiles;
      const u32 longer = steps - share * params.schedule.tiles;
      const u32 begin = split * share + min(split, longer);
      steps = share + (split < longer ? 1 : 0);
      first.head += begin / slabs;
      first.tile = begin % slabs;
    }
    entry.first = first;
    entry.split = split;
    entry.steps = steps = exists ? steps : 0;

    const auto of_queries = [&](Tensor tensor, const Source& source) {
      Place place = head_of(tensor, source, sequence, first.head);
      place.first_row += first.tile * kWarpgroupRows;
      entry.transfers[tensor] = {place, static_cast<int>(steps)};
    };
    const auto of_keys = [&](Tensor tensor, const Source& source) {
      entry.transfers[tensor] = {hopper::key_rows(source, sequence, kv_head).place(),
                                 exists ? 1 : 0};
    };
    of_queries(kQ, params.q);
    if constexpr (kTiledBias) of_queries(kBias, params.bias);
    of_keys(kK, params.k);
    of_keys(kV, params.v);
    if constexpr (kConfig.kBackward) {
      of_queries(kDout, params.dout);
      of_keys(kDk, params.dk);
      of_keys(kDv, params.dv);
    } else {
      entry.targets = RowTargets::of<kConfig.scores.type>(params.results, params.scores, sequence,
                                                          first.head, 0, 0);
    }
  }

  /// The first row of a tensor that has one for each query.
  static RAPT_INLINE Place head_of(Tensor tensor, const Source& source, const Sequence& sequence,
                                   int head) {
    constexpr TileShape kTile = kBiasTile;
    return tensor == kBias ? hopper::bias_rows(source, kTile, sequence, head).place()
                           : hopper::query_rows(source, sequence, head).place();
  }

  template <Tensor kTensor>
  RAPT_INLINE void prefetch(const Source& source) const {
    if (!moves(kTensor)) return;
    const hopper::MappedRows rows(source, item(0).transfers[kTensor].place);
    hopper::in_one_lane([&] { rows.prefetch<tile_of(kTensor)>(0); });
  }

  template <Tensor kTensor>
  static RAPT_INLINE void load(const Source& source, Transfer transfer, u32 tile, u32 full) {
    if (ptx::any(transfer.tiles == 0)) return;
    constexpr TileShape kTile = tile_of(kTensor);
    constexpr int kTiles = kTensor == kBias ? kConfig.warpgroups : 1;
    const hopper::MappedRows rows(source, transfer.place);
    hopper::in_one_lane([&] {
      ptx::mbarrier_arrive_expect_tx(full, kTiles * kTile.bytes());
#pragma unroll
      for (int i = 0; i < kTiles; ++i) {
        rows.load<kTile>(tile + i * kTile.bytes(), 0, full, i * kConfig.own_keys());
      }
    });
  }

  /// Also moves the item's transfer on to its next slab.
  template <Tensor kTensor>
  RAPT_INLINE void load_slab(const Source& source, u32 tile, u32 full) {
    if (!moves(kTensor)) return;
    Item& own = item(loading_);
    Transfer transfer = own.transfers[kTensor];
    load<kTensor>(source, transfer, tile, full);
    if (ptx::any(transfer.tiles <= 1)) {
      loading_ += ptx::any(transfer.tiles == 1) ? 1 : 0;
      return;
    }
    --transfer.tiles;
    transfer.place.first_row += kWarpgroupRows;
    if (kConfig.kBackward && ptx::any(transfer.place.first_row >= Source::kRows)) {
      const Sequence& sequence = own.first.sequence;
      const u32 slab = own.first.tile + own.steps - transfer.tiles;
      const int head = own.first.head + slab / ceil_div<u32>(sequence.q_rows, kWarpgroupRows);
      transfer.place = head_of(kTensor, afresh(source, head), sequence, head);
    }
    __syncwarp();
    own.transfers[kTensor] = transfer;
    __syncwarp();
  }

  /// In a ragged batch: the block's sequences that it has yet to look up.
  [[nodiscard]] RAPT_INLINE Range& run() const {
    return ptx::shared_object<Range>(base_ + kMap.run);
  }
  [[nodiscard]] RAPT_INLINE u32 barrier(u32 index) const {
    return base_ + kMap.barriers + index * ptx::kBarrierBytes;
  }
  [[nodiscard]] RAPT_INLINE u32 k_barrier(u32 item) const { return barrier(item % kKStages); }
  [[nodiscard]] RAPT_INLINE u32 v_barrier(u32 item) const {
    return barrier(kKStages + item % kVStages);
  }
  [[nodiscard]] RAPT_INLINE u32 bias_barrier() const { return barrier(kKStages + kVStages); }
  [[nodiscard]] RAPT_INLINE u32 q_barrier(u32 step) const {
    return barrier(kKStages + kVStages + 1 + step % kStepStages);
  }

  const Params& params_;
  u32 base_ = ptx::dynamic_shared();
  int warp_ = ptx::warp();
  u32 loading_ = 0;  ///< The item whose queries are loaded next.
};

}  // namespace rapt::cuda::short_keys
