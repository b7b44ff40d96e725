// Orders the last work tiles of a masked pass longest first, so that the CTAs end together.
// FlashAttention-3 orders causal tiles this way; under a mask the lengths have to be estimated on
// the device.
//
// The schedule's own order suits L2, so it is kept as long as can be: until the work that is left
// would occupy every CTA for just the time of the longest work tile. The rest go through a stable
// counting sort, with four classes for each doubling of the length. One CTA does it, in forward
// concurrently with the first work tiles. Each warp takes a run of adjacent work tiles.

#include "cuda/kernels/passes/config.hpp"
#include "cuda/kernels/tiles/schedule.cuh"

namespace rapt::cuda {
namespace {

constexpr auto kConfig = RAPT_CONFIG(SortLastWaveConfig);
constexpr int kThreads = SortLastWaveConfig::kThreads;
constexpr int kWarps = kThreads / ptx::kWarpThreads;
constexpr int kClasses = ptx::kWarpThreads;
constexpr int kSide = MaskBits::kEntrySide;

/// Each consumer has `kSide` queries, and a work tile runs through its GQA group's heads first.
RAPT_INLINE Range query_tiles_of(const SortLastWaveParams& params, const WorkTile& work_tile) {
  return tile_range(work_tile.tile, params.warpgroups)
      .tiles(params.group)
      .intersect({0, ceil_div(work_tile.sequence.q_rows, kSide)});
}

/// The warp measures its lanes' work tiles one by one, each at 32 evenly spaced keys.
RAPT_INLINE int length_by_samples(const SortLastWaveParams& params, const WorkTile& work_tile) {
  const BlockMaskTiles source(params.block_mask);
  const auto own = source.sample(work_tile.sequence, work_tile.head * params.group,
                                 query_tiles_of(params, work_tile));
  const int spacing = ceil_div(work_tile.sequence.k_rows, ptx::kWarpThreads * kSide);
  u32 visible = 0;  // One bit for each lane's work tile.
#pragma unroll 16
  for (int lane = 0; lane < ptx::kWarpThreads; ++lane) {
    const BlockMaskTiles::Sample sample{ptx::shfl(own.first, lane), ptx::shfl(own.last, lane),
                                        ptx::shfl(own.size, lane)};
    visible |= source.sees(sample, ptx::lane() * spacing) << lane;
  }
  int length = 0;
#pragma unroll
  for (int lane = 0; lane < ptx::kWarpThreads; ++lane) {
    const u32 hits = ptx::ballot((visible & 1U << lane) != 0);
    if (lane == ptx::lane()) length = __popc(hits);
  }
  return length * spacing;
}

/// That of its longest row of entries.
RAPT_INLINE int length_by_rows(const SortLastWaveParams& params, const WorkTile& work_tile) {
  const SparseMask& mask = params.sparse_mask;
  const Sequence& sequence = work_tile.sequence;
  const i64 matrix = mask.matrix_of(sequence.batch, work_tile.head * params.group);
  const Range rows = query_tiles_of(params, work_tile);
  int longest = 0;
#pragma unroll 1
  for (int tile = rows.begin; tile < rows.end; ++tile) {
    const SparseMask::Row row = mask.row(matrix, tile);
    const Range band = sequence.keys_of_any(tile_range(tile, kSide)).tiles(kSide);
    int length = 0;
#pragma unroll 4
    for (int i = 0; i < row.count; ++i)
      length += __popc(mask.at<const SparseMask::Group>(row.groups)[i].visible_in(band));
    longest = max(longest, length);
  }
  return longest;
}

/// All the splits of a tile of keys get the same length, and so keep their order.
RAPT_INLINE int length_by_index(const SortLastWaveParams& params, const WorkTile& work_tile) {
  const Sequence& sequence = work_tile.sequence;
  const int head = static_cast<u32>(work_tile.head) / params.splits * params.group;
  const QueryIndex& index = params.index;
  const auto* line = index.line(params.sparse_mask.matrix_of(sequence.batch, head), work_tile.tile);
  const Range band =
      sequence.queries_of_any(tile_range(work_tile.tile, params.warpgroups * kSide)).tiles(kSide);
  return (index.rank(line, band.end) - index.rank(line, band.begin)) / params.splits;
}

/// In iterations, of which a work tile's prologue and epilogue are worth about two. A whole warp
/// calls it.
RAPT_INLINE float length_of(const SortLastWaveParams& params, int rank) {
  WorkTile work_tile{};
  const LastWave& last_wave = params.last_wave;
  find_work_tile(params.schedule, last_wave.first + min(rank, last_wave.work_tiles - 1), work_tile);
  using enum SortLastWaveConfig::Lengths;
  if constexpr (kConfig.lengths == kSampled) return 2 + length_by_samples(params, work_tile);
  if constexpr (kConfig.lengths == kOfRows) return 2 + length_by_rows(params, work_tile);
  return 2 + length_by_index(params, work_tile);
}

/// Four times the logarithm of a length, roughly: its exponent and two more bits.
RAPT_INLINE int level_of(float length) { return (__float_as_int(length) >> 21) - 127 * 4; }

RAPT_INLINE float warp_sum(float own) {
  return ptx::shfl(ptx::scan_through_lane(own, [](float a, float b) { return a + b; }),
                   ptx::kWarpThreads - 1);
}

}  // namespace

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    rapt_sort_last_wave(const __grid_constant__ SortLastWaveParams params) {
  static_assert(kWarps == ptx::kWarpThreads);
  __shared__ u8 levels[SortLastWaveConfig::kMostWorkTiles];
  __shared__ float sums[kWarps];
  __shared__ float longest[kWarps];
  __shared__ int places[kClasses][kWarps + 1];  // The last of a class is its size.
  const int count = params.last_wave.work_tiles;
  const int lane = ptx::lane();
  const int warp = ptx::warp();
  const Range run =
      tile_range(warp, round_up(ceil_div(count, kWarps), ptx::kWarpThreads)).intersect({0, count});
  places[lane][warp] = 0;
  ptx::follow_previous_kernel();
  if (threadIdx.x == 0 && params.schedule.tile_counter != nullptr)
    *params.schedule.tile_counter = 0;

  float sum = 0;
  float most = 1;
#pragma unroll 1
  for (int first = run.begin; first < run.end; first += ptx::kWarpThreads) {
    const float length = length_of(params, first + lane);
    if (first + lane >= run.end) continue;
    levels[first + lane] = level_of(length);
    sum += length;
    most = fmaxf(most, length);
  }
  // Positive floats are in the order of their bits.
  const auto warp_max = [](float own) {
    return __int_as_float(__reduce_max_sync(ptx::kAllLanes, __float_as_int(own)));
  };
  sums[warp] = warp_sum(sum);
  longest[warp] = warp_max(most);
  __syncthreads();
  most = warp_max(longest[lane]);
  const float mean = __fdividef(warp_sum(sums[lane]), count);
  const int first_sorted = count - fminf(params.blocks * __fdividef(most, mean), count);
  const auto class_of = [&](int rank) {
    return rank < first_sorted ? 0 : min(1 + level_of(most) - levels[rank], kClasses - 1);
  };

  for (int rank = run.begin + lane; rank < run.end; rank += ptx::kWarpThreads)
    atomicAdd(&places[class_of(rank)][warp], 1);
  __syncthreads();
  const auto add = [](int a, int b) { return a + b; };
  const int own = places[warp][lane];
  const int through = ptx::scan_through_lane(own, add);
  places[warp][lane] = through - own;
  if (lane == kWarps - 1) places[warp][kWarps] = through;
  __syncthreads();
  // Lane i holds the warp's next place in class i.
  int place =
      ptx::scan_through_lane(places[lane][kWarps], add) - places[lane][kWarps] + places[lane][warp];

#pragma unroll 1
  for (int first = run.begin; first < run.end; first += ptx::kWarpThreads) {
    const int own_class = first + lane < run.end ? class_of(first + lane) : -1;
#pragma unroll 1
    for (u32 left = ptx::ballot(own_class >= 0); left != 0;) {
      const int each = ptx::shfl(own_class, __ffs(left) - 1);
      const u32 members = ptx::ballot(own_class == each);
      const int at = ptx::shfl(place, each) + __popc(members & ((1U << lane) - 1));
      if (own_class == each) params.last_wave.order[at] = first + lane;
      if (lane == each) place += __popc(members);
      left &= ~members;
    }
  }
}

}  // namespace rapt::cuda
