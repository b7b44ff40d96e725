// Orders the last items of a masked forward pass by how much of the mask they see, longest first,
// so that the blocks end together. The earlier ones keep the order that suits L2.
//
// This is one block, with a thread for each item. It runs beside the forward kernel, whose first
// items need no order. Among equals the order varies from run to run, which no result depends on.

#include "cuda/kernels/passes/config.hpp"
#include "cuda/kernels/tiles/schedule.cuh"

namespace rapt::cuda {
namespace {

constexpr int kThreads = SortLastWaveConfig::kThreads;
constexpr int kSide = MaskBits::kCellSide;
static_assert(kAnyVisible == 1);
constexpr int kLengths = ptx::kWarpThreads + 1;

/// The first and the last line of an item's cells, from the first key that position lets it see.
struct Lines {
  i64 first = 0;
  i64 last = 0;
  int cells = 0;
};

RAPT_INLINE Lines lines_of(const SortLastWaveParams& params, u32 index) {
  WorkTile item;
  if (!find_work_tile(params.schedule, index, item)) return {};
  const Sequence& sequence = item.sequence;
  // An item's slabs are as high as a cell, and go through the query heads of its key head first.
  const Range down = tile_range(item.tile, params.slabs)
                         .tiles(params.group)
                         .intersect({0, ceil_div(sequence.q_rows, kSide)});
  const Range across = sequence.keys_of_any({down.begin * kSide, down.end * kSide}).tiles(kSide);
  const auto line = [&](int row) {
    return params.mask_cells.offset(sequence.batch, item.head * params.group, row, across.begin);
  };
  return {line(down.begin), line(down.end - 1), across.size()};
}

}  // namespace

extern "C" __global__ void __launch_bounds__(kThreads, 2)
    rapt_sort_last_wave(const __grid_constant__ SortLastWaveParams params) {
  __shared__ Lines lines[kThreads];
  __shared__ int counts[kLengths];
  const LastWave& last_wave = params.last_wave;
  const int own = threadIdx.x;
  lines[own] = lines_of(params, last_wave.first + own);
  if (own < kLengths) counts[own] = 0;
  __syncthreads();
  ptx::follow_previous_kernel();
  if (own == 0) *params.schedule.tile_counter = 0;

  // The warp measures its lanes' items one by one, each at 32 evenly spaced columns of cells.
  const Strided& cells = params.mask_cells;
  const int cell = ptx::lane() * ceil_div(params.schedule.shape.k_rows, ptx::kWarpThreads * kSide);
  u32 visible = 0;  // A bit for each lane's item.
#pragma unroll 16
  for (int lane = 0; lane < ptx::kWarpThreads; ++lane) {
    const Lines its = lines[own - ptx::lane() + lane];
    const u8* const column = cells.at<u8>(cell < its.cells ? cell * cells.column : 0);
    const u32 flags = column[its.first] | column[its.last];
    visible |= (flags & (cell < its.cells ? kAnyVisible : 0)) << lane;
  }
  int length = 0;
#pragma unroll
  for (int lane = 0; lane < ptx::kWarpThreads; ++lane) {
    const u32 its = ptx::ballot((visible & 1U << lane) != 0);
    if (lane == ptx::lane()) length = __popc(its);
  }

  int rank = own < last_wave.items ? atomicAdd(&counts[length], 1) : 0;
  __syncthreads();
#pragma unroll
  for (int other = 1; other < kLengths; ++other) rank += other > length ? counts[other] : 0;
  if (own < last_wave.items) last_wave.order[rank] = own;
}

}  // namespace rapt::cuda
