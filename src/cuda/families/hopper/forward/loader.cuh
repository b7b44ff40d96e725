// The warps that load an item's keys, values and bias.
#pragma once

#include "cuda/families/hopper/forward/gathered.cuh"
#include "cuda/families/hopper/forward/mapped.cuh"
#include "cuda/families/hopper/forward/masked_tiles.cuh"

namespace rapt::cuda::hopper {

class Loader {
 public:
  RAPT_INLINE Loader(const ForwardParams& params, int warp)
      : params_(params), leads_(kLoaderWarps == 1 || warp == 0) {}

  RAPT_INLINE void run() {
    shared_.for_each_item([&](const Item& item) {
      if constexpr (kConfig.gathers()) {
        gather_item(item);
      } else {
        load_item(item);
      }
    });
  }

 private:
  /// The scheduler looks for the next item when this many steps remain to be loaded.
  static constexpr int kLeadSteps = kScores.mask ? 16 : 8;

  /// Calls `load(k_slot, key)` for each step. The slot is empty if this warp loads keys.
  template <class Load>
  RAPT_INLINE void for_each_step(const Item& item, Load load) {
    const Range steps = uniform(item.steps);
    const int lead = greater(steps.end - kLeadSteps, steps.begin);
    if (steps.empty()) wake_scheduler();
    Walk<MaskedTiles> walk(params_.scores.mask_cells, item, params_.order);
#pragma unroll 1
    for (int number = steps.begin; number < steps.end; ++number) {
      if (number == lead) wake_scheduler();
      const Step step = kScores.mask ? walk.next() : Step{.tile = params_.order.tile_of(number)};
      const int key = step.tile * kKeys;
      const Slot slot = shared_.k_ring.next();
      if (!kValuesApart || leads_) slot.wait_until_empty();
      if (kScores.mask && leads_) slot.message<StepMessage>() = {key, step.flags};
      load(slot, key);
      if (kTiledBias && leads_) load_bias(item, key);
    }
  }

  RAPT_INLINE void wake_scheduler() const {
    if (leads_) ptx::bar_arrive(kLeadBarrier, 2 * ptx::kWarpThreads);
  }

  RAPT_INLINE void load_bias(const Item& item, int key) {
    const Slot slot = shared_.bias_ring.next_empty();
    in_one_lane([&] {
      ptx::mbarrier_arrive_expect_tx(slot.full(), kConsumers * kBiasTile.bytes());
#pragma unroll 1
      for (int consumer = 0; consumer < kConsumers; ++consumer) {
        const Share& share = item.shares[4 * consumer];
        MappedRows(params_.bias, share.bias)
            .load<kBiasTile>(shared_.bias(slot, consumer), share.row, slot.full(), key);
      }
    });
  }

  RAPT_INLINE void load_item(const Item& item) {
    const Mapped<kKTile> keys(params_.k, item, 0);
    const Mapped<kVTile> values(params_.v, item,
                                kFp8 ? params_.column_block * kConfig.value_dim : 0);
    for_each_step(item, [&](const Slot& k_slot, int key) {
      const Boxes boxes(params_.pages, item.sequence, key);
      if (leads_) keys.fill(k_slot, shared_.k(k_slot), boxes);
      if (kValuesApart && leads_) return;
      const Slot slot = kFp8 ? shared_.raw_ring.next() : shared_.beside(k_slot);
      slot.wait_until_empty();
      values.fill(slot, kFp8 ? shared_.raw_v(slot) : shared_.v(slot), boxes);
    });
  }

  RAPT_INLINE void gather_item(const Item& item) {
    using Keys = Gathered<kKTile, kConfig.head_dim>;
    using Values = Gathered<kVTile, kConfig.value_dim>;
    const Keys keys(params_.k, item);
    const Values values(params_.v, item);
    const Sequence& sequence = item.sequence;
    bool values_pending = false;
    const auto finish_values = [&](const Slot& k_slot) {
      if (values_pending) Values::finish(shared_.v(k_slot), shared_.beside(k_slot));
    };
    for_each_step(item, [&](const Slot& k_slot, int key) {
      Keys::Rows rows;
      rows.find({ptx::thread_here()}, params_.pages, sequence.batch, sequence.k_start + key,
                {0, sequence.k_start + sequence.k_rows});
      keys.start(rows, shared_.k(k_slot), k_slot);
      finish_values(shared_.k_ring.before(k_slot));
      const Slot v_slot = shared_.beside(k_slot);
      v_slot.wait_until_empty();
      values.start(rows, shared_.v(v_slot), v_slot);
      Keys::finish(shared_.k(k_slot), k_slot);
      values_pending = true;
    });
    ptx::cp_async_commit();
    finish_values(shared_.k_ring.previous());
  }

  const ForwardParams& params_;
  bool leads_;
  Shared shared_;
};

}  // namespace rapt::cuda::hopper
