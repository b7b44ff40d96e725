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
  static constexpr int kItemSlots = 3;
  static constexpr int kStepNotes = 8;
  static constexpr int kNoteBytes = 48;
  static constexpr int kDqBuffers = 2;
  static constexpr int kQueries = kSlabRows;  ///< In a step.

  ScoreOptions scores;
  Warpgroups groups;
  int head_dim = 0;
  int value_dim = 0;
  int kv_slots = 1;
  int step_slots = 1;
  int dout_slots = 0;  ///< 0 if dO shares the steps' slots.
  int ds_slots = 2;
  int held_k = 0;  ///< The steps of 16 columns that stay in registers: see scores.cuh.
  // Where dK and dV together would not fit the registers, two launches make one each.
  bool makes_dk_dq = true;
  bool makes_dv = true;
  bool halves = false;    ///< Whether dP is made for 32 queries at a time.
  bool folds = false;     ///< Whether `QueryTerms` ride in the products.
  bool stages_dq = true;  ///< See dq_writer.cuh.
  bool split = false;     ///< See `GradientSums::splits`.
  u8 padding[2] = {};

  [[nodiscard]] static constexpr int queries() { return kQueries; }
  [[nodiscard]] constexpr int keys() const { return kSlabRows * groups.consumers; }
  [[nodiscard]] constexpr bool joint() const { return dout_slots == 0; }
  /// With one slot for Q, its first product goes last, to leave time for the load.
  [[nodiscard]] constexpr bool dp_first() const { return step_slots == 1 && !makes_dv; }
  [[nodiscard]] constexpr int terms_bytes() const {
    return folds ? sizeof(QueryTerms) / (makes_dk_dq ? 1 : 2) : 0;
  }
  /// The first warpgroup's other warps are producers.
  [[nodiscard]] constexpr int writers() const { return dq_pieces() + 1; }
  [[nodiscard]] constexpr int producers() const { return 4 - writers(); }
  /// After this many pieces, the same writer has the same buffer.
  [[nodiscard]] constexpr int piece_slots() const { return writers() * dq_pieces(); }
  /// Whether dK and dV both fit into free slots for dS, to leave from there by TMA.
  [[nodiscard]] constexpr bool stages_keys() const {
    return ds_slots > 2 && greater(head_dim, value_dim) <= kStoreStaging.columns;
  }
  /// A step's dQ is cut by columns, to fit the registers that are left.
  [[nodiscard]] constexpr int dq_pieces() const { return head_dim > 96 ? 2 : 1; }
  [[nodiscard]] constexpr int dq_piece_columns() const {
    return dq_pieces() == 1 ? head_dim : round_up(head_dim, 64) / 2;
  }
  [[nodiscard]] constexpr int dq_piece_floats() const { return kQueries * dq_piece_columns(); }
  [[nodiscard]] constexpr int dq_buffer_bytes() const {
    return stages_dq ? greater(dq_piece_floats() * 4, dq_tile().bytes()) : 0;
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
    u32 item_ring, note_ring, k_ring, v_ring, step_ring, dout_ring, ds_ring, ready_ring, piece_ring;
    u32 end;
  };

  [[nodiscard]] constexpr SharedMap shared_map() const {
    SharedCarver memory;
    return {.k = memory.tiles(kv_slots, k_tile()),
            .v = memory.tiles(makes_dk_dq ? kv_slots : 0, v_tile()),
            .q = memory.tiles(step_slots, q_tile()),
            .dout = memory.tiles(joint() ? step_slots : dout_slots, dout_tile()),
            .bias = memory.tiles(step_slots, bias_tile()),
            .ds = memory.tiles(ds_slots, ds_tile()),
            .dq = memory.bytes(kDqBuffers * dq_buffer_bytes()),
            .terms = memory.bytes(step_slots * terms_bytes()),
            .records = memory.bytes(step_slots * sizeof(QueryRecord)),
            .load_counts = memory.bytes(kStepBytes),
            .item_ring = memory.bytes(ring_bytes(kItemSlots, kItemBytes)),
            .note_ring = memory.bytes(ring_bytes(kStepNotes, kNoteBytes)),
            .k_ring = memory.bytes(ring_bytes(kv_slots)),
            .v_ring = memory.bytes(ring_bytes(kv_slots)),
            .step_ring = memory.bytes(ring_bytes(step_slots)),
            .dout_ring = memory.bytes(ring_bytes(dout_slots)),
            .ds_ring = memory.bytes(ring_bytes(ds_slots)),
            .ready_ring = memory.bytes(ring_bytes(kDqBuffers)),
            .piece_ring = memory.bytes(ring_bytes(piece_slots())),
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
  int step_slots = 0;
  /// Whether the first bias stays in registers. It then arrives in one of the steps' slots.
  bool holds_bias = false;
  u8 padding[3] = {};
  BiasKind kind = BiasKind::tensor;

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

  /// Within a step's slot.
  struct SlotMap {
    u32 q, dout, k, v, end;
  };

  [[nodiscard]] constexpr SlotMap slot_map() const {
    SharedCarver memory;
    return {.q = memory.tiles(1, q_tile()),
            .dout = memory.tiles(1, dout_tile()),
            .k = memory.tiles(1, k_tile()),
            .v = memory.tiles(1, v_tile()),
            .end = greater<u32>(memory.bytes(0), holds_bias ? bias_tile().bytes() : 0)};
  }

  struct SharedMap {
    u32 slots, bias, staging, records, step_ring, bias_ring, end;
  };

  [[nodiscard]] constexpr SharedMap shared_map() const {
    SharedCarver memory;
    return {.slots = memory.bytes(step_slots * slot_map().end),
            .bias = memory.tiles(holds_bias ? 0 : 1, bias_tile()),
            .staging = memory.tiles(groups.consumer_warps(), kStoreStaging),
            .records = memory.bytes(step_slots * groups.consumers * sizeof(QueryRecord)),
            .step_ring = memory.bytes(ring_bytes(step_slots, kMessageBytes)),
            .bias_ring = memory.bytes(ring_bytes(1)),
            .end = memory.bytes(0)};
  }

  [[nodiscard]] constexpr int threads() const { return groups.threads(); }
  [[nodiscard]] constexpr int shared_bytes() const { return static_cast<int>(shared_map().end); }
};

}  // namespace rapt::cuda::hopper
