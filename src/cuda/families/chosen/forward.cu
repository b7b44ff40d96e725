// Attention forward over lists of chosen keys, for any problem and any GPU.
//
// Queries have no keys in common, but the heads of a GQA group do. So a fragment's rows are 16
// heads of one query, and a warp walks that query's list by itself, 16 keys at a time, with an
// online softmax. A head too wide for one warp's registers has a warp for each block of the
// output's columns. The time is that of gathering the rows from L2: see products.cuh.
//
// Where the queries are too few to fill the GPU, the warps of a CTA split one list, and combine
// their results through shared memory.

#include "cuda/families/chosen/epilogue.cuh"
#include "cuda/families/chosen/scores.cuh"

namespace rapt::cuda::chosen {
namespace {

constexpr auto kConfig = RAPT_CONFIG(ForwardConfig);
constexpr Scalar kType = kConfig.scores.type;
constexpr bool kFloat32 = kType == Scalar::float32;
constexpr int kSlabs = kConfig.columns / kSlabColumns;
constexpr int kCount = kSlabs * kSlabCount;
constexpr int kSlabsAhead = kSlabs <= 2 ? kSlabs : 1;  ///< Those of V that load along with K.

using Queries = Matrix<kType, kConfig.q_type, kConfig.head_dim>;
using Keys = Matrix<kType, kConfig.kv_type, kConfig.head_dim>;
using Values = Matrix<kType, kConfig.kv_type, kConfig.value_dim>;

/// A warp's output and online softmax. In float32 the output is kept divided by the `headroom` of
/// its row's sum, so that no values can make it overflow.
struct Partial {
  float out[kCount] = {};
  OnlineSoftmax<kType> softmax;
  float room[2] = {1, 1};

  /// Turns scores into the weights of their values.
  RAPT_INLINE void weigh(Fragment& scores, float scale_log2) {
    if constexpr (kFloat32) {
      float factors[4] = {room[0], 0, room[1], 0};
      softmax.exact_tile(scores, factors, scale_log2);
#pragma unroll
      for (int half = 0; half < 2; ++half)
        room[half] = headroom(softmax.totals(half, scale_log2).sum);
      const auto inverse = [&](int i) { return inverse_headroom(room[half_of(i)]); };
#pragma unroll
      for (int i = 0; i < kCount; ++i) out[i] *= factors[2 * half_of(i)] * inverse(i);
#pragma unroll
      for (int i = 0; i < 8; ++i) scores[i] *= inverse(i);
    } else {
      softmax.exact_tile(scores, out, scale_log2);
    }
  }

  /// Leaves the output as `Combiner` takes it.
  RAPT_INLINE PartialStats finish(int half, float scale_log2) {
    const RowTotals totals = softmax.totals(half, scale_log2);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (!kFloat32 && half_of(i) == half) out[i] *= totals.factor();
    }
    return {totals.max, totals.sum};
  }
};

/// Leaves the result of the whole list in the first warp.
RAPT_INLINE void combine_splits(float (&out)[kCount], PartialStats (&stats)[2], float scale_log2) {
  struct Shared {
    float out[kCount][ptx::kWarpThreads];
    PartialStats stats[2][ptx::kWarpThreads];
  };
  static_assert(kConfig.splits == 1 || sizeof(Shared) == kConfig.shared_bytes());
  auto& shared = ptx::shared_object<Shared>(ptx::dynamic_shared());
  const int lane = ptx::lane();
#pragma unroll 1
  for (int split = 1; split < kConfig.splits; ++split) {
    if (ptx::warp() == split) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) shared.out[i][lane] = out[i];
      shared.stats[0][lane] = stats[0];
      shared.stats[1][lane] = stats[1];
    }
    __syncthreads();
    if (ptx::warp() == 0) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const decode::RowCombiner<kFloat32, 2> both({stats[half], shared.stats[half][lane]},
                                                    scale_log2);
        stats[half] = both.stats;
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          if (half_of(i) == half)
            out[i] = fmaf(shared.out[i][lane], both.factors[1], out[i] * both.factors[0]);
        }
      }
    }
    __syncthreads();
  }
}

RAPT_INLINE void attend(const Params& params, const Task& task, int split) {
  const Sequence& sequence = task.sequence;
  const float scale_log2 = params.scores.scale_log2;
  const Dots<Queries, Keys, !kFloat32 && kSlabs <= 2 && kConfig.head_dim <= 128> queries(
      task.rows<Queries>(params.q.layout));
  float descale = 1;
#pragma unroll
  for (int which = 0; kConfig.kv_type == Scalar::float8_e4m3 && which < 2; ++which)
    descale *= descale_at(params.descale[which], sequence.batch, task.kv_head);

  ListScores<kConfig.scores> rules(params.scores, task);
  MaxScores<kConfig.scores> max_scores;
  Partial partial;
  bool bad = task.for_each_tile<Keys>(params, split, kConfig.splits, [&](const KeyTile& tile) {
    Slab<Values> values[kSlabs];
    const auto load_values = [&](int i) { values[i].load(tile.v, task.column, i * kSlabColumns); };
#pragma unroll
    for (int i = 0; i < kSlabsAhead; ++i) load_values(i);
    Fragment scores = {};
    queries.add(scores, tile.k);
#pragma unroll
    for (float& score : scores) score *= descale;
    Fragment unused;
    rules.take(tile);
    rules.apply(scores, unused);
    max_scores.add(scores);
    partial.weigh(scores, scale_log2);
    const u32 kept = rules.kept();
#pragma unroll
    for (int i = 0; i < 8; ++i) scores[i] = (kept >> i & 1) != 0 ? scores[i] : 0;
#pragma unroll
    for (int i = 0; i < kSlabs; ++i) {
      if (i + kSlabsAhead < kSlabs) load_values(i + kSlabsAhead);
      values[i].add(partial.out + i * kSlabCount, scores);
    }
  });

  if constexpr (kConfig.splits > 1) bad = __syncthreads_or(bad) != 0;
  PartialStats stats[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    stats[half] = partial.finish(half, scale_log2);
    if constexpr (kConfig.scores.max_scores) {
      max_scores.write_row(params.max_scores, params.scores, sequence, task.head(half), task.query,
                           half, task.exists(half) && task.column == 0, bad,
                           max_scores.unit_of(params.scores));
    }
  }
  combine_splits(partial.out, stats, scale_log2);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (split > 0 || !task.exists(half)) continue;
    const auto row = finish_row<kFloat32>(params, sequence, task.head(half), task.query,
                                          stats[half], bad, task.column + lane_column() == 0);
    for_each_quad(partial.out, half, [&](int column, float4 quad) {
      if (task.column + column < kConfig.value_dim) row.write(task.column + column, quad);
    });
  }
}

}  // namespace

extern "C" __global__ void __launch_bounds__(kConfig.threads(), 1)
    rapt_chosen_forward(const __grid_constant__ Params params) {
  ptx::follow_previous_kernel();
  u32 number = blockIdx.x * kConfig.warps() + ptx::warp();
  const int split = divmod(number, kConfig.splits);
  Task task;
  if (task.find<kConfig.columns, kConfig.column_blocks>(params, number))
    attend(params, task, split);
}

}  // namespace rapt::cuda::chosen
