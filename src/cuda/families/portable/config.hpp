// Configurations and shared-memory maps of the portable kernels, for host and device.
#pragma once

#include "cuda/kernels/gradient_params.hpp"
#include "cuda/kernels/mma_sync/operand_shape.hpp"

namespace rapt::cuda::portable {

inline constexpr int kWorkTileBytes = 64;

/// What the three kernels share. A head wider than `chunk` is streamed through shared memory a
/// chunk at a time, and each launch computes one chunk of the result.
struct Tiling {
  ScoreOptions scores;
  int head_dim = 0;
  int value_dim = 0;
  int terms = 1;  ///< Of each input. float32 has hi and lo terms: see tiles/hi_lo.cuh.
  int chunk = 0;  ///< In columns, a multiple of 32.
  int warps = 0;
  int tile_queries = 0;
  int tile_keys = 0;

  [[nodiscard]] constexpr int queries() const { return tile_queries; }
  [[nodiscard]] constexpr int keys() const { return tile_keys; }
  [[nodiscard]] constexpr int threads() const { return 32 * warps; }
  [[nodiscard]] constexpr int chunks(int dim) const { return ceil_div(dim, chunk); }
  [[nodiscard]] constexpr int chunks() const { return chunks(max(head_dim, value_dim)); }
  /// Whether whole heads fit, so that nothing is streamed in chunks.
  [[nodiscard]] constexpr bool resident() const { return chunks() == 1; }
  /// The columns of a chunk that the GEMMs read.
  [[nodiscard]] constexpr int columns(int dim) const { return min(round_up(dim, 16), chunk); }
  [[nodiscard]] constexpr OperandShape operand(int rows, int dim) const {
    return {TileShape::of(rows, round_up(columns(dim), 32)), dim, terms};
  }
  [[nodiscard]] constexpr OperandShape q() const { return operand(queries(), head_dim); }
  [[nodiscard]] constexpr OperandShape k() const { return operand(keys(), head_dim); }
  [[nodiscard]] constexpr OperandShape v() const { return operand(keys(), value_dim); }
  [[nodiscard]] constexpr OperandShape dout() const { return operand(queries(), value_dim); }
  /// Empty unless a bias is tiled.
  [[nodiscard]] constexpr TileShape bias() const {
    const BiasOption tiled = scores.tiled_bias();
    return TileShape::of(queries(), tiled.access == BiasAccess::tiled ? keys() : 0,
                         bytes_of(tiled.type));
  }
};

struct ForwardConfig : Tiling {
  static constexpr const char* kSource = "cuda/families/portable/forward.cu";
  static constexpr const char* kEntry = "rapt_portable_forward";

  bool paged = false;
  // fp8 inputs are widened in shared memory, to the type of the scores.
  bool fp8_q = false;
  bool fp8_kv = false;
  bool persistent = false;  ///< A CTA takes work tiles from the counter until none is left.
  /// For whole heads of 16 bits, unpaged. Such iterations are short, so they keep the addresses of
  /// K and V, and no warp skips Q K^T. The results are stored in whole sectors.
  bool lean = false;
  u8 padding[3] = {};

  /// Of 16 queries, in each warp.
  [[nodiscard]] constexpr int fragments() const { return queries() / 16 / warps; }

  struct SharedMap {
    u32 q, k, v, bias, work_tile, kv_addresses, end;
  };

  [[nodiscard]] constexpr SharedMap shared_map() const {
    SharedCarver memory;
    return {memory.bytes(q().bytes()),
            memory.bytes(k().bytes()),
            memory.bytes(v().bytes()),
            memory.bytes(bias().bytes()),
            memory.bytes(kWorkTileBytes),
            memory.bytes(lean ? 2 * sizeof(void*) : 0),
            memory.bytes(0)};
  }
  [[nodiscard]] constexpr int shared_bytes() const { return static_cast<int>(shared_map().end); }
};

struct BackwardConfig : Tiling {
  static constexpr const char* kSource = "cuda/families/portable/backward.cu";
  static constexpr const char* kEntry = "rapt_portable_backward";

  int passes = 1;  ///< Over an iteration's queries. More passes need fewer registers.
  // Where dK and dV together would not fit the registers, two launches compute one each.
  bool computes_dk_dq = true;
  bool computes_dv = true;
  bool split = false;          ///< Split-Q: see `GradientSums::splits`.
  bool double_buffer = false;  ///< For Q, dO and the bias. Otherwise they load during the dQ GEMM.
  bool persistent = false;     ///< As in forward.
  bool lean = false;  ///< For whole heads of 16 bits: the results are stored in whole sectors.
  u8 padding[2] = {};

  /// Of 16 keys, in each warp. Always 1 for float32.
  [[nodiscard]] constexpr int fragments() const { return keys() / 16 / warps; }
  [[nodiscard]] constexpr int q_stages() const { return double_buffer ? 2 : 1; }
  [[nodiscard]] constexpr OperandShape ds() const {
    return {TileShape::of(keys(), queries()), queries(), terms};
  }

  /// For each tile of queries: every chunk of dQ is summed in its own launch, in its own order.
  [[nodiscard]] constexpr int dq_counters() const { return chunks(); }
  [[nodiscard]] constexpr int dq_floats() const { return queries() * k().tile.columns; }
  [[nodiscard]] constexpr int dkv_floats() const {
    return keys() *
           ((computes_dk_dq ? columns(head_dim) : 0) + (computes_dv ? columns(value_dim) : 0));
  }

  struct SharedMap {
    u32 k, v, q, dout, bias, ds, lse_delta, work_tile, end;
  };

  [[nodiscard]] constexpr SharedMap shared_map() const {
    SharedCarver memory;
    return {.k = memory.bytes(k().bytes()),
            .v = memory.bytes(computes_dk_dq ? v().bytes() : 0),
            .q = memory.bytes(q_stages() * q().bytes()),
            .dout = memory.bytes(q_stages() * dout().bytes()),
            .bias = memory.bytes(q_stages() * bias().bytes()),
            .ds = memory.bytes(computes_dk_dq
                                   ? ds().row_scales_offset() + (terms > 1 ? 2 * 4 * queries() : 0)
                                   : 0),
            .lse_delta = memory.bytes(q_stages() * sizeof(LseDeltaTile)),
            .work_tile = memory.bytes(kWorkTileBytes),
            .end = memory.bytes(0)};
  }
  [[nodiscard]] constexpr int shared_bytes() const { return static_cast<int>(shared_map().end); }
};

struct BiasGradientConfig : Tiling {
  static constexpr const char* kSource = "cuda/families/portable/bias_gradient.cu";
  static constexpr const char* kEntry = "rapt_portable_bias_gradient";

  int variable = kByBias;  ///< Or the index of the captured tensor to differentiate by.
  int blocks_per_sm = 1;   ///< That its registers must leave room for.

  struct SharedMap {
    u32 q, k, v, dout, bias, slots, end;
  };

  [[nodiscard]] constexpr SharedMap shared_map() const {
    SharedCarver memory;
    const bool sums_slots = variable >= kByLookup && scores.type != Scalar::float32;
    return {memory.bytes(q().bytes()),
            memory.bytes(k().bytes()),
            memory.bytes(v().bytes()),
            memory.bytes(dout().bytes()),
            memory.bytes(bias().bytes()),
            memory.bytes(sums_slots ? warps * LookupSums::kWarpBytes : 0),
            memory.bytes(0)};
  }
  [[nodiscard]] constexpr int shared_bytes() const { return static_cast<int>(shared_map().end); }
};

}  // namespace rapt::cuda::portable
