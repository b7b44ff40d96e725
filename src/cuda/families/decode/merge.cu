// Joins the parts of the jobs that attend.cu cut, in an order that depends only on their number.
//
// This is all latency, so it is spread as thinly as it can be: a few lanes share out the parts of
// four columns of one row, and each has all its loads in flight at once.

#include "cuda/families/decode/partial.cuh"

namespace rapt::cuda::decode {
namespace {

constexpr auto kMerge = RAPT_CONFIG(MergeConfig);
constexpr int kAtOnce = MergeConfig::kPartsAtOnce;
constexpr int kQuadsPerWarp = ptx::kWarpThreads / kMerge.lanes;

/// What a lane makes of each job.
struct Target {
  int column;
  int head;
  int query;
};

RAPT_INLINE void merge(const Params& params, int cut, const JobRows& job, int count,
                       const Target& target) {
  const auto [column, head, query] = target;
  if (query >= job.count) count = 0;
  const int own = ptx::lane() / kQuadsPerWarp;
  const float scale_log2 = params.scores.scale_log2;

  // Element 0 is what the lane has joined so far.
  Weight weights[kAtOnce + 1];
  float4 quads[kAtOnce + 1] = {};
  const auto join = [&](const auto& some) {
    const Join all(some, scale_log2);
    quads[0] = all.combine_quad([&](int i) { return quads[i]; });
    weights[0] = all.weight();
  };
#pragma unroll 1
  for (int first = own; first < count; first += kAtOnce * kMerge.lanes) {
#pragma unroll
    for (int i = 1; i <= kAtOnce; ++i) {
      const int part = first + (i - 1) * kMerge.lanes;
      const i64 row = params.part_row(params.division.slot(cut, part), query, head);
      const float* const values = params.parts.values + row * params.value_dim + column;
      weights[i] = {};
      quads[i] = {};
      if (part >= count) continue;
      weights[i] = params.parts.weights[row];
      quads[i] = *reinterpret_cast<const float4*>(values);
    }
    join(weights);
  }
#pragma unroll
  for (int distance = kQuadsPerWarp; distance < ptx::kWarpThreads; distance *= 2) {
    const auto other = [&](float value) { return ptx::shfl_xor(value, distance); };
    const Weight both[2] = {weights[0], {other(weights[0].max), other(weights[0].sum)}};
    quads[1] = {other(quads[0].x), other(quads[0].y), other(quads[0].z), other(quads[0].w)};
    join(both);
  }
  if (own > 0 || count == 0) return;
  FinishedRow(params, weights[0], job.batch, head, job.first + query, column == 0)
      .write(column, quads[0]);
}

}  // namespace

extern "C" __global__ void __launch_bounds__(MergeConfig::kThreads, 5)
    rapt_decode_merge(const __grid_constant__ Params params) {
  const Division& division = params.division;
  const u32 quads = division.queries * params.heads * (params.value_dim / kQuad);
  u32 warp = blockIdx.x * (MergeConfig::kThreads / ptx::kWarpThreads) + ptx::warp();
  u32 quad =
      divmod(warp, ceil_div(quads, kQuadsPerWarp)) * kQuadsPerWarp + ptx::lane() % kQuadsPerWarp;
  const Range cuts =
      tile_range(warp, params.cuts_per_warp).intersect({0, division.cuts(params.batch.sequences)});
  Target target{divmod(quad, params.value_dim / kQuad) * kQuad, divmod(quad, params.heads),
                static_cast<int>(quad)};
  // Divides while the kernel before is still running.
  asm volatile("" : "+r"(target.column), "+r"(target.head), "+r"(target.query));
  ptx::follow_previous_kernel();
#pragma unroll 1
  for (int first = cuts.begin, next; first < cuts.end; first = next) {
    next = first + ptx::kWarpThreads;
    const int mine = first + ptx::lane();
    const Cut cut = mine < cuts.end ? params.parts.cuts[mine] : Cut{};
#pragma unroll 1
    for (u32 left = ptx::ballot(cut.parts != 0); left != 0; left &= left - 1) {
      const int lane = __ffs(left) - 1;
      const auto its = [&](int value) { return ptx::shfl(value, lane); };
      const JobRows& job = cut.job;
      merge(params, first + lane,
            {{its(job.batch.outer), its(job.batch.inner)}, its(job.first), its(job.count)},
            its(cut.parts), target);
      // No job starts in a team that this one fills.
      if (division.fixed_part == 0) next = max(next, first + lane + its(cut.parts) - 1);
    }
  }
}

}  // namespace rapt::cuda::decode
