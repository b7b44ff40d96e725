// The launch parameters of the backward kernels. Host and device both include this file.
#pragma once

#include "cuda/kernels/params.hpp"
#include "cuda/kernels/query_index.hpp"
#include "rules/scatter_sum.hpp"

namespace rapt::cuda {

/// Numbers the tiles of one side densely enough to index scratch memory by.
struct TileNumbering {
  int per_sequence = 0;  ///< 0 if the side is packed.
  int per_head = 0;

  [[nodiscard]] constexpr int of(int sequence, int start_tile, int head, int tile) const {
    const int first = per_sequence > 0 ? sequence * per_sequence : start_tile + sequence;
    return head * per_head + first + tile;
  }
};

/// Scratch memory in which several CTAs sum a tile of a gradient: see ordered_sum.cuh.
struct SumScratch {
  float* sums = nullptr;
  int* counters = nullptr;
  TileNumbering numbering;
};

struct alignas(16) QuerySummary {
  /// Added to `shifted` until the tile is complete: see passes/prepare_backward.cu.
  static constexpr int kNotYet = -2;

  int first_key_tile;  ///< Among those that add to this tile's dQ.
  int last_key_tile;
  u32 key_tiles : 31;   ///< How many do.
  u32 may_be_tiny : 1;  ///< Whether its inputs hint at terms that atomic sums would flush.
  int shifted;          ///< Whether any of its rows has a shift.
};

/// The LSE and delta of a tile of queries. Plain arrays, so that it moves as one copy.
struct alignas(16) LseDeltaTile {
  static constexpr int kQueries = 64;

  float offset[kQueries];  ///< As in `RowStats`.
  float shift[kQueries];
  float delta[kQueries];  ///< dO . O minus the gradient of LSE.
  QuerySummary summary;
};

/// Where a query's values stand in those arrays: in the order of a fragment's columns.
constexpr int lse_delta_index(int query) {
  return query / 16 * 16 + query % 8 / 2 * 4 + query / 8 % 2 * 2 + query % 2;
}

/// A tile's offsets and deltas, negated, as a GEMM operand: each is the sum of three bfloat16
/// terms. The offsets are in the units of q . k, and 0 if any row has a shift.
struct LseDeltaOperand {
  struct alignas(16) Row {
    u32 pairs[4];
  };

  Row offset[LseDeltaTile::kQueries];
  Row delta[LseDeltaTile::kQueries];
};

/// Where a backward kernel's gradients go, and how they get there.
struct GradientSums {
  LseDeltaTile* lse_delta = nullptr;        ///< Numbered as the tiles of dQ are.
  LseDeltaOperand* lse_operands = nullptr;  ///< Likewise, if the kernel wants them.
  SumScratch dq;
  SumScratch dkv;  ///< Only with `splits`.
  Strided dq_out;
  Strided dk_out;
  Strided dv_out;
  float inv_scale_log2 = 0;  ///< What an exponent of 1 is in q . k.
  int group = 1;             ///< Query heads for each key head.
  int splits = 1;            ///< Split-Q: the work tiles that share one tile of keys.
  bool repeatable = false;
  /// Under a sliding window neighbouring work tiles reach a tile of queries a few iterations apart.
  /// It stays in L2 only if no other heads come between. Not with `splits`.
  bool heads_outermost = false;

  /// Of the `LseDeltaTile`, and of the dQ accumulator, that a query belongs to.
  [[nodiscard]] constexpr int number(const Sequence& sequence, int head, u32 query) const {
    constexpr u32 kQueries = LseDeltaTile::kQueries;
    return dq.numbering.of(sequence.index, sequence.q_start / kQueries, head, query / kQueries);
  }

  void declare(auto& access) const {
    // prepare_backward publishes each tile as it is done, and zeroes only those tiles of dQ that
    // no key adds to.
    access.shares(lse_delta, lse_operands, dq.counters, dkv.counters, dq_out);
    access.writes(dq.sums, dkv.sums, dk_out, dv_out);
  }
};

/// Where the lookups of a score function add their gradients: see tiles/lookup_gradient.cuh.
struct LookupSums {
  /// The shared memory that a warp needs for a lookup that `is_scattered`.
  static constexpr int kWarpBytes = 2048;

  ScatterSum of[kMaxLookups];

  void declare(auto& access) const {
    for (const ScatterSum& sum : of) access.writes(sum.data);
  }
};

/// The gradient of a bias while a main kernel sums it: see hopper/backward/bias_adder.cuh. It is
/// made of warps' fragments of dS^T, and padded to whole tiles of `kSide` queries and keys.
struct BiasSums {
  static constexpr int kSide = 64;
  static constexpr int kKeys = 16;  ///< Of a fragment, which has `kSide` queries.
  static constexpr int kFloats = kKeys * kSide;

  float* data = nullptr;
  // Strides, in fragments. That of the queries is 1.
  u32 outer = 0;
  u32 inner = 0;
  u32 head = 0;
  u32 keys = 0;

  [[nodiscard]] constexpr float* fragment(BatchIndex batch, u32 of_head, u32 key, u32 query) const {
    const u32 matrix = batch.outer * outer + batch.inner * inner + of_head * head;
    return data + u64{matrix + key / kKeys * keys + query / kSide} * kFloats;
  }
  /// Where in a fragment a lane has its four registers from the `i`th on.
  static constexpr int place(int lane, int i) { return 32 * i + 4 * lane; }
};

struct RoundBiasSumsConfig {
  static constexpr const char* kSource = "cuda/kernels/passes/round_bias_sums.cu";
  static constexpr const char* kEntry = "rapt_round_bias_sums";
  static constexpr int kThreads = 128;

  int unused = 0;
};

struct RoundBiasSumsParams {
  Guard guard;
  BiasSums sums;
  Strided gradient;
  Shape shape;

  void declare(auto& access) const {
    access.reads(guard.word, sums.data);
    access.writes(gradient);
  }
};

/// How the gradient of one bias divides into work tiles: see tiles/bias_gradient.cuh.
struct BiasGradientWork {
  Shape bias;
  Shape sharing;  ///< On the batch and head axes: how many problems read each element.
  int row_tiles = 1;
  int column_tiles = 1;
  int chunks = 1;  ///< The work tiles among which the sharers of a tile are divided.

  Sequence shape;                       ///< Of every sequence, unless there is a list.
  const Sequence* sequences = nullptr;  ///< By index.
  int inner = 1;
  int most_queries = 0x7fffffff;  ///< A longer sequence adds nothing.

  /// The gradient itself, or fp32 partial sums, `part_stride` elements apart.
  Strided target;
  i64 part_stride = 0;
  /// The target's rows are aligned multiples of 8 elements, of the kernel's type unless partial.
  bool whole_lines = false;

  [[nodiscard]] constexpr i64 work_tiles() const {
    return bias.matrices() * chunks * row_tiles * column_tiles;
  }
};

struct PrepareConfig {
  static constexpr const char* kSource = "cuda/kernels/passes/prepare_backward.cu";
  static constexpr const char* kEntry = "rapt_prepare_backward";
  static constexpr int kWarpgroups = 6;
  static constexpr int kWarpgroupThreads = 128;
  static constexpr int kThreads = kWarpgroups * kWarpgroupThreads;

  int value_dim = 0;
  int keys = 0;     ///< In a tile of the main kernel.
  int refines = 0;  ///< 1 if it corrects the delta of short sequences by `ds_sums`.
  Scalar type = Scalar::bfloat16;
  MaskKind mask = kNoMask;
  bool dropout = false;
  bool sinks = false;  ///< Whether their gradient is wanted.
};

/// The tiles that are prepared while the main kernel runs: see passes/prepare_backward.cu.
struct LateTiles {
  u32 first = ~0U;  ///< In the order of the schedule.
  u32 blocks = 0;   ///< That stay to do them.
};

struct PrepareParams {
  Guard guard;
  Schedule schedule;
  LateTiles late;
  ScoreParams scores;
  RowResults results;
  Strided q;
  Strided k;
  Strided dout;
  Strided dlse;
  float* sink_parts = nullptr;  ///< One for each tile of queries.
  GradientSums sums;
  int head_dim = 0;
  int counters_per_tile = 1;
  int* counters = nullptr;  ///< The main kernel's other counters, to be cleared.
  int counter_count = 0;
  /// With `refines`, longer sequences keep their delta. Without, they are left out.
  int most_queries = 0x7fffffff;
  Strided ds_sums;  ///< Over each row, with the first delta. Its rows count within a sequence.

  void declare(auto& access) const {
    scores.declare(access);
    access.reads(guard.word, schedule.table, schedule.table_size, results, q, k, dout, dlse);
    access.reads(ds_sums);
    access.writes(sink_parts);
    access.shares(sums.lse_delta, sums.lse_operands, sums.dq.counters, sums.dq_out, counters);
    access.ignores(sums.dq.sums, sums.dk_out, sums.dv_out);
    access.admits_overlap(late.blocks > 0);
  }
};

struct GradientParams : MainloopParams {
  Source dout;
  GradientSums sums;

  void declare(auto& access) const {
    MainloopParams::declare(access);
    sums.declare(access);
    access.reads(dout);
  }
};

struct BackwardParams : GradientParams {
  // For a kernel that writes them by TMA.
  Source dq;
  Source dk;
  Source dv;
  Schedule schedule;        ///< Over keys, its heads are the key heads times the splits.
  bool concurrent = false;  ///< prepare_backward may still be running: see launch/overlap.hpp.
  // Only for the kernel in hopper/backward, under a sparse mask.
  QueryIndex index;
  LastWave last_wave;
  LookupSums lookups;
  BiasSums bias_sums;
  Strided dbias;  ///< For a kernel that stores it. Absent if its layout does not suit.

  void declare(auto& access) const {
    GradientParams::declare(access);
    lookups.declare(access);
    access.reads(schedule.table, schedule.table_size, index.words, last_wave.order);
    access.writes(dk, dv, bias_sums.data, dbias);
    access.shares(dq, schedule.tile_counter);
  }
};

struct BiasGradientParams : GradientParams {
  BiasGradientWork work;
  int* tile_counter = nullptr;  ///< Of the work tiles taken after each CTA's first.
  LookupSums lookups;           ///< In place of `work.target`.

  void declare(auto& access) const {
    GradientParams::declare(access);
    lookups.declare(access);
    access.reads(work.sequences);
    access.writes(work.target, tile_counter);
  }
};

}  // namespace rapt::cuda
