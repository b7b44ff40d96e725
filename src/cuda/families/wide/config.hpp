// The configuration and shared-memory map of the kernels for wide heads.
// Host and device both include this file.
#pragma once

#include "cuda/kernels/hopper/config.hpp"

namespace rapt::cuda::hopper {

/// The four kernels for head sizes up to 512.
struct WideConfig {
  static constexpr const char* kSource = "cuda/families/wide/kernel.cu";
  static constexpr const char* kEntry = "rapt_hopper_wide";
  static constexpr int kWorkStages = 2;
  static constexpr Warpgroups groups{2, 40};

  enum class Result : int { out, dq, dk, dv };

  ScoreOptions scores;
  Result result = Result::out;
  int head_dim = 0;
  int value_dim = 0;
  int step_rows = 0;
  int first_stages = 0;   ///< Of the streamed operand of the scores: K, or Q.
  int second_stages = 0;  ///< Of the other: V, or dO.

  [[nodiscard]] constexpr bool owns_keys() const {
    return result == Result::dk || result == Result::dv;
  }
  [[nodiscard]] constexpr bool needs_dp() const {
    return result == Result::dq || result == Result::dk;
  }
  [[nodiscard]] constexpr int queries() const { return owns_keys() ? step_rows : kWarpgroupRows; }
  [[nodiscard]] constexpr int keys() const { return owns_keys() ? kWarpgroupRows : step_rows; }

  // Each consumer has a tile of its own, with half of the columns.
  static constexpr TileShape half(int rows, int dim) {
    return TileShape::of(rows, round_up(dim, 64) / 2);
  }
  [[nodiscard]] constexpr TileShape q_tile() const { return half(queries(), head_dim); }
  [[nodiscard]] constexpr TileShape k_tile() const { return half(keys(), head_dim); }
  [[nodiscard]] constexpr TileShape v_tile() const { return half(keys(), value_dim); }
  [[nodiscard]] constexpr TileShape dout_tile() const { return half(queries(), value_dim); }
  [[nodiscard]] static constexpr TileShape bias_tile() { return {}; }

  /// The operand that the last product does not need also carries the exchange of partial sums.
  [[nodiscard]] constexpr int first_bytes() const {
    return max(half(step_rows, head_dim).bytes(), needs_dp() ? 0 : kWarpgroupRows * step_rows * 4);
  }
  [[nodiscard]] constexpr int second_bytes() const {
    return max(half(step_rows, value_dim).bytes(), needs_dp() ? kWarpgroupRows * step_rows * 8 : 0);
  }

  struct SharedMap {
    u32 own_first, own_second, first, second, records, work_pipeline, own_pipeline, first_pipeline,
        second_pipeline, end;
  };

  [[nodiscard]] constexpr SharedMap shared_map() const {
    SharedCarver memory;
    return {.own_first = memory.tiles(2, half(kWarpgroupRows, head_dim)),
            .own_second = memory.tiles(needs_dp() ? 2 : 0, half(kWarpgroupRows, value_dim)),
            .first = memory.bytes(2 * first_stages * first_bytes()),
            .second = memory.bytes(2 * second_stages * second_bytes()),
            .records = memory.bytes(owns_keys() ? first_stages * sizeof(LseDeltaTile) : 0),
            .work_pipeline = memory.bytes(pipeline_bytes(kWorkStages, kWorkTileBytes)),
            .own_pipeline = memory.bytes(pipeline_bytes(1)),
            .first_pipeline = memory.bytes(pipeline_bytes(first_stages, kIterationBytes)),
            .second_pipeline = memory.bytes(pipeline_bytes(second_stages)),
            .end = memory.bytes(0)};
  }

  [[nodiscard]] static constexpr int threads() { return groups.threads(); }
  [[nodiscard]] constexpr int shared_bytes() const { return static_cast<int>(shared_map().end); }
};

}  // namespace rapt::cuda::hopper
