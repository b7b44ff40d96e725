// Builds the rows of a block mask, as rules/mask_builder.hpp describes. A CTA takes one row of
// entries, and a thread one group in each window of as many groups as there are threads.
//
// The groups that the lists and the coarse test leave open are then refined one after another by
// the whole CTA: a lane tests one entry's intervals, and a warp evaluates one open entry. Their
// tiles wait in shared memory until the group's count is known and its place is allocated.
//
// Lists of whole entries need none of that, so without a function their CTA is a single warp.

#include "cuda/kernels/block_mask/function.cuh"
#include "cuda/kernels/ptx/memory.cuh"

namespace rapt::cuda {
namespace {

constexpr auto kConfig = RAPT_CONFIG(MaskRowsConfig);
using Function = MaskFunction<kConfig.program>;
using Group = SparseMask::Group;

constexpr int kThreads = kConfig.threads();
constexpr int kWarps = kThreads / ptx::kWarpThreads;
constexpr int kSide = SparseMask::kSide;
constexpr int kEntries = SparseMask::kGroupEntries;
constexpr int kGroupWords = MaskRowsConfig::kGroupWords;
constexpr int kQueryBlocks = kConfig.query_blocks;
constexpr int kTileBytes = kConfig.tile_bytes();
constexpr bool kFills = kQueryBlocks == 0;
constexpr bool kHasLists = kConfig.has_lists != 0;
constexpr bool kHasTiles = kConfig.has_tiles();

/// Dynamic shared memory has a tile for each entry of a group. Unless `kFills`, the lists of the
/// group's keys follow, for each block of queries.
struct Shared {
  u32 listed[2][kThreads];  ///< By list, and by group of the window.
  u32 ballots[kWarps];
  u32 flags[kEntries];
  u32 place;
  int first_column;
  int end_column;
};

RAPT_INLINE int lowest_bit(u32 bits) { return __ffs(bits) - 1; }

class RowBuilder {
 public:
  RAPT_INLINE RowBuilder(const BlockMaskParams& params, Shared& shared, u32 row)
      : params_(params), shared_(shared), row_(row) {}

  RAPT_INLINE void run() const {
    if (thread_ == 0) {
      shared_.first_column = mask_.grid.entry_columns();
      shared_.end_column = 0;
    }
    int room = builder_.row_groups;
    u32 place = builder_.place_after(u64{row_} * room, room);
    if constexpr (!kHasLists) {
      room = count_possible_groups();
      place = allocate(room);
    }
    if (place == 0) room = 0;

    int count = 0;
#pragma unroll 1
    for (int first = 0; first < builder_.groups(); first += kThreads) {
      Group group = build_window(first);
      const int rank = rank_of(group.visible != 0, count);
      if (rank >= room) group.visible = 0;
      if (group.visible != 0) mask_.at<Group>(place)[rank] = group;
      add_to_spans(group);
    }
    __syncthreads();
    if (thread_ != 0) return;
    count = min(count, room);
    mask_.row(matrix_, entry_row_) = {
        place, count, count == 0 ? Range{} : Range{shared_.first_column, shared_.end_column}};
  }

 private:
  [[nodiscard]] static RAPT_INLINE u32* tile_of(int entry) {
    return &ptx::shared_object<u32>(ptx::dynamic_shared()) + entry * SparseMask::kTileWords;
  }
  [[nodiscard]] static RAPT_INLINE Listed* listed_keys(int query_block) {
    return &ptx::shared_object<Listed>(ptx::dynamic_shared() + kTileBytes) +
           query_block * kGroupWords;
  }

  RAPT_INLINE void fault(bool is_reported = true) const {
    mask_.at<int>(mask_.faults_at())[matrix_] = 1;
    mask_.header().is_reusable = 0;
    if (is_reported) *params_.function.status = 1;
  }

  /// The whole CTA calls it. Returns 0 if the heap is full.
  [[nodiscard]] RAPT_INLINE u32 allocate(u32 units) const {
    if (thread_ == 0) {
      shared_.place =
          builder_.place_after(atomicAdd(&mask_.header().heap_units, u64{units}), units);
      if (shared_.place == 0) fault(!builder_.may_overflow);
    }
    __syncthreads();
    const u32 place = shared_.place;
    __syncthreads();
    return place;
  }

  [[nodiscard]] RAPT_INLINE MaskOutcome verdict(const Interval* of_keys) const {
    return Function::verdict(builder_.summary(matrix_, kQuerySide, entry_row_), of_keys);
  }

  [[nodiscard]] RAPT_INLINE int count_possible_groups() const {
    int count = 0;
#pragma unroll 1
    for (int first = 0; first < builder_.groups(); first += kThreads) {
      const int own = first + thread_;
      count += __syncthreads_count(own < builder_.groups() &&
                                   verdict(builder_.group_summary(matrix_, own)) != kHidden);
    }
    return count;
  }

  /// Calls `visit(list, block of queries within this row, keys)` for each listed block.
  template <class Visit>
  RAPT_INLINE void for_each_block(Visit visit) const {
    const Range blocks = queries_.tiles(builder_.lists.block_queries);
#pragma unroll 1
    for (int i = warp_; i < 2 * blocks.size(); i += kWarps) {
      if (!builder_.for_each_block(i % 2, function_.sequence(), function_.head(),
                                   blocks.begin + i / 2, lane_, ptx::kWarpThreads,
                                   [&](Range keys) { visit(i % 2, i / 2, keys); })) {
        fault();
      }
    }
  }

  /// Fills `shared_.listed` for the window from group `first` on.
  RAPT_INLINE void find_listed_entries(int first) const {
    shared_.listed[0][thread_] = kHasLists ? 0 : builder_.entries_of(first + thread_);
    shared_.listed[1][thread_] = 0;
    if constexpr (kHasLists) {
      __syncthreads();
      for_each_block([&](int list, int /*query_block*/, Range keys) {
        const Range entries = keys.tiles(kSide);
        set_range({entries.begin - first * kEntries, entries.end - first * kEntries}, kThreads,
                  [&](int word, u32 bits) { atomicOr(&shared_.listed[list][word], bits); });
      });
      __syncthreads();
    }
  }

  /// Fills `listed_keys` for one group.
  RAPT_INLINE void find_listed_keys(int group) const {
    for (int i = thread_; i < kQueryBlocks * kGroupWords; i += kThreads) listed_keys(0)[i] = {};
    __syncthreads();
    const int first = group * MaskBuilder::kGroupKeys;
    for_each_block([&](int list, int query_block, Range keys) {
      set_range({keys.begin - first, keys.end - first}, kGroupWords, [&](int word, u32 bits) {
        Listed& listed = listed_keys(query_block)[word];
        atomicOr(list == 0 ? &listed.partial : &listed.full, bits);
      });
    });
    __syncthreads();
  }

  [[nodiscard]] RAPT_INLINE Listed listed_in(int place_in_window) const {
    return {shared_.listed[0][place_in_window], shared_.listed[1][place_in_window]};
  }

  /// Returns this thread's group of the window from group `first` on.
  [[nodiscard]] RAPT_INLINE Group build_window(int first) const {
    find_listed_entries(first);
    const int own = first + thread_;
    const Listed listed = listed_in(thread_);
    const Settled coarse(
        listed, kFills,
        listed.partial != 0 ? verdict(builder_.group_summary(matrix_, own)) : kHidden);
    Group group{own, coarse.visible};
    if constexpr (kHasTiles) {
      share_ballots(coarse.open != 0);
#pragma unroll 1
      for (int warp = 0; warp < kWarps; ++warp) {
#pragma unroll 1
        for (u32 left = shared_.ballots[warp]; left != 0; left &= left - 1) {
          const int owner = warp * ptx::kWarpThreads + lowest_bit(left);
          const Group refined = refine(first + owner, listed_in(owner));
          if (owner == thread_) group = refined;
        }
      }
      __syncthreads();
    }
    return group;
  }

  /// The whole CTA builds one group, and each thread returns it.
  [[nodiscard]] RAPT_INLINE Group refine(int index, Listed listed) const {
    const u32 own = 1U << lane_;
    const MaskOutcome outcome =
        (listed.partial & own) != 0
            ? verdict(builder_.summary(matrix_, kKeySide, index * kEntries + lane_))
            : kHidden;
    const Settled fine(listed, kFills, ptx::ballot(outcome == kShown),
                       ptx::ballot(outcome == kHidden));
    if (fine.open == 0) return {index, fine.visible};

    if constexpr (!kFills) find_listed_keys(index);
    share_among_warps(fine.open, [&](int entry, int /*rank*/) { evaluate(index, entry); });
    __syncthreads();
    const u32 flags = (fine.open & own) != 0 ? shared_.flags[lane_] : 0;
    Group group{index, fine.visible | ptx::ballot((flags & kAnyVisible) != 0),
                ptx::ballot(flags == (kAnyVisible | kAnyMasked))};
    if (group.partial != 0) group.tiles = allocate(__popc(group.partial) * SparseMask::kTileUnits);
    if (group.tiles == 0) group = {index, group.visible & ~group.partial};
    static_assert(SparseMask::kTileUnits == ptx::kWarpThreads);
    share_among_warps(group.partial, [&](int entry, int rank) {
      mask_.at<uint4>(group.tiles + rank * SparseMask::kTileUnits)[lane_] =
          reinterpret_cast<const uint4*>(tile_of(entry))[lane_];
    });
    __syncthreads();
    return group;
  }

  /// Calls `visit(entry, how many come before it)` for this warp's share of `entries`.
  template <class Visit>
  RAPT_INLINE void share_among_warps(u32 entries, Visit visit) const {
#pragma unroll 1
    for (int rank = 0; entries != 0; entries &= entries - 1, ++rank) {
      if (rank % kWarps == warp_) visit(lowest_bit(entries), rank);
    }
  }

  /// A warp writes the tile and the flags of an entry. A lane has one word of each row of bit
  /// blocks, and so 16 keys of 8 queries. Positions outside the mask repeat the last one inside.
  RAPT_INLINE void evaluate(int group, int entry) const {
    constexpr int kLines = kSide / kBlockWords;
    const Range keys = builder_.positions(kKeySide, group * kEntries + entry);
    const int column = lane_ / kBlockWords * kBlockSide;
    const auto query_of = [&](int line) {
      return queries_.begin + line * kBlockWords + lane_ % kBlockWords;
    };
    // The low half has the keys that are `kHidden`, and the high half those that are `kDoubtful`.
    u32 outcomes[kLines] = {};
    if constexpr (Function::kExists) {
#pragma unroll(kProgramIsLong ? 1 : 4)
      for (int i = 0; i < kBlockSide; ++i) {
        const int key = min(keys.begin + column + i, keys.end - 1);
#pragma unroll
        for (int line = 0; line < kLines; ++line) {
          const u32 outcome = function_.at(min(query_of(line), queries_.end - 1), key);
          // A multiplication, since comparisons and shifts already fill the integer pipeline.
          static_assert(kHidden == 1 && kDoubtful == 2);
          outcomes[line] |= outcome * (0x8001U << i) & 0x10001U << i;
        }
      }
    }
    u32 words[kLines / 2] = {};
    u32 flags = 0;
    bool is_bad = false;
#pragma unroll
    for (int i = 0; i < kLines; ++i) {
      const bool is_inside = query_of(i) < queries_.end;
      Listed listed{~0U};
      if constexpr (!kFills) {
        const u32 side = builder_.lists.block_queries;
        listed = listed_keys(is_inside ? query_of(i) / side - queries_.begin / side
                                       : 0)[(entry * kSide + column) / 32];
      }
      const u32 bad = outcomes[i] >> 16;
      const Line line(listed, column % 32, is_inside ? keys.size() - column : 0,
                      ~(outcomes[i] | bad), bad);
      words[i / 2] |= line.bits << bit_of(i * kBlockWords, 0);
      flags |= line.flags;
      is_bad |= line.is_bad;
    }
#pragma unroll
    for (int i = 0; i < kLines / 2; ++i) tile_of(entry)[i * ptx::kWarpThreads + lane_] = words[i];
    flags = __reduce_or_sync(ptx::kAllLanes, flags);
    if (lane_ == 0) shared_.flags[entry] = flags;
    if (is_bad) fault();
  }

  /// A barrier has to follow the last use of the ballots.
  RAPT_INLINE void share_ballots(bool condition) const {
    const u32 ballot = ptx::ballot(condition);
    if (lane_ == 0) shared_.ballots[warp_] = ballot;
    __syncthreads();
  }

  /// Adds the threads that meet the condition to `count`, and returns what it was at this thread.
  [[nodiscard]] RAPT_INLINE int rank_of(bool condition, int& count) const {
    share_ballots(condition);
    int rank = count;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      rank += __popc(shared_.ballots[warp] & bits_between(0, thread_ - warp * ptx::kWarpThreads));
      count += __popc(shared_.ballots[warp]);
    }
    __syncthreads();
    return rank;
  }

  /// Adds each thread's group to the span of this row, and to those of its columns.
  RAPT_INLINE void add_to_spans(const Group& group) const {
    const u32 owners = ptx::ballot(group.visible != 0);
    if (owners == 0) return;
    if (lane_ == lowest_bit(owners))
      atomicMin(&shared_.first_column, group.index * kEntries + lowest_bit(group.visible));
    if (owners >> lane_ == 1)
      atomicMax(&shared_.end_column, (group.index + 1) * kEntries - __clz(group.visible));

    // Without tiles, the rows of entries in a block of queries are all alike.
    const int side = kHasTiles || !kHasLists ? kSide : builder_.lists.block_queries;
    const bool may_be_first = queries_.begin % side == 0;
    const bool may_be_last = queries_.end % side == 0 || queries_.end == builder_.shape().rows;
    Range* const spans = &mask_.rows_of_column(matrix_, 0) + lane_;
#pragma unroll 1
    for (u32 left = owners; left != 0; left &= left - 1) {
      const int owner = lowest_bit(left);
      const bool is_visible = (ptx::shfl(group.visible, owner) >> lane_ & 1) != 0;
      Range* const span = spans + ptx::shfl(group.index, owner) * kEntries;
      if (is_visible && may_be_first) atomicMin(&span->begin, entry_row_);
      if (is_visible && may_be_last) atomicMax(&span->end, entry_row_ + 1);
    }
  }

  const BlockMaskParams& params_;
  Shared& shared_;
  u32 row_;
  const MaskBuilder& builder_ = params_.builder;
  const SparseMask& mask_ = builder_.mask;
  int thread_ = static_cast<int>(ptx::thread_here());
  int warp_ = static_cast<int>(ptx::uniform<u32>(thread_) / ptx::kWarpThreads);
  int lane_ = thread_ & (ptx::kWarpThreads - 1);
  u32 matrix_ = row_ / mask_.grid.entry_rows();
  int entry_row_ = static_cast<int>(row_ % mask_.grid.entry_rows());
  Range queries_ = builder_.positions(kQuerySide, entry_row_);
  Function function_{params_, matrix_};
};

}  // namespace

extern "C" __global__ void __launch_bounds__(kThreads, kProgramIsLong ? 1 : 2)
    rapt_block_mask_rows(const __grid_constant__ BlockMaskParams params) {
  __shared__ Shared shared;
  const MaskBuilder& builder = params.builder;
  ptx::follow_previous_kernel();
  if (builder.has_previous() && builder.mask.header().is_copy != 0) return;
#pragma unroll 1
  for (u32 row = blockIdx.x; row < builder.rows(); row += gridDim.x)
    RowBuilder(params, shared, row).run();
}

}  // namespace rapt::cuda
