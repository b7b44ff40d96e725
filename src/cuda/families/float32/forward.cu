// Attention forward on Hopper for float32 in two planes (tiles/planes.cuh), up to head size 128.
//
// The roles are those of forward/kernel.cu, without the turns: with three products for every one,
// the consumers keep the tensor cores busy during each other's softmax by themselves.
// Every sum is formed as in portable/products.cuh, whose backward pass must meet the same scores.

#include "cuda/families/float32/config.hpp"
#include "cuda/kernels/hopper/tile.cuh"
#include "cuda/kernels/tiles/left_operand.cuh"
#include "cuda/kernels/tiles/scores.cuh"
#include "cuda/kernels/tiles/walk.cuh"
#include "cuda/kernels/tiles/write_rows.cuh"

namespace rapt::cuda::hopper {
namespace {

using Config = Float32ForwardConfig;
constexpr auto kConfig = RAPT_CONFIG(Config);
constexpr auto kMap = kConfig.shared_map();
constexpr ScoreOptions kScores = kConfig.scores;
constexpr int kPlanes = Config::planes;
constexpr Scalar kElement = kPlaneType<kPlanes>;
constexpr int kKeys = Config::keys();
constexpr int kRun = run_of(kPlanes);
constexpr TileShape kQTile = kConfig.q_tile();
constexpr TileShape kKTile = kConfig.k_tile();
constexpr TileShape kVTile = kConfig.v_tile();

/// Travels with a tile of K or V.
struct alignas(16) TileMessage {
  float units[kKeys];
  Iteration step;
};
static_assert(sizeof(TileMessage) == Config::kMessageBytes);

struct Shared {
  u32 base = ptx::dynamic_shared();
  Pipeline<Config::kWorkStages, kWorkTileBytes> work_pipeline{base + kMap.work_pipeline};
  Pipeline<1> q_pipeline{base + kMap.q_pipeline};
  Pipeline<kConfig.kv_stages, Config::kMessageBytes> k_pipeline{base + kMap.k_pipeline};
  Pipeline<kConfig.kv_stages, Config::kMessageBytes> v_pipeline{base + kMap.v_pipeline};

  RAPT_INLINE u32 q(int plane) const { return base + kMap.q + plane * kQTile.bytes(); }
  RAPT_INLINE u32 k(Stage stage, int plane) const {
    return base + kMap.k + (stage.index * kPlanes + plane) * kKTile.bytes();
  }
  RAPT_INLINE u32 v(Stage stage, int plane) const {
    return base + kMap.v + (stage.index * kPlanes + plane) * kVTile.bytes();
  }
};

template <TileShape kShape>
RAPT_INLINE void fill_planes(const Stage& stage, u32 tiles, const MappedRows& rows, int row) {
  in_one_lane([&] {
    ptx::mbarrier_arrive_expect_tx(stage.full(), kPlanes * kShape.bytes());
#pragma unroll
    for (int plane = 0; plane < kPlanes; ++plane) {
      rows.load<kShape>(tiles + plane * kShape.bytes(), row, stage.full(), plane * kShape.columns);
    }
  });
}

/// Past the end of the sequence, 0.
RAPT_INLINE float unit_of(const Source& source, BatchIndex batch, int head, int start, int rows,
                          int row) {
  const float unit =
      *source.units.at<float>(source.units.offset(batch, head, start + min(row, rows - 1)));
  return row < rows ? unit : 0;
}

RAPT_INLINE void load_item(const ForwardParams& params, Shared& shared, const Stage& work_stage) {
  const WorkTile& work_tile = work_stage.message<WorkTileMessage>().work_tile;
  const Sequence& sequence = work_tile.sequence;
  TileIterator<KeyTiles<kScores.mask, kConfig.queries(), kKeys>> walk(params.scores.mask_cells,
                                                                      work_tile);
  const int steps = walk.steps();
  publish_work_tile(work_stage, steps);
  if (steps == 0) return;
  fill_planes<kQTile>(shared.q_pipeline.next_empty(), shared.q(0),
                      query_rows(params.q, sequence, work_tile.head),
                      work_tile.tile * kConfig.queries());

  const int kv_head = static_cast<u32>(work_tile.head) / params.group;
#pragma unroll 1
  for (Iteration step = walk.next(); step.flags != 0; step = walk.next()) {
    const int key = step.tile * kKeys;
    const auto units_of = [&](const Source& source) {
      const auto unit = [&](int i) {
        return unit_of(source, sequence.batch, kv_head, sequence.k_start, sequence.k_rows,
                       key + 2 * ptx::lane() + i);
      };
      return float2{unit(0), unit(1)};
    };
    const auto next_stage = [&](auto& pipeline, float2 units) {
      const Stage stage = pipeline.next_empty();
      auto& message = stage.message<TileMessage>();
      reinterpret_cast<float2*>(message.units)[ptx::lane()] = units;
      message.step = step;
      return stage;
    };
    const float2 k_units = units_of(params.k);
    const float2 v_units = units_of(params.v);
    const Stage k_stage = next_stage(shared.k_pipeline, k_units);
    fill_planes<kKTile>(k_stage, shared.k(k_stage, 0), key_rows(params.k, sequence, kv_head), key);
    const Stage v_stage = next_stage(shared.v_pipeline, v_units);
    fill_planes<kVTile>(v_stage, shared.v(v_stage, 0), key_rows(params.v, sequence, kv_head), key);
  }
}

/// Calls `use(i, value)` with each element of A B, given a function for each plane of either.
template <int kTerms, int kColumns, class A, class B, class Use>
RAPT_INLINE void multiply_planes(A a, B b, Use use) {
  float large[kColumns / 2] = {};
  float small[kColumns / 2] = {};
  ptx::wgmma_fence();
#pragma unroll
  for (int step = 0; step < kTerms / 16; ++step) {
    multiply_step<kElement>(small, a(0), b(1), step, step > 0);
    multiply_step<kElement>(small, a(1), b(0), step, true);
  }
  gemm<kElement, kTerms>(large, a(0), b(0), false);
  ptx::wgmma_commit();
  ptx::wgmma_wait<0>();
  ptx::pin(large);
  ptx::pin(small);
#pragma unroll
  for (int i = 0; i < kColumns / 2; ++i) use(i, large[i] + small[i]);
}

using Scores = float[kKeys / 2];
using Out = float[kConfig.value_dim / 2];
using Probabilities = LeftOperand<kScores.type, kPlanes, kKeys>;

template <int kFirst = 0>
RAPT_INLINE void add_scores(const Shared& shared, const Stage& stage, int row, Scores& scores) {
  multiply_planes<min(kConfig.head_dim - kFirst, kRun), kKeys>(
      [&](int plane) { return Operand<kQTile, Over::columns>(shared.q(plane), row, kFirst); },
      [&](int plane) { return Operand<kKTile, Over::columns>(shared.k(stage, plane), 0, kFirst); },
      [&](int i, float value) { scores[i] = kFirst == 0 ? value : scores[i] + value; });
  if constexpr (kFirst + kRun < kConfig.head_dim)
    add_scores<kFirst + kRun>(shared, stage, row, scores);
}

/// 64 columns at a time, as the two sums of each need registers beside the output's.
template <int kFirst = 0>
RAPT_INLINE void add_values(const Shared& shared, const Stage& stage, Probabilities& weights,
                            Out& out) {
  // The tile is long since there. The wait's branch keeps ptxas from holding both runs' sums at
  // once.
  if constexpr (kFirst > 0 && kScores.dropout) stage.wait_until_full();
  for (int plane = 0; plane < kPlanes; ++plane) ptx::pin(weights.planes[plane].pairs);
  multiply_planes<kKeys, min(kConfig.value_dim - kFirst, 64)>(
      [&](int plane) -> const auto& { return weights.planes[plane]; },
      [&](int plane) { return Operand<kVTile, Over::rows>(shared.v(stage, plane), 0, kFirst); },
      [&](int i, float value) {
        out[kFirst / 2 + i] = fmaf(value, weights.unit[half_of(i)], out[kFirst / 2 + i]);
      });
  if constexpr (kFirst + 64 < kConfig.value_dim)
    add_values<kFirst + 64>(shared, stage, weights, out);
}

/// `warp` counts from the first consumer warp.
RAPT_INLINE void consume(const ForwardParams& params, int warp) {
  Shared shared;
  const u64 dropout_key = load_dropout_key<kScores>(params.scores);
  for_each_work_tile(shared.work_pipeline, [&](const WorkTile& work_tile, int steps) {
    const Sequence& sequence = work_tile.sequence;
    const int row = work_tile.tile * kConfig.queries() + warp * kWarpRows;
    Out out = {};
    OnlineSoftmax<kScores.type> softmax;
    Stage q_stage{};
    float q_units[2] = {};
    if (steps > 0) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        q_units[half] = unit_of(params.q, sequence.batch, work_tile.head, sequence.q_start,
                                sequence.q_rows, row + lane_row() + 8 * half);
      }
      q_stage = shared.q_pipeline.next_full();
    }

#pragma unroll 1
    for (int left = steps; left > 0; --left) {
      const Stage k_stage = shared.k_pipeline.next_full();
      Scores scores = {};
      add_scores(shared, k_stage, warp / 4 * kWarpgroupRows, scores);
      const TileMessage& keys = k_stage.message<TileMessage>();
      const Iteration step = keys.step;
      apply_row_scales(scores, q_units, keys.units);
      k_stage.release();
      q_stage.release(left == 1);

      const ScoreRules<kScores, kKeys, false> rules(params.scores, sequence, work_tile.head, row,
                                                    step.tile * kKeys, ptx::uniform(step.flags),
                                                    dropout_key);
      rules.apply(scores);
      softmax.exact_tile(scores, out, params.scores.scale_log2);
      rules.drop(scores);
      const Stage v_stage = shared.v_pipeline.next_full();
      Probabilities weights;
      weights.set(scores, v_stage.message<TileMessage>().units);
      add_values(shared, v_stage, weights, out);
      v_stage.release();
    }
    RowWriter<kScores.type>(params.results, params.scores, work_tile, row, {0, kConfig.value_dim},
                            softmax)
        .write(out, Unstaged{});
  });
}

}  // namespace

extern "C" __global__ void __launch_bounds__(kConfig.threads(), 1)
    rapt_hopper_forward_float32(const __grid_constant__ ForwardParams params) {
  run_roles<kConfig.groups>(
      [&] {
        constexpr int kReaders = kConfig.groups.consumer_warps();
        const Shared shared;
        shared.work_pipeline.initialise(1, kReaders);
        shared.q_pipeline.initialise(1, kReaders);
        shared.k_pipeline.initialise(1, kReaders);
        shared.v_pipeline.initialise(1, kReaders);
      },
      [&](int warp) {
        if (warp > 0) return;
        Shared shared;
        if (ptx::any(!params.guard.passes())) {
          return publish_work_tile(shared.work_pipeline.next(), WorkTileMessage::kNoMoreWork);
        }
        publish_work_tiles(shared.work_pipeline, params.schedule, false,
                           [&](const Stage& stage) { load_item(params, shared, stage); });
      },
      [&](int warp) { consume(params, warp); });
}

}  // namespace rapt::cuda::hopper
