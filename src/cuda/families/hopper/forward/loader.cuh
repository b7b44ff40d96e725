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
    shared_.for_each_work_tile([&](const Item& work_tile) {
      if constexpr (kConfig.gathers()) {
        gather_item(work_tile);
      } else {
        load_item(work_tile);
      }
    });
  }

 private:
  /// The scheduler looks for the next item when this many steps remain to be loaded.
  static constexpr int kLeadSteps = kScores.mask ? 16 : 8;

  /// Calls `load(k_stage, key)` for each step. The slot is empty if this warp loads keys.
  template <class Load>
  RAPT_INLINE void for_each_step(const Item& work_tile, Load load) {
    const Range steps = uniform(work_tile.steps);
    const int lead = max(steps.end - kLeadSteps, steps.begin);
    if (steps.empty()) wake_scheduler();
    TileIterator<MaskedTiles> walk(params_.scores.mask_cells, work_tile, params_.order);
#pragma unroll 1
    for (int number = steps.begin; number < steps.end; ++number) {
      if (number == lead) wake_scheduler();
      const Iteration step =
          kScores.mask ? walk.next() : Iteration{.tile = params_.order.tile_of(number)};
      const int key = step.tile * kKeys;
      const Stage stage = shared_.k_pipeline.next();
      if (!kValuesApart || leads_) stage.wait_until_empty();
      if (kScores.mask && leads_) stage.message<IterationMessage>() = {key, step.flags};
      load(stage, key);
      if (kTiledBias && leads_) load_bias(work_tile, key);
    }
  }

  RAPT_INLINE void wake_scheduler() const {
    if (leads_) ptx::bar_arrive(kLeadBarrier, 2 * ptx::kWarpThreads);
  }

  RAPT_INLINE void load_bias(const Item& work_tile, int key) {
    const Stage stage = shared_.bias_pipeline.next_empty();
    in_one_lane([&] {
      ptx::mbarrier_arrive_expect_tx(stage.full(), kConsumers * kBiasTile.bytes());
#pragma unroll 1
      for (int consumer = 0; consumer < kConsumers; ++consumer) {
        const Share& share = work_tile.shares[4 * consumer];
        MappedRows(params_.bias, share.bias)
            .load<kBiasTile>(shared_.bias(stage, consumer), share.row, stage.full(), key);
      }
    });
  }

  RAPT_INLINE void load_item(const Item& work_tile) {
    const Mapped<kKTile> keys(params_.k, work_tile, 0);
    const Mapped<kVTile> values(params_.v, work_tile,
                                kFp8 ? params_.column_block * kConfig.value_dim : 0);
    for_each_step(work_tile, [&](const Stage& k_stage, int key) {
      const Boxes boxes(params_.pages, work_tile.sequence, key);
      if (leads_) keys.fill(k_stage, shared_.k(k_stage), boxes);
      if (kValuesApart && leads_) return;
      const Stage stage = kFp8 ? shared_.raw_pipeline.next() : shared_.beside(k_stage);
      stage.wait_until_empty();
      values.fill(stage, kFp8 ? shared_.raw_v(stage) : shared_.v(stage), boxes);
    });
  }

  RAPT_INLINE void gather_item(const Item& work_tile) {
    using Keys = Gathered<kKTile, kConfig.head_dim>;
    using Values = Gathered<kVTile, kConfig.value_dim>;
    const Keys keys(params_.k, work_tile);
    const Values values(params_.v, work_tile);
    const Sequence& sequence = work_tile.sequence;
    bool values_pending = false;
    const auto finish_values = [&](const Stage& k_stage) {
      if (values_pending) Values::finish(shared_.v(k_stage), shared_.beside(k_stage));
    };
    for_each_step(work_tile, [&](const Stage& k_stage, int key) {
      Keys::Rows rows;
      rows.find({ptx::thread_here()}, params_.pages, sequence.batch, sequence.k_start + key,
                {0, sequence.k_start + sequence.k_rows});
      keys.start(rows, shared_.k(k_stage), k_stage);
      finish_values(shared_.k_pipeline.before(k_stage));
      const Stage v_stage = shared_.beside(k_stage);
      v_stage.wait_until_empty();
      values.start(rows, shared_.v(v_stage), v_stage);
      Keys::finish(shared_.k(k_stage), k_stage);
      values_pending = true;
    });
    ptx::cp_async_commit();
    finish_values(shared_.k_pipeline.previous());
  }

  const ForwardParams& params_;
  bool leads_;
  Shared shared_;
};

}  // namespace rapt::cuda::hopper
