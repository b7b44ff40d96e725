// The configuration and shared-memory map of Hopper's float32 forward kernel.
// Host and device both include this file.
#pragma once

#include "cuda/kernels/hopper/config.hpp"

namespace rapt::cuda::hopper {

/// Both head sizes are multiples of 16, so that no MMA reads from the hi term into the lo term.
struct Float32ForwardConfig {
  static constexpr const char* kSource = "cuda/families/float32/forward.cu";
  static constexpr const char* kEntry = "rapt_hopper_forward_float32";
  static constexpr int kWorkStages = 2;
  static constexpr int kMessageBytes = 272;
  static constexpr int terms = 2;

  ScoreOptions scores;
  Warpgroups groups;
  int head_dim = 0;
  int value_dim = 0;
  int kv_stages = 0;

  [[nodiscard]] constexpr int queries() const { return kWarpgroupRows * groups.consumers; }
  [[nodiscard]] static constexpr int keys() { return 64; }
  [[nodiscard]] constexpr TileShape q_tile() const { return TileShape::of(queries(), head_dim); }
  [[nodiscard]] constexpr TileShape k_tile() const { return TileShape::of(keys(), head_dim); }
  [[nodiscard]] constexpr TileShape v_tile() const { return TileShape::of(keys(), value_dim); }
  [[nodiscard]] static constexpr TileShape bias_tile() { return {}; }

  struct SharedMap {
    u32 q, k, v, work_pipeline, q_pipeline, k_pipeline, v_pipeline, end;
  };

  [[nodiscard]] constexpr SharedMap shared_map() const {
    SharedCarver memory;
    return {.q = memory.tiles(terms, q_tile()),
            .k = memory.tiles(kv_stages * terms, k_tile()),
            .v = memory.tiles(kv_stages * terms, v_tile()),
            .work_pipeline = memory.bytes(pipeline_bytes(kWorkStages, kWorkTileBytes)),
            .q_pipeline = memory.bytes(pipeline_bytes(1)),
            .k_pipeline = memory.bytes(pipeline_bytes(kv_stages, kMessageBytes)),
            .v_pipeline = memory.bytes(pipeline_bytes(kv_stages, kMessageBytes)),
            .end = memory.bytes(0)};
  }

  [[nodiscard]] constexpr int threads() const { return groups.threads(); }
  [[nodiscard]] constexpr int shared_bytes() const { return static_cast<int>(shared_map().end); }
};

}  // namespace rapt::cuda::hopper
