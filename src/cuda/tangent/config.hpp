// The configurations and parameters of the kernels of forward mode, for host and device.
#pragma once

#include "cuda/families/portable/config.hpp"
#include "cuda/kernels/hopper/config.hpp"

namespace rapt::cuda {

/// Which tensors have a tangent. For the tables, the program's lookups say that.
struct TangentOptions {
  bool q = false;
  bool k = false;
  bool v = false;
  bool scores = false;  ///< Anything that the scores depend on has one.
  bool bias[2] = {};
  bool captured[kMaxCaptured] = {};
  Scalar table_types[kMaxTables] = {};
};

/// The tangents of the tensors of the same names.
struct Tangents {
  Source q;
  Source k;
  Source v;
  Strided bias[2];
  Strided captured[kMaxCaptured];
  Strided sinks;
  const void* tables[kMaxTables] = {};  ///< Contiguous.
  RowResults results;                   ///< Only `out` and `lse`.
};

struct TangentParams : MainloopParams {
  Tangents tangents;
  Schedule schedule;
  RowResults results;
  Strided max_scores;

  void declare(auto& access) const {
    MainloopParams::declare(access);
    access.reads(tangents.q, tangents.k, tangents.v, tangents.bias, tangents.captured);
    access.reads(tangents.sinks, schedule.table, schedule.table_size);
    for (const void* table : tangents.tables) access.reads(table);
    access.writes(tangents.results, results, max_scores, schedule.tile_counter);
  }
};
static_assert(sizeof(TangentParams) <= 4096, "the limit for a kernel's parameters");

namespace portable {

struct TangentConfig : Tiling {
  static constexpr const char* kSource = "cuda/tangent/portable.cu";
  static constexpr const char* kEntry = "rapt_portable_tangent";

  TangentOptions tangents;

  struct SharedMap {
    u32 q, k, v, q_tangent, k_tangent, v_tangent, work_tile, end;
  };

  [[nodiscard]] constexpr SharedMap shared_map() const {
    SharedCarver memory;
    return {.q = memory.bytes(q().bytes()),
            .k = memory.bytes(k().bytes()),
            .v = memory.bytes(v().bytes()),
            .q_tangent = memory.bytes(tangents.q ? q().bytes() : 0),
            .k_tangent = memory.bytes(tangents.k ? k().bytes() : 0),
            .v_tangent = memory.bytes(tangents.v ? v().bytes() : 0),
            .work_tile = memory.bytes(kWorkTileBytes),
            .end = memory.bytes(0)};
  }
  [[nodiscard]] constexpr int shared_bytes() const { return static_cast<int>(shared_map().end); }
};

}  // namespace portable

namespace hopper {

struct TangentConfig {
  static constexpr const char* kSource = "cuda/tangent/hopper.cu";
  static constexpr const char* kEntry = "rapt_hopper_tangent";
  static constexpr int kWorkStages = 3;

  ScoreOptions scores;
  Warpgroups groups;
  int head_dim = 0;
  int value_dim = 0;
  int tile_keys = 0;
  int q_stages = 1;
  int kv_stages = 2;
  TangentOptions tangents;

  [[nodiscard]] constexpr int queries() const { return kWarpgroupRows * groups.consumers; }
  [[nodiscard]] constexpr int keys() const { return tile_keys; }
  [[nodiscard]] constexpr TileShape q_tile() const { return TileShape::of(queries(), head_dim); }
  [[nodiscard]] constexpr TileShape k_tile() const { return TileShape::of(keys(), head_dim); }
  [[nodiscard]] constexpr TileShape v_tile() const { return TileShape::of(keys(), value_dim); }
  [[nodiscard]] static constexpr TileShape bias_tile() { return {}; }

  /// The tiles in a stage: that of a tensor, and that of its tangent if it has one.
  static constexpr int parts(bool has_tangent) { return has_tangent ? 2 : 1; }

  struct SharedMap {
    u32 q, k, v, staging, work_pipeline, q_pipeline, k_pipeline, v_pipeline, end;
  };

  [[nodiscard]] constexpr SharedMap shared_map() const {
    SharedCarver memory;
    return {.q = memory.tiles(q_stages * parts(tangents.q), q_tile()),
            .k = memory.tiles(kv_stages * parts(tangents.k), k_tile()),
            .v = memory.tiles(kv_stages * parts(tangents.v), v_tile()),
            .staging = memory.tiles(groups.consumer_warps(), kStoreStaging),
            .work_pipeline = memory.bytes(pipeline_bytes(kWorkStages, kWorkTileBytes)),
            .q_pipeline = memory.bytes(pipeline_bytes(q_stages)),
            .k_pipeline = memory.bytes(pipeline_bytes(kv_stages, kIterationBytes)),
            .v_pipeline = memory.bytes(pipeline_bytes(kv_stages)),
            .end = memory.bytes(0)};
  }

  [[nodiscard]] constexpr int threads() const { return groups.threads(); }
  [[nodiscard]] constexpr int shared_bytes() const { return static_cast<int>(shared_map().end); }
};

}  // namespace hopper
}  // namespace rapt::cuda
