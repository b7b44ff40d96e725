// The configuration and shared-memory map of the forward kernel for wide and latent heads.
// Host and device both include this file.
#pragma once

#include "cuda/families/latent/config.hpp"

namespace rapt::cuda::hopper::latent {

struct ForwardConfig {
  static constexpr const char* kSource = "cuda/families/latent/forward.cu";
  static constexpr const char* kEntry = "rapt_latent_forward";
  static constexpr Warpgroups groups{3, 32};
  static constexpr int kWorkStages = 2;
  static constexpr int kWorkBytes = 272;
  static constexpr int kSchedulerBytes = 16;
  static constexpr int kProbabilityStages = 2;

  ScoreOptions scores;
  int head_dim = 0;
  int value_dim = 0;
  /// If not 0, a warp's rows are 16 heads of one query, and this many warps have the same query.
  int head_warps = 0;
  int index_block = 0;   ///< 0 without lists of keys.
  int key_stages = 0;    ///< Each holds half a tile.
  int value_stages = 0;  ///< For each half. 0 if the values are the keys' first columns.
  bool paged = false;
  bool by_tma = false;
  bool fp8_kv = false;
  bool q_in_registers = false;  ///< Its first half is.

  [[nodiscard]] constexpr bool gathers() const { return !by_tma; }
  [[nodiscard]] constexpr int queries() const {
    return head_warps > 0 ? 4 / head_warps : kWarpgroupRows;
  }
  [[nodiscard]] static constexpr int keys() { return kKeys; }

  /// The columns of K and V come as two halves of this width. What K has beyond is its tail.
  [[nodiscard]] constexpr int half() const {
    return round_up(max(min(head_dim, kWidestValue), value_dim), 128) / 2;
  }
  [[nodiscard]] constexpr TileShape k_tile() const { return tile_of(half()); }
  [[nodiscard]] constexpr TileShape v_tile() const { return k_tile(); }
  [[nodiscard]] constexpr TileShape tail_tile() const { return tile_of(head_dim - 2 * half()); }
  [[nodiscard]] constexpr int q_register_columns() const { return q_in_registers ? half() : 0; }
  /// The rest of Q.
  [[nodiscard]] constexpr TileShape q_tile() const {
    return tile_of(head_dim - q_register_columns());
  }
  [[nodiscard]] static constexpr TileShape bias_tile() { return {}; }
  [[nodiscard]] static constexpr TileShape box(TileShape tile) { return tile; }

  [[nodiscard]] constexpr int feed_stages() const { return by_tma ? 4 : 3; }
  [[nodiscard]] constexpr int feed_bytes() const {
    return kHeaderBytes + (by_tma ? 2 : kKeys) * kPlaceBytes;
  }

  struct SharedMap {
    u32 q, k, tail, v, probabilities, factors, scheduler;
    u32 work_pipeline, feed_pipeline, q_pipeline, k_pipeline, tail_pipeline, v_pipelines,
        probability_pipeline, second_probability_pipeline, end;
  };

  [[nodiscard]] constexpr SharedMap shared_map() const {
    SharedCarver memory;
    return {.q = memory.tiles(1, q_tile()),
            .k = memory.tiles(key_stages, k_tile()),
            .tail = memory.tiles(1, tail_tile()),
            .v = memory.tiles(2 * value_stages, v_tile()),
            .probabilities = memory.tiles(kProbabilityStages, tile_of(kKeys)),
            .factors = memory.bytes(kProbabilityStages * kWarpgroupRows * 4),
            .scheduler = memory.bytes(kSchedulerBytes),
            .work_pipeline = memory.bytes(pipeline_bytes(kWorkStages, kWorkBytes)),
            .feed_pipeline = memory.bytes(pipeline_bytes(feed_stages(), feed_bytes())),
            .q_pipeline = memory.bytes(pipeline_bytes(1)),
            .k_pipeline = memory.bytes(pipeline_bytes(key_stages, kHeaderBytes)),
            .tail_pipeline = memory.bytes(pipeline_bytes(1)),
            .v_pipelines = memory.bytes(2 * pipeline_bytes(value_stages)),
            .probability_pipeline = memory.bytes(pipeline_bytes(kProbabilityStages, 8)),
            .second_probability_pipeline = memory.bytes(pipeline_bytes(kProbabilityStages)),
            .end = memory.bytes(0)};
  }

  [[nodiscard]] static constexpr int threads() { return groups.threads(); }
  [[nodiscard]] constexpr int shared_bytes() const { return static_cast<int>(shared_map().end); }
};

struct LatentParams : ForwardParams {
  Strided key_indices;
  int entries = 0;
  int head_tiles = 1;  ///< The work tiles that divide the query heads of one key head.
  /// `results`, with the strides from one of a warp's rows to the next in `row`.
  RowResults by_row;

  void declare(auto& access) const {
    ForwardParams::declare(access);
    access.reads(key_indices);
  }
};

}  // namespace rapt::cuda::hopper::latent
