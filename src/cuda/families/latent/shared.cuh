// The forward kernel's shared memory, and the messages that its warps pass through it.
#pragma once

#include "cuda/families/latent/forward_config.hpp"
#include "cuda/families/latent/gather.cuh"
#include "cuda/kernels/tiles/write_rows.cuh"
#include "rules/floats.hpp"

namespace rapt::cuda::hopper::latent {

inline constexpr auto kConfig = RAPT_CONFIG(ForwardConfig);
inline constexpr auto kMap = kConfig.shared_map();
inline constexpr ScoreOptions kScores = kConfig.scores;
inline constexpr Scalar kType = kScores.type;
inline constexpr bool kRowsAreHeads = kConfig.head_warps > 0;
inline constexpr bool kListed = kConfig.index_block > 0;
inline constexpr bool kSharesRows = kConfig.value_stages == 0;
inline constexpr int kHalf = kConfig.half();
inline constexpr TileShape kHalfTile = kConfig.k_tile();
inline constexpr TileShape kTailTile = kConfig.tail_tile();
inline constexpr TileShape kQTile = kConfig.q_tile();
inline constexpr TileShape kProbabilityTile = tile_of(kKeys);
inline constexpr bool kHasTail = kTailTile.columns > 0;

inline constexpr int kLoaderWarps = 3;
/// Those that load Q and K. Any others load a half of V each.
inline constexpr int kKeyWarps = kSharesRows ? kLoaderWarps : 1;

using CacheElement = FloatBits<kConfig.fp8_kv ? Scalar::float8_e4m3 : Scalar::float16>;
using Head = CachedHead<CacheElement, kConfig.paged>;
using Rows = TileRows<kConfig.head_warps>;

/// What the scheduler publishes for a work tile.
struct Work {
  WorkTile work_tile;  ///< As the schedule has it.
  Rows rows;
  int kv_head;            ///< Negative if there is no more work.
  int split;              ///< Its index among all splits; negative if it is not split.
  RowTargets targets[4];  ///< Of each 16 rows.

  /// Of q, k or v.
  [[nodiscard]] RAPT_INLINE float descale(const LatentParams& params, int which) const {
    const Sequence& sequence = work_tile.sequence;
    return sequence.k_rows > 0 ? descale_at(params.descale[which], sequence.batch, kv_head) : 1;
  }
};
static_assert(sizeof(Work) <= ForwardConfig::kWorkBytes);

/// What follows a work tile's last probabilities. It stands in for the softmax in the epilogue.
struct alignas(16) Totals {
  RowTotals own;  ///< Of the lane's upper row in even lanes, and its lower in odd ones.
  float sink;

  [[nodiscard]] RAPT_INLINE RowTotals totals_by_parity(int /*half*/, float /*scale*/) const {
    return own;
  }
};

struct Shared {
  using ValuePipeline = Pipeline<max(kConfig.value_stages, 1)>;

  u32 base = ptx::dynamic_shared();
  Pipeline<ForwardConfig::kWorkStages, ForwardConfig::kWorkBytes> work_pipeline{base +
                                                                                kMap.work_pipeline};
  Pipeline<kConfig.feed_stages(), kConfig.feed_bytes()> feed_pipeline{base + kMap.feed_pipeline};
  /// Only for its empty barrier. Q arrives with the first half tile of K that needs it.
  Pipeline<1> q_pipeline{base + kMap.q_pipeline};
  Pipeline<kConfig.key_stages, kHeaderBytes> k_pipeline{base + kMap.k_pipeline};
  Pipeline<1> tail_pipeline{base + kMap.tail_pipeline};
  /// Its message says whether the tile is the last.
  Pipeline<ForwardConfig::kProbabilityStages, 8> probability_pipeline{base +
                                                                      kMap.probability_pipeline};
  /// Only for its full barriers, which tell the second half of P V when to start.
  Pipeline<ForwardConfig::kProbabilityStages> second_pipeline{base +
                                                              kMap.second_probability_pipeline};

  Buffers<kMap.k, kHalfTile.bytes()> k{base};
  Buffers<kMap.tail, kTailTile.bytes()> tail{base};
  Buffers<kMap.v, kHalfTile.bytes(), 2> v{base};
  Buffers<kMap.probabilities, kProbabilityTile.bytes()> probabilities{base};
  Buffers<kMap.factors, kWarpgroupRows * 4> factors{base};

  [[nodiscard]] RAPT_INLINE u32 q() const { return base + kMap.q; }
  [[nodiscard]] RAPT_INLINE ValuePipeline v_pipeline(int half) const {
    return ValuePipeline(base + kMap.v_pipelines + half * pipeline_bytes(kConfig.value_stages));
  }
  /// The stage whose full barrier lets `half` multiply by these probabilities.
  [[nodiscard]] RAPT_INLINE Stage signal(const Stage& stage, int half) const {
    return half == 0 ? stage : second_pipeline.at(stage.index, stage.phase);
  }
  /// The lane's two rows' factors, by which the earlier P V is to be rescaled.
  [[nodiscard]] RAPT_INLINE float2& own_factors(const Stage& stage) const {
    return ptx::shared_object<float2>(factors(stage) +
                                      ptx::thread_here() % ptx::kWarpgroupThreads / 4 * 8);
  }
  [[nodiscard]] RAPT_INLINE Totals& own_totals(const Stage& stage) const {
    return ptx::shared_object<Totals>(probabilities(stage) +
                                      ptx::thread_here() % ptx::kWarpgroupThreads * sizeof(Totals));
  }
};

}  // namespace rapt::cuda::hopper::latent
