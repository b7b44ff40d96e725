// The gradient of one bias on Hopper. tiles/bias_walk.cuh says how the work is divided.
//
// Blocks take items in turn. One producer warp loads the item's tile of the bias once, and then
// Q, dO, K and V for each sharer. Each consumer warpgroup owns 64 rows, and works through 64 keys
// at a time so that S, dP and the sums fit its registers.

#include "cuda/kernels/hopper/backward/config.hpp"
#include "cuda/kernels/hopper/tile.cuh"
#include "cuda/kernels/tiles/bias_walk.cuh"

namespace rapt::cuda::hopper {
namespace {

constexpr auto kConfig = RAPT_CONFIG(BiasGradientConfig);
constexpr auto kShared = kConfig.shared_map();
constexpr ScoreOptions kScores = kConfig.scores;
constexpr TileShape kQTile = kConfig.q_tile();
constexpr TileShape kDoutTile = kConfig.dout_tile();
constexpr TileShape kKTile = kConfig.k_tile();
constexpr TileShape kVTile = kConfig.v_tile();
constexpr TileShape kBiasTile = kConfig.bias_tile();
constexpr bool kTiledBias = kBiasTile.bytes() > 0;
constexpr int kPassKeys = 64;
static_assert(sizeof(BiasStep) <= BiasGradientConfig::kMessageBytes);

using Item = BiasItem<kConfig.queries(), kConfig.keys()>;
using Sums = float[kConfig.keys() / 2];

struct Shared {
  u32 base = ptx::dynamic_shared();
  Ring<kConfig.step_slots, BiasGradientConfig::kMessageBytes> step_ring{base + kShared.step_ring};
  Ring<1> bias_ring{base + kShared.bias_ring};

  RAPT_INLINE u32 q(Slot slot) const { return base + kShared.q + slot.index * kQTile.bytes(); }
  RAPT_INLINE u32 k(Slot slot) const { return base + kShared.k + slot.index * kKTile.bytes(); }
  RAPT_INLINE u32 v(Slot slot) const { return base + kShared.v + slot.index * kVTile.bytes(); }
  RAPT_INLINE u32 dout(Slot slot) const {
    return base + kShared.dout + slot.index * kDoutTile.bytes();
  }
};

RAPT_INLINE void load_step(const BiasGradientParams& params, Shared& shared, const BiasStep& step) {
  const Slot slot = shared.step_ring.next_empty();
  __syncwarp();
  if (!ptx::elect()) return;
  slot.message<BiasStep>() = step;
  const int kv_head = static_cast<u32>(step.head) / params.group;
  const u32 full = slot.full();
  ptx::mbarrier_arrive_expect_tx(
      full, kQTile.bytes() + kDoutTile.bytes() + kKTile.bytes() + kVTile.bytes());
  query_rows(params.q, step.sequence, step.head).load<kQTile>(shared.q(slot), step.query, full);
  key_rows(params.k, step.sequence, kv_head).load<kKTile>(shared.k(slot), step.key, full);
  query_rows(params.dout, step.sequence, step.head)
      .load<kDoutTile>(shared.dout(slot), step.query, full);
  key_rows(params.v, step.sequence, kv_head).load<kVTile>(shared.v(slot), step.key, full);
}

RAPT_INLINE void produce(const BiasGradientParams& params) {
  Shared shared;
#pragma unroll 1
  for (u32 index = blockIdx.x; index < params.work.items(); index += gridDim.x) {
    const Item item(params.work, index);
    if constexpr (kTiledBias) {
      const MappedRows rows(params.bias, kBiasTile.element_bytes, item.batch(), item.head(), 0,
                            params.work.bias.rows);
      fill<kBiasTile>(shared.bias_ring.next_empty(), shared.base + kShared.bias, rows, item.row(),
                      item.column());
    }
    item.for_each_step<kScores.mask>(
        params.scores.mask_cells, [&](const BiasStep& step) { load_step(params, shared, step); });
    const Slot end = shared.step_ring.next_empty();
    end.message<BiasStep>().flags = 0;
    end.publish();
  }
}

template <int kKey>
RAPT_INLINE void add_pass(const BiasGradientParams& params, const Shared& shared, const Slot& slot,
                          const QueryPair& queries, int warp, u64 dropout_key, Sums& sums) {
  const int row = warp / 4 * kSlabRows;
  float scores[kPassKeys / 2] = {};
  float dp[kPassKeys / 2] = {};
  ptx::wgmma_fence();
  multiply<kScores.type, kConfig.head_dim>(
      scores, Operand<kQTile, Over::columns>(shared.q(slot), row),
      Operand<kKTile, Over::columns>(shared.k(slot), kKey), false);
  ptx::wgmma_commit();
  multiply<kScores.type, kConfig.value_dim>(
      dp, Operand<kDoutTile, Over::columns>(shared.dout(slot), row),
      Operand<kVTile, Over::columns>(shared.v(slot), kKey), false);
  ptx::wgmma_commit();

  const BiasStep& step = slot.message<BiasStep>();
  const ScoreRules<kScores, kPassKeys, false> rules(params.scores, step.sequence, step.head,
                                                    step.query + warp * kWarpRows, step.key + kKey,
                                                    ptx::uniform(step.flags), dropout_key);
  ptx::wgmma_wait<1>();
  ptx::pin(scores);
  rules.apply(scores, {kBiasTile, shared.base + kShared.bias, warp * kWarpRows, kKey});
  ptx::wgmma_wait<0>();
  ptx::pin(dp);
  queries.add_gradients<kKey / 2>(rules, scores, dp, params.scores.to_exponent, sums);

  if constexpr (kKey + kPassKeys < kConfig.keys()) {
    add_pass<kKey + kPassKeys>(params, shared, slot, queries, warp, dropout_key, sums);
  }
}

/// `warp` counts from the first consumer warp.
RAPT_INLINE void consume(const BiasGradientParams& params, int warp) {
  Shared shared;
  const u64 dropout_key = load_dropout_key<kScores>(params.scores);
#pragma unroll 1
  for (u32 index = blockIdx.x; index < params.work.items(); index += gridDim.x) {
    Sums sums = {};
    Slot bias_slot{};
    if constexpr (kTiledBias) bias_slot = shared.bias_ring.next_full();
    bool more = true;
#pragma unroll 1
    while (more) {
      const Slot slot = shared.step_ring.next_full();
      const BiasStep& step = slot.message<BiasStep>();
      more = ptx::any(step.flags != 0);
      if (more) {
        const QueryPair queries(params.sums, step.sequence, step.head,
                                step.query + warp * kWarpRows);
        add_pass<0>(params, shared, slot, queries, warp, dropout_key, sums);
      }
      slot.release();
    }
    if constexpr (kTiledBias) bias_slot.release();
    const u32 staging = shared.base + kShared.staging + warp * kStoreStaging.bytes();
    Item(params.work, index).write<kScores.type>(sums, warp, staging);
  }
}

}  // namespace

extern "C" __global__ void __launch_bounds__(kConfig.threads(), kConfig.groups.blocks_per_sm())
    rapt_hopper_bias_gradient(const __grid_constant__ BiasGradientParams params) {
  run_roles<kConfig.groups>(
      [&] {
        const Shared shared;
        shared.step_ring.initialise(1, kConfig.groups.consumer_warps());
        shared.bias_ring.initialise(1, kConfig.groups.consumer_warps());
      },
      [&](int warp) {
        if (warp == 0) produce(params);
      },
      [&](int warp) { consume(params, warp); });
}

}  // namespace rapt::cuda::hopper
