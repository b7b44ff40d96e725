// Attention forward on Hopper.
//
// Blocks are persistent. A work item is one tile of queries of one head, and a step is one tile of
// its keys.
//
// Roles. One producer warp finds items, skips the tiles with nothing visible and loads the rest by
// TMA. Each consumer warpgroup owns 64 queries. In its turn it starts Q K^T for this step and P V
// for the one before, and then does its softmax while the others have the tensor cores. It waits
// for both products first. That costs nothing while the others have work, and it leaves the scores
// intact beside the new probabilities, which is what lets softmax.cuh skip the maximum.
//
// Shared memory (ForwardConfig::shared_map) is four rings: items, Q, bias, and one for K and V
// together, filled in the order of use: K0, K1 V0, K2 V1, ... The producer completes a slot's full
// barrier and every consumer warp arrives on its empty one. The rings run on from item to item, so
// the next item's tiles load under this one's last steps.
//
// plan/hopper.cpp gives the reasons for the tile sizes.

#include "cuda/kernels/hopper/pipeline.cuh"
#include "cuda/kernels/hopper/tile.cuh"
#include "cuda/kernels/tiles/scores.cuh"
#include "cuda/kernels/tiles/softmax.cuh"

namespace rapt::cuda::hopper {
namespace {

constexpr auto kConfig = RAPT_CONFIG(ForwardConfig);
constexpr auto kShared = kConfig.shared_map();
constexpr ScoreOptions kScores = kConfig.scores;
constexpr int kConsumers = kConfig.groups.consumers;
constexpr int kQueries = kConfig.queries();
constexpr int kKeys = kConfig.keys;
constexpr TileShape kQTile = kConfig.q_tile();
constexpr TileShape kKTile = kConfig.k_tile();
constexpr TileShape kVTile = kConfig.v_tile();
constexpr TileShape kBiasTile = kConfig.bias_tile();
constexpr bool kTiledBias = kBiasTile.bytes() > 0;

/// Travels with a tile of K.
struct alignas(8) StepMessage {
  int key;    ///< The tile's first.
  u32 flags;  ///< `TileFlags` for each consumer in turn.
};

struct Shared {
  u32 base = ptx::dynamic_shared();
  Ring<ForwardConfig::kItemSlots, kItemBytes> item_ring{base + kShared.item_ring};
  Ring<kConfig.q_slots> q_ring{base + kShared.q_ring};
  Ring<kConfig.kv_slots, kStepBytes> kv_ring{base + kShared.kv_ring};
  Ring<kConfig.bias_slots> bias_ring{base + kShared.bias_ring};

  RAPT_INLINE u32 q(Slot slot) const { return base + kShared.q + slot.index * kQTile.bytes(); }
  RAPT_INLINE u32 kv(Slot slot) const {
    return base + kShared.kv + slot.index * kConfig.kv_slot().bytes();
  }
  RAPT_INLINE u32 bias(Slot slot) const {
    return base + kShared.bias + slot.index * kBiasTile.bytes();
  }
};

RAPT_INLINE void load_item(const ForwardParams& params, Shared& shared, const Slot& item_slot) {
  const WorkItem& item = item_slot.message<ItemMessage>().item;
  const Sequence& sequence = item.sequence;
  const Range candidates = sequence.keys_of_any(tile_range(item.tile, kQueries)).tiles(kKeys);
  const auto flags_of = [&](int key_tile) {
    u32 flags = 0;
#pragma unroll 1
    for (int consumer = 0; consumer < kConsumers; ++consumer) {
      flags |= classify<kScores.mask>(params.scores.mask_cells, sequence, item.head,
                                      tile_range(item.tile * kConsumers + consumer, kSlabRows),
                                      tile_range(key_tile, kKeys))
               << (kTileFlagBits * consumer);
    }
    return flags;
  };
  const int steps = kScores.mask ? count_visible(candidates, flags_of) : candidates.size();
  publish_item(item_slot, steps);
  if (steps == 0) return;

  const Slot q_slot = shared.q_ring.next_empty();
  fill<kQTile>(q_slot, shared.q(q_slot), query_rows(params.q, sequence, item.head),
               item.tile * kQueries);

  const int kv_head = static_cast<u32>(item.head) / params.group;
  const MappedRows k_rows = key_rows(params.k, sequence, kv_head);
  const MappedRows v_rows = key_rows(params.v, sequence, kv_head);
  const auto load_values = [&](int key) {
    const Slot slot = shared.kv_ring.next_empty();
    fill<kVTile>(slot, shared.kv(slot), v_rows, key);
  };

  int previous_key = -1;
  for_each_visible(candidates, flags_of, [&](int key_tile, u32 flags) {
    const int key = key_tile * kKeys;
    const Slot slot = shared.kv_ring.next_empty();
    if (ptx::lane() == 0) slot.message<StepMessage>() = {key, flags};
    fill<kKTile>(slot, shared.kv(slot), k_rows, key);
    if (previous_key >= 0) load_values(previous_key);
    previous_key = key;
    if constexpr (kTiledBias) {
      const MappedRows rows = bias_rows(params.bias, kBiasTile, sequence, item.head);
      const Slot bias_slot = shared.bias_ring.next_empty();
      fill<kBiasTile>(bias_slot, shared.bias(bias_slot), rows, item.tile * kQueries, key);
    }
  });
  load_values(previous_key);
}

RAPT_INLINE void produce(const ForwardParams& params) {
  Shared shared;
  const Schedule& schedule = params.schedule;
  u32 index = blockIdx.x;
#pragma unroll 1
  while (true) {
    const Slot slot = shared.item_ring.next_empty();
    if (!draft_item(slot, schedule, index)) return publish_item(slot, ItemMessage::kNoMoreItems);
    load_item(params, shared, slot);
    index = schedule.claimed != nullptr ? claim_item(schedule, gridDim.x) : index + gridDim.x;
  }
}

/// Makes the consumers start their products one after another, so that they stay out of phase.
class Turns {
 public:
  explicit RAPT_INLINE Turns(int consumer) : consumer_(consumer) {
    if (consumer == kConsumers - 1) pass();
  }

  RAPT_INLINE void wait() const {
    if constexpr (kTaken) ptx::bar_sync(kFirstBarrier + consumer_, kThreads);
  }

  RAPT_INLINE void pass() const {
    const int next = consumer_ == kConsumers - 1 ? 0 : consumer_ + 1;
    if constexpr (kTaken) ptx::bar_arrive(kFirstBarrier + next, kThreads);
  }

 private:
  static constexpr bool kTaken = kConsumers > 1 && !(kConfig.tune & 1);
  static constexpr int kFirstBarrier = 1;
  static constexpr int kThreads = 2 * ptx::kWarpgroupThreads;

  int consumer_;
};

/// `warp` counts from the first consumer warp.
RAPT_INLINE void consume(const ForwardParams& params, int warp) {
  Shared shared;
  const int consumer = warp / 4;
  const Turns turns(consumer);
  const u64 dropout_key = load_dropout_key<kScores>(params.scores);

  for_each_item(shared.item_ring, [&](const WorkItem& item, int steps) {
    float out[kConfig.value_dim / 2] = {};
    float scores[kKeys / 2];
    // Left undefined, it makes NVRTC 12.8 and earlier serialise every product.
    PackedFragment<kKeys> probabilities{};
    OnlineSoftmax<kScores.type> softmax;
    const auto first_row = [&] { return item.tile * kQueries + warp * kWarpRows; };

    Slot q_slot{};
    if (steps > 0) q_slot = shared.q_ring.next_full();
    const Operand<kQTile, Over::columns> q(shared.q(q_slot), consumer * kSlabRows);

    bool pending = false;  // Whether `probabilities` waits to be multiplied by its values.
#pragma unroll 1
    for (int step = 0; steps > 0 && step <= steps; ++step) {
      const bool has_keys = step < steps;
      const bool has_values = step > 0;
      Slot k_slot{};
      Slot v_slot{};
      StepMessage tile{};
      if (has_keys) {
        k_slot = shared.kv_ring.next_full();
        tile = k_slot.message<StepMessage>();
      }
      if (has_values) v_slot = shared.kv_ring.next();
      const u32 flags = ptx::uniform(tile.flags) >> (kTileFlagBits * consumer);
      const bool visible = (flags & kVisible) != 0;

      const auto start_scores = [&] {
        const Operand<kKTile, Over::columns> k(shared.kv(k_slot));
        ptx::wgmma_fence();
        multiply<kScores.type, kConfig.head_dim>(scores, q, k, false);
        ptx::wgmma_commit();
      };
      const auto start_out = [&] {
        const Operand<kVTile, Over::rows> v(shared.kv(v_slot));
        v_slot.wait_until_full();
        ptx::wgmma_fence();
        multiply<kScores.type, kKeys>(out, probabilities, v, true);
        ptx::wgmma_commit();
      };
      const auto release_keys = [&] {
        if (has_keys) k_slot.release();
        if (step == steps - 1) q_slot.release();
      };
      const auto release_values = [&] {
        if (!has_values) return;
        if (!pending) v_slot.wait_until_full();
        v_slot.release();
      };

      ptx::pin(out);
      ptx::pin(probabilities.pairs);
      turns.wait();
      if (visible) {
        start_scores();
        if (pending) start_out();
        turns.pass();
        const ScoreRules<kScores, kKeys, false> rules(params.scores, item.sequence, item.head,
                                                      first_row(), tile.key, flags, dropout_key);
        if (pending) {
          ptx::wgmma_wait<1>();
          release_keys();
        }
        ptx::wgmma_wait<0>();
        ptx::pin(scores);
        ptx::pin(out);
        if (!pending) release_keys();
        release_values();

        Slot bias_slot{};
        if constexpr (kTiledBias) bias_slot = shared.bias_ring.next_full();
        rules.apply(scores, {kBiasTile, shared.bias(bias_slot), warp * kWarpRows, 0});
        if constexpr (kTiledBias) bias_slot.release();
        softmax.add_tile(scores, probabilities.pairs, out, params.scores.to_exponent);
        rules.drop(probabilities.pairs);
      } else {
        if (pending) {
          start_out();
          turns.pass();
          ptx::wgmma_wait<0>();
          ptx::pin(out);
        } else {
          turns.pass();
        }
        release_keys();
        release_values();
        if (kTiledBias && has_keys) shared.bias_ring.next_full().release();
      }
      pending = visible;
    }

    const u32 staging = shared.base + kShared.staging + warp * kStoreStaging.bytes();
    if (ptx::any(first_row() < item.sequence.q_rows)) {
      write_rows(params.results, params.sinks, params.scores, item.sequence, item.head, first_row(),
                 {0, kConfig.value_dim}, softmax, out, staging);
    }
  });
}

}  // namespace

extern "C" __global__ void __launch_bounds__(kConfig.threads(), kConfig.groups.blocks_per_sm())
    rapt_hopper_forward(const __grid_constant__ ForwardParams params) {
  run_roles<kConfig.groups>(
      [&] {
        constexpr int kReaders = kConfig.groups.consumer_warps();
        const Shared shared;
        shared.item_ring.initialise(1, kReaders);
        shared.q_ring.initialise(1, kReaders);
        shared.kv_ring.initialise(1, kReaders);
        shared.bias_ring.initialise(1, kReaders);
        ptx::prefetch_tensormap(params.q.map);
        ptx::prefetch_tensormap(params.k.map);
        ptx::prefetch_tensormap(params.v.map);
      },
      [&](int warp) {
        if (warp == 0) produce(params);
      },
      [&](int warp) { consume(params, warp); });
}

}  // namespace rapt::cuda::hopper
