// The backward kernel's view of its shared memory.
#pragma once

#include "cuda/families/hopper/backward/config.hpp"
#include "cuda/kernels/hopper/pipeline.cuh"
#include "cuda/kernels/tiles/ordered_sum.cuh"

namespace rapt::cuda::hopper {

enum NamedBarrier : int {
  kAllConsumers = 1,
  kOneConsumer = 2,  ///< One for each consumer.
  kMayFetch = 5,     ///< One for each producer, which waits there for the other.
  kMayLoad = 7,      ///< Likewise.
};

/// The low bits are each consumer's `TileFlags`, `kTileFlagBits` apart.
struct IterationFlags {
  enum : u32 { kExists = 1U << 28, kShifted = 1U << 29, kFirst = 1U << 30, kLast = 1U << 31 };

  u32 bits = 0;

  static RAPT_INLINE IterationFlags with(u32 tile_flags, bool shifted, SumOrder order) {
    return {kExists | tile_flags | (shifted ? kShifted : 0) | (order.first() ? kFirst : 0) |
            (order.last() ? kLast : 0)};
  }

  [[nodiscard]] RAPT_INLINE u32 of(int consumer) const { return bits >> kTileFlagBits * consumer; }
  [[nodiscard]] RAPT_INLINE bool visible(int consumer) const {
    return (of(consumer) & kVisible) != 0;
  }
  /// Whether any of the queries has a `RowStats::shift`.
  [[nodiscard]] RAPT_INLINE bool shifted() const { return (bits & kShifted) != 0; }
  // The work tile's place in the `SumOrder` of this tile of dQ.
  [[nodiscard]] RAPT_INLINE bool first() const { return (bits & kFirst) != 0; }
  [[nodiscard]] RAPT_INLINE bool last() const { return (bits & kLast) != 0; }
};

/// The producer's description of an iteration. It outlives the iteration's tiles, until its dQ is
/// written. Its pipeline is deep enough to need no empty barrier. Empty flags tell writers to exit.
struct alignas(16) IterationInfo {
  int query;   ///< The tile's first.
  int number;  ///< The index of the tile's LSE and delta, and of its sum of dQ.
  int head;
  SumOrder order;
  BatchIndex batch;
  Range rows;  ///< The sequence's queries within their tensor.
  IterationFlags flags;
  u32 padding[3] = {};  ///< NVRTC 13.0 would copy unnamed padding byte by byte.
};

/// The K and V tiles, and the iterations, that the two producers have loaded between them.
struct alignas(8) LoadCounts {
  u32 keys = 0;
  u32 iterations = 0;
};

/// The stage and phase of a pipeline's use number `count`.
template <int kStages, int kMessageBytes>
RAPT_INLINE Stage stage_at(const Pipeline<kStages, kMessageBytes>& pipeline, u32 count) {
  return pipeline.at(count % kStages, count / kStages % 2);
}

/// Both are the same stage if `dout_with_q`.
struct QueryStages {
  Stage q;
  Stage dout;
};

template <BackwardConfig kConfig>
struct BackwardShared {
  static constexpr auto kMap = kConfig.shared_map();
  static constexpr TileShape kK = kConfig.k_tile();
  static constexpr TileShape kV = kConfig.v_tile();
  static constexpr TileShape kQ = kConfig.q_tile();
  static constexpr TileShape kDout = kConfig.dout_tile();
  static constexpr TileShape kBias = kConfig.bias_tile();
  static constexpr TileShape kDs = kConfig.ds_tile();
  static_assert(sizeof(IterationInfo) == BackwardConfig::kInfoBytes &&
                kConfig.q_stages + 3 <= BackwardConfig::kInfoStages);

  u32 base = ptx::dynamic_shared();
  Pipeline<BackwardConfig::kWorkStages, kWorkTileBytes> work_pipeline{base + kMap.work_pipeline};
  Pipeline<kConfig.kInfoStages, kConfig.kInfoBytes> info_pipeline{base + kMap.info_pipeline};
  Pipeline<kConfig.kv_stages> k_pipeline{base + kMap.k_pipeline};
  Pipeline<kConfig.kv_stages> v_pipeline{base + kMap.v_pipeline};
  Pipeline<kConfig.q_stages> q_pipeline{base + kMap.q_pipeline};
  Pipeline<kConfig.dout_stages> dout_pipeline{base + kMap.dout_pipeline};
  Pipeline<kConfig.ds_stages> ds_pipeline{base + kMap.ds_pipeline};
  Pipeline<BackwardConfig::kDqBuffers> ready_pipeline{base + kMap.ready_pipeline};
  Pipeline<kConfig.slice_stages()> slice_pipeline{base + kMap.slice_pipeline};

  RAPT_INLINE void initialise() const {
    constexpr int kWarps = kConfig.groups.consumer_warps();
    work_pipeline.initialise(1, kWarps);
    info_pipeline.initialise(1, 1);
    k_pipeline.initialise(1, kWarps);
    v_pipeline.initialise(1, kWarps);
    q_pipeline.initialise(1, kWarps);
    dout_pipeline.initialise(1, kWarps);
    ds_pipeline.initialise(kWarps, kWarps);
    ready_pipeline.initialise(1, 1);
    slice_pipeline.initialise(4, 1);
    load_counts() = {};
  }

  /// Here and below, `count` numbers the CTA's iterations, across all its work tiles.
  [[nodiscard]] RAPT_INLINE QueryStages stages_of(u32 count) const {
    const Stage stage = stage_at(q_pipeline, count);
    if constexpr (kConfig.dout_with_q()) {
      return {stage, stage};
    } else {
      return {stage, stage_at(dout_pipeline, count)};
    }
  }

  RAPT_INLINE u32 k(Stage stage) const { return at<kMap.k, kK.bytes()>(stage); }
  RAPT_INLINE u32 v(Stage stage) const { return at<kMap.v, kV.bytes()>(stage); }
  RAPT_INLINE u32 q(Stage stage) const { return at<kMap.q, kQ.bytes()>(stage); }
  RAPT_INLINE u32 dout(Stage stage) const { return at<kMap.dout, kDout.bytes()>(stage); }
  RAPT_INLINE u32 bias(Stage stage) const { return at<kMap.bias, kBias.bytes()>(stage); }
  RAPT_INLINE u32 lse_delta(Stage stage) const {
    return at<kMap.lse_delta, sizeof(LseDeltaTile)>(stage);
  }
  RAPT_INLINE u32 lse_operand(Stage stage) const {
    return at<kMap.lse_operand, kConfig.lse_operand_bytes()>(stage);
  }
  RAPT_INLINE u32 dq(Stage stage) const { return at<kMap.dq, kConfig.dq_buffer_bytes()>(stage); }
  RAPT_INLINE u32 ds(Stage stage) const { return at<kMap.ds, kDs.bytes()>(stage); }

  RAPT_INLINE const LseDeltaTile& lse_delta_in(Stage stage) const {
    return ptx::shared_object<const LseDeltaTile>(lse_delta(stage));
  }

  RAPT_INLINE LoadCounts& load_counts() const {
    return ptx::shared_object<LoadCounts>(base + kMap.load_counts);
  }

  RAPT_INLINE IterationInfo& info(u32 count) const {
    return stage_at(info_pipeline, count).template message<IterationInfo>();
  }

 private:
  template <u32 kStart, u32 kBytes>
  RAPT_INLINE u32 at(Stage stage) const {
    return base + kStart + stage.index * kBytes;
  }
};

}  // namespace rapt::cuda::hopper
