// Turns the lengths of a varlen batch into a table of its work tiles, without the host seeing them.
//
// One CTA does the queries, and another the keys. It checks the offsets, and bucket-sorts the
// sequences by the length of their other side, so that the longest work tiles start first, as in
// FlashAttention-3. The order within a bucket varies from run to run; no result depends on it.
//
// For Hopper's forward kernel it can also split the keys of sequences that are so long that they
// would leave SMs idle. Each split is then a tile of the table.
//
// Where the short sequences have a kernel of their own, this one runs concurrently with it.

#include "cuda/kernels/hopper/config.hpp"
#include "cuda/kernels/passes/config.hpp"
#include "cuda/kernels/tiles/varlen.cuh"

namespace rapt::cuda {
namespace {

constexpr int kThreads = IndexConfig::kThreads;
constexpr bool kSplits = RAPT_CONFIG(IndexConfig).splits != 0;
constexpr int kBuckets = 128;
constexpr int kWarps = kThreads / ptx::kWarpThreads;
static_assert(kBuckets <= kThreads);

/// Four buckets for each power of two, longest first: a float's exponent and top two mantissa bits.
RAPT_INLINE int bucket_of(int length) {
  return kBuckets - 1 - ((__float_as_int(length + 1.0F) - __float_as_int(1.0F)) >> 21);
}

/// Fills the bad rows among every thread's `segments` with NaN. The whole CTA calls it.
RAPT_INLINE void fill_gradients_with_nan(const IndexParams& params, bool keys,
                                         const Segments& segments) {
  __shared__ BatchIndex batch;
  __shared__ Range rows;
  const Range own = segments.bad_rows();
  if (__syncthreads_or(!own.empty()) == 0) return;
#pragma unroll 1
  for (int thread = 0; thread < kThreads; ++thread) {
    if (thread == threadIdx.x) {
      batch = segments.sequence.batch;
      rows = own;
    }
    __syncthreads();
#pragma unroll 1
    for (int which = keys ? 1 : 0; which < (keys ? 3 : 1); ++which) {
      const SideGradient& gradient = params.gradients[which];
      fill_with_nan(gradient.tensor, batch, rows, gradient.heads, gradient.columns);
    }
    __syncthreads();
  }
}

/// Chooses each sequence's splits from the load of the whole batch, and lists them.
class Splitter {
 public:
  RAPT_INLINE Splitter(const VarlenSplits& params, const TileTable& table)
      : params_(params), table_(table) {}

  /// Each thread first adds its own sequences.
  RAPT_INLINE void add(const Sequence& sequence) {
    const int keys = keys_of(sequence);
    load_ = {load_.total + static_cast<float>(work_tiles(sequence)) * static_cast<float>(keys),
             max(load_.longest, keys)};
  }

  /// Then the whole CTA calls this. Each lane tries one number of splits.
  RAPT_INLINE void choose() {
    __shared__ float warp_totals[kWarps];
    __shared__ int warp_longest[kWarps];
    if (threadIdx.x == 0) taken() = {};
    load_ = {block_scan(load_.total, warp_totals, [](float a, float b) { return a + b; }).total,
             block_scan(load_.longest, warp_longest, max<int>).total};
    constexpr u32 kLanes = ptx::kWarpThreads;
    static_assert(SplitCosts::kMostSplits == kLanes);
    const u32 time = __float_as_uint(load_.time(ptx::lane() + 1, params_.blocks));
    most_splits_ =
        __reduce_min_sync(ptx::kAllLanes, time / kLanes * kLanes + ptx::lane()) % kLanes + 1;
  }

  [[nodiscard]] RAPT_INLINE int splits_of(const Sequence& sequence) const {
    return load_.splits_of(keys_of(sequence), most_splits_);
  }

  /// Lists a sequence's work tiles if they are split. Returns `TileEntry::first_result`.
  RAPT_INLINE int list(const Sequence& sequence, int splits) const {
    if (splits == 1) return 0;
    const auto count = static_cast<int>(work_tiles(sequence));
    const int first_result = atomicAdd(&taken().results, count * splits);
    SplitTile* const tiles = params_.list.tiles + atomicAdd(&taken().tiles, count);
#pragma unroll 1
    for (int tile = 0; tile < count; ++tile) tiles[tile] = {first_result + tile * splits, splits};
    return first_result;
  }

  /// The whole CTA calls this last.
  RAPT_INLINE void finish() const {
    __syncthreads();
    if (threadIdx.x == 0) *params_.list.size = taken().tiles;
  }

 private:
  static constexpr int kRows = hopper::kWarpgroupRows;

  struct Taken {
    int tiles;
    int results;
  };
  static RAPT_INLINE Taken& taken() {
    static __shared__ Taken taken;
    return taken;
  }

  /// Those that the last queries see. Unused and bad rows see none.
  [[nodiscard]] RAPT_INLINE int keys_of(const Sequence& sequence) const {
    if (params_.listed_keys > 0 && sequence.index >= 0 && sequence.q_rows > 0)
      return params_.listed_keys;
    return sequence.keys_of_any({max(sequence.q_rows - kRows, 0), sequence.q_rows}).size();
  }

  /// As hopper/forward/scheduler.cuh packs them, over all KV heads.
  [[nodiscard]] RAPT_INLINE u32 work_tiles(const Sequence& sequence) const {
    const u32 rows = params_.packed_rows;
    const u32 q_tiles = ceil_div<u32>(sequence.q_rows, rows) * params_.group;
    return ceil_div(q_tiles, table_.tile_rows / rows) * params_.kv_heads;
  }

  const VarlenSplits& params_;
  const TileTable& table_;
  VarlenLoad load_;
  int most_splits_ = 1;
};

RAPT_INLINE void index_side(const IndexParams& params, LengthLimits short_limits) {
  __shared__ int bucket_ends[kBuckets];
  __shared__ int warp_totals[kWarps];
  if (threadIdx.x == 0 && params.tile_counter != nullptr) *params.tile_counter = 0;
  const bool keys = blockIdx.x == 1;
  const TileTable& table = keys ? params.keys : params.queries;
  if (table.entries == nullptr) return;

  // The first round counts the tiles in each bucket, and the second puts them in place. To split,
  // a round before those measures the load.
  constexpr int kFirstRound = kSplits ? -1 : 0;
  Splitter splitter(params.splits, table);
  const bool has_bucket = threadIdx.x < kBuckets;
  if (has_bucket) bucket_ends[threadIdx.x] = 0;
  const int sequences = params.batch.sequences;
  const bool backward = params.gradients[0].tensor.present;
  Segments segments;
#pragma unroll 1
  for (int round = kFirstRound; round < 2; ++round) {
    __syncthreads();
    BlockReach<kWarps> reach{warp_totals};
#pragma unroll 1
    for (int first = 0; first < sequences; first += kThreads) {
      if (round == kFirstRound || sequences > kThreads) {
        const int index = first + threadIdx.x;
        segments = read_segments(params.batch, keys, index, params.status, reach);
        if (!keys && params.sequences != nullptr && index < sequences)
          params.sequences[index] = segments.sequence;
        if (backward && round == 0) fill_gradients_with_nan(params, keys, segments);
      }
      segments.for_each(keys, [&](const Sequence& sequence, int rows, int other_rows) {
        if (short_limits.hold(sequence) || (backward && sequence.index == Sequence::kBad)) return;
        if (sequence.index >= 0 && rows < table.fewest_rows) return;
        if (kSplits && round < 0) return splitter.add(sequence);
        const int splits = kSplits ? splitter.splits_of(sequence) : 1;
        const int count = ceil_div<u32>(rows, table.tile_rows) * splits;
        const int start = atomicAdd(&bucket_ends[bucket_of(other_rows / splits)], count);
        if (round == 0) return;
        const int first_result = splitter.list(sequence, splits);
#pragma unroll 1
        for (int tile = 0; tile < count; ++tile)
          table.entries[start + tile] = {sequence, start, count, splits, first_result};
      });
    }
    if (kSplits && round < 0) {
      splitter.choose();
      continue;
    }
    if (kSplits && round == 1) splitter.finish();
    if (round == 1) return;
    __syncthreads();
    const auto tiles = block_scan(has_bucket ? bucket_ends[threadIdx.x] : 0, warp_totals,
                                  [](int a, int b) { return a + b; });
    if (has_bucket) bucket_ends[threadIdx.x] = tiles.before;
    if (threadIdx.x == 0) *table.size = tiles.total;
  }
}

}  // namespace

extern "C" __global__ void __launch_bounds__(kThreads, 4)
    rapt_index_sequences(const __grid_constant__ IndexParams params) {
  if (params.concurrent) {
    ptx::acquire_published();
  } else {
    // The next kernel waits for this one, so its prologue may overlap the previous kernel too.
    ptx::launch_dependents();
    ptx::wait_for_previous_kernel();
  }
  ptx::delay_for_tests();
  const bool leaves_out_short =
      params.short_limits.keys > 0 && offsets_are_sound(params.batch, [](int, Starts, Starts) {});
  index_side(params, leaves_out_short ? params.short_limits : LengthLimits{});
  if (params.concurrent) {
    ptx::publish_and_launch_dependents();
    ptx::wait_for_previous_kernel();
  }
}

}  // namespace rapt::cuda
