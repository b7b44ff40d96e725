// Configurations and shared-memory maps of the Hopper kernels that make gradients.
// Host and device both include this file.
#pragma once

#include "cuda/kernels/gradient_params.hpp"
#include "cuda/kernels/hopper/config.hpp"

namespace rapt::cuda::hopper {

struct BackwardConfig {
  static constexpr const char* kSource = "cuda/kernels/hopper/backward/kernel.cu";
  static constexpr const char* kEntry = "rapt_hopper_backward";
  static constexpr int kItemSlots = 3;
  static constexpr int kStepNotes = 8;
  static constexpr int kQueries = kSlabRows;  ///< In a step.

  ScoreOptions scores;
  Warpgroups groups;
  int head_dim = 0;
  int value_dim = 0;
  int kv_slots = 0;
  int step_slots = 0;
  // Where dK and dV together would not fit the registers, two launches make one each.
  bool makes_dk_dq = true;
  bool makes_dv = true;
  bool stages_dq = true;  ///< See dq_writer.cuh.
  bool split = false;     ///< See `GradientSums::splits`.

  [[nodiscard]] static constexpr int queries() { return kQueries; }
  [[nodiscard]] constexpr int keys() const { return kSlabRows * groups.consumers; }
  [[nodiscard]] constexpr int ds_slots() const { return makes_dk_dq ? 2 : 1; }
  /// A step's dQ is cut by columns, to fit the registers that are left.
  [[nodiscard]] constexpr int dq_pieces() const { return head_dim > 96 ? 2 : 1; }
  [[nodiscard]] constexpr int dq_piece_columns() const {
    return dq_pieces() == 1 ? head_dim : round_up(head_dim, 64) / 2;
  }
  [[nodiscard]] constexpr int dq_piece_floats() const { return kQueries * dq_piece_columns(); }
  [[nodiscard]] constexpr int dq_counters() const { return dq_pieces(); }
  [[nodiscard]] constexpr int dq_floats() const { return dq_pieces() * dq_piece_floats(); }
  [[nodiscard]] constexpr int dkv_floats() const {
    return keys() * ((makes_dk_dq ? head_dim : 0) + (makes_dv ? value_dim : 0));
  }

  /// Each piece of dQ starts on a panel of K.
  [[nodiscard]] constexpr TileShape k_tile() const {
    return {keys(), dq_pieces() * dq_piece_columns(), 2, TileShape::of(0, dq_piece_columns()).span};
  }
  [[nodiscard]] constexpr TileShape v_tile() const { return TileShape::of(keys(), value_dim); }
  [[nodiscard]] constexpr TileShape q_tile() const { return TileShape::of(kQueries, head_dim); }
  [[nodiscard]] constexpr TileShape dout_tile() const { return TileShape::of(kQueries, value_dim); }
  [[nodiscard]] constexpr TileShape ds_tile() const { return TileShape::of(keys(), kQueries); }
  [[nodiscard]] constexpr TileShape bias_tile() const {
    return bias_tile_of(scores, kQueries, keys());
  }

  struct SharedMap {
    u32 k, v, q, dout, bias, ds, dq, records, notes;
    u32 item_ring, k_ring, v_ring, step_ring, dout_ring, ds_ring, dq_rings, end;
  };

  [[nodiscard]] constexpr SharedMap shared_map() const {
    SharedCarver memory;
    return {.k = memory.tiles(kv_slots, k_tile()),
            .v = memory.tiles(makes_dk_dq ? kv_slots : 0, v_tile()),
            .q = memory.tiles(step_slots, q_tile()),
            .dout = memory.tiles(step_slots, dout_tile()),
            .bias = memory.tiles(step_slots, bias_tile()),
            .ds = memory.tiles(ds_slots(), ds_tile()),
            .dq = memory.bytes(stages_dq ? groups.consumers * dq_piece_floats() * 4 : 0),
            .records = memory.bytes(step_slots * sizeof(QueryRecord)),
            .notes = memory.bytes(kStepNotes * kStepBytes),
            .item_ring = memory.bytes(ring_bytes(kItemSlots, kItemBytes)),
            .k_ring = memory.bytes(ring_bytes(kv_slots)),
            .v_ring = memory.bytes(ring_bytes(kv_slots)),
            .step_ring = memory.bytes(ring_bytes(step_slots)),
            .dout_ring = memory.bytes(ring_bytes(step_slots)),
            .ds_ring = memory.bytes(ring_bytes(ds_slots())),
            .dq_rings = memory.bytes(groups.consumers * ring_bytes(1, kStepBytes)),
            .end = memory.bytes(0)};
  }

  [[nodiscard]] constexpr int threads() const { return groups.threads(); }
  [[nodiscard]] constexpr int shared_bytes() const { return static_cast<int>(shared_map().end); }
};

struct BiasGradientConfig {
  static constexpr const char* kSource = "cuda/kernels/hopper/bias_gradient.cu";
  static constexpr const char* kEntry = "rapt_hopper_bias_gradient";
  static constexpr int kMessageBytes = 64;

  ScoreOptions scores;  ///< Only the bias whose gradient is wanted may be tiled.
  Warpgroups groups;
  int head_dim = 0;
  int value_dim = 0;
  int tile_keys = 0;
  int step_slots = 0;

  [[nodiscard]] constexpr int queries() const { return kSlabRows * groups.consumers; }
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

  struct SharedMap {
    u32 q, dout, k, v, bias, staging, step_ring, bias_ring, end;
  };

  [[nodiscard]] constexpr SharedMap shared_map() const {
    SharedCarver memory;
    return {.q = memory.tiles(step_slots, q_tile()),
            .dout = memory.tiles(step_slots, dout_tile()),
            .k = memory.tiles(step_slots, k_tile()),
            .v = memory.tiles(step_slots, v_tile()),
            .bias = memory.tiles(1, bias_tile()),
            .staging = memory.tiles(groups.consumer_warps(), kStoreStaging),
            .step_ring = memory.bytes(ring_bytes(step_slots, kMessageBytes)),
            .bias_ring = memory.bytes(ring_bytes(1)),
            .end = memory.bytes(0)};
  }

  [[nodiscard]] constexpr int threads() const { return groups.threads(); }
  [[nodiscard]] constexpr int shared_bytes() const { return static_cast<int>(shared_map().end); }
};

}  // namespace rapt::cuda::hopper
