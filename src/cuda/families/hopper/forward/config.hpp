// The configuration and the shared-memory map of the Hopper forward kernel.
// Host and device both include this file.
#pragma once

#include "cuda/kernels/hopper/config.hpp"

namespace rapt::cuda::hopper {

struct ForwardConfig {
  static constexpr const char* kSource = "cuda/families/hopper/forward/kernel.cu";
  static constexpr const char* kEntry = "rapt_hopper_forward";
  static constexpr bool kCanOverlap = true;
  static constexpr int kWorkStages = 3;

  ScoreOptions scores;  ///< Its type is that of the GEMMs' operands.
  Warpgroups groups;
  int head_dim = 0;
  int value_dim = 0;  ///< The output columns that one launch computes.
  int tile_keys = 0;
  int q_stages = 0;
  int kv_stages = 0;  ///< Of K, and as many of V.
  int bias_stages = 0;
  int page_box = 0;  ///< Rows in one TMA load from a page; 0 if pages come by cp.async.
  bool paged = false;
  bool fp8_kv = false;
  bool speculative = true;     ///< Speculative softmax, which takes a few more registers.
  bool ping_pong = true;       ///< Consumers issue their GEMMs in a fixed rotation.
  bool reads_lengths = false;  ///< See `find_work_tile_by_lengths`.
  bool splits_varlen = false;  ///< See `VarlenLoad`.
  bool widened = false;        ///< K and V were fp8 before an earlier kernel, and have descales.
  bool redoes_fp8 = false;     ///< It does only the heads whose `RowNorms` exceed the limit.

  [[nodiscard]] constexpr bool fp8_gemms() const { return scores.type == Scalar::float8_e4m3; }
  /// K and V come by cp.async, since TMA cannot widen, and is slow for a few rows at a time.
  [[nodiscard]] constexpr bool gathers() const {
    return (paged && page_box == 0) || fp8_kv != fp8_gemms();
  }
  /// Whether it supports split-KV, and so can write a `SplitResult` in place of finished rows.
  [[nodiscard]] constexpr bool splits() const { return splits_varlen || (!paged && !fp8_kv); }
  [[nodiscard]] constexpr bool descales() const { return fp8_kv || widened; }
  /// What one TMA instruction loads of a tile of K or V.
  [[nodiscard]] constexpr TileShape box(TileShape tile) const {
    if (page_box > 0) tile.rows = page_box;
    return tile;
  }

  [[nodiscard]] constexpr int queries() const { return kWarpgroupRows * groups.consumers; }
  [[nodiscard]] constexpr int keys() const { return tile_keys; }

  [[nodiscard]] constexpr TileShape tile(int rows, int columns) const {
    return TileShape::of(rows, columns, bytes_of(scores.type));
  }
  // Q and the bias have a tile for each consumer.
  [[nodiscard]] constexpr TileShape q_tile() const { return tile(kWarpgroupRows, head_dim); }
  [[nodiscard]] constexpr TileShape bias_tile() const {
    return bias_tile_of(scores, kWarpgroupRows, tile_keys);
  }
  [[nodiscard]] constexpr TileShape k_tile() const { return tile(tile_keys, head_dim); }
  [[nodiscard]] constexpr TileShape v_tile() const {
    TileShape shape = tile(tile_keys, value_dim);
    if (gathers()) shape.span = k_tile().span;  // A thread then copies the same rows of both.
    return shape;
  }
  /// V as P V reads it. In fp8 it is transposed, and followed by eight rows of ones.
  [[nodiscard]] constexpr TileShape v_operand() const {
    return fp8_gemms() ? tile(round_up(value_dim, 16) + 8, tile_keys) : v_tile();
  }

  /// Of V before it is transposed.
  [[nodiscard]] constexpr int raw_stages() const { return fp8_gemms() ? 3 : 0; }
  [[nodiscard]] constexpr int descriptor_bytes() const { return 80 + 96 * groups.consumer_warps(); }
  /// Under a sparse mask, each consumer gets a message of its own with a tile of K.
  [[nodiscard]] constexpr int iteration_bytes() const {
    return kIterationBytes * (scores.mask == kSparseMask ? groups.consumers : 1);
  }

  struct SharedMap {
    u32 q, k, v, raw_v, bias, staging;
    u32 work_pipeline, q_pipeline, k_pipeline, v_pipeline, raw_pipeline, bias_pipeline, end;
  };

  [[nodiscard]] constexpr SharedMap shared_map() const {
    SharedCarver memory;
    return {.q = memory.tiles(q_stages * groups.consumers, q_tile()),
            .k = memory.tiles(kv_stages, k_tile()),
            .v = memory.tiles(kv_stages, v_operand()),
            .raw_v = memory.tiles(raw_stages(), v_tile()),
            .bias = memory.tiles(bias_stages * groups.consumers, bias_tile()),
            .staging = memory.tiles(groups.consumer_warps(), kStoreStaging),
            .work_pipeline = memory.bytes(pipeline_bytes(kWorkStages, descriptor_bytes())),
            .q_pipeline = memory.bytes(pipeline_bytes(q_stages)),
            .k_pipeline = memory.bytes(pipeline_bytes(kv_stages, iteration_bytes())),
            .v_pipeline = memory.bytes(pipeline_bytes(kv_stages, iteration_bytes())),
            .raw_pipeline = memory.bytes(pipeline_bytes(raw_stages())),
            .bias_pipeline = memory.bytes(pipeline_bytes(bias_stages)),
            .end = memory.bytes(0)};
  }

  [[nodiscard]] constexpr int threads() const { return groups.threads(); }
  [[nodiscard]] constexpr int shared_bytes() const { return static_cast<int>(shared_map().end); }
};

}  // namespace rapt::cuda::hopper
