// Attention forward on Hopper for float32 as hi and lo terms (tiles/hi_lo.cuh), to head size 128.
//
// As in FlashAttention-3, one producer warp loads by TMA, and each consumer warpgroup owns 64
// queries. Shared memory holds Q and up to four stages each of K and V, all with both terms, and
// each stage has a full and an empty barrier. There is no ping-pong: with three MMAs in place of
// one, the consumers keep the tensor cores busy during each other's softmax without it. Tiles have
// only 64 keys, since each GEMM needs two accumulators.

#include "cuda/families/float32/config.hpp"
#include "cuda/families/float32/terms.cuh"
#include "cuda/kernels/tiles/scores.cuh"
#include "cuda/kernels/tiles/tile_iterator.cuh"
#include "cuda/kernels/tiles/write_rows.cuh"

namespace rapt::cuda::hopper {
namespace {

using Config = Float32ForwardConfig;
constexpr auto kConfig = RAPT_CONFIG(Config);
constexpr auto kMap = kConfig.shared_map();
constexpr ScoreOptions kScores = kConfig.scores;
constexpr int kKeys = Config::keys();
constexpr TileShape kQTile = kConfig.q_tile();
constexpr TileShape kKTile = kConfig.k_tile();
constexpr TileShape kVTile = kConfig.v_tile();

/// Accompanies each stage of K or V.
struct alignas(16) TileMessage {
  float row_scales[kKeys];
  Iteration iteration;
};
static_assert(sizeof(TileMessage) == Config::kMessageBytes);

struct Shared {
  u32 base = ptx::dynamic_shared();
  Pipeline<Config::kWorkStages, kWorkTileBytes> work_pipeline{base + kMap.work_pipeline};
  Pipeline<1> q_pipeline{base + kMap.q_pipeline};
  Pipeline<kConfig.kv_stages, Config::kMessageBytes> k_pipeline{base + kMap.k_pipeline};
  Pipeline<kConfig.kv_stages, Config::kMessageBytes> v_pipeline{base + kMap.v_pipeline};

  RAPT_INLINE u32 q(int term) const { return base + kMap.q + term * kQTile.bytes(); }
  RAPT_INLINE u32 k(Stage stage, int term) const {
    return base + kMap.k + (stage.index * kTerms + term) * kKTile.bytes();
  }
  RAPT_INLINE u32 v(Stage stage, int term) const {
    return base + kMap.v + (stage.index * kTerms + term) * kVTile.bytes();
  }
};

RAPT_INLINE void load_work_tile(const ForwardParams& params, Shared& shared,
                                const Stage& work_stage) {
  const WorkTile& work_tile = work_stage.message<WorkTileMessage>().work_tile;
  const Sequence& sequence = work_tile.sequence;
  TileIterator<KeyTiles<kScores, kConfig.queries(), kKeys>> tiles(params.scores, work_tile);
  const int iterations = tiles.iterations();
  publish_work_tile(work_stage, iterations);
  if (iterations == 0) return;
  fill<kQTile, kTerms>(shared.q_pipeline.next_empty(), shared.q(0),
                       query_rows(params.q, sequence, work_tile.head),
                       work_tile.tile * kConfig.queries());

  const int kv_head = static_cast<u32>(work_tile.head) / params.group;
#pragma unroll 1
  for (Iteration iteration = tiles.next(); iteration.flags != 0; iteration = tiles.next()) {
    const int key = iteration.tile * kKeys;
    const auto scales_of = [&](const Source& source) {
      return lane_scales_of(source, sequence.batch, kv_head, sequence.k_start, sequence.k_rows,
                            key);
    };
    const auto next_stage = [&](auto& pipeline, float2 scales) {
      const Stage stage = pipeline.next_empty();
      auto& message = stage.message<TileMessage>();
      reinterpret_cast<float2*>(message.row_scales)[ptx::lane()] = scales;
      message.iteration = iteration;
      return stage;
    };
    const float2 k_scales = scales_of(params.k);
    const float2 v_scales = scales_of(params.v);
    const Stage k_stage = next_stage(shared.k_pipeline, k_scales);
    fill<kKTile, kTerms>(k_stage, shared.k(k_stage, 0), key_rows(params.k, sequence, kv_head), key);
    const Stage v_stage = next_stage(shared.v_pipeline, v_scales);
    fill<kVTile, kTerms>(v_stage, shared.v(v_stage, 0), key_rows(params.v, sequence, kv_head), key);
  }
}

using Scores = float[kKeys / 2];
using Out = float[kConfig.value_dim / 2];
using Probabilities = RegisterOperand<kScores.type, kTerms, kKeys>;

/// `warp` counts from the first consumer warp.
RAPT_INLINE void consume(const ForwardParams& params, int warp) {
  Shared shared;
  const u64 dropout_key = load_dropout_key<kScores>(params.scores);
  for_each_work_tile(shared.work_pipeline, [&](const WorkTile& work_tile, int iterations) {
    const Sequence& sequence = work_tile.sequence;
    const int row = work_tile.tile * kConfig.queries() + warp * kWarpRows;
    Out out = {};
    OnlineSoftmax<kScores.type> softmax;
    MaxScores<kScores> max_scores;
    Stage q_stage{};
    float q_scales[2] = {};
    if (iterations > 0) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        q_scales[half] = row_scale_of(params.q, sequence.batch, work_tile.head, sequence.q_start,
                                      sequence.q_rows, row + lane_row() + 8 * half);
      }
      q_stage = shared.q_pipeline.next_full();
    }

#pragma unroll 1
    for (int left = iterations; left > 0; --left) {
      const Stage k_stage = shared.k_pipeline.next_full();
      Scores scores = {};
      gemm_nt<kQTile, kKTile, false>(
          scores, [&](int term) { return shared.q(term); }, warp / 4 * kWarpgroupRows,
          [&](int term) { return shared.k(k_stage, term); }, [] {});
      const TileMessage& keys = k_stage.message<TileMessage>();
      const Iteration iteration = keys.iteration;
      apply_row_scales(scores, q_scales, keys.row_scales);
      k_stage.release();
      q_stage.release(left == 1);

      const ScoreRules<kScores, kKeys, false> rules(params.scores, sequence, work_tile.head, row,
                                                    iteration.tile * kKeys,
                                                    ptx::uniform(iteration.flags), dropout_key);
      rules.apply(scores);
      max_scores.add(scores);
      softmax.exact_tile(scores, out, params.scores.scale_log2);
      rules.drop(scores);
      const Stage v_stage = shared.v_pipeline.next_full();
      Probabilities p;
      p.set(scores, v_stage.message<TileMessage>().row_scales);
      // The wait passes at once, but its branch keeps ptxas from overlapping the accumulators.
      const auto between = [&] {
        if constexpr (kScores.dropout) v_stage.wait_until_full();
      };
      add_product<kVTile>(
          out, p, [&](int term) { return shared.v(v_stage, term); }, between);
      v_stage.release();
    }
    max_scores.write(params.max_scores, params.scores, sequence, work_tile.head, row);
    RowWriter<kScores.type>(params.results, params.scores, work_tile, row, {0, kConfig.value_dim},
                            softmax)
        .write(out, Unstaged{});
  });
}

}  // namespace

extern "C" __global__ void __launch_bounds__(kConfig.threads(), kConfig.groups.blocks_per_sm())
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
                           [&](const Stage& stage) { load_work_tile(params, shared, stage); });
      },
      [&](int warp) { consume(params, warp); });
}

}  // namespace rapt::cuda::hopper
