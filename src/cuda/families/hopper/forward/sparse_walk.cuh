// Walks the key tiles that a work tile's consumers need under a sparse mask, from last to first.
//
// A lane holds one `SparseMask::Group` of one consumer's row of entries. So one round of loads
// covers a window of 16,384 keys or more for all the consumers, and the rest is logic on bits.
// Gaps between windows are skipped without a look.
#pragma once

#include "cuda/families/hopper/forward/shared.cuh"

namespace rapt::cuda::hopper {

class SparseWalk {
 public:
  /// Needs the descriptor's `candidates`.
  RAPT_INLINE SparseWalk(const SparseMask& mask, const WorkDescriptor& work_tile)
      : mask_(mask),
        work_tile_(work_tile),
        next_window_((work_tile.candidates.end * kEntries - 1) >> kGroupShift) {}

  /// Returns the number of iterations. Sets `own` to those from the first to the last in which
  /// `consumer` has a visible score. This uses up the walk.
  RAPT_INLINE int count(int consumer, Range& own) {
    int count = 0;
    Range seen{kMaxRows, 0};
#pragma unroll 1
    while (next_window_ >= (work_tile_.candidates.begin * kEntries) >> kGroupShift) {
      load_window();
      const int size = __popc(left_);
      const int through = ptx::scan_through_lane(ptx::lane() < kGroups ? size : 0,
                                                 [](int a, int b) { return a + b; });
      const int before = count + ptx::shfl(through, ptx::lane() % kGroups) - size;
      if (const u32 tiles = tiles_of(group_.visible); tiles != 0) {
        seen = {min(seen.begin, before + __popc(left_ >> highest(tiles)) - 1),
                before + __popc(left_ >> (__ffs(tiles) - 1))};
      }
      count += ptx::shfl(through, kGroups - 1);
    }
#pragma unroll
    for (int lanes = 1; lanes < kGroups; lanes *= 2) {
      seen = {min(seen.begin, ptx::shfl_xor(seen.begin, lanes)),
              max(seen.end, ptx::shfl_xor(seen.end, lanes))};
    }
    own = {ptx::shfl(seen.begin, consumer * kGroups), ptx::shfl(seen.end, consumer * kGroups)};
    return count;
  }

  /// Finds the next iteration, which must exist.
  RAPT_INLINE void advance() {
#pragma unroll 1
    while (!ptx::any(left_ != 0)) load_window();
  }

  /// Returns that iteration's first key. If it `describes` it, each consumer gets a message.
  RAPT_INLINE int take(const Stage& stage, bool describes) {
    const int lane = __ffs(ptx::ballot(left_ != 0)) - 1;
    const int entry = highest(left_);
    const int key = ((group_.index << kGroupShift) + entry) * SparseMask::kSide;
    if (ptx::lane_here() % kGroups == lane) {
      left_ ^= 1U << entry;
      if (describes && consumer() < kConsumers) {
        IterationMessage message{key};
        if (!work().full.contains(static_cast<u32>(key) / kKeys)) message.flags = kPartialByBand;
#pragma unroll
        for (int i = 0; i < kEntries; ++i) {
          message.tiles[i] = group_.tile(entry + i);
          if (message.tiles[i] != SparseMask::kVisibleTile) message.flags |= kPartialByMask;
        }
        stage.message<IterationMessage[kConsumers]>()[consumer()] = message;
      }
    }
    __syncwarp();
    return ptx::shfl(key, lane);
  }

 private:
  static constexpr int kGroupShift = 5;
  static constexpr int kEntries = max(kKeys / SparseMask::kSide, 1);  ///< In a tile of keys.
  /// In a window, and so the lanes of a consumer. Its first lane has the last group.
  static constexpr int kGroups = ptx::kWarpThreads / (kConsumers == 3 ? 4 : kConsumers);
  static_assert(SparseMask::kGroupEntries == 1 << kGroupShift);
  static_assert(!kWalks || kKeys == 64 || kKeys == 128);

  static RAPT_INLINE int highest(u32 bits) { return 31 - __clz(bits); }
  static RAPT_INLINE int consumer() { return static_cast<u32>(ptx::lane_here()) / kGroups; }

  /// A tile of keys is known by the bit of its first entry.
  static RAPT_INLINE u32 tiles_of(u32 entries) {
    return kEntries == 1 ? entries : (entries | entries >> 1) & 0x55555555U;
  }

  /// Spare lanes repeat the last consumer's.
  [[nodiscard]] RAPT_INLINE const WarpWork& work() const {
    return work_tile_.warps[4 * min(consumer(), kConsumers - 1)];
  }

  RAPT_INLINE void load_window() {
    const WarpWork& own = work();
    const int below = ptx::lane_here() % kGroups;
    const int index = next_window_ - below;
    group_ = mask_.group_until(*static_cast<const SparseMask::Row*>(own.mask), index);
    next_window_ = __reduce_max_sync(
        ptx::kAllLanes, below == kGroups - 1 ? min(group_.index, index - 1) : -kMaxRows);

    const Range tiles = work_tile_.candidates;
    const Range wanted = work_tile_.sequence.keys_of_any({own.row, own.row + kWarpgroupRows})
                             .tiles(SparseMask::kSide)
                             .intersect({tiles.begin * kEntries, tiles.end * kEntries});
    group_.visible = group_.index == index ? group_.visible_in(wanted) : 0;
    group_.index = index;
    left_ = tiles_of(group_.visible);
#pragma unroll
    for (int lanes = kGroups; lanes < ptx::kWarpThreads; lanes *= 2)
      left_ |= ptx::shfl_xor(left_, lanes);
  }

  const SparseMask& mask_;
  const WorkDescriptor& work_tile_;
  int next_window_;          ///< The index of its last group.
  SparseMask::Group group_;  ///< Only the entries that the work tile wants are `visible`.
  u32 left_ = 0;             ///< The group's tiles that any consumer needs, and are still to come.
};

}  // namespace rapt::cuda::hopper
