// Turns the lengths of a varlen batch into a table of its work tiles, without the host seeing them.
//
// One CTA does the queries, and another the keys. It checks the offsets, and bucket-sorts the
// sequences by the length of their other side, so that the longest work tiles start first, as in
// FlashAttention-3. The order within a bucket varies from run to run; no result depends on it.
//
// Where the short sequences have a kernel of their own, this one runs concurrently with it.

#include "cuda/kernels/passes/config.hpp"
#include "cuda/kernels/tiles/varlen.cuh"

namespace rapt::cuda {
namespace {

constexpr int kThreads = IndexConfig::kThreads;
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

RAPT_INLINE void index_side(const IndexParams& params, LengthLimits short_limits) {
  __shared__ int bucket_ends[kBuckets];
  __shared__ int warp_totals[kWarps];
  if (threadIdx.x == 0 && params.tile_counter != nullptr) *params.tile_counter = 0;
  const bool keys = blockIdx.x == 1;
  const TileTable& table = keys ? params.keys : params.queries;
  if (table.entries == nullptr) return;

  // The first round counts the tiles in each bucket, and the second puts them in place.
  const bool has_bucket = threadIdx.x < kBuckets;
  if (has_bucket) bucket_ends[threadIdx.x] = 0;
  const int sequences = params.batch.sequences;
  const bool backward = params.gradients[0].tensor.present;
  Segments segments;
#pragma unroll 1
  for (int round = 0; round < 2; ++round) {
    __syncthreads();
    BlockReach<kWarps> reach{warp_totals};
#pragma unroll 1
    for (int first = 0; first < sequences; first += kThreads) {
      if (round == 0 || sequences > kThreads) {
        const int index = first + threadIdx.x;
        segments = read_segments(params.batch, keys, index, params.status, reach);
        if (!keys && params.sequences != nullptr && index < sequences)
          params.sequences[index] = segments.sequence;
        if (backward && round == 0) fill_gradients_with_nan(params, keys, segments);
      }
      segments.for_each(keys, [&](const Sequence& sequence, int rows, int other_rows) {
        if (short_limits.hold(sequence) || (backward && sequence.index == Sequence::kBad)) return;
        if (sequence.index >= 0 && rows < table.fewest_rows) return;
        const int count = ceil_div<u32>(rows, table.tile_rows);
        const int start = atomicAdd(&bucket_ends[bucket_of(other_rows)], count);
        if (round == 0) return;
#pragma unroll 1
        for (int tile = 0; tile < count; ++tile)
          table.entries[start + tile] = {sequence, start, count};
      });
    }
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
