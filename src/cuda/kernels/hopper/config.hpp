// What the configurations of all kernels with wgmma and TMA have in common.
// Host and device both include this file.
#pragma once

#include "cuda/kernels/gradient_params.hpp"
#include "cuda/kernels/tiles/tile_shape.hpp"

namespace rapt::cuda::hopper {

/// The rows of one wgmma, and so of one consumer warpgroup.
inline constexpr int kWarpgroupRows = 64;

/// Each stage of a pipeline has two mbarriers and room for a message: see pipeline.cuh.
constexpr int pipeline_bytes(int stages, int message_bytes = 0) {
  return stages * (16 + message_bytes);
}

inline constexpr int kWorkTileBytes = 64;
inline constexpr int kIterationBytes = 16;

/// The tile of a bias that goes through shared memory. It is empty if none does.
constexpr TileShape bias_tile_of(const ScoreOptions& scores, int queries, int keys) {
  const BiasOption bias = scores.tiled_bias();
  return {queries, bias.access == BiasAccess::tiled ? keys : 0, bytes_of(bias.type)};
}

/// A CTA is one producer warpgroup and its consumers, among which setmaxnreg divides the registers.
/// With one consumer, two CTAs share an SM, unless it is `alone()`: then every thread has 255.
struct Warpgroups {
  static constexpr int kAllRegisters = 255;

  int consumers = 2;
  int producer_registers = 40;

  static constexpr Warpgroups alone() { return {1, kAllRegisters}; }

  [[nodiscard]] constexpr bool trades_registers() const {
    return producer_registers != kAllRegisters;
  }
  [[nodiscard]] constexpr int threads() const { return 128 * (consumers + 1); }
  [[nodiscard]] constexpr int consumer_warps() const { return 4 * consumers; }
  [[nodiscard]] constexpr int blocks_per_sm() const {
    return consumers == 1 && trades_registers() ? 2 : 1;
  }
  [[nodiscard]] constexpr int consumer_registers() const {
    const int at_launch = 65536 / (threads() * blocks_per_sm()) / 8 * 8;
    return (at_launch * (consumers + 1) - producer_registers) / consumers / 8 * 8;
  }
};

}  // namespace rapt::cuda::hopper
