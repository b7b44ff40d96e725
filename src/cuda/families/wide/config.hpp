// The configuration and shared-memory map of the backward kernels with resident operands.
// Host and device both include this file.
#pragma once

#include "cuda/kernels/hopper/config.hpp"

namespace rapt::cuda::hopper {

/// Configures one of three kernels. A "qk" operand is Q or K, and a "dov" operand dO or V.
struct WideConfig {
  static constexpr const char* kSource = "cuda/families/wide/kernel.cu";
  static constexpr const char* kEntry = "rapt_hopper_wide";
  static constexpr int kWorkStages = 2;
  static constexpr Warpgroups groups{2, 40};

  enum class Result : int { dq, dk, dv };

  ScoreOptions scores;
  Result result = Result::dq;
  int head_dim = 0;
  int value_dim = 0;
  int stream_rows = 0;  ///< In each streamed tile.
  int qk_stages = 0;
  int dov_stages = 0;

  [[nodiscard]] constexpr bool owns_keys() const {
    return result == Result::dk || result == Result::dv;
  }
  [[nodiscard]] constexpr bool needs_dp() const {
    return result == Result::dq || result == Result::dk;
  }
  [[nodiscard]] constexpr int queries() const { return owns_keys() ? stream_rows : kWarpgroupRows; }
  [[nodiscard]] constexpr int keys() const { return owns_keys() ? kWarpgroupRows : stream_rows; }

  // Each consumer has a tile of its own, with half of the columns.
  static constexpr TileShape half(int rows, int dim) {
    return TileShape::of(rows, round_up(dim, 64) / 2);
  }
  [[nodiscard]] constexpr TileShape q_tile() const { return half(queries(), head_dim); }
  [[nodiscard]] constexpr TileShape k_tile() const { return half(keys(), head_dim); }
  [[nodiscard]] constexpr TileShape v_tile() const { return half(keys(), value_dim); }
  [[nodiscard]] constexpr TileShape dout_tile() const { return half(queries(), value_dim); }
  [[nodiscard]] static constexpr TileShape bias_tile() { return {}; }

  /// The streamed tile that the last GEMM does not read is also the buffer for `exchange_halves`.
  [[nodiscard]] constexpr int qk_bytes() const {
    return max(half(stream_rows, head_dim).bytes(),
               needs_dp() ? 0 : kWarpgroupRows * stream_rows * 4);
  }
  [[nodiscard]] constexpr int dov_bytes() const {
    return max(half(stream_rows, value_dim).bytes(),
               needs_dp() ? kWarpgroupRows * stream_rows * 8 : 0);
  }

  struct SharedMap {
    u32 resident_qk, resident_dov, qk, dov, lse_delta, work_pipeline, resident_pipeline,
        qk_pipeline, dov_pipeline, end;
  };

  [[nodiscard]] constexpr SharedMap shared_map() const {
    SharedCarver memory;
    return {.resident_qk = memory.tiles(2, half(kWarpgroupRows, head_dim)),
            .resident_dov = memory.tiles(needs_dp() ? 2 : 0, half(kWarpgroupRows, value_dim)),
            .qk = memory.bytes(2 * qk_stages * qk_bytes()),
            .dov = memory.bytes(2 * dov_stages * dov_bytes()),
            .lse_delta = memory.bytes(owns_keys() ? qk_stages * sizeof(LseDeltaTile) : 0),
            .work_pipeline = memory.bytes(pipeline_bytes(kWorkStages, kWorkTileBytes)),
            .resident_pipeline = memory.bytes(pipeline_bytes(1)),
            .qk_pipeline = memory.bytes(pipeline_bytes(qk_stages, kIterationBytes)),
            .dov_pipeline = memory.bytes(pipeline_bytes(dov_stages)),
            .end = memory.bytes(0)};
  }

  [[nodiscard]] static constexpr int threads() { return groups.threads(); }
  [[nodiscard]] constexpr int shared_bytes() const { return static_cast<int>(shared_map().end); }
};

}  // namespace rapt::cuda::hopper
