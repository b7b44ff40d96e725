// Sorts the last work tiles of a masked forward pass longest first, so that the CTAs end together.
// FlashAttention-3 orders causal tiles this way; under a mask the lengths have to be estimated on
// the device. Earlier work tiles keep the order that suits L2.
//
// One CTA does a counting sort, with a thread for each work tile, concurrently with the forward
// kernel's first work tiles. Ties fall differently from run to run, which changes no result.

#include "cuda/kernels/passes/config.hpp"
#include "cuda/kernels/tiles/schedule.cuh"

namespace rapt::cuda {
namespace {

constexpr int kThreads = SortLastWaveConfig::kThreads;
constexpr int kSide = BlockMaskTiles::kSide;
constexpr int kLengths = ptx::kWarpThreads + 1;
using Sample = BlockMaskTiles::Sample;

RAPT_INLINE Sample sample_of(const SortLastWaveParams& params, u32 index) {
  WorkTile work_tile;
  if (!find_work_tile(params.schedule, index, work_tile)) return {};
  // Each consumer has `kSide` queries, and a work tile runs through its GQA group's heads first.
  const Range query_tiles = tile_range(work_tile.tile, params.warpgroups)
                                .tiles(params.group)
                                .intersect({0, ceil_div(work_tile.sequence.q_rows, kSide)});
  return BlockMaskTiles(params.block_mask)
      .sample(work_tile.sequence, work_tile.head * params.group, query_tiles);
}

}  // namespace

extern "C" __global__ void __launch_bounds__(kThreads, 2)
    rapt_sort_last_wave(const __grid_constant__ SortLastWaveParams params) {
  __shared__ Sample samples[kThreads];
  __shared__ int counts[kLengths];
  const LastWave& last_wave = params.last_wave;
  const int own = threadIdx.x;
  samples[own] = sample_of(params, last_wave.first + own);
  if (own < kLengths) counts[own] = 0;
  __syncthreads();
  ptx::follow_previous_kernel();
  if (own == 0) *params.schedule.tile_counter = 0;

  // The warp measures its lanes' work tiles one by one, each at 32 evenly spaced keys.
  const BlockMaskTiles source(params.block_mask);
  const int probe = ptx::lane() * ceil_div(params.schedule.shape.k_rows, ptx::kWarpThreads * kSide);
  u32 visible = 0;  // One bit for each lane's work tile.
#pragma unroll 16
  for (int lane = 0; lane < ptx::kWarpThreads; ++lane) {
    const Sample sample = samples[own - ptx::lane() + lane];
    visible |= source.sees(sample, probe) << lane;
  }
  int length = 0;
#pragma unroll
  for (int lane = 0; lane < ptx::kWarpThreads; ++lane) {
    const u32 hits = ptx::ballot((visible & 1U << lane) != 0);
    if (lane == ptx::lane()) length = __popc(hits);
  }

  int rank = own < last_wave.work_tiles ? atomicAdd(&counts[length], 1) : 0;
  __syncthreads();
#pragma unroll
  for (int other = 1; other < kLengths; ++other) rank += other > length ? counts[other] : 0;
  if (own < last_wave.work_tiles) last_wave.order[rank] = own;
}

}  // namespace rapt::cuda
