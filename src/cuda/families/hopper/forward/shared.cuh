// The forward kernel's shared memory, and the messages that its warps pass through it.
#pragma once

#include "cuda/families/hopper/forward/config.hpp"
#include "cuda/kernels/hopper/tile.cuh"
#include "cuda/kernels/tiles/write_rows.cuh"

namespace rapt::cuda::hopper {

inline constexpr auto kConfig = RAPT_CONFIG(ForwardConfig);
inline constexpr auto kMap = kConfig.shared_map();
inline constexpr ScoreOptions kScores = kConfig.scores;
inline constexpr bool kSparse = TileSource<kScores>::kSparse;
inline constexpr bool kWalks = kScores.mask == kSparseMask;  ///< See sparse_walk.cuh.
inline constexpr int kConsumers = kConfig.groups.consumers;
inline constexpr int kKeys = kConfig.keys();
inline constexpr TileShape kQTile = kConfig.q_tile();
inline constexpr TileShape kKTile = kConfig.k_tile();
inline constexpr TileShape kVTile = kConfig.v_tile();
inline constexpr TileShape kVOperand = kConfig.v_operand();
inline constexpr TileShape kBiasTile = kConfig.bias_tile();
inline constexpr bool kTiledBias = kBiasTile.bytes() > 0;
inline constexpr bool kFp8 = kConfig.fp8_gemms();
// Without the cast, NVRTC 12.4 and 12.6 take the two arms for different types.
inline constexpr Scalar kOutType = kFp8 ? Scalar::bfloat16 : Scalar{kScores.type};

// Warp 0 issues the TMA loads, and leaves V to warp 1 if a paged cache makes them many. Where TMA
// cannot be used, three warps gather every tile together.
inline constexpr int kGatherWarps = 3;
inline constexpr int kTileWriters = kConfig.gathers() ? kGatherWarps : 1;
inline constexpr bool kSeparateVLoader = kConfig.page_box > 0 && !kFp8;
inline constexpr int kLoaderWarps = kSeparateVLoader ? 2 : kTileWriters;

// Named barriers.
inline constexpr int kWakeSchedulerBarrier = 1;
inline constexpr int kPingPongBarrier = 2;  ///< The first of one for each consumer.

/// One consumer warp's 16 rows of a work tile.
struct alignas(16) WarpWork {
  RowTargets targets;
  Range iterations;  ///< From the first to the last in which its warpgroup has a visible score.
  /// A run of those in which this warp needs no masking. Under a sparse mask, the key tiles that
  /// lie within the band for its whole warpgroup.
  Range full;
  int head;
  int row;           ///< The first, within the sequence.
  const void* mask;  ///< Its row of bit blocks, or its `SparseMask::Row`.
  MappedRows::Place bias;
};

/// What the scheduler publishes for a work tile. Within a band, an iteration's number is its key
/// tile's in the `KeyOrder`. With a sparse tile source, iterations count from 0.
struct WorkDescriptor {
  Sequence sequence;
  Range iterations;
  Range candidates;  ///< The key tiles to classify. Under a packed mask, in the `KeyOrder`.
  int kv_head;
  float descale;  ///< For fp8 inputs: the factor of Q K^T, unless it is in `scale_log2`.
  int split;      ///< Its index among all splits of the `LastWave`; negative if it is not split.
  bool exists;
  // Only in a varlen batch that is split: its work tile's splits, and which of them it is.
  u8 splits;
  u8 own_split;
  WarpWork warps[4 * kConsumers];
};
inline constexpr int kDescriptorBytes = kConfig.descriptor_bytes();
static_assert(sizeof(WorkDescriptor) <= kDescriptorBytes);

/// With a sparse tile source, the loader sends this with each tile of K.
struct alignas(kWalks ? 16 : 8) IterationMessage {
  int key;  ///< The tile's first.
  /// Under a packed mask, the `TileFlags` of all consumers, `kTileFlagBits` each. Under a sparse
  /// mask, those of one consumer, without `kVisible`.
  u32 flags;
  u32 tiles[2];  ///< Of a sparse mask: where the bits of each 64 keys are.
};
static_assert(sizeof(IterationMessage) <= kIterationBytes);

constexpr u32 flags_of_consumer(u32 flags, int consumer) {
  return flags >> (kTileFlagBits * consumer) & ((1U << kTileFlagBits) - 1);
}

struct Shared {
  u32 base = ptx::dynamic_shared();
  Pipeline<kConfig.kWorkStages, kDescriptorBytes> work_pipeline{base + kMap.work_pipeline};
  Pipeline<kConfig.q_stages> q_pipeline{base + kMap.q_pipeline};
  Pipeline<kConfig.kv_stages, kConfig.iteration_bytes()> k_pipeline{base + kMap.k_pipeline};
  Pipeline<kConfig.kv_stages, kConfig.iteration_bytes()> v_pipeline{base + kMap.v_pipeline};
  Pipeline<kConfig.raw_stages()> raw_pipeline{base + kMap.raw_pipeline};
  Pipeline<kConfig.bias_stages> bias_pipeline{base + kMap.bias_pipeline};

  Buffers<kMap.q, kQTile.bytes(), kConsumers> q{base};
  Buffers<kMap.k, kKTile.bytes()> k{base};
  Buffers<kMap.v, kVOperand.bytes()> v{base};
  Buffers<kMap.raw_v, kVTile.bytes()> raw_v{base};
  Buffers<kMap.bias, kBiasTile.bytes(), kConsumers> bias{base};

  /// The stage of V for the same iteration.
  RAPT_INLINE Stage v_stage_of(Stage k_stage) const {
    return v_pipeline.at(k_stage.index, k_stage.phase);
  }

  template <class Work>
  RAPT_INLINE void for_each_work_tile(Work work) {
    for_each_message<WorkDescriptor>(work_pipeline, [&](const WorkDescriptor& work_tile) {
      if (!ptx::any(work_tile.exists)) return false;
      work(work_tile);
      return true;
    });
  }
};

/// For programmatic dependent launch, each warp calls this before it touches global memory.
RAPT_INLINE void follow_previous_kernel(const ForwardParams& params) {
  if (!params.concurrent) ptx::follow_previous_kernel();
}

/// This launch's first column of V and O. Only fp8 takes more than one launch.
RAPT_INLINE int first_column(const ForwardParams& params) {
  return kFp8 ? params.column_block * kConfig.value_dim : 0;
}

RAPT_INLINE Range uniform(Range range) {
  return {ptx::uniform(range.begin), ptx::uniform(range.end)};
}

}  // namespace rapt::cuda::hopper
