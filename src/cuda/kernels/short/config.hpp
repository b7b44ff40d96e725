// Configurations, shared-memory maps and launch parameters of the kernels for short sequences.
// Host and device both include this file.
#pragma once

#include "cuda/kernels/hopper/config.hpp"
#include "cuda/kernels/passes/config.hpp"

namespace rapt::cuda::few_keys {

using hopper::kSlabRows;

/// The part of shared memory that feed.cuh keeps.
struct FeedMap {
  static constexpr int kItems = 32;
  static constexpr int kItemBytes = 80;
  static constexpr int kProgressBytes = 48;

  u32 q, dout, k, v, items, progress, barriers;
};

/// What forward and backward share.
struct Tiling {
  ScoreOptions scores;  ///< A `strided` bias is resident: see scorer.cuh.
  int head_dim = 0;
  int value_dim = 0;
  int tile_keys = 0;   ///< The most that a sequence may have; a multiple of 16.
  int warpgroups = 1;  ///< They share out the keys.
  int blocks_per_sm = 1;
  int k_slots = 1;
  int v_slots = 1;
  int step_slots = 1;
  bool ragged = false;
  u8 padding[3] = {};

  [[nodiscard]] static constexpr int queries() { return kSlabRows; }
  [[nodiscard]] constexpr int keys() const { return tile_keys; }
  [[nodiscard]] constexpr int own_keys() const { return tile_keys / warpgroups; }
  [[nodiscard]] constexpr int threads() const { return 128 * warpgroups; }

  [[nodiscard]] constexpr TileShape q_tile() const { return TileShape::of(queries(), head_dim); }
  [[nodiscard]] constexpr TileShape k_tile() const { return TileShape::of(keys(), head_dim); }
  [[nodiscard]] constexpr TileShape v_tile() const { return TileShape::of(keys(), value_dim); }
  [[nodiscard]] constexpr TileShape dout_tile() const {
    return TileShape::of(queries(), value_dim);
  }
  [[nodiscard]] static constexpr TileShape bias_tile() { return {}; }

  [[nodiscard]] constexpr bool has_resident_bias() const {
    return scores.bias[0].access == BiasAccess::strided ||
           scores.bias[1].access == BiasAccess::strided;
  }

  constexpr FeedMap carve_feed(SharedCarver& memory, bool with_dout) const {
    return {.q = memory.tiles(step_slots, q_tile()),
            .dout = memory.tiles(with_dout ? step_slots : 0, dout_tile()),
            .k = memory.tiles(k_slots, k_tile()),
            .v = memory.tiles(v_slots, v_tile()),
            .items = memory.bytes(FeedMap::kItems * FeedMap::kItemBytes),
            .progress = memory.bytes(FeedMap::kProgressBytes),
            .barriers = memory.bytes(8 * (step_slots + k_slots + v_slots))};
  }
};

struct ForwardConfig : Tiling {
  static constexpr const char* kSource = "cuda/kernels/short/forward.cu";
  static constexpr const char* kEntry = "rapt_short_forward";
  static constexpr bool kBackward = false;

  struct SharedMap {
    u32 staging;
    FeedMap feed;
    u32 end;
  };

  [[nodiscard]] constexpr SharedMap shared_map() const {
    SharedCarver memory;
    return {memory.tiles(4, kStoreStaging), carve_feed(memory, false), memory.bytes(0)};
  }
  [[nodiscard]] constexpr int shared_bytes() const { return static_cast<int>(shared_map().end); }
};

/// A row's softmax over the keys of one warpgroup, with weights that are relative to `max`.
struct alignas(16) RowSums {
  float max;
  float weight;
  float weighted_dp;
};

/// What backward is told of a row, if anything.
struct alignas(8) GivenRow {
  float lse;
  float delta;  ///< dO . O if O is given, minus the gradient of LSE.
};

struct BackwardConfig : Tiling {
  static constexpr const char* kSource = "cuda/kernels/short/backward.cu";
  static constexpr const char* kEntry = "rapt_short_backward";
  static constexpr bool kBackward = true;

  bool split = false;          ///< Items share the queries of a head, and leave partial sums.
  bool bias_gradient = false;  ///< Of the resident bias.
  u8 more_padding[2] = {};

  /// P or dS of a step, with a row for each key.
  [[nodiscard]] constexpr TileShape weight_tile() const { return TileShape::of(keys(), queries()); }
  /// Each holds P or dS, and in the end dV or dK.
  [[nodiscard]] constexpr TileShape scratch_tile() const {
    return TileShape::of(keys(), greater(queries(), greater(head_dim, value_dim)));
  }

  struct SharedMap {
    u32 scratch, staging;
    FeedMap feed;
    u32 sums, given, end;
  };

  [[nodiscard]] constexpr SharedMap shared_map() const {
    SharedCarver memory;
    return {.scratch = memory.tiles(2, scratch_tile()),
            .staging = memory.tiles(4, kStoreStaging),
            .feed = carve_feed(memory, true),
            .sums = memory.bytes(warpgroups > 1 ? warpgroups * queries() * sizeof(RowSums) : 0),
            .given = memory.bytes(queries() * sizeof(GivenRow)),
            .end = memory.bytes(0)};
  }
  [[nodiscard]] constexpr int shared_bytes() const { return static_cast<int>(shared_map().end); }
};

struct Params : ProductParams {
  /// Its tiles are the splits, and in backward its heads are the key heads. In a ragged batch there
  /// are no splits, and the blocks are a multiple of the heads.
  Schedule schedule;
  BatchLayout batch;
  LengthLimits limits;  ///< Of the sequences to take from a ragged batch.
};

struct ForwardParams : Params {
  RowResults results;
};

struct BackwardParams : Params {
  Source dout;
  /// Both are present, or neither. They are results merged over more keys than these.
  Strided out;
  Strided lse;
  Strided dlse;
  Strided dq;
  /// With splits, these are the first of the fp32 partial sums, and the strides lead to the others.
  Source dk;
  Source dv;
  i64 dk_part_stride = 0;
  i64 dv_part_stride = 0;
  float* bias_parts = nullptr;  ///< A matrix of queries x keys for each block.
};

}  // namespace rapt::cuda::few_keys
