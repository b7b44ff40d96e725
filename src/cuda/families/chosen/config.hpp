// Configurations and launch parameters of the kernels for chosen keys, for host and device.
#pragma once

#include "cuda/kernels/chosen_params.hpp"
#include "cuda/kernels/mma_sync/operand_shape.hpp"

namespace rapt::cuda::chosen {

inline constexpr int kTileHeads = 16;    ///< The rows of a fragment are heads of one query.
inline constexpr int kSlabColumns = 64;  ///< See products.cuh.

/// What forward.cu and backward.cu share. A warp computes `columns` of each result.
struct Tiling {
  ScoreOptions scores;  ///< Its type is that of the MMAs, and of the output.
  int head_dim = 0;
  int value_dim = 0;
  int columns = 0;  ///< A multiple of `kSlabColumns`.
  int column_blocks = 1;
};

struct ForwardConfig : Tiling {
  static constexpr const char* kSource = "cuda/families/chosen/forward.cu";
  static constexpr const char* kEntry = "rapt_chosen_forward";

  u16 splits = 1;  ///< The warps that share a list. If more than one, they are the whole CTA.
  Scalar q_type = Scalar::bfloat16;
  Scalar kv_type = Scalar::bfloat16;

  [[nodiscard]] constexpr int warps() const { return splits > 1 ? splits : 4; }
  [[nodiscard]] constexpr int threads() const { return 32 * warps(); }
  /// One warp's output, and each lane's statistics.
  [[nodiscard]] constexpr int shared_bytes() const {
    return splits > 1 ? 4 * (kTileHeads * columns + 32 * 4) : 0;
  }
};

struct BackwardConfig : Tiling {
  static constexpr const char* kSource = "cuda/families/chosen/backward.cu";
  static constexpr const char* kEntry = "rapt_chosen_backward";
  static constexpr int kWarps = 4;
  static constexpr int kStagingPitch = kSlabColumns + 4;  ///< In floats.

  bool fixed_sums = false;  ///< See `GradientSum`.
  bool dbias = false;       ///< Of either bias.
  bool dcaptured[kMaxCaptured] = {};

  [[nodiscard]] static constexpr int threads() { return 32 * kWarps; }
  [[nodiscard]] static constexpr int shared_bytes() { return kWarps * 16 * kStagingPitch * 4; }
};

/// See blocks.cu.
struct BlocksConfig {
  static constexpr const char* kSource = "cuda/families/chosen/blocks.cu";
  static constexpr const char* kEntry = "rapt_chosen_blocks";
  static constexpr int kKeys = 64;       ///< In a tile.
  static constexpr int kMapWords = 256;  ///< With a bit for each tile of the sequence.
  static constexpr int kWarps = 16;      ///< Each has one fragment: up to 16 heads of one query.
  static constexpr int kWorkTileBytes = 64;

  ScoreOptions scores;
  int head_dim = 0;
  int value_dim = 0;
  int list_tiles = 0;  ///< Tiles of keys in a list.
  int stages = 0;

  [[nodiscard]] static constexpr int threads() { return 32 * kWarps; }
  /// A visit is a tile of keys in the list of a fragment.
  [[nodiscard]] constexpr int visits() const { return kWarps * list_tiles; }

  [[nodiscard]] static constexpr portable::OperandShape operand(int rows, int dim) {
    return {TileShape::of(rows, round_up(dim, 32)), dim};
  }
  [[nodiscard]] constexpr auto q() const { return operand(kTileHeads * kWarps, head_dim); }
  [[nodiscard]] constexpr auto k() const { return operand(kKeys, head_dim); }
  [[nodiscard]] constexpr auto v() const { return operand(kKeys, value_dim); }
  [[nodiscard]] constexpr int stage_bytes() const { return max(k().bytes(), v().bytes()); }

  struct SharedMap {
    u32 q, stages, work_tile, seen, state, end;
  };

  [[nodiscard]] constexpr SharedMap shared_map() const {
    SharedCarver memory;
    return {memory.bytes(q().bytes()),         memory.bytes(stages * stage_bytes()),
            memory.bytes(kWorkTileBytes),      memory.bytes(kWarps * sizeof(Range)),
            memory.bytes(128 + 28 * visits()), memory.bytes(0)};
  }
  [[nodiscard]] constexpr int shared_bytes() const { return static_cast<int>(shared_map().end); }
};

struct Params : MainloopParams {
  QuerySchedule schedule;
  Strided key_indices;
  KeyChoice choice;
  int* status = nullptr;
  Strided out;
  Strided residual;
  Strided lse;
  Strided stats;
  Strided max_scores;

  void declare(auto& access) const {
    MainloopParams::declare(access);
    access.reads(schedule.tiles.table, schedule.tiles.table_size, key_indices);
    access.writes(out, residual, lse, stats, max_scores);
    access.shares(status);
  }
};

}  // namespace rapt::cuda::chosen
