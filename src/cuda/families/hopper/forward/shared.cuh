// The forward kernel's view of its shared memory, and the messages that its warps leave there.
#pragma once

#include "cuda/families/hopper/forward/config.hpp"
#include "cuda/kernels/hopper/tile.cuh"
#include "cuda/kernels/tiles/write_rows.cuh"

namespace rapt::cuda::hopper {

inline constexpr auto kConfig = RAPT_CONFIG(ForwardConfig);
inline constexpr auto kShared = kConfig.shared_map();
inline constexpr ScoreOptions kScores = kConfig.scores;
inline constexpr int kConsumers = kConfig.groups.consumers;
inline constexpr int kKeys = kConfig.keys();
inline constexpr TileShape kQTile = kConfig.q_tile();
inline constexpr TileShape kKTile = kConfig.k_tile();
inline constexpr TileShape kVTile = kConfig.v_tile();
inline constexpr TileShape kVOperand = kConfig.v_operand();
inline constexpr TileShape kBiasTile = kConfig.bias_tile();
inline constexpr bool kTiledBias = kBiasTile.bytes() > 0;
inline constexpr bool kFp8 = kConfig.fp8_products();
// Without the cast, NVRTC 12.4 and 12.6 take the two arms for different types.
inline constexpr Scalar kOutType = kFp8 ? Scalar::bfloat16 : Scalar{kScores.type};

// The first warp of the block drives TMA, and leaves V to the second if there are many boxes to
// load. Where TMA will not do, the first three gather every tile together.
inline constexpr int kGatherWarps = 3;
inline constexpr int kTileWriters = kConfig.gathers() ? kGatherWarps : 1;
inline constexpr bool kValuesApart = kConfig.page_box > 0 && !kFp8;
inline constexpr int kLoaderWarps = kValuesApart ? 2 : kTileWriters;

// Named barriers.
inline constexpr int kLeadBarrier = 1;
inline constexpr int kFirstTurnBarrier = 2;

/// One consumer warp's part of an item.
struct alignas(16) Share {
  RowTargets targets;
  Range steps;  ///< Those in which its warpgroup sees anything.
  Range whole;  ///< A run of those, in which the warp sees everything.
  int head;
  int row;          ///< Its first, within the sequence.
  const u32* mask;  ///< Its row of bit blocks.
  MappedRows::Place bias;
};

/// Without a mask, steps have their tiles' numbers in the `KeyOrder`. With one they count from 0.
struct Item {
  Sequence sequence;
  Range steps;
  Range tiles;  ///< Under a mask: the numbers of all that may be visible.
  int kv_head;
  float descale;  ///< What the products have to be multiplied by.
  int part;  ///< Its number among all the parts of a split `LastWave`; negative if it is whole.
  bool exists;
  Share shares[4 * kConsumers];
};
static_assert(sizeof(Item) <= kConfig.item_bytes());

/// Under a mask, this travels with each tile of K.
struct alignas(8) IterationMessage {
  int key;    ///< The tile's first.
  u32 flags;  ///< `TileFlags` for each consumer in turn.
};

constexpr u32 flags_of_consumer(u32 flags, int consumer) {
  return flags >> (kTileFlagBits * consumer) & ((1U << kTileFlagBits) - 1);
}

struct Shared {
  u32 base = ptx::dynamic_shared();
  Pipeline<ForwardConfig::kWorkStages, kConfig.item_bytes()> work_pipeline{base +
                                                                           kShared.work_pipeline};
  Pipeline<kConfig.q_stages> q_pipeline{base + kShared.q_pipeline};
  Pipeline<kConfig.kv_stages, kIterationBytes> k_pipeline{base + kShared.k_pipeline};
  Pipeline<kConfig.kv_stages, kIterationBytes> v_pipeline{base + kShared.v_pipeline};
  Pipeline<kConfig.raw_stages()> raw_pipeline{base + kShared.raw_pipeline};
  Pipeline<kConfig.bias_stages> bias_pipeline{base + kShared.bias_pipeline};

  /// The slot of V that belongs to the same step.
  RAPT_INLINE Stage beside(Stage k_stage) const {
    return v_pipeline.at(k_stage.index, k_stage.phase);
  }

  RAPT_INLINE u32 q(Stage stage, int consumer) const {
    return base + kShared.q + (stage.index * kConsumers + consumer) * kQTile.bytes();
  }
  RAPT_INLINE u32 bias(Stage stage, int consumer) const {
    return base + kShared.bias + (stage.index * kConsumers + consumer) * kBiasTile.bytes();
  }
  RAPT_INLINE u32 k(Stage stage) const { return base + kShared.k + stage.index * kKTile.bytes(); }
  RAPT_INLINE u32 v(Stage stage) const {
    return base + kShared.v + stage.index * kVOperand.bytes();
  }
  RAPT_INLINE u32 raw_v(Stage stage) const {
    return base + kShared.raw_v + stage.index * kVTile.bytes();
  }

  /// Calls `work(work_tile)` for each item that the scheduler publishes.
  template <class Work>
  RAPT_INLINE void for_each_work_tile(Work work) {
    for_each_message<Item>(work_pipeline, [&](const Item& work_tile) {
      if (!ptx::any(work_tile.exists)) return false;
      work(work_tile);
      return true;
    });
  }
};

/// Each warp calls this before it touches global memory.
RAPT_INLINE void follow_previous_kernel(const ForwardParams& params) {
  if (!params.concurrent) ptx::follow_previous_kernel();
}

RAPT_INLINE Range uniform(Range range) {
  return {ptx::uniform(range.begin), ptx::uniform(range.end)};
}

}  // namespace rapt::cuda::hopper
