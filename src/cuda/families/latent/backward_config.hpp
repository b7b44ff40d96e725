// The configuration and shared-memory map of the backward kernel for latent heads with lists of
// keys. Host and device both include this file.
#pragma once

#include "cuda/families/latent/config.hpp"
#include "cuda/kernels/chosen_params.hpp"

namespace rapt::cuda::hopper::latent {

struct BackwardConfig {
  static constexpr const char* kSource = "cuda/families/latent/backward.cu";
  static constexpr const char* kEntry = "rapt_latent_backward";
  static constexpr Warpgroups groups{2, 56};
  static constexpr int kWorkStages = 2;
  static constexpr int kWorkBytes = 80;
  static constexpr int kFeedStages = 3;
  static constexpr int kFeedBytes = kHeaderBytes + kKeys * kPlaceBytes;

  ScoreOptions scores;
  int head_dim = 0;  ///< 512 or 576. The values are the first 512 columns of the keys.
  int index_block = 1;

  /// The columns of Q or K beyond the values, in a panel for each consumer.
  [[nodiscard]] constexpr TileShape tail_tile() const {
    return {kKeys, head_dim - kWidestValue, 2, 64};
  }

  struct SharedMap {
    u32 q, dout, k, q_tail, k_tail, probabilities, ds;
    u32 work_pipeline, feed_pipeline, query_pipeline, key_pipeline, end;
  };

  [[nodiscard]] constexpr SharedMap shared_map() const {
    SharedCarver memory;
    return {.q = memory.tiles(1, tile_of(kWidestValue)),
            .dout = memory.tiles(1, tile_of(kWidestValue)),
            .k = memory.tiles(1, tile_of(kWidestValue)),
            .q_tail = memory.tiles(1, tail_tile()),
            .k_tail = memory.tiles(1, tail_tile()),
            .probabilities = memory.tiles(1, tile_of(kKeys)),
            .ds = memory.tiles(1, tile_of(kKeys)),
            .work_pipeline = memory.bytes(pipeline_bytes(kWorkStages, kWorkBytes)),
            .feed_pipeline = memory.bytes(pipeline_bytes(kFeedStages, kFeedBytes)),
            .query_pipeline = memory.bytes(pipeline_bytes(1)),
            .key_pipeline = memory.bytes(pipeline_bytes(1)),
            .end = memory.bytes(0)};
  }

  [[nodiscard]] static constexpr int threads() { return groups.threads(); }
  [[nodiscard]] constexpr int shared_bytes() const { return static_cast<int>(shared_map().end); }
};

struct BackwardParams : ChosenBackwardParams {
  u32* leading_window = nullptr;  ///< The one that CTA 0 is in. It is a hint, so any value will do.

  void declare(auto& access) const {
    ChosenBackwardParams::declare(access);
    access.writes(leading_window);
  }
};

}  // namespace rapt::cuda::hopper::latent
