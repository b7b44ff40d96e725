// The configuration and shared-memory map of Hopper's float32 forward kernel.
// Host and device both include this file.
#pragma once

#include "cuda/kernels/hopper/config.hpp"

namespace rapt::cuda::hopper {

/// Both head sizes are multiples of 16, so that no product runs from one plane into the next.
struct Float32ForwardConfig {
  static constexpr const char* kSource = "cuda/families/float32/forward.cu";
  static constexpr const char* kEntry = "rapt_hopper_forward_float32";
  static constexpr int kItemSlots = 2;
  static constexpr int kMessageBytes = 272;
  static constexpr int planes = 2;

  ScoreOptions scores;
  Warpgroups groups;
  int head_dim = 0;
  int value_dim = 0;
  int kv_slots = 0;

  [[nodiscard]] constexpr int queries() const { return kSlabRows * groups.consumers; }
  [[nodiscard]] static constexpr int keys() { return 64; }
  [[nodiscard]] constexpr TileShape q_tile() const { return TileShape::of(queries(), head_dim); }
  [[nodiscard]] constexpr TileShape k_tile() const { return TileShape::of(keys(), head_dim); }
  [[nodiscard]] constexpr TileShape v_tile() const { return TileShape::of(keys(), value_dim); }
  [[nodiscard]] static constexpr TileShape bias_tile() { return {}; }

  struct SharedMap {
    u32 q, k, v, item_ring, q_ring, k_ring, v_ring, end;
  };

  [[nodiscard]] constexpr SharedMap shared_map() const {
    SharedCarver memory;
    return {.q = memory.tiles(planes, q_tile()),
            .k = memory.tiles(kv_slots * planes, k_tile()),
            .v = memory.tiles(kv_slots * planes, v_tile()),
            .item_ring = memory.bytes(ring_bytes(kItemSlots, kItemBytes)),
            .q_ring = memory.bytes(ring_bytes(1)),
            .k_ring = memory.bytes(ring_bytes(kv_slots, kMessageBytes)),
            .v_ring = memory.bytes(ring_bytes(kv_slots, kMessageBytes)),
            .end = memory.bytes(0)};
  }

  [[nodiscard]] constexpr int threads() const { return groups.threads(); }
  [[nodiscard]] constexpr int shared_bytes() const { return static_cast<int>(shared_map().end); }
};

}  // namespace rapt::cuda::hopper
