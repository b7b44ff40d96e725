// Configurations, shared-memory maps and launch parameters of the Hopper kernels.
// Host and device both include this file.
#pragma once

#include "cuda/kernels/params.hpp"
#include "cuda/kernels/tensor_map.hpp"
#include "cuda/kernels/tiles/tile_shape.hpp"

namespace rapt::cuda::hopper {

/// The rows of one wgmma, and so of one consumer warpgroup.
inline constexpr int kSlabRows = 64;

/// A tensor as TMA reads it, with the bounds of each sequence checked by the hardware.
///
/// A tensor map has fixed extents, but a sequence may end anywhere, and what lies beyond it may be
/// a neighbour's NaN. So the map claims `kRows` rows, and a sequence of n rows is addressed as the
/// last n. Two more axes, with strides of 16 bytes and of 2^34, add any byte offset modulo 2^64,
/// which moves those last rows onto the sequence. Batch and head strides are then free as well.
struct MappedTensor {
  static constexpr int kRows = 1 << 30;
  static constexpr int kFineShift = 4;
  static constexpr int kCoarseShift = 34;

  TensorMap map;
  Strided layout;
};

/// A ring's slots each have two barriers and room for a message: see pipeline.cuh.
constexpr int ring_bytes(int slots, int message_bytes = 0) { return slots * (16 + message_bytes); }

inline constexpr int kItemBytes = 64;
inline constexpr int kStepBytes = 16;

constexpr TileShape bias_tile_of(const ScoreOptions& scores, int queries, int keys) {
  const BiasOption bias = scores.tiled_bias();
  return {queries, bias.access == BiasAccess::tiled ? keys : 0, bytes_of(bias.type)};
}

/// The block is a producer warpgroup and its consumers. With one consumer, two blocks share an SM.
struct Warpgroups {
  int consumers = 2;
  int producer_registers = 40;

  [[nodiscard]] constexpr int threads() const { return 128 * (consumers + 1); }
  [[nodiscard]] constexpr int consumer_warps() const { return 4 * consumers; }
  [[nodiscard]] constexpr int blocks_per_sm() const { return consumers == 1 ? 2 : 1; }
  [[nodiscard]] constexpr int consumer_registers() const {
    const int at_launch = 65536 / (threads() * blocks_per_sm()) / 8 * 8;
    return (at_launch * (consumers + 1) - producer_registers) / consumers / 8 * 8;
  }
};

struct ForwardConfig {
  static constexpr const char* kSource = "cuda/kernels/hopper/forward.cu";
  static constexpr const char* kEntry = "rapt_hopper_forward";
  static constexpr int kItemSlots = 4;

  ScoreOptions scores;
  Warpgroups groups;
  int head_dim = 0;
  int value_dim = 0;
  int keys = 0;  ///< In a tile.
  int q_slots = 0;
  int kv_slots = 0;  ///< Each holds a tile of K or one of V.
  int bias_slots = 0;
  int tune = 0;

  [[nodiscard]] constexpr int queries() const { return kSlabRows * groups.consumers; }
  [[nodiscard]] constexpr TileShape q_tile() const { return TileShape::of(queries(), head_dim); }
  [[nodiscard]] constexpr TileShape k_tile() const { return TileShape::of(keys, head_dim); }
  [[nodiscard]] constexpr TileShape v_tile() const { return TileShape::of(keys, value_dim); }
  [[nodiscard]] constexpr TileShape bias_tile() const {
    return bias_tile_of(scores, queries(), keys);
  }
  [[nodiscard]] constexpr TileShape kv_slot() const {
    return k_tile().bytes() > v_tile().bytes() ? k_tile() : v_tile();
  }

  struct SharedMap {
    u32 q, kv, bias, staging, item_ring, q_ring, kv_ring, bias_ring, end;
  };

  [[nodiscard]] constexpr SharedMap shared_map() const {
    SharedCarver memory;
    return {.q = memory.tiles(q_slots, q_tile()),
            .kv = memory.tiles(kv_slots, kv_slot()),
            .bias = memory.tiles(bias_slots, bias_tile()),
            .staging = memory.tiles(groups.consumer_warps(), kStoreStaging),
            .item_ring = memory.bytes(ring_bytes(kItemSlots, kItemBytes)),
            .q_ring = memory.bytes(ring_bytes(q_slots)),
            .kv_ring = memory.bytes(ring_bytes(kv_slots, kStepBytes)),
            .bias_ring = memory.bytes(ring_bytes(bias_slots)),
            .end = memory.bytes(0)};
  }

  [[nodiscard]] constexpr int threads() const { return groups.threads(); }
  [[nodiscard]] constexpr int shared_bytes() const { return static_cast<int>(shared_map().end); }
};

struct ForwardParams {
  MappedTensor q;
  MappedTensor k;
  MappedTensor v;
  MappedTensor bias;
  Schedule schedule;
  ScoreParams scores;
  RowResults results;
  int group = 1;  ///< Query heads for each key head.
};

struct BackwardConfig {
  static constexpr const char* kSource = "cuda/kernels/hopper/backward/kernel.cu";
  static constexpr const char* kEntry = "rapt_hopper_backward";
  static constexpr int kItemSlots = 3;
  static constexpr int kQueries = kSlabRows;  ///< In a step.

  ScoreOptions scores;
  Warpgroups groups;
  int head_dim = 0;
  int value_dim = 0;
  int kv_slots = 0;
  int step_slots = 0;
  int tune = 0;
  // Where dK and dV together would not fit the registers, two launches make one each.
  bool makes_dk_dq = true;
  bool makes_dv = true;
  bool stages_dq = true;  ///< See dq_writer.cuh.
  bool split = false;     ///< See `GradientSums::splits`.

  [[nodiscard]] constexpr int keys() const { return kSlabRows * groups.consumers; }
  [[nodiscard]] constexpr int ds_slots() const { return makes_dk_dq ? 2 + (tune >> 1 & 1) : 1; }
  /// A step's dQ is cut by columns, to fit the registers that are left.
  [[nodiscard]] constexpr int dq_pieces() const { return head_dim > 96 ? 2 : 1; }
  [[nodiscard]] constexpr int dq_piece_columns() const {
    return dq_pieces() == 1 ? head_dim : round_up(head_dim, 64) / 2;
  }
  [[nodiscard]] constexpr int dq_piece_floats() const { return kQueries * dq_piece_columns(); }
  [[nodiscard]] constexpr int dkv_tile_floats() const {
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
    u32 k, v, q, dout, bias, ds, dq, records;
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
            .records = memory.bytes(step_slots * query_record_bytes(kQueries)),
            .item_ring = memory.bytes(ring_bytes(kItemSlots, kItemBytes)),
            .k_ring = memory.bytes(ring_bytes(kv_slots)),
            .v_ring = memory.bytes(ring_bytes(kv_slots)),
            .step_ring = memory.bytes(ring_bytes(step_slots, 2 * kStepBytes)),
            .dout_ring = memory.bytes(ring_bytes(step_slots)),
            .ds_ring = memory.bytes(ring_bytes(ds_slots(), kStepBytes)),
            .dq_rings = memory.bytes(groups.consumers * ring_bytes(1, kStepBytes)),
            .end = memory.bytes(0)};
  }

  [[nodiscard]] constexpr int threads() const { return groups.threads(); }
  [[nodiscard]] constexpr int shared_bytes() const { return static_cast<int>(shared_map().end); }
};

struct BackwardParams {
  MappedTensor q;
  MappedTensor k;
  MappedTensor v;
  MappedTensor dout;
  MappedTensor bias;
  Schedule schedule;  ///< Its heads are the key heads times the splits.
  ScoreParams scores;
  GradientSums sums;
};

struct BiasGradientConfig {
  static constexpr const char* kSource = "cuda/kernels/hopper/bias_gradient.cu";
  static constexpr const char* kEntry = "rapt_hopper_bias_gradient";
  static constexpr int kMessageBytes = 64;

  ScoreOptions scores;  ///< Only the bias whose gradient is wanted may be tiled.
  Warpgroups groups;
  int head_dim = 0;
  int value_dim = 0;
  int keys = 0;
  int step_slots = 0;

  [[nodiscard]] constexpr int queries() const { return kSlabRows * groups.consumers; }
  [[nodiscard]] constexpr TileShape q_tile() const { return TileShape::of(queries(), head_dim); }
  [[nodiscard]] constexpr TileShape dout_tile() const {
    return TileShape::of(queries(), value_dim);
  }
  [[nodiscard]] constexpr TileShape k_tile() const { return TileShape::of(keys, head_dim); }
  [[nodiscard]] constexpr TileShape v_tile() const { return TileShape::of(keys, value_dim); }
  [[nodiscard]] constexpr TileShape bias_tile() const {
    return bias_tile_of(scores, queries(), keys);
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

struct BiasGradientParams {
  MappedTensor q;
  MappedTensor k;
  MappedTensor v;
  MappedTensor dout;
  MappedTensor bias;
  ScoreParams scores;
  BiasGradientWork work;
};

}  // namespace rapt::cuda::hopper
