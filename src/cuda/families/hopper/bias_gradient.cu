// The gradient of one bias on Hopper, which FlashAttention does not compute.
// tiles/bias_gradient.cuh says how the work is divided.
//
// CTAs are persistent. A work tile's bias is loaded once. Then each iteration recomputes dS for one
// batch entry and head that reads it, from a pipeline stage that holds Q, dO, K, V, LSE and delta.
// Four producer warps load one operand each, and all arrive on the stage's full barrier. Each
// consumer warpgroup owns 64 queries, and takes 64 keys at a time, so that S, dP and the
// accumulator fit its registers.

#include "cuda/families/hopper/backward/config.hpp"
#include "cuda/kernels/hopper/tile.cuh"
#include "cuda/kernels/tiles/bias_gradient.cuh"

namespace rapt::cuda::hopper {
namespace {

constexpr auto kConfig = RAPT_CONFIG(BiasGradientConfig);
constexpr auto kMap = kConfig.shared_map();
constexpr auto kStage = kConfig.stage_map();
constexpr ScoreOptions kScores = kConfig.scores;
constexpr TileShape kQTile = kConfig.q_tile();
constexpr TileShape kDoutTile = kConfig.dout_tile();
constexpr TileShape kKTile = kConfig.k_tile();
constexpr TileShape kVTile = kConfig.v_tile();
constexpr TileShape kBiasTile = kConfig.bias_tile();
constexpr bool kTiledBias = kBiasTile.bytes() > 0;
constexpr int kPassKeys = 64;
constexpr int kProducersBarrier = 1;
static_assert(sizeof(BiasIteration) <= BiasGradientConfig::kMessageBytes);
static_assert(kConfig.variable == kByBias || !kTiledBias, "a work tile loads one tile of a bias");

using BiasWork = BiasWorkTile<kConfig.queries(), kConfig.keys(), kConfig.variable>;
using Sums = float[kConfig.keys() / 2];

struct Shared {
  u32 base = ptx::dynamic_shared();
  Pipeline<kConfig.iteration_stages, BiasGradientConfig::kMessageBytes> iteration_pipeline{
      base + kMap.iteration_pipeline};
  Pipeline<1> bias_pipeline{base + kMap.bias_pipeline};

  Buffers<kMap.stages + kStage.q, kStage.end> q{base};
  Buffers<kMap.stages + kStage.dout, kStage.end> dout{base};
  Buffers<kMap.stages + kStage.k, kStage.end> k{base};
  Buffers<kMap.stages + kStage.v, kStage.end> v{base};
  Buffers<kMap.lse_delta, kConfig.groups.consumers * sizeof(LseDeltaTile)> lse_delta{base};

  RAPT_INLINE u32 staging(int warp) const {
    static_assert(kStoreStaging.bytes() >= LookupSums::kWarpBytes);
    return base + kMap.staging + warp * kStoreStaging.bytes();
  }
  RAPT_INLINE Stage next_bias() {
    return kConfig.holds_bias ? iteration_pipeline.next() : bias_pipeline.next();
  }
  RAPT_INLINE u32 bias(Stage stage) const {
    return kConfig.holds_bias ? base + kMap.stages + stage.index * kStage.end : base + kMap.bias;
  }
};

/// Each of the four producer warps loads one operand. Warp 0 adds the message, LSE and delta.
RAPT_INLINE void load_iteration(const BiasGradientParams& params, Shared& shared,
                                const BiasIteration& iteration, int warp) {
  const Stage stage = shared.iteration_pipeline.next_empty();
  const Sequence& sequence = iteration.sequence;
  const int kv_head = static_cast<u32>(iteration.head) / params.group;
  if (warp == 1) {
    fill<kKTile>(stage, shared.k(stage), key_rows(params.k, sequence, kv_head), iteration.key);
  } else if (warp == 2) {
    fill<kVTile>(stage, shared.v(stage), key_rows(params.v, sequence, kv_head), iteration.key);
  } else if (warp == 3) {
    fill<kDoutTile>(stage, shared.dout(stage), query_rows(params.dout, sequence, iteration.head),
                    iteration.query);
  } else {
    in_one_lane([&] {
      stage.message<BiasIteration>() = iteration;
      const int tiles = min(ceil_div(sequence.q_rows - iteration.query, kWarpgroupRows),
                            kConfig.groups.consumers);
      const int bytes = tiles * sizeof(LseDeltaTile);
      ptx::mbarrier_arrive_expect_tx(stage.full(), kQTile.bytes() + bytes);
      query_rows(params.q, sequence, iteration.head)
          .load<kQTile>(shared.q(stage), iteration.query, stage.full());
      ptx::cp_async_bulk(
          shared.lse_delta(stage),
          params.sums.lse_delta + params.sums.number(sequence, iteration.head, iteration.query),
          bytes, stage.full());
    });
  }
}

/// Ends a work tile with a message that has no flags, and the next work tile's index in `query`.
RAPT_INLINE u32 fetch_next_work_tile(const BiasGradientParams& params, Shared& shared, int warp) {
  const Stage end = shared.iteration_pipeline.next_empty();
  BiasIteration& message = end.message<BiasIteration>();
  if (warp == 0 && ptx::lane() == 0) {
    message.flags = 0;
    message.query = gridDim.x + atomicAdd(params.tile_counter, 1);
  }
  ptx::bar_sync(kProducersBarrier, ptx::kWarpgroupThreads);
  const u32 next = ptx::uniform(message.query);
  end.publish();
  return next;
}

RAPT_INLINE void produce(const BiasGradientParams& params, int warp) {
  Shared shared;
#pragma unroll 1
  for (u32 index = blockIdx.x; index < params.work.work_tiles();
       index = fetch_next_work_tile(params, shared, warp)) {
    const BiasWork work(params.work, index);
    if constexpr (kTiledBias) {
      const Stage stage = shared.next_bias();
      stage.wait_until_empty();
      if (warp == 0) {
        const MappedRows rows(params.bias, kBiasTile.element_bytes, work.batch(), work.head(), 0,
                              params.work.bias.rows);
        fill<kBiasTile>(stage, shared.bias(stage), rows, work.row(), work.column());
      } else {
        stage.publish();
      }
    }
    work.for_each_iteration<kScores>(params.scores, [&](const BiasIteration& iteration) {
      load_iteration(params, shared, iteration, warp);
    });
  }
}

/// Reading the bias again in each iteration would be a third of the work on a score. Where there
/// are registers for it, it is read once, and removed from the options that `ScoreRules` applies.
class HeldBias {
 public:
  static constexpr ScoreOptions kOtherOptions = [] {
    ScoreOptions options = kScores;
    if (kConfig.holds_bias) {
      options.scaled = false;
      options.bias[0] = {};
    }
    return options;
  }();

  RAPT_INLINE HeldBias(const ScoreParams& params, const BiasTile& tile) {
    if constexpr (kConfig.holds_bias) {
      constexpr ScoreOptions kBiasAlone{.type = kScores.type, .bias = {kScores.bias[0]}};
      const Sequence anywhere;
      Sums values;
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[i] = -0.0F;  // Adding to this is free.
      ScoreRules<kBiasAlone, kConfig.keys(), false>(params, anywhere, 0, 0, 0, 0, 0)
          .apply(values, tile);
#pragma unroll
      for (int i = 0; i < kUnpacked; ++i) floats_[i] = values[i];
      pack_fragment<kType>(reinterpret_cast<float(&)[kPacked]>(values[kUnpacked]), pairs_);
      ptx::pin(floats_);
    }
  }

  RAPT_INLINE void add_to(float (&scores)[kPassKeys / 2], int key, float scale) const {
    if constexpr (kConfig.holds_bias) {
      const u32 zero = ptx::zero_after(scores[0]);  // Or ptxas 13.0 unpacks them all at once.
#pragma unroll
      for (int i = 0; i < kPassKeys / 2; ++i) {
        const int at = key / 2 + i;
        const float bias = at < kUnpacked
                               ? floats_[at]
                               : ptx::unpack<kType>(pairs_[(at - kUnpacked) / 2] | zero, at % 2);
        scores[i] = fmaf(scores[i], scale, bias);
      }
    }
  }

 private:
  static constexpr Scalar kType = kConfig.holds_bias ? kScores.bias[0].type : kScores.type;
  static constexpr int kCount = kConfig.keys() / 2;
  /// Keeping all as floats would take a few registers too many, so this many stay in 16 bits.
  static constexpr int kPacked = 24;
  static constexpr int kUnpacked = kCount - kPacked;

  float floats_[kUnpacked];
  u32 pairs_[kPacked / 2];
};

/// One iteration, from key `kKey` of the tile on. It releases the stage after the last GEMM.
template <int kKey = 0>
RAPT_INLINE void add_passes(const BiasGradientParams& params, const Shared& shared,
                            const Stage& stage, u32 flags, const HeldBias& bias, int warp,
                            u64 dropout_key, Sums& sums) {
  constexpr bool kLast = kKey + kPassKeys == kConfig.keys();
  float scores[kPassKeys / 2] = {};
  float dp[kPassKeys / 2] = {};
  const int row = warp / 4 * kWarpgroupRows;
  ptx::wgmma_fence();
  gemm<kScores.type, kConfig.head_dim>(scores, Operand<kQTile, Over::columns>(shared.q(stage), row),
                                       Operand<kKTile, Over::columns>(shared.k(stage), kKey),
                                       false);
  ptx::wgmma_commit();
  gemm<kScores.type, kConfig.value_dim>(
      dp, Operand<kDoutTile, Over::columns>(shared.dout(stage), row),
      Operand<kVTile, Over::columns>(shared.v(stage), kKey), false);
  ptx::wgmma_commit();

  const BiasIteration& iteration = stage.message<BiasIteration>();
  const ScoreRules<HeldBias::kOtherOptions, kPassKeys, false> rules(
      params.scores, iteration.sequence, iteration.head, iteration.query + warp * kWarpRows,
      iteration.key + kKey, flags, dropout_key);
  ptx::wgmma_wait<1>();
  ptx::pin(scores);
  bias.add_to(scores, kKey, params.scores.rule.scale);
  const BiasAccumulator<kScores, kConfig.variable, kPassKeys / 2> gradient(
      rules, scores, {kBiasTile, shared.base + kMap.bias, warp * kWarpRows, kKey}, iteration,
      warp * kWarpRows, kKey);
  const QueryPair queries(&ptx::shared_object<const LseDeltaTile>(shared.lse_delta(stage)),
                          iteration.sequence.q_rows - iteration.query, warp * kWarpRows);
  ptx::wgmma_wait<0>();
  ptx::pin(dp);
  if constexpr (kLast) stage.release();
  gradient.add<kKey / 2>(queries, rules, scores, dp, params, shared.staging(warp), sums);

  if constexpr (!kLast) {
    add_passes<kKey + kPassKeys>(params, shared, stage, flags, bias, warp, dropout_key, sums);
  }
}

/// `warp` counts from the first consumer warp.
RAPT_INLINE void consume(const BiasGradientParams& params, int warp) {
  Shared shared;
  const u64 dropout_key = load_dropout_key<kScores>(params.scores);
#pragma unroll 1
  for (u32 index = blockIdx.x; index < params.work.work_tiles();) {
    Sums sums = {};
    Stage bias_stage{};
    if constexpr (kTiledBias) {
      bias_stage = shared.next_bias();
      bias_stage.wait_until_full();
    }
    const HeldBias bias(params.scores, {kBiasTile, shared.bias(bias_stage), warp * kWarpRows, 0});
    if constexpr (kConfig.holds_bias) bias_stage.release();

    bool more = true;
    u32 next = 0;
#pragma unroll 1
    while (more) {
      const Stage stage = shared.iteration_pipeline.next_full();
      const u32 flags = stage.message<BiasIteration>().flags;
      more = ptx::any(flags != 0);
      if (more) {
        add_passes(params, shared, stage, ptx::uniform(flags), bias, warp, dropout_key, sums);
      } else {
        next = ptx::uniform(stage.message<BiasIteration>().query);
        stage.release();
      }
    }
    if constexpr (kTiledBias && !kConfig.holds_bias) bias_stage.release();
    BiasWork(params.work, index).write<kScores.type>(sums, warp, shared.staging(warp));
    __syncwarp();
    index = next;
  }
}

}  // namespace

extern "C" __global__ void __launch_bounds__(kConfig.threads(), kConfig.groups.blocks_per_sm())
    rapt_hopper_bias_gradient(const __grid_constant__ BiasGradientParams params) {
  run_roles<kConfig.groups>(
      [&] {
        const Shared shared;
        shared.iteration_pipeline.initialise(4, kConfig.groups.consumer_warps());
        shared.bias_pipeline.initialise(4, kConfig.groups.consumer_warps());
      },
      [&](int warp) { produce(params, warp); }, [&](int warp) { consume(params, warp); });
}

}  // namespace rapt::cuda::hopper
