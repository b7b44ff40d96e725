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
#include "cuda/kernels/tiles/walk.cuh"
#include "cuda/kernels/tiles/write_rows.cuh"

namespace rapt::cuda::hopper {
namespace {

constexpr auto kConfig = RAPT_CONFIG(ForwardConfig);
constexpr auto kShared = kConfig.shared_map();
constexpr ScoreOptions kScores = kConfig.scores;
constexpr int kConsumers = kConfig.groups.consumers;
constexpr int kQueries = kConfig.queries();
constexpr int kKeys = kConfig.keys();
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
  Walk<KeyTiles<kScores.mask, kQueries, kKeys, kConsumers>> walk(params.scores.mask_cells, item);
  const int steps = walk.steps();
  publish_item(item_slot, steps);
  if (steps == 0) return;

  const Slot q_slot = shared.q_ring.next_empty();
  fill<kQTile>(q_slot, shared.q(q_slot), query_rows(params.q, sequence, item.head),
               item.tile * kQueries);

  const int kv_head = static_cast<u32>(item.head) / params.group;
  const MappedRows k_rows = key_rows(params.k, sequence, kv_head);
  const MappedRows v_rows = key_rows(params.v, sequence, kv_head);
  int previous_key = -1;
#pragma unroll 1
  while (true) {
    const Step step = walk.next();
    const int key = step.tile * kKeys;
    if (step.flags != 0) {
      const Slot slot = shared.kv_ring.next_empty();
      slot.message<StepMessage>() = {key, step.flags};
      fill<kKTile>(slot, shared.kv(slot), k_rows, key);
    }
    if (previous_key >= 0) {
      const Slot slot = shared.kv_ring.next_empty();
      fill<kVTile>(slot, shared.kv(slot), v_rows, previous_key);
    }
    if (step.flags == 0) return;
    previous_key = key;
    if constexpr (kTiledBias) {
      const Slot slot = shared.bias_ring.next_empty();
      fill<kBiasTile>(slot, shared.bias(slot),
                      bias_rows(params.bias, kBiasTile, sequence, item.head), item.tile * kQueries,
                      key);
    }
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
    const int next = static_cast<u32>(consumer_ + 1) % kConsumers;
    if constexpr (kTaken) ptx::bar_arrive(kFirstBarrier + next, kThreads);
  }

 private:
  static constexpr bool kTaken = kConsumers > 1;
  static constexpr int kFirstBarrier = 1;
  static constexpr int kThreads = 2 * ptx::kWarpgroupThreads;

  int consumer_;
};

class Consumer {
 public:
  /// `warp` counts from the first consumer warp.
  RAPT_INLINE Consumer(const ForwardParams& params, int warp)
      : params_(params),
        warp_(warp),
        turns_(warp / 4),
        dropout_key_(load_dropout_key<kScores>(params.scores)) {}

  /// An item of n steps takes n + 1 turns: turn i has the keys of step i and the values of step
  /// i - 1. A consumer sits out the turns before and after the steps that its own rows see.
  RAPT_INLINE void run() {
    for_each_item(shared_.item_ring, [&](const WorkItem& item, int steps) {
      const Range own = own_steps(item, steps);
      if (steps > 0) q_slot_ = shared_.q_ring.next_full();
      if (own.empty()) {
        if (steps > 0) sit_out(0, steps + 1, steps);
        const Softmax nothing;
        Out zeros = {};
        return writer(item, nothing).write(zeros, staging());
      }
      sit_out(0, own.begin, steps);
      attend(item, own, steps);
      sit_out(own.end + 1, steps + 1, steps);
    });
  }

 private:
  using Out = float[kConfig.value_dim / 2];
  using Scores = float[kKeys / 2];
  using Rules = ScoreRules<kScores, kKeys, false>;
  using Softmax = OnlineSoftmax<kScores.type>;

  RAPT_INLINE void attend(const WorkItem& item, Range own, int steps) {
    Out out = {};
    PackedFragment<kKeys> probabilities{};
    Softmax softmax;
    const float to_exponent = params_.scores.to_exponent;
    {
      Scores scores = {};
      const Slot k_slot = shared_.kv_ring.next_full();
      turns_.wait();
      start_scores(scores, k_slot);
      turns_.pass();
      const Rules rules = rules_for(item, k_slot);
      finish_scores<0>(scores, k_slot, own.begin == steps - 1);
      if (own.begin > 0) shared_.kv_ring.next_full().release();
      apply(rules, scores);
      softmax.first_tile(scores, probabilities.pairs, to_exponent);
      rules.drop(probabilities.pairs);
    }

#pragma unroll 1
    for (int step = own.begin + 1; step < own.end; ++step) {
      Scores scores = {};
      const Slot k_slot = shared_.kv_ring.next_full();
      const Slot v_slot = shared_.kv_ring.next();
      ptx::pin(out);
      ptx::pin(probabilities.pairs);
      turns_.wait();
      start_scores(scores, k_slot);
      start_out(out, probabilities, v_slot);
      turns_.pass();
      const Rules rules = rules_for(item, k_slot);
      finish_scores<1>(scores, k_slot, step == steps - 1);
      ptx::wgmma_wait<0>();
      ptx::pin(out);
      ptx::pin(probabilities.pairs);
      v_slot.release();
      apply(rules, scores);
      softmax.template next_tile<kConfig.peeled>(scores, probabilities.pairs, out, to_exponent);
      rules.drop(probabilities.pairs);
    }

    if (own.end < steps) skip_keys(own.end, steps);
    const Slot v_slot = shared_.kv_ring.next();
    ptx::pin(out);
    ptx::pin(probabilities.pairs);
    turns_.wait();
    start_out(out, probabilities, v_slot);
    turns_.pass();
    const auto rows = writer(item, softmax);
    ptx::wgmma_wait<0>();
    ptx::pin(out);
    v_slot.release();
    rows.write(out, staging());
  }

  /// Under a mask the steps are not consecutive tiles, and every consumer with rows takes them all.
  [[nodiscard]] RAPT_INLINE Range own_steps(const WorkItem& item, int steps) const {
    const Sequence& sequence = item.sequence;
    const Range keys =
        sequence.keys_of_any(tile_range(item.tile * kConsumers + warp_ / 4, kSlabRows));
    if (ptx::any(keys.empty())) return {};
    if constexpr (kScores.mask) return {0, steps};
    const int first_tile = greater(item.tile * kQueries + sequence.low, 0) / kKeys;
    const Range tiles = keys.tiles(kKeys);
    return {ptx::uniform(tiles.begin - first_tile), ptx::uniform(tiles.end - first_tile)};
  }

  RAPT_INLINE void sit_out(int first_turn, int end_turn, int steps) {
#pragma unroll 1
    for (int turn = first_turn; turn < end_turn; ++turn) {
      turns_.wait();
      turns_.pass();
      if (turn < steps) skip_keys(turn, steps);
      if (turn > 0) shared_.kv_ring.next_full().release();
    }
  }

  RAPT_INLINE void skip_keys(int step, int steps) {
    shared_.kv_ring.next_full().release();
    if (step == steps - 1) q_slot_.release();
    if constexpr (kTiledBias) shared_.bias_ring.next_full().release();
  }

  RAPT_INLINE void start_scores(Scores& scores, const Slot& k_slot) const {
    ptx::wgmma_fence();
    multiply<kScores.type, kConfig.head_dim>(
        scores, Operand<kQTile, Over::columns>(shared_.q(q_slot_), warp_ / 4 * kSlabRows),
        Operand<kKTile, Over::columns>(shared_.kv(k_slot)), false);
    ptx::wgmma_commit();
  }

  template <int kLaterProducts>
  RAPT_INLINE void finish_scores(Scores& scores, const Slot& k_slot, bool last_step) const {
    ptx::wgmma_wait<kLaterProducts>();
    ptx::pin(scores);
    k_slot.release();
    q_slot_.release(last_step);
  }

  RAPT_INLINE void start_out(Out& out, const PackedFragment<kKeys>& probabilities,
                             const Slot& v_slot) const {
    v_slot.wait_until_full();
    ptx::wgmma_fence();
    multiply<kScores.type, kKeys>(out, probabilities,
                                  Operand<kVTile, Over::rows>(shared_.kv(v_slot)), true);
    ptx::wgmma_commit();
  }

  [[nodiscard]] RAPT_INLINE Rules rules_for(const WorkItem& item, const Slot& k_slot) const {
    const StepMessage step = k_slot.message<StepMessage>();
    const u32 flags = ptx::uniform(step.flags) >> (kTileFlagBits * (warp_ / 4));
    return {params_.scores, item.sequence, item.head,   first_row(item),
            step.key,       flags,         dropout_key_};
  }

  RAPT_INLINE void apply(const Rules& rules, Scores& scores) {
    Slot slot{};
    if constexpr (kTiledBias) slot = shared_.bias_ring.next_full();
    rules.apply(scores, {kBiasTile, shared_.bias(slot), warp_ * kWarpRows, 0});
    if constexpr (kTiledBias) slot.release();
  }

  [[nodiscard]] RAPT_INLINE RowWriter<kScores.type> writer(const WorkItem& item,
                                                           const Softmax& softmax) const {
    return {params_.results, params_.scores,         item,
            first_row(item), {0, kConfig.value_dim}, softmax};
  }

  [[nodiscard]] RAPT_INLINE int first_row(const WorkItem& item) const {
    return item.tile * kQueries + warp_ * kWarpRows;
  }
  [[nodiscard]] RAPT_INLINE u32 staging() const {
    return shared_.base + kShared.staging + warp_ * kStoreStaging.bytes();
  }

  const ForwardParams& params_;
  int warp_;
  Turns turns_;
  u64 dropout_key_;
  Shared shared_;
  Slot q_slot_{};
};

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
        Shared shared;
        if (warp > 0) return;
        publish_items(shared.item_ring, params.schedule, false,
                      [&](const Slot& slot) { load_item(params, shared, slot); });
      },
      [&](int warp) { Consumer(params, warp).run(); });
}

}  // namespace rapt::cuda::hopper
