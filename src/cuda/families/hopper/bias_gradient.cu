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
constexpr auto kSlot = kConfig.slot_map();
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
static_assert(kConfig.kind == BiasKind::tensor || !kTiledBias, "an item loads one tile of a bias");

using Item = BiasItem<kConfig.queries(), kConfig.keys(), kConfig.kind>;
using Sums = float[kConfig.keys() / 2];

struct Shared {
  u32 base = ptx::dynamic_shared();
  Ring<kConfig.step_slots, BiasGradientConfig::kMessageBytes> step_ring{base + kShared.step_ring};
  Ring<1> bias_ring{base + kShared.bias_ring};

  RAPT_INLINE u32 start(Slot slot) const { return base + kShared.slots + slot.index * kSlot.end; }
  RAPT_INLINE u32 q(Slot slot) const { return start(slot) + kSlot.q; }
  RAPT_INLINE u32 dout(Slot slot) const { return start(slot) + kSlot.dout; }
  RAPT_INLINE u32 k(Slot slot) const { return start(slot) + kSlot.k; }
  RAPT_INLINE u32 v(Slot slot) const { return start(slot) + kSlot.v; }
  RAPT_INLINE u32 records(Slot slot) const {
    return base + kShared.records + slot.index * kConfig.groups.consumers * sizeof(QueryRecord);
  }

  RAPT_INLINE Slot next_bias() { return kConfig.holds_bias ? step_ring.next() : bias_ring.next(); }
  RAPT_INLINE u32 bias(Slot slot) const {
    return kConfig.holds_bias ? start(slot) : base + kShared.bias;
  }
};

/// Each of the four producer warps loads one tile of a step. The first adds the rest.
RAPT_INLINE void load_step(const BiasGradientParams& params, Shared& shared, const BiasStep& step,
                           int warp) {
  const Slot slot = shared.step_ring.next_empty();
  const Sequence& sequence = step.sequence;
  const int kv_head = static_cast<u32>(step.head) / params.group;
  if (warp == 1) {
    fill<kKTile>(slot, shared.k(slot), key_rows(params.k, sequence, kv_head), step.key);
  } else if (warp == 2) {
    fill<kVTile>(slot, shared.v(slot), key_rows(params.v, sequence, kv_head), step.key);
  } else if (warp == 3) {
    fill<kDoutTile>(slot, shared.dout(slot), query_rows(params.dout, sequence, step.head),
                    step.query);
  } else {
    in_one_lane([&] {
      slot.message<BiasStep>() = step;
      const int records =
          lesser(ceil_div(sequence.q_rows - step.query, kSlabRows), kConfig.groups.consumers);
      const int bytes = records * sizeof(QueryRecord);
      ptx::mbarrier_arrive_expect_tx(slot.full(), kQTile.bytes() + bytes);
      query_rows(params.q, sequence, step.head)
          .load<kQTile>(shared.q(slot), step.query, slot.full());
      ptx::cp_async_bulk(shared.records(slot),
                         params.sums.records + params.sums.number(sequence, step.head, step.query),
                         bytes, slot.full());
    });
  }
}

/// Ends an item with a step that has no flags, and whose `query` is the block's next item.
RAPT_INLINE u32 claim_next_item(const BiasGradientParams& params, Shared& shared, int warp) {
  const Slot end = shared.step_ring.next_empty();
  BiasStep& message = end.message<BiasStep>();
  if (warp == 0 && ptx::lane() == 0) {
    message.flags = 0;
    message.query = gridDim.x + atomicAdd(params.claimed, 1);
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
      const Slot slot = shared.next_bias();
      slot.wait_until_empty();
      if (warp == 0) {
        const MappedRows rows(params.bias, kBiasTile.element_bytes, item.batch(), item.head(), 0,
                              params.work.bias.rows);
        fill<kBiasTile>(slot, shared.bias(slot), rows, item.row(), item.column());
      } else {
        slot.publish();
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

RAPT_INLINE void start_products(const Shared& shared, const Slot& slot, int warp, int key,
                                float (&scores)[kPassKeys / 2], float (&dp)[kPassKeys / 2]) {
  const int row = warp / 4 * kSlabRows;
  ptx::wgmma_fence();
  multiply<kScores.type, kConfig.head_dim>(
      scores, Operand<kQTile, Over::columns>(shared.q(slot), row),
      Operand<kKTile, Over::columns>(shared.k(slot), key), false);
  ptx::wgmma_commit();
  multiply<kScores.type, kConfig.value_dim>(
      dp, Operand<kDoutTile, Over::columns>(shared.dout(slot), row),
      Operand<kVTile, Over::columns>(shared.v(slot), key), false);
  ptx::wgmma_commit();
}

/// Frees the slot as soon as it can.
template <int kKey = 0>
RAPT_INLINE void add_passes(const BiasGradientParams& params, const Shared& shared,
                            const Slot& slot, u32 flags, const HeldBias& bias, int warp,
                            u64 dropout_key, Sums& sums) {
  constexpr bool kLast = kKey + kPassKeys == kConfig.keys();
  float scores[kPassKeys / 2] = {};
  float dp[kPassKeys / 2] = {};
  start_products(shared, slot, warp, kKey, scores, dp);

  const BiasStep& step = slot.message<BiasStep>();
  const ScoreRules<HeldBias::kOtherOptions, kPassKeys, false> rules(
      params.scores, step.sequence, step.head, step.query + warp * kWarpRows, step.key + kKey,
      flags, dropout_key);
  ptx::wgmma_wait<1>();
  ptx::pin(scores);
  bias.add_to(scores, kKey, params.scores.rule.scale);
  rules.apply(scores, {kBiasTile, shared.base + kShared.bias, warp * kWarpRows, kKey});
  const QueryPair queries(&ptx::shared_object<const QueryRecord>(shared.records(slot)),
                          step.sequence.q_rows - step.query, warp * kWarpRows);
  const BiasTerms<kConfig.kind> terms(step.sequence, step.query + warp * kWarpRows,
                                      step.key + kKey);
  ptx::wgmma_wait<0>();
  ptx::pin(dp);
  if constexpr (kLast) slot.release();
  terms.add<kKey / 2>(queries, rules, scores, dp, params.scores.to_exponent, sums);

  if constexpr (!kLast) {
    add_passes<kKey + kPassKeys>(params, shared, slot, flags, bias, warp, dropout_key, sums);
  }
}

/// `warp` counts from the first consumer warp.
RAPT_INLINE void consume(const BiasGradientParams& params, int warp) {
  Shared shared;
  const u64 dropout_key = load_dropout_key<kScores>(params.scores);
#pragma unroll 1
  for (u32 index = blockIdx.x; index < params.work.items();) {
    Sums sums = {};
    Slot bias_slot{};
    if constexpr (kTiledBias) {
      bias_slot = shared.next_bias();
      bias_slot.wait_until_full();
    }
    const HeldBias bias(params.scores, {kBiasTile, shared.bias(bias_slot), warp * kWarpRows, 0});
    if constexpr (kConfig.holds_bias) bias_slot.release();

    bool more = true;
    u32 next = 0;
#pragma unroll 1
    while (more) {
      const Slot slot = shared.step_ring.next_full();
      const u32 flags = slot.message<BiasStep>().flags;
      more = ptx::any(flags != 0);
      if (more) {
        add_passes(params, shared, slot, ptx::uniform(flags), bias, warp, dropout_key, sums);
      } else {
        next = ptx::uniform(slot.message<BiasStep>().query);
        slot.release();
      }
    }
    if constexpr (kTiledBias && !kConfig.holds_bias) bias_slot.release();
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
        shared.step_ring.initialise(4, kConfig.groups.consumer_warps());
        shared.bias_ring.initialise(4, kConfig.groups.consumer_warps());
      },
      [&](int warp) { produce(params, warp); }, [&](int warp) { consume(params, warp); });
}

}  // namespace rapt::cuda::hopper
