// Joins the parts of the items whose keys the Hopper forward kernel split, first to last, and
// finishes their rows as that kernel would have. A warp does 16 rows of 16 columns.

#include "cuda/kernels/passes/config.hpp"
#include "cuda/kernels/passes/elements.cuh"
#include "cuda/kernels/tiles/combine.cuh"
#include "cuda/kernels/tiles/split_result.cuh"

namespace rapt::cuda {
namespace {

constexpr Scalar kType = RAPT_CONFIG(CombineSplitsConfig).type;
constexpr int kColumns = CombineSplitsConfig::kColumns;
constexpr int kAtOnce = 4;  ///< Parts whose loads are in flight together.

/// Stands in for a softmax that has seen all the keys.
struct Joined {
  SplitResult::Weight weight{-kInfinity, 0, 0};
  float out[kColumns / 2] = {};

  RAPT_INLINE void add(const SplitResult::Weight& part, const float4 (&quads)[kColumns / 8],
                       float scale_log2) {
    const Combiner<kType, 2> both({weight, part}, scale_log2);
    weight = {both.max(), both.sum(),
              weight.divisor * both.factor(0) + part.divisor * both.factor(1)};
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) {
      const int holder = (ptx::lane() & ~1) + half_of(i);
      const float4& quad = quads[i / 4];
      const float values[] = {quad.x, quad.y, quad.z, quad.w};
      out[i] = out[i] * ptx::shfl(both.factor(0), holder) +
               values[i % 4] * ptx::shfl(both.factor(1), holder);
    }
  }

  [[nodiscard]] RAPT_INLINE float max(int /*half*/) const { return weight.max; }
  [[nodiscard]] RAPT_INLINE float sum_by_parity(int /*half*/) const { return weight.sum; }
  [[nodiscard]] RAPT_INLINE float divisor_by_parity(int /*half*/, float /*sum*/) const {
    return weight.divisor;
  }
};

}  // namespace

extern "C" __global__ void __launch_bounds__(CombineSplitsConfig::kThreads)
    rapt_combine_splits(const __grid_constant__ CombineSplitsParams params) {
  const LastWave& last_wave = params.last_wave;
  u32 item = global_thread() / ptx::kWarpThreads;
  const int column = divmod(item, ceil_div<u32>(params.value_dim, kColumns)) * kColumns;
  const int columns = min(params.value_dim - column, kColumns);
  const int warp = divmod(item, params.item_warps);
  const auto part_at = [&](int part) {
    return SplitResult(last_wave, params.value_dim,
                       (item * last_wave.parts + part) * params.item_warps + warp);
  };
  ptx::follow_previous_kernel();
  if (item >= last_wave.items) return;
  // A warp without rows joins what nobody wrote, and stores none of it. Asking first takes longer.
  RowTargets targets = part_at(0).targets();

  Joined joined;
#pragma unroll 1
  for (int first = 0; first < last_wave.parts; first += kAtOnce) {
    SplitResult::Weight weights[kAtOnce];
    float4 quads[kAtOnce][kColumns / 8];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const SplitResult part = part_at(min(first + i, last_wave.parts - 1));
      weights[i] = part.weight();
      quads[i][0] = part.quad(static_cast<u32>(column) / 8);
      quads[i][1] = part.quad(static_cast<u32>(column + columns) / 8 - 1);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i < last_wave.parts) joined.add(weights[i], quads[i], targets.scale_log2);
    }
  }
  targets.out += column * bytes_of(kType);
  targets.residual += column;
  RowWriter<kType>(params.results, targets, columns, joined, column == 0)
      .write(joined.out, Unstaged{});
}

}  // namespace rapt::cuda
