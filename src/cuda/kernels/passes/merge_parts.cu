// Joins the parts of the items whose keys the Hopper forward kernel split, first to last, and
// finishes their rows as that kernel would have. A warp does 16 rows of 16 columns.

#include "cuda/kernels/passes/config.hpp"
#include "cuda/kernels/passes/elements.cuh"
#include "cuda/kernels/tiles/row_parts.cuh"

namespace rapt::cuda {
namespace {

constexpr Scalar kType = RAPT_CONFIG(MergePartsConfig).type;
constexpr int kColumns = MergePartsConfig::kColumns;
constexpr int kAtOnce = 4;  ///< Parts whose loads are in flight together.

/// Stands in for a softmax that has seen all the keys.
struct Joined {
  RowPart::Weight weight{-kInfinity, 0, 0};
  float out[kColumns / 2] = {};

  RAPT_INLINE void add(const RowPart::Weight& part, const float4 (&quads)[kColumns / 8],
                       float to_exponent) {
    const float max = fmaxf(weight.max, part.max);
    const float old_factor = reference_change<kType>(weight.max, max, to_exponent);
    const float new_factor = reference_change<kType>(part.max, max, to_exponent);
    weight = {max, weight.sum * old_factor + part.sum * new_factor,
              weight.divisor * old_factor + part.divisor * new_factor};
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) {
      const int holder = (ptx::lane() & ~1) + half_of(i);
      const float4& quad = quads[i / 4];
      const float values[] = {quad.x, quad.y, quad.z, quad.w};
      out[i] =
          out[i] * ptx::shfl(old_factor, holder) + values[i % 4] * ptx::shfl(new_factor, holder);
    }
  }

  [[nodiscard]] RAPT_INLINE float max(int /*half*/) const { return weight.max; }
  [[nodiscard]] RAPT_INLINE float sum_by_parity(int /*half*/) const { return weight.sum; }
  [[nodiscard]] RAPT_INLINE float divisor_by_parity(int /*half*/, float /*sum*/) const {
    return weight.divisor;
  }
};

}  // namespace

extern "C" __global__ void __launch_bounds__(MergePartsConfig::kThreads)
    rapt_merge_parts(const __grid_constant__ MergePartsParams params) {
  const Tail& tail = params.tail;
  u32 item = global_thread() / ptx::kWarpThreads;
  const int column = peel(item, ceil_div(params.value_dim, kColumns)) * kColumns;
  const int columns = lesser(params.value_dim - column, kColumns);
  const int warp = peel(item, params.item_warps);
  const auto part_at = [&](int part) {
    return RowPart(tail, params.value_dim, (item * tail.parts + part) * params.item_warps + warp);
  };
  ptx::follow_previous_kernel();
  if (item >= tail.items) return;
  // A warp without rows joins what nobody wrote, and stores none of it. Asking first takes longer.
  RowTargets targets = part_at(0).targets();

  Joined joined;
#pragma unroll 1
  for (int first = 0; first < tail.parts; first += kAtOnce) {
    RowPart::Weight weights[kAtOnce];
    float4 quads[kAtOnce][kColumns / 8];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const RowPart part = part_at(lesser(first + i, tail.parts - 1));
      weights[i] = part.weight();
      quads[i][0] = part.quad(column / 8);
      quads[i][1] = part.quad((column + columns) / 8 - 1);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i < tail.parts) joined.add(weights[i], quads[i], targets.to_exponent);
    }
  }
  targets.out += column * bytes_of(kType);
  targets.residual += column;
  RowWriter<kType>(params.results, targets, columns, joined, column == 0)
      .write(joined.out, Unstaged{});
}

}  // namespace rapt::cuda
