// The configurations and shared-memory maps of Hopper's float32 kernels.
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

/// The head sizes are as in forward.
struct Float32BackwardConfig {
  static constexpr const char* kSource = "cuda/families/float32/backward.cu";
  static constexpr const char* kEntry = "rapt_hopper_backward_float32";
  static constexpr int kWorkStages = 2;
  static constexpr int kKeyMessageBytes = 2 * 4 * kWarpgroupRows;
  static constexpr int kQueryMessageBytes =
      sizeof(LseDeltaTile) + kKeyMessageBytes + kIterationBytes;
  static constexpr int kTurnStages = 2;
  static constexpr int kTurnBytes = 16;
  static constexpr int kScoreBytes = 4 * kWarpgroupRows * kWarpgroupRows;
  static constexpr int terms = 2;

  ScoreOptions scores;
  Warpgroups groups;
  int head_dim = 0;
  int value_dim = 0;
  int kv_stages = 1;
  int q_stages = 2;      ///< For Q and dO.
  int score_stages = 1;  ///< For P and dS.
  bool split = false;    ///< Split-Q: see `GradientSums::splits`.
  u8 padding[3] = {};

  [[nodiscard]] static constexpr int queries() { return kWarpgroupRows; }
  [[nodiscard]] static constexpr int keys() { return kWarpgroupRows; }
  [[nodiscard]] constexpr int widest() const { return max(head_dim, value_dim); }
  [[nodiscard]] constexpr TileShape q_tile() const { return TileShape::of(queries(), head_dim); }
  [[nodiscard]] constexpr TileShape k_tile() const { return q_tile(); }
  [[nodiscard]] constexpr TileShape v_tile() const { return TileShape::of(keys(), value_dim); }
  [[nodiscard]] constexpr TileShape dout_tile() const { return v_tile(); }
  [[nodiscard]] static constexpr TileShape bias_tile() { return {}; }
  /// Of K and V, or of Q and dO.
  [[nodiscard]] constexpr int stage_bytes() const {
    return terms * (k_tile().bytes() + v_tile().bytes());
  }

  [[nodiscard]] static constexpr int dq_counters() { return 1; }
  [[nodiscard]] constexpr int dq_floats() const { return queries() * head_dim; }
  [[nodiscard]] constexpr int dkv_floats() const { return 2 * keys() * widest(); }

  struct SharedMap {
    u32 kv, q, scores, work_pipeline, kv_pipeline, q_pipeline, p_pipeline, ds_pipeline,
        turn_pipeline, end;
  };

  [[nodiscard]] constexpr SharedMap shared_map() const {
    SharedCarver memory;
    return {.kv = memory.bytes(kv_stages * stage_bytes()),
            .q = memory.bytes(q_stages * stage_bytes()),
            .scores = memory.bytes(score_stages * kScoreBytes),
            .work_pipeline = memory.bytes(pipeline_bytes(kWorkStages, kWorkTileBytes)),
            .kv_pipeline = memory.bytes(pipeline_bytes(kv_stages, kKeyMessageBytes)),
            .q_pipeline = memory.bytes(pipeline_bytes(q_stages, kQueryMessageBytes)),
            .p_pipeline = memory.bytes(pipeline_bytes(score_stages)),
            .ds_pipeline = memory.bytes(pipeline_bytes(score_stages)),
            .turn_pipeline = memory.bytes(pipeline_bytes(kTurnStages, kTurnBytes)),
            .end = memory.bytes(0)};
  }

  [[nodiscard]] constexpr int threads() const { return groups.threads(); }
  [[nodiscard]] constexpr int shared_bytes() const { return static_cast<int>(shared_map().end); }
};

}  // namespace rapt::cuda::hopper
