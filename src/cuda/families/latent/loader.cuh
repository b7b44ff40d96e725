// The warps that load Q by cp.async, and K and V by TMA or by cp.async.
#pragma once

#include "cuda/families/latent/shared.cuh"

namespace rapt::cuda::hopper::latent {

/// The columns from `kColumn` on, up to `kWidth` of them, of a tile of K or V with `kDim` columns.
/// `kWarps` warps load it, from the CTA's first on unless there is only one.
template <int kDim, int kColumn, int kWidth, int kWarps>
class Part {
 public:
  RAPT_INLINE Part(const Stage& stage, u32 tile) : stage_(stage), tile_(tile) {}

  RAPT_INLINE void start(const Head& head, const KeyTile& keys) const {
    if constexpr (kConfig.by_tma) {
      if (kWarps > 1 && ptx::warp() > 0) return stage_.publish();
      fill<kTile>(stage_, tile_, head.mapped(keys), 0, kColumn);
    } else {
      gather().start(kColumn, head.locator(keys));
      if constexpr (kConfig.fp8_kv) return ptx::cp_async_commit();
      publish_copies(stage_);
    }
  }

  /// Only fp8 has anything left to do. `kLater` parts have been started since.
  template <int kLater>
  RAPT_INLINE void finish() const {
    if constexpr (!kConfig.fp8_kv) return;
    ptx::cp_async_wait<kLater>();
    gather().template widen<kType>();
    stage_.publish();
  }

 private:
  static constexpr TileShape kTile = tile_of(min(kDim - kColumn, kWidth));
  static constexpr int kThreads = kWarps * ptx::kWarpThreads;

  [[nodiscard]] RAPT_INLINE auto gather() const {
    return Gather<kTile, kDim, kThreads, CacheElement>(
        tile_, kWarps == 1 ? ptx::lane_here() : ptx::thread_here());
  }

  Stage stage_;
  u32 tile_;
};

class Loader {
 public:
  explicit RAPT_INLINE Loader(const LatentParams& params) : params_(params) {}

  RAPT_INLINE void load_keys() {
    for_each_work<Work>(shared_.work_pipeline, [&](const Work& work) {
      if constexpr (kConfig.q_in_registers) {
        const Stage stage = shared_.k_pipeline.next_empty();
        load_queries<kHalfTile>(work, shared_.k(stage), 0, stage);
        stage.publish();
      }
      const Head head(params_.k, work.work_tile.sequence.batch, work.kv_head);
      bool is_first = true;
      for_each_fed_tile(shared_.feed_pipeline, [&](const KeyTile& keys) {
        const auto left = start_half<0>(work, head, keys, is_first);
        const auto right = start_half<1>(work, head, keys, is_first);
        const Stage stage = kHasTail ? shared_.tail_pipeline.next_empty() : Stage{};
        const Part<kConfig.head_dim, 2 * kHalf, kTailTile.columns, kKeyWarps> tail(
            stage, shared_.tail(stage));
        if constexpr (kHasTail) tail.start(head, keys);
        left.template finish<1 + kHasTail>();
        right.template finish<kHasTail>();
        if constexpr (kHasTail) tail.template finish<0>();
        is_first = false;
      });
    });
  }

  template <int kWhich>
  RAPT_INLINE void load_values() {
    Shared::ValuePipeline pipeline = shared_.v_pipeline(kWhich);
    for_each_work<Work>(shared_.work_pipeline, [&](const Work& work) {
      const Head head(params_.v, work.work_tile.sequence.batch, work.kv_head);
      for_each_fed_tile(shared_.feed_pipeline, [&](const KeyTile& keys) {
        const Stage stage = pipeline.next_empty();
        const Part<kConfig.value_dim, kWhich * kHalf, kHalf, 1> half(stage,
                                                                     shared_.v(stage, kWhich));
        half.start(head, keys);
        half.template finish<0>();
      });
    });
  }

 private:
  template <int kWhich>
  RAPT_INLINE Part<kConfig.head_dim, kWhich * kHalf, kHalf, kKeyWarps> start_half(
      const Work& work, const Head& head, const KeyTile& keys, bool is_first) {
    const Stage stage = shared_.k_pipeline.next_empty();
    if (kWhich == 0 && threadIdx.x == 0) stage.message<TileHeader>() = keys.header;
    if (kWhich == int{kConfig.q_in_registers} && is_first) {
      (void)shared_.q_pipeline.next_empty();
      load_queries<kQTile>(work, shared_.q(), kConfig.q_register_columns(), stage);
    }
    const Part<kConfig.head_dim, kWhich * kHalf, kHalf, kKeyWarps> half(stage, shared_.k(stage));
    half.start(head, keys);
    return half;
  }

  /// `stage` is not full until they have arrived.
  template <TileShape kTile>
  RAPT_INLINE void load_queries(const Work& work, u32 tile, int column, const Stage& stage) const {
    Gather<kTile, kConfig.head_dim, kKeyWarps * ptx::kWarpThreads>(tile, ptx::thread_here())
        .start(column, work.rows.locator(params_.q.layout, work.work_tile.sequence));
    ptx::cp_async_mbarrier_arrive(stage.full());
  }

  const LatentParams& params_;
  Shared shared_;
};

}  // namespace rapt::cuda::hopper::latent
