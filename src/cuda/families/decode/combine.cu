// The combine kernel of split-KV: finishes the rows of the work tiles that attend.cu split. The
// order of its sums depends only on the number of splits and on `lanes`.
//
// It is bound by latency, so the work is spread thinly: a few lanes divide the splits of four
// columns of one row, and each issues several loads before it waits for any.

#include "cuda/families/decode/epilogue.cuh"

namespace rapt::cuda::decode {
namespace {

constexpr auto kCombine = RAPT_CONFIG(CombineConfig);
constexpr bool kFloat32 = kCombine.float32 != 0;
constexpr int kInFlight = CombineConfig::kSplitsInFlight;
constexpr int kQuadsPerWarp = ptx::kWarpThreads / kCombine.lanes;

/// Combines one quad of a work tile's output over its `count` splits.
RAPT_INLINE void combine(const Params& params, int task, const WorkTileRows& rows, int count,
                         int column, int head, int query) {
  if (query >= rows.count) count = 0;
  const int own = ptx::lane() / kQuadsPerWarp;
  const float scale_log2 = params.scores.scale_log2;

  // Element 0 is what the lane has combined so far.
  PartialStats stats[kInFlight + 1];
  float4 quads[kInFlight + 1] = {};
  const auto fold = [&]<int kCount>(const PartialStats(&some)[kCount]) {
    const RowCombiner<kFloat32, kCount> all(some, scale_log2);
    quads[0] = all.combine_quad([&](int i) { return quads[i]; });
    stats[0] = all.stats;
  };
#pragma unroll 1
  for (int first = own; first < count; first += kInFlight * kCombine.lanes) {
#pragma unroll
    for (int i = 1; i <= kInFlight; ++i) {
      const int split = first + (i - 1) * kCombine.lanes;
      const i64 row = params.partial_row(params.schedule.partial(task, split), query, head);
      const float* const values = params.partials.out + row * params.value_dim + column;
      stats[i] = {};
      quads[i] = {};
      if (split >= count) continue;
      stats[i] = params.partials.stats[row];
      quads[i] = *reinterpret_cast<const float4*>(values);
    }
    fold(stats);
  }
#pragma unroll
  for (int distance = kQuadsPerWarp; distance < ptx::kWarpThreads; distance *= 2) {
    const auto other = [&](float value) { return ptx::shfl_xor(value, distance); };
    const PartialStats both[2] = {stats[0], {other(stats[0].max), other(stats[0].sum)}};
    quads[1] = {other(quads[0].x), other(quads[0].y), other(quads[0].z), other(quads[0].w)};
    fold(both);
  }
  if (own > 0 || count == 0) return;
  OutputRow<kFloat32>(params, stats[0], rows.batch, head, rows.first + query, column == 0)
      .write(column, quads[0]);
}

}  // namespace

extern "C" __global__ void __launch_bounds__(CombineConfig::kThreads, 5)
    rapt_decode_combine(const __grid_constant__ Params params) {
  const StreamKSchedule& schedule = params.schedule;
  const u32 quads = schedule.queries * params.heads * (params.value_dim / kQuad);
  u32 warp = blockIdx.x * (CombineConfig::kThreads / ptx::kWarpThreads) + ptx::warp();
  u32 quad =
      divmod(warp, ceil_div(quads, kQuadsPerWarp)) * kQuadsPerWarp + ptx::lane() % kQuadsPerWarp;
  const Range tasks = tile_range(warp, params.tasks_per_warp)
                          .intersect({0, schedule.tasks(params.batch.sequences)});
  int column = divmod(quad, params.value_dim / kQuad) * kQuad;
  int head = divmod(quad, params.heads);
  int query = quad;
  // Makes the divisions happen here, while the previous kernel is still running.
  asm volatile("" : "+r"(column), "+r"(head), "+r"(query));
  ptx::follow_previous_kernel();
#pragma unroll 1
  for (int first = tasks.begin, next; first < tasks.end; first = next) {
    next = first + ptx::kWarpThreads;
    const int mine = first + ptx::lane();
    const CombineTask task = mine < tasks.end ? params.partials.tasks[mine] : CombineTask{};
#pragma unroll 1
    for (u32 left = ptx::ballot(task.splits != 0); left != 0; left &= left - 1) {
      const int lane = __ffs(left) - 1;
      const auto of_lane = [&](int value) { return ptx::shfl(value, lane); };
      const WorkTileRows& rows = task.rows;
      combine(params, first + lane,
              {{of_lane(rows.batch.outer), of_lane(rows.batch.inner)},
               of_lane(rows.first),
               of_lane(rows.count)},
              of_lane(task.splits), column, head, query);
      // No task starts in a partition that this work tile fills.
      if (schedule.fixed_split == 0) next = max(next, first + lane + of_lane(task.splits) - 1);
    }
  }
}

}  // namespace rapt::cuda::decode
