// The producer warps that load K, V and the bias.
#pragma once

#include "cuda/families/hopper/forward/kv_tiles.cuh"
#include "cuda/families/hopper/forward/sparse_tiles.cuh"

namespace rapt::cuda::hopper {

class Loader {
 public:
  RAPT_INLINE Loader(const ForwardParams& params, int warp)
      : params_(params), first_warp_(kLoaderWarps == 1 || warp == 0) {}

  RAPT_INLINE void run() {
    shared_.for_each_work_tile([&](const WorkDescriptor& work_tile) {
      if constexpr (kConfig.gathers()) {
        load_by_gather(work_tile);
      } else {
        load_by_tma(work_tile);
      }
    });
  }

 private:
  /// The scheduler is woken when this many iterations remain to be loaded.
  static constexpr int kLookahead = kSparse ? 16 : 8;

  /// Calls `load(k_stage, key)` for each iteration. If this warp loads K, the stage is empty.
  template <class Load>
  RAPT_INLINE void for_each_iteration(const WorkDescriptor& work_tile, Load load) {
    const Range iterations = uniform(work_tile.iterations);
    const int wake_at = max(iterations.end - kLookahead, iterations.begin);
    if (iterations.empty()) wake_scheduler();
    TileIterator<SparseTiles> tiles(params_, work_tile);
#pragma unroll 1
    for (int number = iterations.begin; number < iterations.end; ++number) {
      if (number == wake_at) wake_scheduler();
      const Iteration iteration =
          kSparse ? tiles.next() : Iteration{.tile = params_.order.tile_of(number)};
      const int key = iteration.tile * kKeys;
      const Stage stage = shared_.k_pipeline.next();
      if (!kSeparateVLoader || first_warp_) stage.wait_until_empty();
      if (kSparse && first_warp_) stage.message<IterationMessage>() = {key, iteration.flags};
      load(stage, key);
      if (kTiledBias && first_warp_) load_bias(work_tile, key);
    }
  }

  RAPT_INLINE void wake_scheduler() const {
    if (first_warp_) ptx::bar_arrive(kWakeSchedulerBarrier, 2 * ptx::kWarpThreads);
  }

  RAPT_INLINE void load_bias(const WorkDescriptor& work_tile, int key) {
    const Stage stage = shared_.bias_pipeline.next_empty();
    in_one_lane([&] {
      ptx::mbarrier_arrive_expect_tx(stage.full(), kConsumers * kBiasTile.bytes());
#pragma unroll 1
      for (int consumer = 0; consumer < kConsumers; ++consumer) {
        const WarpWork& work = work_tile.warps[4 * consumer];
        MappedRows(params_.bias, work.bias)
            .load<kBiasTile>(shared_.bias(stage, consumer), work.row, stage.full(), key);
      }
    });
  }

  RAPT_INLINE void load_by_tma(const WorkDescriptor& work_tile) {
    const TmaTiles<kKTile> keys(params_.k, work_tile, 0);
    const TmaTiles<kVTile> values(params_.v, work_tile, first_column(params_));
    for_each_iteration(work_tile, [&](const Stage& k_stage, int key) {
      const Boxes boxes(params_.pages, work_tile.sequence, key);
      if (first_warp_) keys.fill(k_stage, shared_.k(k_stage), boxes);
      if (kSeparateVLoader && first_warp_) return;
      const Stage stage = kFp8 ? shared_.raw_pipeline.next() : shared_.v_stage_of(k_stage);
      stage.wait_until_empty();
      values.fill(stage, kFp8 ? shared_.raw_v(stage) : shared_.v(stage), boxes);
    });
  }

  RAPT_INLINE void load_by_gather(const WorkDescriptor& work_tile) {
    using Keys = GatheredTiles<kKTile, kConfig.head_dim>;
    using Values = GatheredTiles<kVTile, kConfig.value_dim>;
    const Keys keys(params_.k, work_tile);
    const Values values(params_.v, work_tile);
    const Sequence& sequence = work_tile.sequence;
    bool values_pending = false;
    const auto finish_values = [&](const Stage& k_stage) {
      if (values_pending) Values::finish(shared_.v(k_stage), shared_.v_stage_of(k_stage));
    };
    for_each_iteration(work_tile, [&](const Stage& k_stage, int key) {
      Keys::Rows rows;
      rows.find({ptx::thread_here()}, params_.pages, sequence.batch, sequence.k_start + key,
                {0, sequence.k_start + sequence.k_rows});
      keys.start(rows, shared_.k(k_stage), k_stage);
      finish_values(shared_.k_pipeline.before(k_stage));
      const Stage v_stage = shared_.v_stage_of(k_stage);
      v_stage.wait_until_empty();
      values.start(rows, shared_.v(v_stage), v_stage);
      Keys::finish(shared_.k(k_stage), k_stage);
      values_pending = true;
    });
    ptx::cp_async_commit();
    finish_values(shared_.k_pipeline.before(shared_.k_pipeline.peek()));
  }

  const ForwardParams& params_;
  bool first_warp_;
  Shared shared_;
};

}  // namespace rapt::cuda::hopper
