// Configurations, shared-memory maps and launch parameters of the kernels for short sequences, for
// host and device. Their namespace is `short_keys`, since `short` is a keyword.
#pragma once

#include "cuda/kernels/hopper/config.hpp"
#include "cuda/kernels/passes/config.hpp"
#include "cuda/kernels/static_schedule.hpp"

namespace rapt::cuda::short_keys {

using hopper::kWarpgroupRows;

/// A row's sums over the keys of one warpgroup, with P = exp(S - max) not yet normalised.
struct alignas(16) RowSums {
  float max;
  float sum;
  float sum_p_dp;
};

/// What the caller gave for a row: see `has_given_rows`.
struct GivenRow {
  float shift;  ///< With `offset`, its `RowStats`.
  float offset;
  float delta;  ///< dO . O if O is given, minus the gradient of LSE.
};

/// Only backward has `scratch`, `dout`, `sums` and `given`.
struct SharedMap {
  static constexpr int kTableSize = 32;  ///< In work tiles: see work_table.cuh.

  u32 scratch, staging, q, dout, k, v, bias, table, sequences, barriers, sums, given, end;
};

/// What forward and backward share.
struct Tiling {
  ScoreOptions scores;  ///< A `strided` bias is resident: see scorer.cuh.
  int head_dim = 0;
  int value_dim = 0;
  int tile_keys = 0;   ///< The most that a sequence may have; a multiple of 16.
  int warpgroups = 1;  ///< They divide the keys, and each has `own_keys`.
  int blocks_per_sm = 1;
  int k_stages = 1;
  int v_stages = 1;
  int q_stages = 1;
  bool varlen = false;
  bool portable = false;  ///< With mma.sync and cp.async, and any four warps as a warpgroup.
  u8 padding[2] = {};

  [[nodiscard]] static constexpr int queries() { return kWarpgroupRows; }
  [[nodiscard]] constexpr int keys() const { return tile_keys; }
  [[nodiscard]] constexpr int own_keys() const { return tile_keys / warpgroups; }
  [[nodiscard]] constexpr int threads() const { return 128 * warpgroups; }

  [[nodiscard]] constexpr int work_tile_bytes() const { return portable ? 64 : 176; }

  /// If `portable`, the columns of every input's tile, so that dK and dV can share their code.
  [[nodiscard]] constexpr int width() const { return round_up(max(head_dim, value_dim), 32); }
  [[nodiscard]] constexpr TileShape tile(int rows, int dim) const {
    return TileShape::of(rows, portable ? width() : dim);
  }
  [[nodiscard]] constexpr TileShape q_tile() const { return tile(queries(), head_dim); }
  [[nodiscard]] constexpr TileShape k_tile() const { return tile(keys(), head_dim); }
  [[nodiscard]] constexpr TileShape v_tile() const { return tile(keys(), value_dim); }
  [[nodiscard]] constexpr TileShape dout_tile() const { return tile(queries(), value_dim); }
  /// Backward has two. Each holds P or dS, and on Hopper in the end dV or dK.
  [[nodiscard]] constexpr TileShape scratch_tile() const {
    if (portable) return TileShape::of(queries(), round_up(keys(), 32));
    return TileShape::of(keys(), max(queries(), max(head_dim, value_dim)));
  }
  /// Each warpgroup has one.
  [[nodiscard]] constexpr TileShape bias_tile() const {
    return hopper::bias_tile_of(scores, queries(), round_up(own_keys(), 16));
  }

  /// With a stage to spare, two warpgroups refill Q one iteration late, and so need not wait for
  /// each other at the end of an iteration.
  [[nodiscard]] constexpr int q_refill_lag() const {
    return warpgroups > 1 && q_stages > 2 ? 1 : 0;
  }

  [[nodiscard]] constexpr bool has_resident_bias() const {
    return scores.bias[0].access == BiasAccess::strided ||
           scores.bias[1].access == BiasAccess::strided;
  }

  [[nodiscard]] constexpr SharedMap shared_map(bool backward) const {
    SharedCarver memory;
    return {.scratch = memory.tiles(backward ? 2 : 0, scratch_tile()),
            .staging = memory.tiles(portable ? 0 : 4, kStoreStaging),
            .q = memory.tiles(q_stages, q_tile()),
            .dout = memory.tiles(backward ? q_stages : 0, dout_tile()),
            .k = memory.tiles(k_stages, k_tile()),
            .v = memory.tiles(v_stages, v_tile()),
            .bias = memory.tiles(warpgroups, bias_tile()),
            .table = memory.bytes(SharedMap::kTableSize * work_tile_bytes()),
            .sequences = memory.bytes(sizeof(Range)),
            .barriers = memory.bytes(8 * (q_stages + k_stages + v_stages + 1)),
            .sums = memory.bytes(warpgroups > 1 ? warpgroups * queries() * sizeof(RowSums) : 0),
            .given = memory.bytes(backward ? queries() * sizeof(GivenRow) : 0),
            .end = memory.bytes(0)};
  }
};

struct ForwardConfig : Tiling {
  static constexpr const char* kSource = "cuda/families/short/forward.cu";
  static constexpr const char* kEntry = "rapt_short_forward";
  static constexpr bool kBackward = false;

  /// On Hopper, padded so that only `blocks_per_sm` CTAs fit an SM. More would lower the bandwidth.
  [[nodiscard]] constexpr int shared_bytes() const {
    return max<int>(shared_map(kBackward).end, portable ? 0 : 228 * 1024 / (blocks_per_sm + 1));
  }
};

struct PortableForwardConfig : ForwardConfig {
  static constexpr const char* kSource = "cuda/families/short/portable_forward.cu";
  static constexpr const char* kEntry = "rapt_portable_short_forward";
};

/// How the gradient of a bias is summed over the work tiles that share it.
enum class BiasSums : u8 {
  none,
  in_registers,  ///< Of a resident bias. Each CTA leaves one partial sum.
  in_l2,         ///< By atomic additions in register order, which gather_bias.cu then rearranges.
};

/// Where, in a query tile's sums in L2, a thread of a warpgroup has the four registers with `key`.
constexpr int bias_sum_offset(int key, int thread) { return (key / 8 * 128 + thread) * 4; }

/// A warp's tile of dK or dV.
struct WarpShare {
  int keys = 0;
  int columns = 0;
};

struct BackwardConfig : Tiling {
  static constexpr const char* kSource = "cuda/families/short/backward.cu";
  static constexpr const char* kEntry = "rapt_short_backward";
  static constexpr bool kBackward = true;

  bool split = false;  ///< Work tiles split the queries of a head, and leave partial dK and dV.
  BiasSums bias_sums = BiasSums::none;
  u8 more_padding[2] = {};

  /// P or dS, transposed: it has a row for each key.
  [[nodiscard]] constexpr TileShape score_tile() const { return TileShape::of(keys(), queries()); }
  [[nodiscard]] constexpr int shared_bytes() const { return shared_map(kBackward).end; }

  /// If `portable`: the squarest of whole 16 x 16 blocks with which half of the warps cover a
  /// gradient. It is empty if there is none.
  [[nodiscard]] constexpr WarpShare key_gradient_share() const {
    WarpShare best;
    for (int down = 1, across = 2 * warpgroups; across > 0; down *= 2, across /= 2) {
      if (keys() % (16 * down) != 0 || width() % (16 * across) != 0) continue;
      const WarpShare share{keys() / down, width() / across};
      if (best.keys == 0 || share.keys + share.columns <= best.keys + best.columns) best = share;
    }
    return best;
  }
};

struct PortableBackwardConfig : BackwardConfig {
  static constexpr const char* kSource = "cuda/families/short/portable_backward.cu";
  static constexpr const char* kEntry = "rapt_portable_short_backward";
};

struct Params : MainloopParams {
  /// Its tiles are the splits of a head's queries, and in backward its heads are the KV heads. A
  /// varlen batch has no splits, and a number of CTAs that is a multiple of the heads.
  Schedule schedule;
  StaticSchedule grid;
  BatchLayout batch;
  LengthLimits limits;         ///< Of the sequences to take from a varlen batch.
  u32 prefetching_blocks = 0;  ///< The CTAs that can start while the previous kernel runs.

  void declare(auto& access) const {
    MainloopParams::declare(access);
    access.reads(batch);
    access.admits_overlap(limits.keys > 0);
  }
};

struct ForwardParams : Params {
  RowResults results;
  Strided max_scores;

  void declare(auto& access) const {
    Params::declare(access);
    // Other kernels write the rows of the sequences outside `limits`.
    access.shares(results, max_scores);
  }
};

/// The partial sums of dK or dV, in fp32: a contiguous tensor for each split.
struct KeyPartials {
  float* data = nullptr;
  Shape shape;
  Strided sum;

  [[nodiscard]] constexpr float* partial(int split) const {
    return data + split * shape.elements();
  }
  [[nodiscard]] constexpr float* row(int split, const Sequence& sequence, int head, int key) const {
    const i64 matrix = i64{sequence.index} * shape.heads + head;
    return partial(split) + (matrix * shape.rows + key) * shape.columns;
  }
  [[nodiscard]] constexpr u32 vectors() const { return shape.elements() / 8; }
};

struct BackwardParams : Params {
  Source dout;
  /// O and LSE, only if the caller has merged them over more keys than these.
  Strided out;
  Strided residual;
  Strided lse;
  Strided dlse;
  Strided dq;
  Source dk;
  Source dv;
  KeyPartials dk_partials;  ///< With splits, in place of `dk`.
  KeyPartials dv_partials;
  /// In registers: a matrix of queries x keys for each CTA. In L2: a row for each query tile.
  Strided bias_sums;

  void declare(auto& access) const {
    Params::declare(access);
    access.reads(dout, out, residual, lse, dlse);
    access.writes(dk_partials.data, dv_partials.data, bias_sums);
    access.shares(dq, dk, dv);  // As in forward.
    access.ignores(dk_partials.sum, dv_partials.sum);
  }
};

struct SumSplitsConfig {
  static constexpr const char* kSource = "cuda/families/short/sum_splits.cu";
  static constexpr const char* kEntry = "rapt_short_sum_splits";
  static constexpr int kThreads = 128;
  Scalar type = Scalar::bfloat16;
  u8 padding[3] = {};
};

struct SumSplitsParams {
  KeyPartials gradients[2];
  int splits = 0;

  void declare(auto& access) const {
    for (const KeyPartials& partials : gradients) {
      access.reads(partials.data);
      access.writes(partials.sum);
    }
  }
};

struct GatherBiasConfig {
  static constexpr const char* kSource = "cuda/families/short/gather_bias.cu";
  static constexpr const char* kEntry = "rapt_short_gather_bias";
  static constexpr int kThreads = 256;
  int unused = 0;
};

struct GatherBiasParams {
  Strided sums;
  Strided gradient;
  Shape shape;  ///< Of the bias.
  int queries = 0;

  void declare(auto& access) const {
    access.reads(sums);
    access.writes(gradient);
  }
};

}  // namespace rapt::cuda::short_keys
