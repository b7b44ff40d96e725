// The gradient of one bias on Hopper. tiles/bias_walk.cuh says how the work is divided.
//
// Blocks are persistent, and claim items from a counter. The item's tile of the bias is loaded
// once, and then Q, dO, K and V for each sharer, by a producer warp each. Each consumer warpgroup
// owns 64 rows, and works through 64 keys at a time so that S, dP and the sums fit its registers.

#include "cuda/families/hopper/backward/config.hpp"
#include "cuda/kernels/hopper/tile.cuh"
#include "cuda/kernels/tiles/bias_walk.cuh"

namespace rapt::cuda::hopper {
namespace {

constexpr auto kConfig = RAPT_CONFIG(BiasGradientConfig);
constexpr auto kShared = kConfig.shared_map();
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
static_assert(sizeof(BiasStep) <= BiasGradientConfig::kMessageBytes);
static_assert(kConfig.variable == kByBias || !kTiledBias, "an item loads one tile of a bias");

using Item = BiasItem<kConfig.queries(), kConfig.keys(), kConfig.variable>;
using Sums = float[kConfig.keys() / 2];

struct Shared {
  u32 base = ptx::dynamic_shared();
  Pipeline<kConfig.iteration_stages, BiasGradientConfig::kMessageBytes> iteration_pipeline{
      base + kShared.iteration_pipeline};
  Pipeline<1> bias_pipeline{base + kShared.bias_pipeline};

  RAPT_INLINE u32 start(Stage stage) const {
    return base + kShared.stages + stage.index * kStage.end;
  }
  RAPT_INLINE u32 q(Stage stage) const { return start(stage) + kStage.q; }
  RAPT_INLINE u32 dout(Stage stage) const { return start(stage) + kStage.dout; }
  RAPT_INLINE u32 k(Stage stage) const { return start(stage) + kStage.k; }
  RAPT_INLINE u32 v(Stage stage) const { return start(stage) + kStage.v; }
  RAPT_INLINE u32 records(Stage stage) const {
    return base + kShared.records + stage.index * kConfig.groups.consumers * sizeof(LseDeltaTile);
  }

  RAPT_INLINE Stage next_bias() {
    return kConfig.holds_bias ? iteration_pipeline.next() : bias_pipeline.next();
  }
  RAPT_INLINE u32 bias(Stage stage) const {
    return kConfig.holds_bias ? start(stage) : base + kShared.bias;
  }
};

/// Each of the four producer warps loads one tile of a step. The first adds the rest.
RAPT_INLINE void load_step(const BiasGradientParams& params, Shared& shared, const BiasStep& step,
                           int warp) {
  const Stage stage = shared.iteration_pipeline.next_empty();
  const Sequence& sequence = step.sequence;
  const int kv_head = static_cast<u32>(step.head) / params.group;
  if (warp == 1) {
    fill<kKTile>(stage, shared.k(stage), key_rows(params.k, sequence, kv_head), step.key);
  } else if (warp == 2) {
    fill<kVTile>(stage, shared.v(stage), key_rows(params.v, sequence, kv_head), step.key);
  } else if (warp == 3) {
    fill<kDoutTile>(stage, shared.dout(stage), query_rows(params.dout, sequence, step.head),
                    step.query);
  } else {
    in_one_lane([&] {
      stage.message<BiasStep>() = step;
      const int records =
          min(ceil_div(sequence.q_rows - step.query, kWarpgroupRows), kConfig.groups.consumers);
      const int bytes = records * sizeof(LseDeltaTile);
      ptx::mbarrier_arrive_expect_tx(stage.full(), kQTile.bytes() + bytes);
      query_rows(params.q, sequence, step.head)
          .load<kQTile>(shared.q(stage), step.query, stage.full());
      ptx::cp_async_bulk(shared.records(stage),
                         params.sums.records + params.sums.number(sequence, step.head, step.query),
                         bytes, stage.full());
    });
  }
}

/// Ends an item with a step that has no flags, and whose `query` is the block's next item.
RAPT_INLINE u32 claim_next_item(const BiasGradientParams& params, Shared& shared, int warp) {
  const Stage end = shared.iteration_pipeline.next_empty();
  BiasStep& message = end.message<BiasStep>();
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
  for (u32 index = blockIdx.x; index < params.work.items();
       index = claim_next_item(params, shared, warp)) {
    const Item item(params.work, index);
    if constexpr (kTiledBias) {
      const Stage stage = shared.next_bias();
      stage.wait_until_empty();
      if (warp == 0) {
        const MappedRows rows(params.bias, kBiasTile.element_bytes, item.batch(), item.head(), 0,
                              params.work.bias.rows);
        fill<kBiasTile>(stage, shared.bias(stage), rows, item.row(), item.column());
      } else {
        stage.publish();
      }
    }
    item.for_each_step<kScores.mask>(params.scores.mask_cells, [&](const BiasStep& step) {
      load_step(params, shared, step, warp);
    });
  }
}

/// Reading the bias anew for each sharer would be a third of the work on a score. Where there are
/// registers for it, it is read once and taken out of the options that each step applies.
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
  /// All as floats would be a few registers too many.
  static constexpr int kPacked = 24;
  static constexpr int kUnpacked = kCount - kPacked;

  float floats_[kUnpacked];
  u32 pairs_[kPacked / 2];
};

RAPT_INLINE void start_products(const Shared& shared, const Stage& stage, int warp, int key,
                                float (&scores)[kPassKeys / 2], float (&dp)[kPassKeys / 2]) {
  const int row = warp / 4 * kWarpgroupRows;
  ptx::wgmma_fence();
  gemm<kScores.type, kConfig.head_dim>(scores, Operand<kQTile, Over::columns>(shared.q(stage), row),
                                       Operand<kKTile, Over::columns>(shared.k(stage), key), false);
  ptx::wgmma_commit();
  gemm<kScores.type, kConfig.value_dim>(
      dp, Operand<kDoutTile, Over::columns>(shared.dout(stage), row),
      Operand<kVTile, Over::columns>(shared.v(stage), key), false);
  ptx::wgmma_commit();
}

/// Frees the slot as soon as it can.
template <int kKey = 0>
RAPT_INLINE void add_passes(const BiasGradientParams& params, const Shared& shared,
                            const Stage& stage, u32 flags, const HeldBias& bias, int warp,
                            u64 dropout_key, Sums& sums) {
  constexpr bool kLast = kKey + kPassKeys == kConfig.keys();
  float scores[kPassKeys / 2] = {};
  float dp[kPassKeys / 2] = {};
  start_products(shared, stage, warp, kKey, scores, dp);

  const BiasStep& step = stage.message<BiasStep>();
  const ScoreRules<HeldBias::kOtherOptions, kPassKeys, false> rules(
      params.scores, step.sequence, step.head, step.query + warp * kWarpRows, step.key + kKey,
      flags, dropout_key);
  ptx::wgmma_wait<1>();
  ptx::pin(scores);
  bias.add_to(scores, kKey, params.scores.rule.scale);
  const BiasTerms<kConfig.variable, kPassKeys / 2> terms(
      rules, scores, {kBiasTile, shared.base + kShared.bias, warp * kWarpRows, kKey});
  const QueryPair queries(&ptx::shared_object<const LseDeltaTile>(shared.records(stage)),
                          step.sequence.q_rows - step.query, warp * kWarpRows);
  ptx::wgmma_wait<0>();
  ptx::pin(dp);
  if constexpr (kLast) stage.release();
  terms.add<kKey / 2>(queries, rules, scores, dp, params.scores.scale_log2, sums);

  if constexpr (!kLast) {
    add_passes<kKey + kPassKeys>(params, shared, stage, flags, bias, warp, dropout_key, sums);
  }
}

/// `warp` counts from the first consumer warp.
RAPT_INLINE void consume(const BiasGradientParams& params, int warp) {
  Shared shared;
  const u64 dropout_key = load_dropout_key<kScores>(params.scores);
#pragma unroll 1
  for (u32 index = blockIdx.x; index < params.work.items();) {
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
      const u32 flags = stage.message<BiasStep>().flags;
      more = ptx::any(flags != 0);
      if (more) {
        add_passes(params, shared, stage, ptx::uniform(flags), bias, warp, dropout_key, sums);
      } else {
        next = ptx::uniform(stage.message<BiasStep>().query);
        stage.release();
      }
    }
    if constexpr (kTiledBias && !kConfig.holds_bias) bias_stage.release();
    const u32 staging = shared.base + kShared.staging + warp * kStoreStaging.bytes();
    Item(params.work, index).write<kScores.type>(sums, warp, staging);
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
