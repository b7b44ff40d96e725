// The combine kernel of the Hopper forward kernels' split-KV. It adds up each work tile's splits in
// order, and finishes the rows with that kernel's epilogue. A warp does 16 rows of 16 columns.

#include "cuda/kernels/passes/config.hpp"
#include "cuda/kernels/passes/elements.cuh"
#include "cuda/kernels/tiles/combine.cuh"
#include "cuda/kernels/tiles/split_result.cuh"

namespace rapt::cuda {
namespace {

constexpr Scalar kType = RAPT_CONFIG(CombineSplitsConfig).type;
constexpr int kColumns = CombineSplitsConfig::kColumns;
constexpr int kInFlight = 4;  ///< Splits whose loads are issued together.

/// What `RowWriter` needs of an `OnlineSoftmax`. A lane has the statistics of one of its two rows.
struct CombinedRows {
  SplitResult::Stats stats{-kInfinity, 0};
  float out[kColumns / 2] = {};

  RAPT_INLINE void add(const SplitResult::Stats& split, const float4 (&quads)[kColumns / 8],
                       float scale_log2) {
    const Combiner<kType, 2> both({stats, split}, scale_log2);
    const auto [old_factor, new_factor] = both.factors;
    stats = {both.max, both.sum};
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) {
      const int holder = (ptx::lane() & ~1) + half_of(i);
      const float4& quad = quads[i / 4];
      const float values[] = {quad.x, quad.y, quad.z, quad.w};
      out[i] =
          out[i] * ptx::shfl(old_factor, holder) + values[i % 4] * ptx::shfl(new_factor, holder);
    }
  }

  [[nodiscard]] RAPT_INLINE RowTotals totals_by_parity(int /*half*/, float /*scale_log2*/) const {
    return {stats.max, stats.sum, 1};
  }
};

/// One warp's part of the work tiles that are split.
struct Part {
  u32 work_tile;
  int column;
  int warp;  ///< Of the main kernel's consumers.

  RAPT_INLINE Part(const CombineSplitsParams& params, u32 index) {
    column = divmod(index, ceil_div<u32>(params.value_dim, kColumns)) * kColumns;
    warp = divmod(index, params.tile_warps);
    work_tile = index;
  }
};

RAPT_INLINE void combine(const CombineSplitsParams& params, const Part& part, SplitTile tile) {
  const int column = part.column;
  const int columns = min(params.value_dim - column, kColumns);
  const auto split_at = [&](int split) {
    return SplitResult(params.last_wave, params.value_dim,
                       (tile.first + split) * params.tile_warps + part.warp);
  };
  // A warp without rows combines unwritten memory and stores none of it: a test first is slower.
  RowTargets targets = split_at(0).targets();
  targets.sink = split_at(0).stats().sink;  // Each row may be another head.

  CombinedRows combined;
#pragma unroll 1
  for (int first = 0; first < tile.splits; first += kInFlight) {
    SplitResult::Stats split_stats[kInFlight];
    float4 quads[kInFlight][kColumns / 8];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const SplitResult split = split_at(min(first + i, tile.splits - 1));
      split_stats[i] = split.stats();
      quads[i][0] = split.quad(static_cast<u32>(column) / 8);
      quads[i][1] = split.quad(static_cast<u32>(column + columns) / 8 - 1);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i < tile.splits) combined.add(split_stats[i], quads[i], targets.scale_log2);
    }
  }
  targets.out += column * bytes_of(kType);
  targets.residual += column;
  RowWriter<kType, i64>(params.results, targets, columns, combined, column == 0,
                        params.results.stats.row)
      .write(combined.out, Unstaged{});
}

}  // namespace

extern "C" __global__ void __launch_bounds__(CombineSplitsConfig::kThreads)
    rapt_combine_splits(const __grid_constant__ CombineSplitsParams params) {
  u32 index = global_thread() / ptx::kWarpThreads;
  Part part(params, index);
  ptx::follow_previous_kernel();
  if constexpr (RAPT_CONFIG(CombineSplitsConfig).listed) {
    const u32 work_tiles = *params.list.size;
#pragma unroll 1
    while (part.work_tile < work_tiles) {
      combine(params, part, params.list.tiles[part.work_tile]);
      index += gridDim.x * CombineSplitsConfig::kWarps;
      part = Part(params, index);
    }
  } else if (part.work_tile < params.last_wave.work_tiles) {
    const int splits = params.last_wave.splits;
    combine(params, part, {static_cast<int>(part.work_tile) * splits, splits});
  }
}

}  // namespace rapt::cuda
