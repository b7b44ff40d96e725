// Configurations and shared-memory maps of the Hopper kernels that compute gradients.
// Host and device both include this file.
#pragma once

#include "cuda/kernels/hopper/config.hpp"

namespace rapt::cuda::hopper {

struct BackwardConfig {
  static constexpr const char* kSource = "cuda/families/hopper/backward/kernel.cu";
  static constexpr const char* kEntry = "rapt_hopper_backward";
  static constexpr bool kCanOverlap = true;
  static constexpr int kWorkStages = 3;
  static constexpr int kInfoStages = 8;  ///< For `IterationInfo`.
  static constexpr int kInfoBytes = 48;
  static constexpr int kDqBuffers = 2;

  ScoreOptions scores;
  Warpgroups groups;
  int head_dim = 0;
  int value_dim = 0;
  int kv_stages = 1;
  int q_stages = 1;
  int dout_stages = 0;  ///< 0 if dO shares Q's stages and barriers.
  int ds_stages = 2;
  int k_blocks_held = 0;  ///< Blocks of 16 columns of K kept in registers: see scores.cuh.
  // Where dK and dV together would not fit the registers, two launches compute one each.
  bool computes_dk_dq = true;
  bool computes_dv = true;
  bool dp_halves = false;      ///< Whether dP is computed for 32 queries at a time.
  bool lse_in_gemm = false;    ///< Whether the GEMMs subtract LSE and delta: see scores.cuh.
  bool buffers_dq = true;      ///< Whether dQ goes through shared memory: see dq_writer.cuh.
  bool split = false;          ///< Split-Q: see `GradientSums::splits`.
  bool sums_lookups = false;   ///< Whether it adds to the gradients of a score function's tables.
  bool exact_lookups = false;  ///< Whether those are `ScatterSum::exact`.
  bool sums_bias = false;      ///< Whether it adds to the tiled bias's gradient: bias_adder.cuh.
  bool stores_bias = false;    ///< Whether it stores that gradient instead: bias_store.cuh.
  u8 padding[2] = {};

  [[nodiscard]] static constexpr int queries() { return kWarpgroupRows; }  ///< Per iteration.
  [[nodiscard]] constexpr int keys() const { return kWarpgroupRows * groups.consumers; }
  [[nodiscard]] constexpr bool dout_with_q() const { return dout_stages == 0; }
  /// With a single stage for Q, dP goes before S, to leave more time for Q's load.
  [[nodiscard]] constexpr bool dp_first() const { return q_stages == 1 && !computes_dv; }
  [[nodiscard]] constexpr int lse_operand_bytes() const {
    return lse_in_gemm ? sizeof(LseDeltaOperand) / (computes_dk_dq ? 1 : 2) : 0;
  }
  /// The warps that send dQ to global memory. The rest of the first warpgroup are producers.
  [[nodiscard]] constexpr int writers() const { return dq_slices() + 1; }
  [[nodiscard]] constexpr int producers() const { return 4 - writers(); }
  /// After this many slices, the same writer has the same buffer again.
  [[nodiscard]] constexpr int slice_stages() const { return writers() * dq_slices(); }
  /// Whether dK and dV both fit into free stages of dS, to be stored from there by TMA.
  [[nodiscard]] constexpr bool stores_dkv_by_tma() const {
    return ds_stages > 2 && max(head_dim, value_dim) <= kStoreStaging.columns;
  }
  /// An iteration's dQ is divided by columns into slices that fit the spare registers.
  [[nodiscard]] constexpr int dq_slices() const { return head_dim > 96 ? 2 : 1; }
  [[nodiscard]] constexpr int dq_slice_columns() const {
    return dq_slices() == 1 ? head_dim : round_up(head_dim, 64) / 2;
  }
  [[nodiscard]] constexpr int dq_slice_floats() const { return queries() * dq_slice_columns(); }
  [[nodiscard]] constexpr int dq_buffer_bytes() const {
    return buffers_dq ? max(dq_slice_floats() * 4, dq_tile().bytes()) : 0;
  }
  /// Whether it finds its iterations by a `QueryIndex`.
  [[nodiscard]] constexpr bool indexed() const { return scores.mask == kSparseMask; }
  /// One for each slice, and then one for tickets: see tiles/ordered_sum.cuh.
  [[nodiscard]] constexpr int dq_counters() const { return dq_slices() + int{indexed()}; }
  [[nodiscard]] constexpr int dq_floats() const { return dq_slices() * dq_slice_floats(); }
  [[nodiscard]] constexpr int dkv_floats() const {
    return keys() * ((computes_dk_dq ? head_dim : 0) + (computes_dv ? value_dim : 0));
  }

  [[nodiscard]] constexpr TileShape dq_tile() const {
    return TileShape::of(queries(), dq_slice_columns());
  }
  /// Each slice of dQ starts on a panel of K. The last may read past K, for unused columns.
  [[nodiscard]] constexpr TileShape k_tile() const { return {keys(), head_dim, 2, dq_tile().span}; }
  [[nodiscard]] constexpr TileShape v_tile() const { return TileShape::of(keys(), value_dim); }
  [[nodiscard]] constexpr TileShape q_tile() const { return TileShape::of(queries(), head_dim); }
  [[nodiscard]] constexpr TileShape dout_tile() const {
    return TileShape::of(queries(), value_dim);
  }
  [[nodiscard]] constexpr TileShape ds_tile() const { return TileShape::of(keys(), queries()); }
  [[nodiscard]] constexpr TileShape bias_tile() const {
    return bias_tile_of(scores, queries(), keys());
  }

  struct SharedMap {
    u32 k, v, q, dout, bias, ds, dq, lse_operand, lse_delta, load_counts;
    u32 work_pipeline, info_pipeline, k_pipeline, v_pipeline, q_pipeline, dout_pipeline,
        ds_pipeline, ready_pipeline, slice_pipeline;
    u32 end;
  };

  [[nodiscard]] constexpr SharedMap shared_map() const {
    SharedCarver memory;
    return {.k = memory.tiles(kv_stages, k_tile()),
            .v = memory.tiles(computes_dk_dq ? kv_stages : 0, v_tile()),
            .q = memory.tiles(q_stages, q_tile()),
            .dout = memory.tiles(dout_with_q() ? q_stages : dout_stages, dout_tile()),
            .bias = memory.tiles(q_stages, bias_tile()),
            .ds = memory.tiles(ds_stages, ds_tile()),
            .dq = memory.bytes(kDqBuffers * dq_buffer_bytes()),
            .lse_operand = memory.bytes(q_stages * lse_operand_bytes()),
            .lse_delta = memory.bytes(q_stages * sizeof(LseDeltaTile)),
            .load_counts = memory.bytes(kIterationBytes),
            .work_pipeline = memory.bytes(pipeline_bytes(kWorkStages, kWorkTileBytes)),
            .info_pipeline = memory.bytes(pipeline_bytes(kInfoStages, kInfoBytes)),
            .k_pipeline = memory.bytes(pipeline_bytes(kv_stages)),
            .v_pipeline = memory.bytes(pipeline_bytes(kv_stages)),
            .q_pipeline = memory.bytes(pipeline_bytes(q_stages)),
            .dout_pipeline = memory.bytes(pipeline_bytes(dout_stages)),
            .ds_pipeline = memory.bytes(pipeline_bytes(ds_stages)),
            .ready_pipeline = memory.bytes(pipeline_bytes(kDqBuffers)),
            .slice_pipeline = memory.bytes(pipeline_bytes(slice_stages())),
            .end = memory.bytes(0)};
  }

  [[nodiscard]] constexpr int threads() const { return groups.threads(); }
  [[nodiscard]] constexpr int shared_bytes() const { return static_cast<int>(shared_map().end); }
};

struct BiasGradientConfig {
  static constexpr const char* kSource = "cuda/families/hopper/bias_gradient.cu";
  static constexpr const char* kEntry = "rapt_hopper_bias_gradient";
  static constexpr int kMessageBytes = 64;

  ScoreOptions scores;  ///< Only the bias whose gradient is wanted may be tiled.
  Warpgroups groups;
  int head_dim = 0;
  int value_dim = 0;
  int tile_keys = 0;
  int iteration_stages = 0;
  /// Whether the first bias stays in registers. It then arrives in a stage of the main pipeline.
  bool holds_bias = false;
  u8 padding[3] = {};
  int variable = kByBias;  ///< Or the index of the captured tensor to differentiate by.

  [[nodiscard]] constexpr int queries() const { return kWarpgroupRows * groups.consumers; }
  [[nodiscard]] constexpr int keys() const { return tile_keys; }
  [[nodiscard]] constexpr TileShape q_tile() const { return TileShape::of(queries(), head_dim); }
  [[nodiscard]] constexpr TileShape dout_tile() const {
    return TileShape::of(queries(), value_dim);
  }
  [[nodiscard]] constexpr TileShape k_tile() const { return TileShape::of(tile_keys, head_dim); }
  [[nodiscard]] constexpr TileShape v_tile() const { return TileShape::of(tile_keys, value_dim); }
  [[nodiscard]] constexpr TileShape bias_tile() const {
    return bias_tile_of(scores, queries(), tile_keys);
  }

  struct StageMap {
    u32 q, dout, k, v, end;
  };

  [[nodiscard]] constexpr StageMap stage_map() const {
    SharedCarver memory;
    return {.q = memory.tiles(1, q_tile()),
            .dout = memory.tiles(1, dout_tile()),
            .k = memory.tiles(1, k_tile()),
            .v = memory.tiles(1, v_tile()),
            .end = max<u32>(memory.bytes(0), holds_bias ? bias_tile().bytes() : 0)};
  }

  struct SharedMap {
    u32 stages, bias, staging, lse_delta, iteration_pipeline, bias_pipeline, end;
  };

  [[nodiscard]] constexpr SharedMap shared_map() const {
    SharedCarver memory;
    return {.stages = memory.bytes(iteration_stages * stage_map().end),
            .bias = memory.tiles(holds_bias ? 0 : 1, bias_tile()),
            .staging = memory.tiles(groups.consumer_warps(), kStoreStaging),
            .lse_delta = memory.bytes(iteration_stages * groups.consumers * sizeof(LseDeltaTile)),
            .iteration_pipeline = memory.bytes(pipeline_bytes(iteration_stages, kMessageBytes)),
            .bias_pipeline = memory.bytes(pipeline_bytes(1)),
            .end = memory.bytes(0)};
  }

  [[nodiscard]] constexpr int threads() const { return groups.threads(); }
  [[nodiscard]] constexpr int shared_bytes() const { return static_cast<int>(shared_map().end); }
};

}  // namespace rapt::cuda::hopper
