// The backward kernel's shared memory, and the messages that its warps pass through it.
#pragma once

#include "cuda/families/hopper/backward/config.hpp"
#include "cuda/kernels/hopper/tile.cuh"
#include "cuda/kernels/tiles/ordered_sum.cuh"

namespace rapt::cuda::hopper {

inline constexpr auto kConfig = RAPT_CONFIG(BackwardConfig);
inline constexpr auto kMap = kConfig.shared_map();
inline constexpr ScoreOptions kScores = kConfig.scores;
inline constexpr Scalar kType = kScores.type;
inline constexpr int kQueries = kConfig.queries();
inline constexpr int kConsumers = kConfig.groups.consumers;
inline constexpr int kSlices = kConfig.dq_slices();
inline constexpr bool kDk = kConfig.computes_dk_dq;
inline constexpr bool kDv = kConfig.computes_dv;
inline constexpr TileShape kKTile = kConfig.k_tile();
inline constexpr TileShape kVTile = kConfig.v_tile();
inline constexpr TileShape kQTile = kConfig.q_tile();
inline constexpr TileShape kDoutTile = kConfig.dout_tile();
inline constexpr TileShape kBiasTile = kConfig.bias_tile();
inline constexpr TileShape kDsTile = kConfig.ds_tile();
inline constexpr TileShape kDqTile = kConfig.dq_tile();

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

  static RAPT_INLINE IterationFlags with(u32 tile_flags, bool shifted) {
    return {kExists | tile_flags | (shifted ? kShifted : 0)};
  }

  [[nodiscard]] RAPT_INLINE IterationFlags in(SumOrder order) const {
    return {(bits & ~(kFirst | kLast)) | (order.first() ? kFirst : 0) | (order.last() ? kLast : 0)};
  }

  [[nodiscard]] RAPT_INLINE u32 of(int consumer) const { return bits >> kTileFlagBits * consumer; }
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
  u32 mask_tiles[3] = {};  ///< Of a sparse mask: where each consumer's bits are.
};
static_assert(sizeof(IterationInfo) == kConfig.kInfoBytes);
static_assert(kConfig.q_stages + 3 <= kConfig.kInfoStages);

/// The K and V tiles, and the iterations, that the two producers have loaded between them.
struct alignas(8) LoadCounts {
  u32 keys = 0;
  u32 iterations = 0;
};

/// Both are the same stage if `dout_with_q`.
struct QueryStages {
  Stage q;
  Stage dout;
};

struct Shared {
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

  Buffers<kMap.k, kKTile.bytes()> k{base};
  Buffers<kMap.v, kVTile.bytes()> v{base};
  Buffers<kMap.q, kQTile.bytes()> q{base};
  Buffers<kMap.dout, kDoutTile.bytes()> dout{base};
  Buffers<kMap.bias, kBiasTile.bytes()> bias{base};
  Buffers<kMap.lse_delta, sizeof(LseDeltaTile)> lse_delta{base};
  Buffers<kMap.lse_operand, kConfig.lse_operand_bytes()> lse_operand{base};
  Buffers<kMap.ds, kDsTile.bytes()> ds{base};
  Buffers<kMap.dq, kConfig.dq_buffer_bytes()> dq{base};

  /// Here and below, `count` numbers the CTA's iterations, across all its work tiles.
  [[nodiscard]] RAPT_INLINE QueryStages stages_of(u32 count) const {
    const Stage stage = q_pipeline.nth(count);
    if constexpr (kConfig.dout_with_q()) {
      return {stage, stage};
    } else {
      return {stage, dout_pipeline.nth(count)};
    }
  }

  RAPT_INLINE LoadCounts& load_counts() const {
    return ptx::shared_object<LoadCounts>(base + kMap.load_counts);
  }

  RAPT_INLINE IterationInfo& info(u32 count) const {
    return info_pipeline.nth(count).message<IterationInfo>();
  }
};

}  // namespace rapt::cuda::hopper
