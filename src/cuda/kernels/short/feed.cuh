// Finds a block's work items and keeps its tiles loaded, without a producer warp.
//
// Block b takes items b, b + blocks, ... or, in a ragged batch, one head of a run of sequences.
// Either way its neighbours are reading the other heads of the same rows. One warp looks up sixteen
// items at a time, a lane for each, which costs next to nothing even when an item is a single step.
//
// Q, dO, K and V each have a ring of slots, and a warp that fills it. The rings need no barrier to
// say that a slot is empty: the kernels synchronise the block in every step anyway, and then refill
// the slots that they have just finished with. The addresses are worked out before that, while the
// warps wait for a product.
#pragma once

#include "cuda/kernels/hopper/tile.cuh"
#include "cuda/kernels/short/config.hpp"
#include "cuda/kernels/short/ragged.cuh"

namespace rapt::cuda::few_keys {

using hopper::multiply;
using hopper::Operand;
using hopper::Over;
using Place = hopper::MappedRows::Place;

/// What a block does with one load of keys and values: `steps` slabs of queries, from the head and
/// the slab in `first` on. After a head's last slab comes the first of the next head.
struct alignas(16) Item {
  WorkItem first;
  int kv_head;
  int split;  ///< Among the items that have these keys.
  int steps;  ///< 0 after the block's last item.
};
static_assert(sizeof(Item) <= FeedMap::kItemBytes);

/// The same parameter, to be read only once `late` is known. ptxas 13.0 otherwise keeps the strides
/// of every tensor in registers throughout, and spills.
template <class Parameter>
RAPT_INLINE const Parameter& afresh(const Parameter& parameter, int late) {
  return (&parameter)[ptx::zero_after(__int_as_float(late))];
}

/// Where a step's queries lie.
struct Slab {
  int head;
  int row;

  static RAPT_INLINE Slab first_of(const Item& item) {
    return {item.first.head, item.first.tile * kSlabRows};
  }
  [[nodiscard]] RAPT_INLINE Slab next(const Sequence& sequence) const {
    return row + kSlabRows < sequence.q_rows ? Slab{head, row + kSlabRows} : Slab{head + 1, 0};
  }
};

/// How far the loads of queries have come.
struct alignas(16) Cursor {
  u32 item;
  int step;
  Slab slab;
};

struct Progress {
  Cursor cursors[2];  ///< Of Q and of dO.
  Range run;          ///< In a ragged batch: the block's sequences that it has yet to look up.
};
static_assert(sizeof(Progress) <= FeedMap::kProgressBytes);

/// The ring that a warp fills.
enum class Role : u32 { dout, v, k, q, none };

/// A warp's next load.
struct Refill {
  Place place;
  bool wanted;
};

/// Items and steps are numbered in the order in which the block does them.
template <auto kConfig, class Params>
class Feed {
 public:
  /// The whole block calls it. It starts the first loads.
  explicit RAPT_INLINE Feed(const Params& params) : params_(params) {
    if (threadIdx.x == ptx::kWarpThreads) {
      for (u32 slot = 0; slot < kStepSlots; ++slot) {
        ptx::mbarrier_init(q_barrier(slot), kConfig.kBackward ? 2 : 1);
      }
      for (u32 i = 0; i < kKSlots + kVSlots; ++i) ptx::mbarrier_init(barrier(i), 1);
      ptx::fence_proxy_async();
      progress().cursors[0] = progress().cursors[1] = {};
      ptx::prefetch_tensormap(params.q.map);
      ptx::prefetch_tensormap(params.k.map);
      ptx::prefetch_tensormap(params.v.map);
      if constexpr (kConfig.kBackward) ptx::prefetch_tensormap(params.dout.map);
    }
    if constexpr (kConfig.ragged) {
      ptx::follow_previous_kernel();
      const u32 heads = params.schedule.heads;
      Range& run = progress().run;
      const bool any = find_run(params.batch, blockIdx.x / heads, gridDim.x / heads, run);
      if (!any && threadIdx.x == 0) run = {};
      __syncwarp();
    }
    if (warp_ == 0) look_up(0, kItems);
    __syncthreads();

    // Each ring starts as if it had just finished the lap before its first.
    const auto fill = [&](int slots, auto plan, auto start) {
#pragma unroll 1
      for (u32 old = -slots; old != 0; ++old) {
        Refill refill{};
        plan(refill, old);
        ptx::wait_for_previous_kernel();
        start(refill, old);
      }
    };
    if (has_role(Role::k)) {
      fill(
          kKSlots, [&](Refill& refill, u32 old) { plan_keys(refill, old); },
          [&](Refill& refill, u32 old) { start_keys(refill, old); });
    } else if (has_role(Role::v)) {
      fill(
          kVSlots, [&](Refill& refill, u32 old) { plan_values(refill, old); },
          [&](Refill& refill, u32 old) { start_values(refill, old); });
    } else {
      fill(
          kStepSlots, [&](Refill& refill, u32 old) { plan_queries(refill, old); },
          [&](Refill& refill, u32 old) { start_queries(refill, old); });
    }
    ptx::launch_dependents();
  }

  /// The last warpgroup has all the roles.
  [[nodiscard]] RAPT_INLINE bool has_role(Role role) const {
    return warp_ == 4 * (kConfig.warpgroups - 1) + static_cast<int>(role);
  }

  [[nodiscard]] RAPT_INLINE Item& item(u32 number) const {
    return ptx::shared_object<Item>(base_ + kMap.items + number % kItems * sizeof(Item));
  }

  /// Calls `work(number, item)` for each item. It has to synchronise the block at least once.
  template <class Work>
  RAPT_INLINE void for_each_item(Work work) const {
    constexpr u32 kHalf = kItems / 2;
#pragma unroll 1
    for (u32 number = 0; ptx::uniform(item(number).steps) > 0; ++number) {
      // All warps have reached the item before this one, so the half before that is free.
      if (warp_ == 0 && number % kHalf == 1 && number > kHalf) look_up(number - 1 + kHalf, kHalf);
      work(number, item(number));
    }
  }

  [[nodiscard]] RAPT_INLINE u32 q(u32 step) const {
    return base_ + kMap.q + step % kStepSlots * kQTile.bytes();
  }
  [[nodiscard]] RAPT_INLINE u32 dout(u32 step) const {
    return base_ + kMap.dout + step % kStepSlots * kDoutTile.bytes();
  }
  [[nodiscard]] RAPT_INLINE u32 k(u32 item) const {
    return base_ + kMap.k + item % kKSlots * kKTile.bytes();
  }
  [[nodiscard]] RAPT_INLINE u32 v(u32 item) const {
    return base_ + kMap.v + item % kVSlots * kVTile.bytes();
  }

  RAPT_INLINE void wait_for_queries(u32 step) const {
    ptx::mbarrier_wait(q_barrier(step), step / kStepSlots % 2);
  }
  RAPT_INLINE void wait_for_keys(u32 item) const {
    ptx::mbarrier_wait(k_barrier(item), item / kKSlots % 2);
  }
  RAPT_INLINE void wait_for_values(u32 item) const {
    ptx::mbarrier_wait(v_barrier(item), item / kVSlots % 2);
  }

  // The whole block calls these, to replace the tiles of a step or an item. A plan may be made at
  // any time, and is started once every warp is done with the tile. One `Refill` serves all rings.

  RAPT_INLINE void plan_queries(Refill& refill, u32 step) const {
    const bool for_dout = kConfig.kBackward && has_role(Role::dout);
    if (!for_dout && !has_role(Role::q)) return;
    Cursor& cursor = progress().cursors[for_dout ? 1 : 0];
    const Cursor at = cursor;
    const Item& own = item(at.item);
    const Sequence& sequence = own.first.sequence;
    const Slab slab = at.step == 0 ? Slab::first_of(own) : at.slab;
    refill = {hopper::query_rows(afresh(query_source(for_dout), step), sequence, slab.head).place(),
              own.steps > 0};
    refill.place.first_row += slab.row;
    const bool last = at.step + 1 == own.steps;
    __syncwarp();
    cursor = {at.item + (last ? 1 : 0), last ? 0 : at.step + 1, slab.next(sequence)};
  }
  RAPT_INLINE void plan_keys(Refill& refill, u32 number) const {
    if (has_role(Role::k)) refill = key_refill(params_.k, number + kKSlots);
  }
  RAPT_INLINE void plan_values(Refill& refill, u32 number) const {
    if (has_role(Role::v)) refill = key_refill(params_.v, number + kVSlots);
  }

  RAPT_INLINE void start_queries(const Refill& refill, u32 step) const {
    step += kStepSlots;
    start<kQTile>(Role::q, refill, params_.q, q(step), q_barrier(step));
    if constexpr (kConfig.kBackward) {
      start<kDoutTile>(Role::dout, refill, params_.dout, dout(step), q_barrier(step));
    }
  }
  RAPT_INLINE void start_keys(const Refill& refill, u32 number) const {
    number += kKSlots;
    start<kKTile>(Role::k, refill, params_.k, k(number), k_barrier(number));
  }
  RAPT_INLINE void start_values(const Refill& refill, u32 number) const {
    number += kVSlots;
    start<kVTile>(Role::v, refill, params_.v, v(number), v_barrier(number));
  }

 private:
  static constexpr FeedMap kMap = kConfig.shared_map().feed;
  static constexpr u32 kItems = FeedMap::kItems;
  static constexpr int kKSlots = kConfig.k_slots;
  static constexpr int kVSlots = kConfig.v_slots;
  static constexpr int kStepSlots = kConfig.step_slots;
  static constexpr TileShape kQTile = kConfig.q_tile();
  static constexpr TileShape kDoutTile = kConfig.dout_tile();
  static constexpr TileShape kKTile = kConfig.k_tile();
  static constexpr TileShape kVTile = kConfig.v_tile();
  static_assert(greater(greater(kKSlots, kVSlots), kStepSlots) < kItems / 4,
                "loads must stay within the table");

  /// One warp fills in `count` items, from `number` on.
  RAPT_INLINE void look_up(u32 number, u32 count) const {
    const u32 lane = ptx::lane_here();
    if constexpr (!kConfig.ragged) {
      const u64 index = blockIdx.x + u64{number + lane} * gridDim.x;
      Item& entry = item(number + lane);
      if (lane < count) {
        complete(entry, find_item(params_.schedule, lesser<u64>(index, ~0U), entry.first));
      }
    } else {
      Range run = progress().run;
#pragma unroll 1
      for (u32 filled = 0; filled < count;) {
        const bool exists = static_cast<int>(lane) < run.size();
        const Sequence sequence = read_sequence(params_.batch, exists ? run.begin + lane : 0);
        const bool listed = !exists || params_.limits.hold(sequence);
        const u32 lanes = ptx::ballot(listed);
        const u32 place = filled + __popc(lanes & ((1U << lane) - 1));
        if (listed && place < count) {
          Item& entry = item(number + place);
          entry.first = {sequence, static_cast<int>(blockIdx.x % params_.schedule.heads), 0};
          complete(entry, exists);
        }
        run.begin += __popc(ptx::ballot(place < count));
        filled += __popc(lanes);
      }
      progress().run = run;
    }
    __syncwarp();
  }

  /// From the schedule's head and tile. Backward sums over the query heads of a key head, so its
  /// items take them all.
  RAPT_INLINE void complete(Item& entry, bool exists) const {
    entry.steps = 0;
    if (!exists) return;
    WorkItem& first = entry.first;
    const u32 heads = kConfig.kBackward ? params_.group : 1;
    const u32 splits = kConfig.ragged ? 1 : params_.schedule.tiles;
    const u32 slabs = ceil_div<u32>(first.sequence.q_rows, kSlabRows);
    const u32 share = slabs * heads / splits;
    const u32 longer = slabs * heads - share * splits;
    const u32 split = first.tile;
    const u32 begin = split * share + lesser(split, longer);
    entry.steps = share + (split < longer ? 1 : 0);
    entry.split = split;
    first.head = first.head * heads + begin / slabs;
    first.tile = begin % slabs;
    entry.kv_head = static_cast<u32>(first.head) / params_.group;
  }

  [[nodiscard]] RAPT_INLINE const Source& query_source(bool dout) const {
    if constexpr (kConfig.kBackward) {
      if (dout) return params_.dout;
    }
    return params_.q;
  }

  [[nodiscard]] RAPT_INLINE Refill key_refill(const Source& source, u32 number) const {
    const Item& own = item(number);
    return {hopper::key_rows(afresh(source, number), own.first.sequence, own.kv_head).place(),
            own.steps > 0};
  }

  template <TileShape kTile>
  RAPT_INLINE void start(Role role, const Refill& refill, const Source& source, u32 tile,
                         u32 full) const {
    if (!has_role(role)) return;
    hopper::in_one_lane([&] {
      if (!refill.wanted) return;
      ptx::mbarrier_arrive_expect_tx(full, kTile.bytes());
      hopper::MappedRows(source, refill.place).load<kTile>(tile, 0, full);
    });
  }

  [[nodiscard]] RAPT_INLINE Progress& progress() const {
    return ptx::shared_object<Progress>(base_ + kMap.progress);
  }
  [[nodiscard]] RAPT_INLINE u32 barrier(u32 index) const {
    return base_ + kMap.barriers + index * ptx::kBarrierBytes;
  }
  [[nodiscard]] RAPT_INLINE u32 k_barrier(u32 item) const { return barrier(item % kKSlots); }
  [[nodiscard]] RAPT_INLINE u32 v_barrier(u32 item) const {
    return barrier(kKSlots + item % kVSlots);
  }
  [[nodiscard]] RAPT_INLINE u32 q_barrier(u32 step) const {
    return barrier(kKSlots + kVSlots + step % kStepSlots);
  }

  const Params& params_;
  u32 base_ = ptx::dynamic_shared();
  int warp_ = ptx::warp();
};

}  // namespace rapt::cuda::few_keys
