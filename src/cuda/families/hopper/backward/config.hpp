// Configurations and shared-memory maps of the Hopper kernels that make gradients.
// Host and device both include this file.
#pragma once

#include "cuda/kernels/gradient_params.hpp"
#include "cuda/kernels/hopper/config.hpp"

namespace rapt::cuda::hopper {

struct BackwardConfig {
  static constexpr const char* kSource = "cuda/families/hopper/backward/kernel.cu";
  static constexpr const char* kEntry = "rapt_hopper_backward";
  static constexpr bool kCanOverlap = true;
  static constexpr int kWorkStages = 3;
  static constexpr int kStepNotes = 8;
  static constexpr int kNoteBytes = 48;
  static constexpr int kDqBuffers = 2;
  static constexpr int kQueries = kWarpgroupRows;  ///< In a step.

  ScoreOptions scores;
  Warpgroups groups;
  int head_dim = 0;
  int value_dim = 0;
  int kv_stages = 1;
  int iteration_stages = 1;
  int dout_stages = 0;  ///< 0 if dO shares the steps' slots.
  int ds_stages = 2;
  int held_k = 0;  ///< The steps of 16 columns that stay in registers: see scores.cuh.
  // Where dK and dV together would not fit the registers, two launches make one each.
  bool makes_dk_dq = true;
  bool makes_dv = true;
  bool halves = false;    ///< Whether dP is made for 32 queries at a time.
  bool folds = false;     ///< Whether `LseDeltaOperand` ride in the products.
  bool stages_dq = true;  ///< See dq_writer.cuh.
  bool split = false;     ///< See `GradientSums::splits`.
  u8 padding[2] = {};

  [[nodiscard]] static constexpr int queries() { return kQueries; }
  [[nodiscard]] constexpr int keys() const { return kWarpgroupRows * groups.consumers; }
  [[nodiscard]] constexpr bool joint() const { return dout_stages == 0; }
  /// With one slot for Q, its first product goes last, to leave time for the load.
  [[nodiscard]] constexpr bool dp_first() const { return iteration_stages == 1 && !makes_dv; }
  [[nodiscard]] constexpr int terms_bytes() const {
    return folds ? sizeof(LseDeltaOperand) / (makes_dk_dq ? 1 : 2) : 0;
  }
  /// The first warpgroup's other warps are producers.
  [[nodiscard]] constexpr int writers() const { return dq_pieces() + 1; }
  [[nodiscard]] constexpr int producers() const { return 4 - writers(); }
  /// After this many pieces, the same writer has the same buffer.
  [[nodiscard]] constexpr int piece_stages() const { return writers() * dq_pieces(); }
  /// Whether dK and dV both fit into free slots for dS, to leave from there by TMA.
  [[nodiscard]] constexpr bool stages_keys() const {
    return ds_stages > 2 && max(head_dim, value_dim) <= kStoreStaging.columns;
  }
  /// A step's dQ is cut by columns, to fit the registers that are left.
  [[nodiscard]] constexpr int dq_pieces() const { return head_dim > 96 ? 2 : 1; }
  [[nodiscard]] constexpr int dq_piece_columns() const {
    return dq_pieces() == 1 ? head_dim : round_up(head_dim, 64) / 2;
  }
  [[nodiscard]] constexpr int dq_piece_floats() const { return kQueries * dq_piece_columns(); }
  [[nodiscard]] constexpr int dq_buffer_bytes() const {
    return stages_dq ? max(dq_piece_floats() * 4, dq_tile().bytes()) : 0;
  }
  [[nodiscard]] constexpr int dq_counters() const { return dq_pieces(); }
  [[nodiscard]] constexpr int dq_floats() const { return dq_pieces() * dq_piece_floats(); }
  [[nodiscard]] constexpr int dkv_floats() const {
    return keys() * ((makes_dk_dq ? head_dim : 0) + (makes_dv ? value_dim : 0));
  }

  [[nodiscard]] constexpr TileShape dq_tile() const {
    return TileShape::of(kQueries, dq_piece_columns());
  }
  /// Each piece of dQ starts on a panel of K. The last may reach past it, for columns that nobody
  /// uses.
  [[nodiscard]] constexpr TileShape k_tile() const { return {keys(), head_dim, 2, dq_tile().span}; }
  [[nodiscard]] constexpr TileShape v_tile() const { return TileShape::of(keys(), value_dim); }
  [[nodiscard]] constexpr TileShape q_tile() const { return TileShape::of(kQueries, head_dim); }
  [[nodiscard]] constexpr TileShape dout_tile() const { return TileShape::of(kQueries, value_dim); }
  [[nodiscard]] constexpr TileShape ds_tile() const { return TileShape::of(keys(), kQueries); }
  [[nodiscard]] constexpr TileShape bias_tile() const {
    return bias_tile_of(scores, kQueries, keys());
  }

  struct SharedMap {
    u32 k, v, q, dout, bias, ds, dq, terms, records, load_counts;
    u32 work_pipeline, note_pipeline, k_pipeline, v_pipeline, iteration_pipeline, dout_pipeline,
        ds_pipeline, ready_pipeline, piece_pipeline;
    u32 end;
  };

  [[nodiscard]] constexpr SharedMap shared_map() const {
    SharedCarver memory;
    return {.k = memory.tiles(kv_stages, k_tile()),
            .v = memory.tiles(makes_dk_dq ? kv_stages : 0, v_tile()),
            .q = memory.tiles(iteration_stages, q_tile()),
            .dout = memory.tiles(joint() ? iteration_stages : dout_stages, dout_tile()),
            .bias = memory.tiles(iteration_stages, bias_tile()),
            .ds = memory.tiles(ds_stages, ds_tile()),
            .dq = memory.bytes(kDqBuffers * dq_buffer_bytes()),
            .terms = memory.bytes(iteration_stages * terms_bytes()),
            .records = memory.bytes(iteration_stages * sizeof(LseDeltaTile)),
            .load_counts = memory.bytes(kIterationBytes),
            .work_pipeline = memory.bytes(pipeline_bytes(kWorkStages, kWorkTileBytes)),
            .note_pipeline = memory.bytes(pipeline_bytes(kStepNotes, kNoteBytes)),
            .k_pipeline = memory.bytes(pipeline_bytes(kv_stages)),
            .v_pipeline = memory.bytes(pipeline_bytes(kv_stages)),
            .iteration_pipeline = memory.bytes(pipeline_bytes(iteration_stages)),
            .dout_pipeline = memory.bytes(pipeline_bytes(dout_stages)),
            .ds_pipeline = memory.bytes(pipeline_bytes(ds_stages)),
            .ready_pipeline = memory.bytes(pipeline_bytes(kDqBuffers)),
            .piece_pipeline = memory.bytes(pipeline_bytes(piece_stages())),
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
  /// Whether the first bias stays in registers. It then arrives in one of the steps' slots.
  bool holds_bias = false;
  u8 padding[3] = {};
  int variable = kByBias;  ///< Or the index of the captured tensor whose gradient it makes.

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

  /// Within a step's slot.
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
    u32 stages, bias, staging, records, iteration_pipeline, bias_pipeline, end;
  };

  [[nodiscard]] constexpr SharedMap shared_map() const {
    SharedCarver memory;
    return {.stages = memory.bytes(iteration_stages * stage_map().end),
            .bias = memory.tiles(holds_bias ? 0 : 1, bias_tile()),
            .staging = memory.tiles(groups.consumer_warps(), kStoreStaging),
            .records = memory.bytes(iteration_stages * groups.consumers * sizeof(LseDeltaTile)),
            .iteration_pipeline = memory.bytes(pipeline_bytes(iteration_stages, kMessageBytes)),
            .bias_pipeline = memory.bytes(pipeline_bytes(1)),
            .end = memory.bytes(0)};
  }

  [[nodiscard]] constexpr int threads() const { return groups.threads(); }
  [[nodiscard]] constexpr int shared_bytes() const { return static_cast<int>(shared_map().end); }
};

}  // namespace rapt::cuda::hopper
