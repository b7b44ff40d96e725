// Writes the `LseDeltaTile` of each tile of queries, and resets what the main backward kernel
// counts with. A tile that no key adds to gets its zero dQ here.
//
// A team of threads does one tile at a time.
//
// This pass waits for memory, and the main kernel does not. So where there is enough to do, most
// blocks leave after the first tiles, and the main kernel takes their place. A few stay to do the
// `LateTiles` beside it, far enough ahead that it seldom finds one marked `kNotYet`.

#include "cuda/kernels/passes/row_dots.cuh"
#include "cuda/kernels/ptx/barrier.cuh"
#include "cuda/kernels/tiles/fragment.cuh"
#include "cuda/kernels/tiles/row_stats.cuh"
#include "cuda/kernels/tiles/schedule.cuh"

namespace rapt::cuda {
namespace {

constexpr auto kConfig = RAPT_CONFIG(PrepareConfig);
constexpr Scalar kType = kConfig.type;
constexpr int kThreads = PrepareConfig::kTeamThreads;
constexpr int kQueries = LseDeltaTile::kQueries;
static_assert(kQueries <= kThreads);

RAPT_INLINE int team() { return threadIdx.x / kThreads; }
RAPT_INLINE int thread() { return threadIdx.x % kThreads; }
RAPT_INLINE void team_sync() { ptx::bar_sync(1 + team(), kThreads); }

struct Contributors {
  int first;
  int last;
  int count;
};

/// The key tiles that the main kernel will not skip for this tile of queries.
RAPT_INLINE Contributors contributors_to(const PrepareParams& params, const WorkTile& work_tile) {
  const Range rows = tile_range(work_tile.tile, kQueries);
  const Range tiles = work_tile.sequence.keys_of_any(rows).tiles(kConfig.keys);
  if constexpr (!kConfig.mask) return {tiles.begin, tiles.end - 1, tiles.size()};
  Contributors mine{tiles.end, -1, 0};
  for (int tile = tiles.begin + ptx::lane(); tile < tiles.end; tile += ptx::kWarpThreads) {
    const Range keys = tile_range(tile, kConfig.keys);
    if (classify<true>(params.scores.mask_cells, work_tile.sequence, work_tile.head, rows, keys) !=
        0) {
      mine = {min(mine.first, tile), tile, mine.count + 1};
    }
  }
  return {__reduce_min_sync(ptx::kAllLanes, mine.first),
          __reduce_max_sync(ptx::kAllLanes, mine.last),
          __reduce_add_sync(ptx::kAllLanes, mine.count)};
}

RAPT_INLINE void clear_dq(const PrepareParams& params, const WorkTile& work_tile) {
  const Strided& dq = params.sums.dq_out;
  const int pieces = params.head_dim * bytes_of(kType) / 16;
  const Range rows = tile_range(work_tile.tile, kQueries).intersect({0, work_tile.sequence.q_rows});
  for (int i = thread(); i < rows.size() * pieces; i += kThreads) {
    ptx::st_global_v4(dq.at<char>(row_of(dq, work_tile, rows.begin + i / pieces) * bytes_of(kType) +
                                  i % pieces * 16),
                      {});
  }
}

/// Three terms hold all 24 bits of a float.
RAPT_INLINE LseDeltaOperand::Row terms_of(float value) {
  float terms[3];
#pragma unroll
  for (int i = 0; i < 3; ++i) {
    terms[i] = __uint_as_float(__float_as_uint(value) & 0xffff0000U);
    value = fabsf(value) < kInfinity ? value - terms[i] : 0;
  }
  return {{ptx::pack<Scalar::bfloat16>(terms[0], terms[1]),
           ptx::pack<Scalar::bfloat16>(terms[2], 0), 0, 0}};
}

/// Sums one value from each of the first `kQueries` threads, in a fixed order, into thread 0.
RAPT_INLINE float team_sum(float value, float* scratch) {
  if (thread() < kQueries) scratch[thread()] = value;
  team_sync();
  float sum = 0;
  if (thread() == 0) {
    for (int i = 0; i < kQueries; ++i) sum += scratch[i];
  }
  return sum;
}

RAPT_INLINE LseDeltaTile& record_of(const PrepareParams& params, const WorkTile& work_tile) {
  return params.sums
      .records[params.sums.number(work_tile.sequence, work_tile.head, work_tile.tile * kQueries)];
}

/// A team's shared memory.
struct Scratch {
  WorkTile items[ptx::kWarpThreads];
  int item_count;
  float dots[kQueries];
  bool shifted[kThreads / ptx::kWarpThreads];
};

/// Ends with a barrier, after which thread 0 writes the summary.
RAPT_INLINE void prepare_tile(const PrepareParams& params, const WorkTile& work_tile, bool late,
                              Scratch& scratch) {
  const GradientSums& sums = params.sums;
  float* const dots = scratch.dots;
  const Sequence& sequence = work_tile.sequence;
  if (sequence.index < 0) return clear_dq(params, work_tile);

  const int row = work_tile.tile * kQueries + thread();
  const bool exists = thread() < kQueries && row < sequence.q_rows;
  const float scale_log2 = params.scores.scale_log2;
  const RowResults& results = params.results;
  RowStats stats{0, kInfinity};
  float dlse = 0;
  if (exists) {
    if (params.dlse.present) dlse = *params.dlse.at<float>(row_of(params.dlse, work_tile, row));
    if (results.stats.present) {
      stats = *results.stats.at<RowStats>(row_of(results.stats, work_tile, row));
    } else {
      const Strided& lse = results.lse;
      stats = given_stats<kType, kConfig.value_dim>(
          LseTerms::load(lse.at<float>(row_of(lse, work_tile, row)), lse.column), scale_log2,
          params.dout.at<u32>(row_of(params.dout, work_tile, row) * bytes_of(kType) / 4), dlse);
    }
  }
  row_dots<kConfig>(params, work_tile, thread(), dots);
  scratch.shifted[thread() / ptx::kWarpThreads] = ptx::any(stats.shift != 0);
  team_sync();
  const bool shifted = scratch.shifted[0] || scratch.shifted[1];

  const i64 number = sums.number(sequence, work_tile.head, work_tile.tile * kQueries);
  auto& record = sums.records[number];
  // A row that sees nothing has no gradient, whatever arrives for its LSE of -inf.
  const bool live = stats.offset != kInfinity;
  const float delta = live ? dots[thread()] - dlse : 0;
  if (thread() < kQueries) {
    const int slot = lse_delta_index(thread());
    record.offset[slot] = stats.offset;
    record.shift[slot] = stats.shift;
    record.delta[slot] = delta;
    if (sums.terms != nullptr) {
      const float offset = stats.offset * sums.inv_scale_log2;
      sums.terms[number].offset[thread()] = terms_of(shifted ? 0 : -offset);
      sums.terms[number].delta[thread()] = terms_of(-delta);
    }
  }
  if constexpr (kConfig.sinks) {
    const float sink = sink_of(params.scores, work_tile.head);
    // Unlike `fminf`, this keeps a NaN.
    const float share = live ? ptx::ex2(min(sink_exponent(sink, stats, scale_log2), 0.0F)) : 0;
    const float part = team_sum(-share * delta, dots);
    if (thread() == 0) params.sink_parts[number] = part;
  }

  const Contributors contributors = contributors_to(params, work_tile);
  if (contributors.count == 0) clear_dq(params, work_tile);
  if (thread() < params.counters_per_record) {
    sums.dq.counters[number * params.counters_per_record + thread()] = 0;
  }
  team_sync();
  if (thread() == 0) {
    record.summary = {contributors.first, contributors.last, contributors.count,
                      int{shifted} + (late ? QuerySummary::kNotYet : 0)};
  }
}

/// Does every `stride`th tile from `index` on, up to `end`. Finding a tile, and telling the main
/// kernel of one, each take as long as the work, so the lanes of a warp do them for several.
RAPT_INLINE void prepare_tiles(const PrepareParams& params, u32 index, u32 stride, u32 end,
                               bool late, Scratch& scratch) {
  constexpr int kToldTogether = 4;
#pragma unroll 1
  for (int count = ptx::kWarpThreads; count == ptx::kWarpThreads; index += count * stride) {
    team_sync();
    if (thread() < ptx::kWarpThreads) {
      const u32 mine = index + thread() * stride;
      scratch.item_count = __popc(ptx::ballot(
          mine < end && find_work_tile(params.schedule, mine, scratch.items[thread()])));
    }
    team_sync();
    count = scratch.item_count;
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
      prepare_tile(params, scratch.items[i], late, scratch);
      if (!late || (i % kToldTogether != kToldTogether - 1 && i != count - 1)) continue;
      __syncwarp();
      const int told = i - thread();
      if (thread() <= i % kToldTogether && scratch.items[told].sequence.index >= 0) {
        ptx::red_release_add(&record_of(params, scratch.items[told]).summary.shifted,
                             -QuerySummary::kNotYet);
      }
    }
  }
}

}  // namespace

extern "C" __global__ void __launch_bounds__(PrepareConfig::kThreads, 1)
    rapt_prepare_backward(const __grid_constant__ PrepareParams params) {
  __shared__ Scratch scratch[PrepareConfig::kTeams];
  const LateTiles late = params.late;
  ptx::wait_for_previous_kernel();
  if (late.blocks == 0) ptx::launch_dependents();
  if (!params.guard.passes()) return;
  for (u32 i = blockIdx.x * blockDim.x + threadIdx.x; i < params.counter_count;
       i += gridDim.x * blockDim.x) {
    params.counters[i] = 0;
  }

  const u32 late_teams = late.blocks * PrepareConfig::kTeams;
  const u32 first_late = late.first + team() * late.blocks + blockIdx.x;
  const bool stays = blockIdx.x < late.blocks;
  WorkTile work_tile;
#pragma unroll 1
  for (u32 index = first_late + thread() * late_teams;
       stays && find_work_tile(params.schedule, index, work_tile); index += kThreads * late_teams) {
    if (work_tile.sequence.index >= 0)
      record_of(params, work_tile).summary.shifted = QuerySummary::kNotYet;
  }

#pragma unroll 1
  for (bool is_late = false;; is_late = true) {
    prepare_tiles(params, is_late ? first_late : team() * gridDim.x + blockIdx.x,
                  is_late ? late_teams : gridDim.x * PrepareConfig::kTeams,
                  is_late ? ~0U : late.first, is_late, scratch[team()]);
    if (is_late || late.blocks == 0) return;
    ptx::publish_and_launch_dependents();
    if (!stays) return;
  }
}

}  // namespace rapt::cuda
